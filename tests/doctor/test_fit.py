"""Will it fit? On headers of ChatGLM2-6B's real shapes, over files that are holes."""

import json
from dataclasses import replace

import pytest

from glm_doctor.diagnose import diagnose
from glm_doctor.facts import Facts, Workload
from glm_doctor.fit import estimate_fit
from support.hollow import hollow_chatglm2, hollow_flash, write_hollow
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
    in_groups = estimate_fit(machine(), targets[16]).needs[-1]
    scales = BLOCK_WEIGHTS // 32 * 2
    assert need == replace(in_groups, inference=in_groups.inference - scales, training=in_groups.training - scales)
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


def needs_of(folder, *options):
    return {need["bits"]: need for need in doctor_json("check", folder, *options)["fit"][0]["needs"]}


# ChatGLM2-6B, counted from its published shapes. These are numbers of values, not yet bytes.
BLOCK_WEIGHTS = 28 * (4608 * 4096 + 4096 * 4096 + 27392 * 4096 + 4096 * 13696)
TABLES = 2 * 65024 * 4096  # the embeddings and the output layer
LARGEST_MATRIX = 27392 * 4096
# And these are for each token.
CACHE = 28 * 2 * 2 * 128
BLOCK_INPUTS = 28 * 4096  # what checkpointing keeps
INSIDE_A_BLOCK = 2 * 27392 + 6 * 4096
LOGITS = 65024
WITH_SCALES = {4: 4.5}  # bits a weight, in groups of 32
LIBRARIES = 0.75 * GIB
JOBS = pytest.mark.parametrize(("length", "batch"), [(512, 1), (4096, 3)])


@JOBS
@pytest.mark.parametrize(
    ("bits", "float_bytes", "unpacked"), [(32, 4, 0), (16, 2, 0), (8, 2, LARGEST_MATRIX), (4, 2, LARGEST_MATRIX)]
)
def test_inference_by_count(targets, bits, float_bytes, unpacked, length, batch):
    weights = BLOCK_WEIGHTS * WITH_SCALES.get(bits, bits) / 8 + TABLES * float_bytes
    activations = (batch * (length * (CACHE + INSIDE_A_BLOCK) + LOGITS) + unpacked) * float_bytes
    need = needs_of(targets[16].directory, "--length", length, "--batch", batch)[bits]
    assert need["inference"] == pytest.approx(LIBRARIES + weights + activations, abs=1)


def activations_of_training(tokens, float_bytes, unpacked=0):
    backward = 3 * (tokens * INSIDE_A_BLOCK + unpacked) * float_bytes  # one block, run again, with its gradients
    loss = LOGITS * float_bytes + 3 * LOGITS * 4  # in fp32: a copy, its log-softmax and its gradient
    return tokens * (BLOCK_INPUTS * float_bytes + loss) + backward


@JOBS
@pytest.mark.parametrize(
    ("bits", "float_bytes", "unpacked"), [(32, 4, 0), (16, 2, 0), (8, 4, LARGEST_MATRIX), (4, 4, LARGEST_MATRIX)]
)
def test_training_by_count(targets, bits, float_bytes, unpacked, length, batch):
    """QLoRA keeps in fp32 whatever is not quantized."""
    weights = BLOCK_WEIGHTS * WITH_SCALES.get(bits, bits) / 8 + TABLES * float_bytes
    expected = LIBRARIES + weights + activations_of_training(length * batch, float_bytes, unpacked)
    need = needs_of(targets[16].directory, "--length", length, "--batch", batch)[bits]
    assert need["training"] == pytest.approx(expected, abs=1)


def test_full_training_by_count(targets):
    needs = needs_of(targets[16].directory)
    expected = LIBRARIES + 10 * (BLOCK_WEIGHTS + TABLES) + activations_of_training(512, 2)
    assert (needs[16]["full_training"], needs[4]["full_training"]) == (pytest.approx(expected, abs=1), None)


@pytest.mark.parametrize(("bits", "float_bytes"), [(32, 4), (16, 2), (8, 2), (4, 2)])
def test_merging_by_count(targets, bits, float_bytes):
    """peft merges into float weights, and works on two fp32 copies of one matrix."""
    expected = LIBRARIES + (BLOCK_WEIGHTS + TABLES) * float_bytes + 2 * LARGEST_MATRIX * 4
    assert needs_of(targets[16].directory)[bits]["merging"] == pytest.approx(expected, abs=1)


def test_several_gpus(targets):
    assert estimate_fit(with_card(23), targets[16]).split_needs == ()
    for cards, fits in ((4, False), (8, True)):
        fit = estimate_fit(with_card(23, cards), targets[16])
        assert (fit.workload.gpus, fit.split_needs[1].full_training < fit.split_free) == (cards, fits)
        assert fit.needs == estimate_fit(with_card(23), targets[16]).needs
    assert estimate_fit(machine(), targets[16], Workload(gpus=8)).split_needs == fit.split_needs
    assert "On each of 8 GPUs" in doctor("check", targets[16].directory, "--gpus", 8).output


@pytest.mark.parametrize("option", ["--length", "--batch", "--gpus"])
def test_a_count_that_is_no_count(targets, option):
    assert doctor("check", targets[16].directory, option, 0).exit_code == 2


def test_old_code_holds_every_score_and_logit(tmp_path):
    folder = hollow_chatglm2(tmp_path, 16)
    lean = needs_of(folder, "--length", 8192)[16]["inference"]
    (folder / "modeling_chatglm.py").write_text("def attend(q, k): return (q @ k.T).softmax(-1)")
    more = 2 * 32 * 8192**2 * 4 + 8191 * LOGITS * 2
    assert needs_of(folder, "--length", 8192)[16]["inference"] == lean + more


def test_an_image_adds_its_tokens_and_the_tower_stays_in_floats(tmp_path, targets):
    tower = {"image_size": 1120, "patch_size": 14, "hidden_size": 1792, "intermediate_size": 15360}
    layers = {
        f"transformer.vision.transformer.layers.{n}.mlp.fc1.weight": ("float16", (15360, 1792)) for n in range(63)
    }
    seeing = probe_target(str(hollow_chatglm2(tmp_path, 16, layers, vision_config=tower)))
    fit, blind = estimate_fit(machine(), seeing), estimate_fit(machine(), targets[16], Workload(512 + 1600))
    assert fit.image_tokens == 1600
    assert fit.needs[-1].inference >= blind.needs[-1].inference + 63 * 15360 * 1792 * 2


@pytest.mark.parametrize(("transformers", "rows"), [("4.57.6", 4), ("5.27.1", 5)])
def test_bitsandbytes_leaves_stacked_experts_in_floats(tmp_path, transformers, rows):
    """At GLM-4.7-Flash's size, only our own int4 trains on a card of 24 GB."""
    fit = estimate_fit(machine({"transformers": transformers}), probe_target(str(hollow_flash(tmp_path))))
    needs = {need.precision: need.training / GIB for need in fit.needs}
    assert (len(needs), 17 < needs["int4"] < 22) == (rows, True)
    assert 104 < needs.get("bitsandbytes", 105) < 112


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
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": 65024, "num_key_value_heads": 2}))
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
    assert measured <= needs_of(benchmark_model)[bits][job] / GIB <= measured + 0.5
