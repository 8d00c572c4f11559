"""Each fault that the pre-flight looks for, planted in a real model, with the near miss that must pass."""

import copy
import random
from dataclasses import replace
from types import SimpleNamespace

import numpy
import peft
import pytest
import torch
import transformers
from torch import nn

from glm_doctor import PreflightError, preflight
from glm_doctor.facts.live import LiveModel
from glm_doctor.signatures import SIGNATURES
from glm_doctor.signatures.signature import UnknownError
from support.checkpoints import resave_adapter
from support.machines import card, machine
from support.training import IDS, ROWS, batch, losses, native, trainer
from support.using import (
    add_lora,
    bitsandbytes_runs_on_cpu,
    installed,
    load,
    load_tokenizer,
    randomise_lora,
    run_python,
)

PLAIN, FP16, BF16 = (SimpleNamespace(fp16=mode == 1, bf16=mode == 2) for mode in range(3))
needs_bitsandbytes = pytest.mark.skipif(not bitsandbytes_runs_on_cpu(), reason="this bitsandbytes needs a GPU")


def report(model, **options):
    """Without the findings of the environment, which differ between stacks."""
    result = preflight(model, **{"repair": False, "raise_on_error": False, **options})
    everywhere = preflight(repair=False, raise_on_error=False).findings
    everywhere += [found for found in result.findings if found.id == "model-loaded-unrepaired"]
    assert result.passed, result.skipped
    return replace(result, findings=[found for found in result.findings if found not in everywhere])


def found(model, **options):
    return {found.id: "repaired" if found.repaired else found.severity for found in report(model, **options).findings}


@pytest.fixture
def model(model_folder):
    return load(model_folder("glm2"))


@pytest.mark.parametrize("name", ["glm2", "glm2-int4", "glm4", "baichuan"])
def test_a_healthy_trainer_has_no_findings(model_folder, tmp_path, name):
    checked = report(
        trainer(add_lora(load(model_folder(name))), tmp_path), tokenizer=load_tokenizer(model_folder(name))
    )
    assert (checked.findings, "trial" in checked.skipped) == ([], False)


def test_nothing_trainable(model):
    assert found(model.requires_grad_(False)) == {}
    assert found(model, args=PLAIN) == {"no-gradient-path": "error"}
    assert found(model, args=SimpleNamespace(do_train=False, do_predict=True)) == {}


def test_everything_trainable_beside_an_adapter(model):
    model = add_lora(model)
    model.get_input_embeddings().requires_grad_()
    assert found(model, args=PLAIN) == {}
    assert found(model.requires_grad_(), args=PLAIN) == {"base-model-unfrozen": "warning"}


def test_a_base_that_the_loader_unfroze_beside_a_prefix(model_folder):
    model = load(model_folder("glm2", without=("mend-p-tuning",)), pre_seq_len=4).requires_grad_()
    assert found(model, args=PLAIN)["base-model-unfrozen"] == "error"


def test_a_prefix_of_garbage(model_folder):
    model = load(model_folder("glm2"), pre_seq_len=4)
    assert found(model, batch=batch()) == {}
    model.transformer.prefix_encoder.embedding.weight.data.zero_()
    assert found(model, args=PLAIN) == {"prefix-uninitialised": "warning"}
    model.transformer.prefix_encoder.embedding.weight.data[0, 0] = 1e34
    assert found(model, args=PLAIN) == {"prefix-uninitialised": "error"}


def test_checkpointing_that_cuts_the_graph(model_folder, model):
    model.transformer.gradient_checkpointing = True
    assert found(add_lora(model), batch=batch()) == {}
    model = add_lora(load(model_folder("glm2", without=("keep-gradient-path",))))
    model.base_model.model.transformer.gradient_checkpointing = True
    with pytest.raises(RuntimeError, match="does not require grad"):
        model.train()(**batch()).loss.backward()
    assert found(model, args=PLAIN) == {"no-gradient-path": "error"}
    assert found(model, batch=batch(), repair=True) == {"no-gradient-path": "repaired"}
    assert found(model, batch=batch()) == {}


@pytest.mark.parametrize("kind", ["remote", "native"])
def test_checkpointing_that_trainer_has_yet_to_switch_on(model_folder, tmp_path, kind):
    def run(**settings):
        torch.manual_seed(0)
        model = (
            add_lora(load(model_folder("glm2", without=("keep-gradient-path",))))
            if kind == "remote"
            else add_lora(native(), target_modules=["q_proj"])
        )
        return trainer(model, tmp_path, max_steps=3, **settings)

    unaided, repaired, plain = run(gradient_checkpointing=True), run(gradient_checkpointing=True), run()
    if installed("transformers", "<5"):
        with pytest.raises(RuntimeError, match="does not require grad"):
            unaided.train()
    assert found(repaired, repair=True) == ({"no-gradient-path": "repaired"} if installed("transformers", "<5") else {})
    for each in (repaired, plain):
        torch.manual_seed(0)
        each.train()
    assert losses(repaired) == losses(plain)


def test_only_the_trial_sees_a_detached_graph(model):
    model = add_lora(model, modules_to_save=["output_layer"])
    model.base_model.model.transformer.register_forward_hook(lambda _, __, output: (output[0].detach(), output[1]))
    assert found(model, args=PLAIN) == {}
    assert found(model, batch=batch()) == {"no-gradient-path": "error"}


def test_the_launchers_mixed_precision_counts(model, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    assert found(add_lora(model).bfloat16(), args=PLAIN, repair=True) == {"grad-scaler-dtype": "repaired"}


def test_16_bit_weights_under_the_scaler(model):
    assert found(model.bfloat16(), args=FP16, repair=True) == {"grad-scaler-dtype": "error"}
    assert found(model, args=SimpleNamespace(fp16=True, deepspeed="zero2.json")) == {}
    model = add_lora(model).bfloat16()
    assert found(model, args=BF16) == {}
    assert found(model, args=FP16, repair=True) == {"grad-scaler-dtype": "repaired"}
    assert all((weight.dtype == torch.float32) == weight.requires_grad for weight in model.parameters())


@pytest.mark.parametrize(("capability", "is_found"), [((7, 5), True), ((8, 6), False)])
def test_bf16_on_a_card_without_it(model, monkeypatch, capability, is_found):
    monkeypatch.setattr("glm_doctor.guard.examine.probe_environment", lambda _: machine(nvidia=card(capability)))
    assert ("bf16-unsupported" in found(model, args=BF16)) == is_found
    assert "bf16-unsupported" not in found(model, args=PLAIN)


@pytest.mark.skipif(installed("transformers", ">=4.43,<4.50") and installed("torch", "<2.2"), reason="it does not load")
def test_missing_kernels(model_folder):
    model = load(model_folder("glm2-int4", without=("own-quantization",)))
    assert found(model)["cpm-kernels-not-loaded"] == "error"


def test_an_adapter_that_loads_as_a_no_op(model_folder, model, tmp_path):
    twice = randomise_lora(add_lora(model))
    twice.save_pretrained(tmp_path / "right")
    twice.save_pretrained(tmp_path / "wrong")
    path = next((tmp_path / "wrong").glob("adapter_model.*"))
    weights = peft.get_peft_model_state_dict(twice)
    path.unlink()
    torch.save({f"base_model.model.{name}": value for name, value in weights.items()}, path.with_suffix(".bin"))
    for name, expected in (("right", {}), ("wrong", {"adapter-loads-as-no-op": "error"})):
        assert found(peft.PeftModel.from_pretrained(load(model_folder("glm2")), str(tmp_path / name))) == expected


@pytest.mark.skipif(not installed("peft", ">=0.4"), reason="peft 0.3 does not say which keys it missed")
def test_an_adapter_that_was_saved_new_can_be_trained_and_one_with_wrong_keys_cannot(model_folder, model, tmp_path):
    model = add_lora(model)
    for name in ("new", "wrong"):
        model.save_pretrained(tmp_path / name)
    resave_adapter(tmp_path / "wrong", {}, lambda state: {f"base_model.model.{key}": v for key, v in state.items()})
    script = """
        import glm_doctor, peft
        from support.using import load
        glm_doctor.preflight()
        for adapter in sys.argv[2:]:
            model = peft.PeftModel.from_pretrained(load(Path(sys.argv[1])), adapter, is_trainable=True)
            print([found.id for found in glm_doctor.preflight(model, raise_on_error=False).errors])
    """
    printed = run_python(script, model_folder("glm2"), tmp_path / "new", tmp_path / "wrong").stdout
    assert printed.splitlines()[-2:] == ["[]", "['adapter-loads-as-no-op']"]


def test_a_state_dict_that_would_save_nothing(model, tmp_path):
    model = add_lora(model)
    whole = model.state_dict
    model.state_dict = lambda: peft.get_peft_model_state_dict(model, whole())
    model.save_pretrained(tmp_path)
    is_empty = next(tmp_path.glob("adapter_model.*")).stat().st_size < 1000
    assert is_empty or installed("peft", ">0.17")
    assert found(model, args=PLAIN) == ({"adapter-weights-empty": "error"} if is_empty else {})


def experts():
    return native("Glm4Moe", num_key_value_heads=2, moe_intermediate_size=16, n_routed_experts=4, num_experts_per_tok=2)


@pytest.mark.skipif(installed("transformers", "<5"), reason="experts are linear layers")
def test_experts_that_lora_passes_over():
    everything = [name for name, module in experts().named_modules() if type(module) is nn.Linear and "layers" in name]
    fused = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    model = add_lora(experts(), target_modules=everything)
    reaches_them = any(".experts.lora_A" in name for name, _ in model.named_parameters())  # as peft 0.21 does
    assert found(model) == ({} if reaches_them else {"moe-experts-not-adapted": "warning"})
    assert not reaches_them or installed("peft", "<0.22")
    assert found(add_lora(experts(), target_modules=everything, target_parameters=fused), batch=batch()) == {}


def in_4_bits(model, folder):
    model.save_pretrained(folder)
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=settings, device_map={"": "cpu"}
    )


@needs_bitsandbytes
@pytest.mark.skipif(installed("transformers", "<5"), reason="experts are linear layers")
def test_experts_that_quantization_passes_over(tmp_path):
    assert found(in_4_bits(experts(), tmp_path)) == {"moe-experts-not-adapted": "warning"}


@needs_bitsandbytes
def test_misuse_of_a_bitsandbytes_model(tmp_path):
    model = in_4_bits(native(), tmp_path)
    assert (found(model), found(model, args=PLAIN)) == ({}, {"quantized-without-adapter": "warning"})
    model = add_lora(model, target_modules=["q_proj"])
    assert found(model, batch=batch()) == {}
    assert found(model, args=SimpleNamespace(fsdp="full_shard")) == {"fsdp-quantized-dtype": "error"}
    model.merge_adapter()
    assert found(model) == {"merge-into-quantized-base": "warning"}


def test_packed_bytes_in_a_plain_layer(model):
    layer = model.transformer.layers[0].query_key_value
    layer.weight = nn.Parameter(torch.zeros(1536, 1, dtype=torch.uint8), requires_grad=False)
    assert found(model) == {"packed-4bit-weight-in-matmul": "error"}


def test_nan_in_a_weight(model):
    model.register_buffer("mask", torch.full((4,), -torch.inf))
    model.register_buffer("large", torch.full((64,), 6e4, dtype=torch.float16))
    assert found(model) == {}
    model.transformer.layers[1].dense_4h_to_h.weight.data[3, 5] = torch.nan
    assert "layers.1.dense_4h_to_h.weight" in report(model).errors[0].evidence[0]


def test_the_trial_names_the_layer_that_overflows(model):
    model.transformer.layers[1].dense_h_to_4h.weight.data *= 1e38
    assert found(model) == {}
    [error] = report(model, batch=batch()).errors
    assert (error.id, "transformer.layers.1.dense_" in error.evidence[0]) == ("non-finite-loss-or-logits", True)


def test_masked_labels(model, tmp_path):
    masked = {"input_ids": IDS, "labels": torch.full_like(IDS, -100)}
    assert found(model, batch=batch(labels=masked["labels"][None])) == {"labels-all-masked": "error"}
    assert found(model, batch=batch(labels=IDS.masked_fill(IDS < 21, -100)[None])) == {}
    assert found(trainer(model, tmp_path, [masked, *ROWS])) == {"labels-all-masked": "warning"}
    assert found(trainer(model, tmp_path, [masked] * 100)) == {"labels-all-masked": "error"}


def test_ids_beyond_the_vocabulary(model, model_folder):
    assert found(model, batch=batch(input_ids=IDS[None] + 106)) == {}
    assert found(model, batch=batch(input_ids=IDS[None] + 107)) == {"token-id-out-of-range": "error"}
    assert found(model, batch=batch(labels=IDS[None] + 107)) == {"token-id-out-of-range": "error"}
    tokenizer = load_tokenizer(model_folder("glm2"))
    tokenizer.add_tokens([f"<new{number}>" for number in range(99)])
    assert found(model, tokenizer=tokenizer) == {"token-id-out-of-range": "warning"}


def test_a_trial_that_raises(model, tmp_path):
    with pytest.raises(PreflightError, match=r"step-failed.*unexpected keyword argument 'prompt'"):
        preflight(model, batch=batch(prompt="hello"))

    class OwnLoss(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(inputs["chosen"]).logits.mean()

    checked = report(trainer(model, tmp_path, [{"chosen": IDS}], kind=OwnLoss, remove_unused_columns=False))
    assert (checked.findings, "chosen" in checked.skipped["trial"]) == ([], True)


def test_the_trial_leaves_no_trace():
    class Restless(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(
                nn.Embedding(128, 12, max_norm=1), nn.BatchNorm1d(12), nn.Dropout(), nn.Linear(12, 1)
            )
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, input_ids, labels):
            self.calls, self.cache = self.calls + 1, random.random() + numpy.random.rand()
            input_ids.add_(1)
            return {"loss": self.layers(input_ids).mean()}

    def state():
        gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
        draws = {"torch": torch.get_rng_state(), "python": torch.tensor(random.getstate()[1])}
        draws["numpy"] = torch.tensor([*numpy.random.get_state()[1].tolist(), numpy.random.get_state()[2]])
        return copy.deepcopy(
            [model.state_dict(), gradients, draws, given, [module.training for module in model.modules()]]
        )

    model, given = Restless().eval(), batch()
    model.layers[3].weight.grad = torch.ones(1, 12)
    before = state()
    assert (found(model, batch=given), "trial" in report(model, batch=given).skipped) == ({}, False)
    torch.testing.assert_close(state(), before, atol=0, rtol=0)
    assert not hasattr(model, "cache") and not torch.cuda.is_initialized()


def test_a_stream_is_not_read(model, tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        rows = iter(ROWS)

        def __iter__(self):
            return self.rows

    assert found(trainer(model, tmp_path, Stream())) == {}
    assert len(list(Stream.rows)) == len(ROWS)


def test_a_fault_of_ours_is_reported_and_stops_nothing(model, monkeypatch, caplog):
    monkeypatch.setattr("glm_doctor.guard.examine_model.probe_precision", lambda *_: 1 / 0)
    checked = preflight(model)
    assert "ZeroDivisionError" in checked.skipped["precision"] and "ZeroDivisionError" in caplog.text
    assert "half-on-cpu" in checked.skipped and "meta-tensor-copy" in checked.passed
    with pytest.raises(PreflightError, match="no-gradient-path"):
        preflight(model.requires_grad_(False), args=PLAIN)


def test_with_no_facts_no_check_passes():
    for signature in SIGNATURES.values():
        if signature.in_live_model:
            with pytest.raises(UnknownError):
                list(signature.in_live_model(LiveModel()))


def test_a_check_passes_only_once_it_has_its_facts(model):
    need_a_batch = {"labels-all-masked", "token-id-out-of-range", "no-gradient-path", "non-finite-loss-or-logits"}
    need_arguments = {"grad-scaler-dtype", "bf16-unsupported", "ddp-marked-ready-twice", "fsdp-quantized-dtype"}
    live = {id for id, signature in SIGNATURES.items() if signature.in_live_model}
    model = add_lora(model)
    for options, skipped in (
        ({}, need_a_batch | need_arguments),
        ({"args": PLAIN}, need_a_batch),
        ({"batch": batch()}, need_arguments),
        ({"batch": {"input_ids": IDS[None]}, "args": PLAIN}, {"labels-all-masked"}),
        ({"batch": batch(), "args": PLAIN}, set()),
    ):
        checked = report(model, **options)
        assert (live & checked.skipped.keys(), live & {*checked.passed}) == (skipped, live - skipped)


def test_findings_can_be_silenced(model, tmp_path, monkeypatch):
    model.requires_grad_(False)
    assert preflight(model, args=PLAIN, ignore=["no-gradient-path"]).ignored == ["no-gradient-path"]
    (tmp_path / "pyproject.toml").write_text('[tool.glm-doctor]\nignore = ["no-gradient-path"]\n')
    monkeypatch.chdir(tmp_path)
    assert preflight(model, args=PLAIN).errors == []
