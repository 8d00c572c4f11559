"""`convert --to compressed-tensors` keeps our codes, and the format's own readers get our numbers from them."""

import re
from dataclasses import replace

import pytest
import torch
import transformers

from glm_doctor.checkpoints import convert, merge, quantize
from glm_doctor_quant.checkpoint.files.reader import read_model
from glm_doctor_quant.checkpoint.files.weight import quantized
from glm_doctor_quant.checkpoint.writing import compressed, write_compressed
from glm_doctor_quant.common.text import DoctorError
from support.checkpoints import IDS, native_model, save_adapter
from support.convertible import remote_model
from support.foreign import config_of, state_of, words
from support.models import lay_out
from support.using import assert_close, doctor, installed, logits

TO = "compressed-tensors"
WIDE = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_group": 1, "topk_group": 1}


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(str(folder), torch_dtype=torch.float32)


def theirs(folder):
    pytest.importorskip("compressed_tensors")
    return logits(loaded(folder), IDS)


@pytest.mark.parametrize(("bits", "size"), [(4, 32), (4, 0), (8, 0), (4, 64)])
def test_the_codes_and_the_logits_are_those_of_our_own_folder(tmp_path, bits, size):
    native_model("llama", tmp_path / "base", **WIDE)
    quantize(tmp_path / "base", tmp_path / "ours", bits=bits, group_size=size)
    convert(tmp_path / "ours", tmp_path / "out", to=TO)
    convert(tmp_path / "base", tmp_path / "direct", to=TO, bits=bits, group_size=size)
    assert_close(state_of(tmp_path / "out"), state_of(tmp_path / "direct"), 0)
    name, state = "model.layers.1.mlp.down_proj.weight", state_of(tmp_path / "out")
    weight, scales = read_model(tmp_path / "ours").weights[name].whole(), state[f"{name}_scale"]
    codes = (weight / scales.repeat_interleave(96 // scales.shape[1], dim=1)).round()
    assert torch.equal(state[f"{name}_packed"], words(codes + 2 ** (bits - 1), bits)) and (scales < 0).any()
    assert "glm_doctor" not in str(config_of(tmp_path / "out"))
    assert_close(theirs(tmp_path / "out"), logits(loaded(tmp_path / "ours"), IDS), 1e-4)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("glm4", {}), ("tied", {}), ("glm4_moe", EXPERTS), ("glm4_moe_lite", EXPERTS | {"num_key_value_heads": 4})],
)
def test_native_models(tmp_path, kind, settings):
    pytest.importorskip("compressed_tensors")
    sizes = {name: size for name, size in WIDE.items() if name != "head_dim" or "lite" not in kind}
    model = native_model(kind, tmp_path / "base", **sizes | settings)
    convert(tmp_path / "base", tmp_path / "out", to=TO)
    written = read_model(tmp_path / "out")
    assert {weight.bits for name, weight in written.weights.items() if "down_proj" in name} == {4}
    assert not any(weight.bits for name, weight in written.weights.items() if "q_a_proj" in name)
    floats = {name: weight.whole() for name, weight in written.weights.items()}
    expected = type(model).from_pretrained(None, config=model.config, state_dict=floats)
    assert_close(theirs(tmp_path / "out"), logits(expected, IDS), 1e-5)


@pytest.mark.parametrize("bits", [0, 4, 8])
def test_chatglm_becomes_the_native_glm(tmp_path, bits):
    state = remote_model(tmp_path / "base", bits=bits)
    assert doctor("convert", tmp_path / "base", "--to", TO, "--out", tmp_path / "out").exit_code == 0
    assert config_of(tmp_path / "out")["architectures"] == ["GlmForCausalLM"] and not [*tmp_path.glob("out/*.py")]
    keys = read_model(tmp_path / "out").weights["model.layers.1.self_attn.k_proj.weight"]
    assert keys.bits == (bits or 4)
    fused = state["transformer.encoder.layers.1.self_attention.query_key_value.weight"]
    assert_close(keys.whole(), fused[32:48], 1e-6 if bits else 0.15)
    convert(tmp_path / "base", tmp_path / "native", bits=None if bits else 4)
    assert_close(theirs(tmp_path / "out"), logits(loaded(tmp_path / "native"), IDS), 5e-3)


def test_an_int8_head_keeps_its_codes(tmp_path):
    model = native_model("llama", tmp_path / "base", **WIDE)
    floats = read_model(tmp_path / "base")
    head = quantized("lm_head.weight", floats.weights["lm_head.weight"], 8, 0)
    (tmp_path / "out").mkdir()
    target = compressed(replace(floats, weights=floats.weights | {"lm_head.weight": head}), 4, None)
    write_compressed(target, tmp_path / "out", lambda done, total: None)
    assert state_of(tmp_path / "out")["lm_head.weight_packed"].shape == (64, 16)
    model.load_state_dict({name: weight.whole() for name, weight in target.weights.items()})
    assert_close(theirs(tmp_path / "out"), logits(model, IDS), 1e-5)


def test_baichuan_keeps_its_code(tmp_path):
    base = lay_out("baichuan", tmp_path / "base")
    quantize(base, tmp_path / "ours")
    written = convert(tmp_path / "ours", tmp_path / "out", to=TO)
    assert "own code" in written.notes[0].en and "quantization_bit" not in config_of(tmp_path / "out")


@pytest.mark.parametrize("bits", [None, 4])
def test_a_fine_tune_in_floats_stays_so_with_the_layers_that_vllm_joins_to_it(tmp_path, bits):
    save_adapter(native_model("llama", tmp_path / "base", **WIDE), tmp_path / "adapter")
    quantize(tmp_path / "base", tmp_path / "ours")
    merge(tmp_path / "ours", tmp_path / "adapter", tmp_path / "merged")
    written = convert(tmp_path / "merged", tmp_path / "out", to=TO, bits=bits)
    ignored = config_of(tmp_path / "out")["quantization_config"]["ignore"]
    assert {name[-6:] for name in ignored if re.search(r"\.0\..*_proj", name)} == {"q_proj", "k_proj", "v_proj"}
    assert "2 layers, such as model.layers.0.self_attn.k_proj" in written.notes[0].en
    assert_close(theirs(tmp_path / "out"), logits(loaded(tmp_path / "merged"), IDS), 1e-4)


@pytest.mark.skipif(not installed("transformers", ">=4.46"), reason="calibration runs the native GLM")
def test_calibrated_codes_go_in(tmp_path):
    remote_model(tmp_path / "base")
    (tmp_path / "text").write_text("The quick brown fox jumps over the lazy dog. " * 20, encoding="utf-8")
    for to in (TO, "native"):
        assert convert(tmp_path / "base", tmp_path / to, to=to, bits=4, calibration=tmp_path / "text").kl > 0
    one, other = (read_model(tmp_path / to).weights["model.layers.1.mlp.down_proj.weight"] for to in (TO, "native"))
    assert torch.equal(one.whole(), other.whole())


def test_what_vllm_cannot_serve_is_refused_with_the_next_step(tmp_path):
    native_model("gpt2", tmp_path / "gpt2")
    remote_model(tmp_path / "prefixed", pre_seq_len=8)
    for folder, cause in (("gpt2", "Conv1D"), ("prefixed", "pre_seq_len")):
        with pytest.raises(DoctorError, match=f"{cause}.*glm-doctor quantize"):
            convert(tmp_path / folder, tmp_path / "out", to=TO)
    save_adapter(native_model("llama", tmp_path / "base"), tmp_path / "adapter")
    with pytest.raises(DoctorError, match="glm-doctor merge"):
        convert(tmp_path / "adapter", tmp_path / "out", to=TO)
    assert not (tmp_path / "out").exists()
