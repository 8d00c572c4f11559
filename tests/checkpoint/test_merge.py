"""Merged models against peft's own output with the adapter loaded."""

import inspect
import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from glm_doctor.checkpoints import merge
from glm_doctor_quant import dequantize_weight, quantize_weight
from glm_doctor_quant.checkpoint.files import weight, writer
from support.checkpoints import IDS, edit_json, native_model, resave_adapter, save_adapter
from support.models import lay_out, scale_of_each, snapshot
from support.using import assert_close, doctor, doctor_json, installed, load, logits, prompt

ALL = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
VARIANTS = {
    "plain": ("llama", {"target_modules": ALL}),
    "rslora": ("llama", {"use_rslora": True}),
    "dora": ("llama", {"use_dora": True, "target_modules": ALL}),
    "patterns": ("llama", {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"layers\.1\..*q_proj": 3}}),
    "first layer only": ("llama", {"layers_to_transform": [0]}),
    "embeddings": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "saved modules": ("llama", {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}),
    "tokens": ("llama", {"trainable_token_indices": [3, 5]}),
    "tied, untouched": ("tied", {}),
    "tied embeddings": ("tied", {"target_modules": ["embed_tokens"]}),
    "tied head": ("tied", {"target_modules": ["lm_head", "q_proj"]}),
    "tied, head saved": ("tied", {"modules_to_save": ["lm_head"]}),
    "tied, embeddings saved": ("tied", {"modules_to_save": ["embed_tokens"]}),
    "tie kept by saving": ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tie kept by lora": ("tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied tokens": ("tied", {"trainable_token_indices": {"embed_tokens": [3, 5]}}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "conv1d dora": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "use_dora": True}),
    "conv1d and head": ("gpt2", {"target_modules": ["c_proj"], "fan_in_fan_out": True, "modules_to_save": ["lm_head"]}),
    "biases": ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True, "bias": "all"}),
    "lora bias": ("glm", {"lora_bias": True}),
    "fused": ("glm", {"target_modules": ["gate_up_proj"]}),
    "experts": ("glm4_moe", {"target_modules": ALL}),
    "stacked experts": ("glm4_moe", {"target_modules": ["q_proj"], "target_parameters": EXPERTS}),
    "renamed experts": ("mixtral", {"target_modules": ["q_proj"], "target_parameters": [*EXPERTS, "mlp.gate.weight"]}),
    "experts stacked on disk": ("gpt_oss", {"target_modules": ["q_proj"], "target_parameters": EXPERTS}),
}


def supported(options):
    if missing := options.keys() - inspect.signature(peft.LoraConfig).parameters.keys():
        pytest.skip(f"this peft has no {missing}")
    return options


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    """So that these small weights cross the edges of tiles and shards, as real ones do."""
    monkeypatch.setattr(weight.Weight.tiles, "__defaults__", (300,))
    monkeypatch.setattr(writer, "SHARD_BYTES", 40_000)


def loaded(folder, auto=transformers.AutoModelForCausalLM):
    model, info = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return model


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_pefts(tmp_path, variant):
    kind, options = VARIANTS[variant]
    model = native_model(kind, tmp_path / "base")
    if variant == "tie kept by lora" and installed("peft", "<0.19"):
        pytest.skip("this peft does not tie adapters")
    if "target_parameters" in options and not any(p.dim() == 3 for p in model.parameters()):
        pytest.skip("this transformers does not stack experts")
    before = logits(model, IDS)
    expected = logits(save_adapter(model, tmp_path / "adapter", **supported(options)), IDS)
    inputs = snapshot(tmp_path)
    written = merge(tmp_path / "base", tmp_path / "adapter", tmp_path / "out")
    assert (expected - before).abs().max() > 0.01
    assert_close(logits(loaded(tmp_path / "out"), IDS), expected, 1e-4)
    assert written.survived == pytest.approx(1)
    assert inputs.items() <= snapshot(tmp_path).items()
    if kind == "tied":
        is_tied = json.loads((tmp_path / "out/config.json").read_bytes())["tie_word_embeddings"]
        assert is_tied == (variant in ("tied, untouched", "tied tokens") or "kept" in variant)


@pytest.mark.parametrize("kind", ["llama", "tied"])
@pytest.mark.parametrize(
    ("size", "options"),
    [
        (70, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (70, {"modules_to_save": ["embed_tokens"]}),
        (70, {"modules_to_save": ["lm_head"]}),
        (70, {"target_modules": ["embed_tokens", "lm_head"]}),
        (60, {}),
    ],
)
def test_a_resized_vocabulary_and_its_tokenizer_are_taken_over(tmp_path, kind, size, options):
    if len(options.get("modules_to_save", ())) < 2 and installed("peft", "<0.9"):
        pytest.skip("this peft does not save resized tables by itself")
    native_model(kind, tmp_path / "base")
    (model := loaded(tmp_path / "base")).resize_token_embeddings(size)
    expected = logits(save_adapter(model, tmp_path / "adapter", **options), IDS)
    for folder, name in (("base", "tokenizer.json"), ("adapter", "tokenizer.model"), ("adapter", "added_tokens.json")):
        (tmp_path / folder / name).write_text(folder)
    (tmp_path / "adapter/tokenizer_config.json").write_text('{"eos_token": "<new>"}')
    merge(tmp_path / "base", tmp_path / "adapter", tmp_path / "out")
    assert_close(logits(loaded(tmp_path / "out"), IDS), expected, 1e-4)
    assert (tmp_path / "out/added_tokens.json").read_text() == "adapter"
    assert not (tmp_path / "out/tokenizer.json").exists()


def test_a_classifier_comes_with_its_labels(tmp_path):
    native_model("llama", tmp_path / "base")
    auto = transformers.AutoModelForSequenceClassification
    model = save_adapter(auto.from_pretrained(tmp_path / "base", num_labels=3), tmp_path / "lora", task_type="SEQ_CLS")
    merge(tmp_path / "base", tmp_path / "lora", tmp_path / "out")
    assert_close(logits(auto.from_pretrained(tmp_path / "out"), IDS), logits(model, IDS), 1e-4)


def test_an_encoder_decoder_whose_tie_cannot_end(tmp_path):
    config = transformers.T5Config(vocab_size=64, d_model=16, d_kv=4, d_ff=24, num_layers=1, decoder_start_token_id=0)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    auto, inputs = transformers.AutoModelForSeq2SeqLM, {"input_ids": IDS, "decoder_input_ids": IDS}
    for name in ("q", "lm_head"):
        options = {"task_type": "SEQ_2_SEQ_LM", "target_modules": [name, "wo"]}
        expected = save_adapter(auto.from_pretrained(tmp_path / "base"), tmp_path / name, **options)(**inputs).logits
        result = doctor("merge", tmp_path / "base", tmp_path / name, "--out", tmp_path / f"{name} merged")
        if name == "q":
            assert_close(auto.from_pretrained(tmp_path / "q merged")(**inputs).logits, expected, 1e-4)
    assert result.exit_code == 2 and "cannot untie" in result.output


@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
def test_convolutions(tmp_path, options):
    if installed("peft", "<0.4"):
        pytest.skip("this peft has no convolutions")
    config = transformers.ViTConfig(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=32)
    (model := transformers.ViTModel(config)).save_pretrained(tmp_path / "base")
    model = save_adapter(model, tmp_path / "lora", task_type=None, target_modules=["projection"], **supported(options))
    merged, image = (
        loaded(merge(tmp_path / "base", tmp_path / "lora", tmp_path / "out").out, transformers.AutoModel),
        torch.rand(1, 3, 32, 32),
    )
    assert_close(merged(image)[0], model(image)[0], 1e-4)


def test_peft_0_2s_adapter_on_parts_of_a_fused_layer(tmp_path):
    base = lay_out("glm1", tmp_path / "base")
    down, up, name = torch.randn(8, 32), torch.randn(64, 4, 1), "transformer.layers.1.query_key_value"
    (tmp_path / "lora").mkdir()
    state = {f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up}
    torch.save(state, tmp_path / "lora/adapter_model.bin")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "enable_lora": [True, False, True]}
    (tmp_path / "lora/adapter_config.json").write_text(json.dumps(config))
    merge(base, tmp_path / "lora", tmp_path / "out")
    query, value = torch.nn.functional.conv1d(down, up, groups=2).chunk(2)
    expected = torch.load(base / "pytorch_model.bin")[f"{name}.weight"] + 2 * torch.cat([query, 0 * query, value])
    assert_close(tensors(tmp_path / "out")[f"{name}.weight"], expected, 1e-5)


def tensors(folder):
    return {name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}


@pytest.mark.parametrize("name", ["glm1", "glm2", "glm2-int4", "glm2-int8", "glm4", "baichuan"])
def test_an_unrepaired_model_gives_a_complete_repaired_one(tmp_path, model_folder, name):
    base, out = lay_out(name, tmp_path / "基座 model"), tmp_path / f"merged_{name.replace('-', '_')}"
    (base / "MODEL_LICENSE").write_text("terms")
    target = "W_pack" if name == "baichuan" else "query_key_value"
    model = save_adapter(load(model_folder(name)), tmp_path / "adapter", target_modules=[target])
    ids = torch.tensor([[5, 9, 17, 33, 2, 8]]) if name != "glm1" else prompt(model_folder(name))
    report = doctor_json("merge", base, tmp_path / "adapter", "--out", out)
    assert_close(logits(load(out), ids), logits(model, ids))
    assert report["survived"] == pytest.approx(1)
    assert (out / "MODEL_LICENSE").read_text() == "terms"
    assert doctor_json("fix", out)["fixes"][0]["files"] == []
    if "int" in name:
        stored = tensors(out)
        assert stored["transformer.layers.0.dense_4h_to_h.weight"].dtype == torch.int8
        assert "2 adapted layers stay in floats" in report["notes"][0]
        assert "the original float model with --bits" in report["notes"][1]


def test_a_cached_id_and_code_that_is_only_named_by_its_hub_id(tmp_path, model_folder, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    cached = lay_out("glm2", tmp_path / "hub/models--THUDM--chatglm2-6b/snapshots/0123")
    model = save_adapter(load(model_folder("glm2")), tmp_path / "adapter", target_modules=["query_key_value"])
    saved = shutil.copytree(cached, tmp_path / "saved", ignore=shutil.ignore_patterns("*.py"))
    auto_map = json.loads((saved / "config.json").read_bytes())["auto_map"]
    edit_json(saved / "config.json", auto_map={auto: f"THUDM/chatglm2-6b--{name}" for auto, name in auto_map.items()})
    for base, out in (("THUDM/chatglm2-6b", "from_the_cache"), (saved, "from_a_saved_model")):
        assert not merge(base, tmp_path / "adapter", tmp_path / out).notes
        assert_close(logits(load(tmp_path / out), IDS), logits(model, IDS))
    shutil.rmtree(cached)
    assert "not repaired" in merge(saved, tmp_path / "adapter", tmp_path / "without_code").notes[0].en


def test_quantized_embeddings_stay_as_they_are(tmp_path, model_folder):
    base = tmp_path / "quantized_embeddings"
    load(model_folder("glm1")).quantize(4, quantize_embeddings=True).save_pretrained(base, safe_serialization=False)
    model, ids = (
        save_adapter(load(base), tmp_path / "adapter", target_modules=["query_key_value"]),
        prompt(model_folder("glm1")),
    )
    merged = load(merge(base, tmp_path / "adapter", tmp_path / "merged_embeddings").out)
    assert_close(logits(merged, ids), logits(model, ids))
    assert merged.get_input_embeddings().bits == 4


def test_a_small_change_is_kept_out_of_codes_that_would_swallow_it(tmp_path, model_folder):
    """These float weights lie on int4's codes, as those of a dequantized model do."""
    base = lay_out("glm2", tmp_path / "base")
    state = torch.load(base / "pytorch_model.bin")
    for name in (name for name in state if name.endswith("query_key_value.weight")):
        state[name] = dequantize_weight(*quantize_weight(state[name], 4, signed=True), 4)
    torch.save(state, base / "pytorch_model.bin")
    save_adapter(load(model_folder("glm2")), tmp_path / "adapter", 0.01, target_modules=["query_key_value"])
    written = merge(base, tmp_path / "adapter", tmp_path / "on_the_codes", bits=4)
    assert written.survived == pytest.approx(1) and "stay in floats" in written.notes[0].en
    assert not any("--bits" in note.en for note in written.notes)
    assert load(written.out).transformer.layers[0].query_key_value.weight.is_floating_point()


@pytest.mark.parametrize(("name", "bits"), [("glm2", 4), ("glm2", 8), ("glm2-int8", 4), ("glm2-int4", 8)])
def test_merging_and_quantizing_at_once(tmp_path, model_folder, name, bits):
    model = save_adapter(load(model_folder(name)), tmp_path / "adapter", 0.2, target_modules=["query_key_value"])
    written = merge(model_folder(name), tmp_path / "adapter", tmp_path / f"both_{name[-1]}_{bits}", bits=bits)
    merged = load(written.out)
    assert written.survived > 0.9 and not written.notes
    for got, exact in zip(merged.transformer.layers, model.merge_and_unload().transformer.layers):
        layer, wanted = got.query_key_value, exact.query_key_value.weight
        assert layer.bits == got.dense_4h_to_h.bits == bits
        errors = (layer.dequantize() - wanted).abs() / scale_of_each(layer.weight_scale.abs(), wanted.shape[1])
        assert errors.mean() < 0.3 and errors.max() < (2.5 if bits == 4 else 1.04)  # the search may clip a weight


def test_a_change_that_bf16_would_round_away_is_stored_in_float32(tmp_path):
    model = native_model("llama", tmp_path / "unused")
    model.bfloat16().save_pretrained(tmp_path / "base")
    save_adapter(model.float(), tmp_path / "adapter", 1e-4)
    kept = merge(tmp_path / "base", tmp_path / "adapter", tmp_path / "kept")
    assert kept.survived > 0.99 and {value.dtype for value in tensors(kept.out).values()} == {torch.float32}
    assert "is in float32" in kept.notes[0].en
    lossy = merge(tmp_path / "base", tmp_path / "adapter", tmp_path / "lossy", dtype="bfloat16")
    assert lossy.survived < 0.8 and "Merge with --dtype float32" in lossy.notes[0].en
    save_adapter(loaded(tmp_path / "base").float(), tmp_path / "large")
    usual = merge(tmp_path / "base", tmp_path / "large", tmp_path / "usual")
    assert not usual.notes and {value.dtype for value in tensors(usual.out).values()} == {torch.bfloat16}


Q = "base_model.model.model.layers.0.self_attn.q_proj"
REFUSED = {
    "does not have": ({}, lambda state: {key.replace("q_proj", "W_pack"): value for key, value in state.items()}),
    "Is that its base model": ({}, lambda state: state | {f"{Q}.lora_A.weight": torch.ones(4, 48)}),
    "stray.weight": ({}, lambda state: state | {"base_model.model.stray.weight": torch.ones(4)}),
    "lora_B is missing": ({}, lambda state: {key: value for key, value in state.items() if "lora_B" not in key}),
    "lora_magnitude_vector is missing": ({"use_dora": True}, None),
    "NaN": ({}, lambda state: state | {f"{Q}.lora_B.weight": torch.full((32, 4), torch.nan)}),
    "would change nothing": ({}, lambda state: {key: value * ("lora_A" in key) for key, value in state.items()}),
    "holds no tensors": ({}, lambda state: {}),
    "fewer layers": ({}, lambda state: {key: value for key, value in state.items() if ".0." in key}),
    "did not save lm_head": ({}, lambda state: state | {"model.embed_tokens.weight": torch.ones(70, 32)}),
    "config says r=8": ({"r": 8}, None),
    "r must be int": ({"r": "4"}, None),
    "rank_pattern: missing )": ({"rank_pattern": {"(": 4}}, None),
    "PREFIX_TUNING": ({"peft_type": "PREFIX_TUNING"}, None),
    "changed the base model": ({"init_lora_weights": "pissa"}, None),
    "layer_replication": ({"layer_replication": [[0, 2], [1, 2]]}, None),
    "trained on THUDM/chatglm2-6b": ({"base_model_name_or_path": "THUDM/chatglm2-6b"}, None),
}


@pytest.mark.parametrize("message", REFUSED)
def test_an_adapter_that_cannot_be_used_whole_is_refused(tmp_path, message):
    save_adapter(native_model("llama", tmp_path / "chatglm3-6b"), tmp_path / "adapter")
    resave_adapter(tmp_path / "adapter", *REFUSED[message])
    before = snapshot(tmp_path)
    result = doctor("merge", tmp_path / "chatglm3-6b", tmp_path / "adapter", "--out", tmp_path / "out")
    assert result.exit_code == 2 and message in result.output
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("name", ["D:\\chatglm2-6b-repo\\ChatGLM3-6B", "/srv/ChatGLM-6B/model", None])
def test_the_same_base_under_another_name_is_accepted(tmp_path, name):
    save_adapter(native_model("llama", tmp_path / "chatglm3-6b-copy"), tmp_path / "adapter")
    resave_adapter(tmp_path / "adapter", {"base_model_name_or_path": name})
    assert (
        doctor("merge", tmp_path / "chatglm3-6b-copy", tmp_path / "adapter", "--out", tmp_path / "out").exit_code == 0
    )
