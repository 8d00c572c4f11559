"""Will it fit? On headers of ChatGLM2-6B's real shapes, over files that are holes."""

import json
from dataclasses import replace

import pytest

from glm_doctor.diagnose import diagnose
from glm_doctor.facts import Facts
from glm_doctor.fit import estimate_fit
from support.hollow import hollow_chatglm2, write_hollow
from support.machines import GIB, card, machine
from support.targets import probe_target
from support.using import doctor, doctor_json


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    return {bits: probe_target(str(hollow_chatglm2(tmp_path_factory.mktemp("model"), bits))) for bits in (16, 4)}


def with_card(free, count=1, available=64 * GIB):
    nvidia = card()
    return machine(
        nvidia=replace(nvidia, gpus=(replace(nvidia.gpus[0], free_bytes=free * GIB),) * count), available=available
    )


@pytest.mark.parametrize("bits", [16, 4])
def test_the_weights_are_counted_whatever_their_packing(targets, bits):
    size = targets[bits].weights.size
    assert (size.block_weights, size.other_weights, size.layers, size.bits) == (5_710_544_896, 532_676_608, 28, bits)


def test_a_quantized_checkpoint_has_only_its_own_row(targets):
    [need] = estimate_fit(machine(), targets[4]).needs
    assert need == estimate_fit(machine(), targets[16]).needs[-1]
    assert 4 * GIB < need.inference < 6 * GIB < need.training + GIB < 9 * GIB


@pytest.mark.parametrize(
    ("environment", "ids", "advice"),
    [
        (machine(), set(), None),
        (with_card(23), set(), None),
        (machine(available=8 * GIB), {"host-ram-exhausted"}, "In int8 it needs"),
        (with_card(23, available=8 * GIB), {"host-ram-exhausted"}, "In int8 it needs"),
        (with_card(6), {"cuda-oom"}, "In int4 it needs"),
        (with_card(3, count=2), {"cuda-oom"}, "If it fails"),
        (with_card(3), {"cuda-oom", "quantized-model-does-not-fit"}, "If it fails"),
    ],
)
def test_what_does_not_fit(targets, environment, ids, advice):
    findings = [f for f in diagnose(Facts(environment, (targets[16],)), "en").findings if f.area == "memory"]
    assert {finding.id for finding in findings} == ids
    assert not ids or findings[0].remedy.startswith(advice)


def test_the_table_in_each_format(targets):
    folder = targets[16].directory
    assert [need["precision"] for need in doctor_json("check", folder)["fit"][0]["needs"]] == [
        "fp32",
        "fp16/bf16",
        "int8",
        "int4",
    ]
    assert "\n  int4 " in doctor("check", folder).output
    assert "\n| int4 | " in doctor("check", folder, "--format", "markdown").output


def needs_of(folder):
    return {need["bits"]: need for need in doctor_json("check", folder)["fit"][0]["needs"]}


# ChatGLM2-6B on 512 tokens, counted from its published shapes. These are numbers of values, not yet bytes.
BLOCK_WEIGHTS = 28 * (4608 * 4096 + 4096 * 4096 + 27392 * 4096 + 4096 * 13696)
TABLES = 2 * 65024 * 4096  # the embeddings and the output layer
LARGEST_MATRIX = 27392 * 4096
BLOCK_INPUTS = 28 * 512 * 4096  # what checkpointing keeps; for inference, it stands for the cache
INSIDE_A_BLOCK = 512 * (2 * 27392 + 6 * 4096)
SCORES = 32 * 512 * 512  # always in fp32
LOGITS = 512 * 65024
LIBRARIES = 0.6 * GIB


@pytest.mark.parametrize(
    ("bits", "float_bytes", "unpacked"), [(32, 4, 0), (16, 2, 0), (8, 2, LARGEST_MATRIX), (4, 2, LARGEST_MATRIX)]
)
def test_inference_by_count(targets, bits, float_bytes, unpacked):
    weights = BLOCK_WEIGHTS * bits / 8 + TABLES * float_bytes
    activations = (BLOCK_INPUTS + INSIDE_A_BLOCK + unpacked + LOGITS) * float_bytes + SCORES * 4
    assert needs_of(targets[16].directory)[bits]["inference"] == pytest.approx(LIBRARIES + weights + activations, abs=1)


@pytest.mark.parametrize(
    ("bits", "float_bytes", "unpacked"), [(32, 4, 0), (16, 2, 0), (8, 4, LARGEST_MATRIX), (4, 4, LARGEST_MATRIX)]
)
def test_training_by_count(targets, bits, float_bytes, unpacked):
    """QLoRA keeps in fp32 whatever is not quantized."""
    weights = BLOCK_WEIGHTS * bits / 8 + TABLES * float_bytes
    kept = BLOCK_INPUTS * float_bytes
    backward = 3 * ((INSIDE_A_BLOCK + unpacked) * float_bytes + SCORES * 4)  # one block, run again, with its gradients
    loss = LOGITS * float_bytes + 3 * LOGITS * 4  # in fp32: a copy, its log-softmax and its gradient
    expected = LIBRARIES + weights + kept + backward + loss
    assert needs_of(targets[16].directory)[bits]["training"] == pytest.approx(expected, abs=1)


@pytest.mark.parametrize(("bits", "float_bytes"), [(32, 4), (16, 2), (8, 2), (4, 2)])
def test_merging_by_count(targets, bits, float_bytes):
    """peft merges into float weights, and works on two fp32 copies of one matrix."""
    expected = LIBRARIES + (BLOCK_WEIGHTS + TABLES) * float_bytes + 2 * LARGEST_MATRIX * 4
    assert needs_of(targets[16].directory)[bits]["merging"] == pytest.approx(expected, abs=1)


@pytest.fixture(scope="module")
def benchmark_model(tmp_path_factory):
    """The native GLM that benchmarks/memory.py builds."""
    block = {
        "self_attn.q_proj": (2048, 2048),
        "self_attn.k_proj": (256, 2048),
        "self_attn.v_proj": (256, 2048),
        "self_attn.o_proj": (2048, 2048),
        "mlp.gate_up_proj": (13824, 2048),
        "mlp.down_proj": (2048, 6912),
    }
    shapes = {f"model.layers.{layer}.{name}": shape for layer in range(10) for name, shape in block.items()}
    shapes |= {"model.embed_tokens": (65024, 2048), "lm_head": (65024, 2048)}
    folder = tmp_path_factory.mktemp("model")
    write_hollow(
        folder / "model.safetensors", {f"{name}.weight": ("bfloat16", shape) for name, shape in shapes.items()}
    )
    config = {"model_type": "glm", "hidden_size": 2048, "num_hidden_layers": 10, "num_attention_heads": 16}
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": 65024}))
    return folder


@pytest.mark.parametrize(
    ("bits", "job", "measured"),
    [
        (32, "inference", 3.69),
        (32, "training", 4.20),
        (32, "merging", 3.69),
        (16, "inference", 1.78),
        (16, "training", 2.43),
        (16, "merging", 2.17),
        (4, "inference", 1.48),
        (4, "training", 2.83),
    ],
)
def test_an_estimate_covers_the_measured_peak_and_is_near_it(benchmark_model, bits, job, measured):
    """The peaks are those that benchmarks/memory.py measured, in GiB."""
    assert measured <= needs_of(benchmark_model)[bits][job] / GIB <= measured + 0.45
