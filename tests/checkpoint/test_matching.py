"""`check` and `merge` give one verdict on an adapter and its base, with peft as the judge of what is healthy."""

import inspect

import peft
import pytest
import torch
import transformers

from glm_doctor.checkpoints import quantize
from glm_doctor_quant.checkpoint.files.headers import read_header
from support.checkpoints import IDS, edit_json, native_model, resave_adapter, save_adapter
from support.using import assert_close, doctor, doctor_json, installed, logits, run_python

Auto = transformers.AutoModelForCausalLM
Q = "base_model.model.model.layers.0.self_attn.q_proj"
NEED_THE_BASE = {"adapter-loads-as-no-op", "adapter-shape-mismatch", "adapter-wrong-base", "target-modules-not-found"}
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def supported(options):
    if missing := options.keys() - inspect.signature(peft.LoraConfig).parameters.keys():
        pytest.skip(f"this peft has no {missing}")
    return options


def checked(*folders):
    """The adapter's findings by severity, and the whole report."""
    report = doctor_json("check", *folders)
    ours = (found for found in report["findings"] if found["id"] in {*NEED_THE_BASE, "adapter-weights-empty"})
    return {found["id"]: found["severity"] for found in ours if found["severity"] != "info"}, report


def merged(base, adapter):
    return doctor("merge", base, adapter, "--out", adapter.parent / "out")


HEALTHY = {
    "plain": ("llama", {}),
    "first layer": ("llama", {"layers_to_transform": [0]}),
    "first layer, by number": ("llama", {"layers_to_transform": 0}),
    "first layer, by name": ("llama", {"target_modules": ["model.layers.0.self_attn.q_proj"]}),
    "first layer, by pattern": ("llama", {"target_modules": r".*\.0\..*(q|v)_proj"}),
    "last layer excluded": ("llama", {"exclude_modules": r".*\.1\..*"}),
    "ranks": ("llama", {"rank_pattern": {"v_proj": 2}}),
    "dora": ("llama", {"use_dora": True}),
    "saved modules": ("llama", {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "tokens": ("llama", {"trainable_token_indices": [3, 5]}),
    "tied head": ("tied", {"target_modules": ["lm_head", "q_proj"]}),
    "renamed head": ("gpt_neox", {"target_modules": ["embed_out", "lm_head", "dense"]}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True, "bias": "all"}),
    "experts": ("glm4_moe", {"target_modules": ["down_proj", "q_proj"]}),
    "stacked experts": ("glm4_moe", {"target_modules": ["q_proj"], "target_parameters": EXPERTS}),
    "renamed router": ("mixtral", {"target_modules": ["q_proj"], "target_parameters": ["mlp.gate.weight"]}),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_both_accept_a_healthy_adapter(tmp_path, name):
    (kind, options), base, adapter = HEALTHY[name], tmp_path / "base", tmp_path / "adapter"
    model = native_model(kind, base)
    if "target_parameters" in options and not any(parameter.dim() == 3 for parameter in model.parameters()):
        pytest.skip("this transformers does not stack experts")
    expected = logits(save_adapter(model, adapter, **supported(options)), IDS)
    findings, report = checked(base, adapter)
    assert findings == {} and {*report["passed"]} >= NEED_THE_BASE
    assert merged(base, adapter).exit_code == 0
    assert_close(logits(Auto.from_pretrained(tmp_path / "out"), IDS), expected, 1e-4)


def renamed(old, new):
    return lambda state: {key.replace(old, new): value for key, value in state.items()}


def without(part):
    return lambda state: {key: value for key, value in state.items() if part not in key}


def plus(key, *shape):
    return lambda state: state | {key: torch.ones(shape)}


FAULTY = {  # the config's changes, the tensors' changes, and the finding
    "another generation": ({"base_model_name_or_path": "THUDM/chatglm2-6b"}, None, "adapter-wrong-base"),
    "fewer layers": ({}, without(".1."), "adapter-wrong-base"),
    "more layers": ({}, lambda state: state | renamed(".1.", ".2.")(state), "adapter-loads-as-no-op"),
    "other names": ({}, renamed("self_attn", "attention"), "adapter-loads-as-no-op"),
    "a stray tensor": ({}, plus("base_model.model.stray.weight", 4), "adapter-loads-as-no-op"),
    "two versions": ({}, plus(f"{Q}.lora_A.other.weight", 4, 32), "adapter-loads-as-no-op"),
    "not a target": ({"target_modules": ["q_proj"]}, None, "adapter-loads-as-no-op"),
    "not in the pattern": ({"target_modules": ".*q_proj"}, None, "adapter-loads-as-no-op"),
    "not among its layers": ({"layers_to_transform": [1]}, None, "adapter-loads-as-no-op"),
    "another rank": ({"r": 8}, None, "adapter-shape-mismatch"),
    "another rank by pattern": ({"rank_pattern": {"v_proj": 2}}, None, "adapter-shape-mismatch"),
    "wider": ({}, plus(f"{Q}.lora_A.weight", 4, 48), "adapter-shape-mismatch"),
    "a scalar": ({}, plus(f"{Q}.lora_A.weight"), "adapter-shape-mismatch"),
    "half a pair": ({}, without("0.self_attn.q_proj.lora_B"), "adapter-shape-mismatch"),
    "dora without lengths": ({"use_dora": True}, None, "adapter-shape-mismatch"),
    "a saved norm": ({}, plus("base_model.model.model.norm.weight", 48), "adapter-shape-mismatch"),
}


@pytest.mark.parametrize("name", FAULTY)
def test_both_refuse_a_faulty_adapter_in_the_same_words(tmp_path, name):
    (settings, change, id), base, adapter = FAULTY[name], tmp_path / "chatglm3-6b", tmp_path / "adapter"
    save_adapter(native_model("llama", base), adapter)
    resave_adapter(adapter, settings, change)
    findings, report = checked(base, adapter)
    assert findings == {id: "error"}
    [finding] = (found for found in report["findings"] if found["id"] == id)
    result = merged(base, adapter)
    assert result.exit_code == 2 and any(words in " ".join(result.output.split()) for words in finding["evidence"])
    assert "glm-doctor fix" not in finding["remedy"]


@pytest.mark.parametrize(
    "change",
    [
        renamed(".self_attn.", "._checkpoint_wrapped_module.self_attn."),
        renamed(".self_attn.", "._fsdp_wrapped_module.self_attn."),
        renamed("base_model.model.", "_orig_mod.module.base_model.model."),
        renamed("base_model.model.", "base_model.model.base_model.model."),
        renamed("model.model.", "model.policy.backbone.model."),
        renamed("model.model.", "model."),
    ],
)
def test_what_fix_can_rename_merge_can_merge(tmp_path, change):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    expected = logits(save_adapter(native_model("llama", base), adapter), IDS)
    resave_adapter(adapter, {}, change)
    findings, report = checked(base, adapter)
    assert findings == {"adapter-loads-as-no-op": "error"}
    assert "rename-adapter-keys" in [found["repair"] for found in report["findings"]]
    assert merged(base, adapter).exit_code == 0
    assert_close(logits(Auto.from_pretrained(tmp_path / "out"), IDS), expected, 1e-4)


def test_a_resized_vocabulary_is_no_error(tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    (model := native_model("llama", base)).resize_token_embeddings(70)
    save_adapter(model, adapter, modules_to_save=["embed_tokens", "lm_head"])
    assert checked(base, adapter)[0] == {"adapter-shape-mismatch": "warning"}
    assert merged(base, adapter).exit_code == 0


@pytest.mark.parametrize(("task", "auto"), [(None, "AutoModel"), ("SEQ_CLS", "AutoModelForSequenceClassification")])
def test_an_adapter_of_the_body_or_of_a_classifier(tmp_path, task, auto):
    native_model("llama", base := tmp_path / "base")
    save_adapter(getattr(transformers, auto).from_pretrained(base), tmp_path / "adapter", task_type=task)
    assert checked(base, tmp_path / "adapter")[0] == {}
    assert merged(base, tmp_path / "adapter").exit_code == 0


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantized_base_has_its_float_shapes(tmp_path, bits):
    save_adapter(native_model("llama", tmp_path / "floats"), adapter := tmp_path / "adapter")
    base = quantize(tmp_path / "floats", tmp_path / "base", bits=bits).out
    assert checked(base, adapter)[0] == {}
    resave_adapter(adapter, {}, plus(f"{Q}.lora_A.weight", 4, 16))
    assert checked(base, adapter)[0] == {"adapter-shape-mismatch": "error"}


def test_replicated_layers_are_healthy_though_they_cannot_be_merged(tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    save_adapter(native_model("llama", base), adapter, **supported({"layer_replication": [[0, 2], [0, 2]]}))
    findings, report = checked(base, adapter)
    assert findings == {} and {*report["passed"]} >= NEED_THE_BASE
    assert "load it with peft" in " ".join(merged(base, adapter).output.split())


@pytest.mark.parametrize("method", ["AdaLora", "IA3", "LoHa", "PrefixTuning", "PromptTuning"])
def test_other_methods_are_skipped_and_not_blamed(tmp_path, method):
    if not hasattr(peft, f"{method}Config") or (method == "AdaLora" and installed("peft", "<0.6")):
        pytest.skip("this peft cannot save it")
    targets = {"target_modules": ["q_proj", "v_proj"]}
    options = {
        "AdaLora": targets | {"init_r": 4, "target_r": 1, "total_step": 9},
        "IA3": targets | {"feedforward_modules": []},
        "LoHa": targets,
    }.get(method, {"num_virtual_tokens": 4})
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    config = getattr(peft, f"{method}Config")(task_type="CAUSAL_LM", **options)
    model = peft.get_peft_model(native_model("llama", base), config)
    if method == "AdaLora":
        names = [name for name, _ in model.base_model.model.named_parameters() if "lora_E" in name]
        config.rank_pattern = {name: ["q_proj" in name] * 4 for name in names}
    model.save_pretrained(str(adapter))
    if method == "AdaLora":
        assert (0, 32) in [info.shape for info in read_header(next(adapter.glob("adapter_model.*"))).values()]
    findings, report = checked(base, adapter)
    assert findings == {} and report["skipped"].keys() >= NEED_THE_BASE
    assert "only LoRA" in merged(base, adapter).output


def test_without_its_base_or_with_a_slow_pattern_the_checks_are_skipped(tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    save_adapter(native_model("llama", base), adapter)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="elsewhere/model")
    assert checked(adapter)[1]["skipped"].keys() >= NEED_THE_BASE
    edit_json(adapter / "adapter_config.json", rank_pattern={"(.*)*x": 2})
    assert "adapter-shape-mismatch" in checked(base, adapter)[1]["skipped"]


def test_a_variant_of_lora_that_we_do_not_know_is_not_merged(tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    save_adapter(native_model("llama", base), adapter)
    edit_json(adapter / "adapter_config.json", use_later_method=True)
    assert "use_later_method" in merged(base, adapter).output
    resave_adapter(adapter, {}, plus(f"{Q}.lora_sampler.weights", 4))
    assert checked(base, adapter)[0] == {}
    resave_adapter(adapter, {}, without("lora_sampler"))
    edit_json(adapter / "adapter_config.json", use_later_method=False, lorap_lr_ratio=16)
    assert merged(base, adapter).exit_code == 0


def test_the_matcher_needs_no_torch():
    run_python("import glm_doctor_quant.checkpoint.reading\nassert 'torch' not in sys.modules")
