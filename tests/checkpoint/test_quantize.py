"""`quantize`, with and without calibration, and loading what it writes."""

import json
import random
from importlib.util import find_spec

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from glm_doctor.checkpoints import merge, quantize
from glm_doctor_quant import dequantize_weight, quantize_weight
from glm_doctor_quant.checkpoint.quantizing import calibration
from glm_doctor_quant.checkpoint.quantizing.gptq import Inputs, gptq
from glm_doctor_quant.checkpoint.running.tokens import marks_round_a_text
from support.checkpoints import IDS, edit_json, native_model, save_adapter
from support.models import lay_out, reference_logits, snapshot, unpack_by_the_book, weights
from support.using import assert_close, doctor, doctor_json, load, load_tokenizer, logits, prompt, run_python, train

needs_quantizers = pytest.mark.skipif(not find_spec("transformers.quantizers"), reason="transformers is too old")
WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "lazy", "dog", "pack", "my", "box", "with", "five", "jugs"]
TEXT = " ".join(random.Random(0).choices(WORDS, k=700))
Auto = transformers.AutoModelForCausalLM


def divergence(exact, approximate):
    exact, approximate = exact.log_softmax(-1), approximate.log_softmax(-1)
    return float((exact.exp() * (exact - approximate)).sum(-1).mean())


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("name", ["glm1", "glm2", "glm4", "baichuan"])
def test_chatglms_format_with_signed_scales(tmp_path, name, bits):
    out = quantize(lay_out(name, tmp_path / "base"), tmp_path / f"signed_{name}_{bits}", bits=bits, group_size=0).out
    stored, floats = load_file(out / "model.safetensors"), weights(name)
    assert json.loads((out / "config.json").read_bytes())["quantization_bit"] == bits
    assert stored.keys() == weights(name, bits).keys()
    for key in (key for key in floats if f"{key}_scale" in stored):
        largest = floats[key].gather(1, floats[key].abs().argmax(1, keepdim=True))[:, 0]
        assert torch.equal(stored[f"{key}_scale"], largest / -(2 ** (bits - 1)))
        error = unpack_by_the_book(stored[key], stored[f"{key}_scale"], bits) - floats[key]
        assert (error.abs() <= stored[f"{key}_scale"].abs()[:, None]).all()
    found = logits(load(out), prompt(out))
    assert found.isfinite().all()
    if name == "glm2":
        assert_close(found[0], reference_logits(stored, prompt(out)[0], bits))


def test_what_cannot_be_quantized(tmp_path):
    def message(folder, *options):
        result = doctor("quantize", folder, "--bits", 4, "--out", tmp_path / "out", *options)
        assert result.exit_code == 2 and not (tmp_path / "out").exists()
        return result.output

    assert "already quantized" in message(lay_out("glm2-int8", tmp_path / "int8"))
    base, text = lay_out("glm2", tmp_path / "base"), tmp_path / "text"
    assert "is not a file" in message(base, "--calibration", text)
    assert "not a text file" in message(base, "--calibration", base / "pytorch_model.bin")
    text.write_text("the fox")
    assert "--trust-remote-code" in message(base, "--calibration", text)
    assert "it needs 256" in message(base, "--calibration", text, "--trust-remote-code")
    (base / "modeling_chatglm.py").unlink()
    assert "lacks model code" in message(base)
    native_model("llama", tmp_path / "odd", intermediate_size=47)
    assert "down_proj.weight (float32, [32, 47]) cannot be stored as int4" in message(tmp_path / "odd")


def with_stored_weights(model, folder, bits):
    """The float model with the values that the codes stand for."""
    stored, state = load_file(folder / "model.safetensors"), model.state_dict()
    for name in (name for name in stored if f"{name}_scale" in stored):
        values = unpack_by_the_book(stored[name], stored[f"{name}_scale"], bits)
        if name.startswith("h."):
            state[f"transformer.{name}"].copy_(values.T)
        elif name in state:
            state[name].copy_(values)
        else:
            start, expert, part, _ = name.rsplit(".", 3)
            stack = state[f"{start}.{'down_proj' if part == 'down_proj' else 'gate_up_proj'}"][int(expert)]
            stack[len(values) * (part == "up_proj") :][: len(values)] = values
    return model


@needs_quantizers
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("kind", ["glm", "glm4", "glm4_moe", "tied", "gpt2"])
def test_native_models_load_save_and_load_again(tmp_path, kind, bits):
    model = native_model(kind, tmp_path / "base")
    out = quantize(tmp_path / "base", tmp_path / "out", bits=bits).out
    loaded, info = Auto.from_pretrained(out, output_loading_info=True)
    assert not any(info.values()), info
    assert sum(parameter.dtype == torch.int8 for parameter in loaded.parameters()) >= 8
    assert_close(logits(loaded, IDS), logits(with_stored_weights(model, out, bits), IDS), 1e-4)
    loaded.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(Auto.from_pretrained(tmp_path / "again"), IDS), logits(loaded, IDS))


@needs_quantizers
def test_a_quantized_native_model_takes_lora_and_a_merge(tmp_path):
    native_model("llama", tmp_path / "base")
    out = quantize(tmp_path / "base", tmp_path / "int4").out
    model = save_adapter(Auto.from_pretrained(out), tmp_path / "adapter")
    merged = Auto.from_pretrained(merge(out, tmp_path / "adapter", tmp_path / "merged").out)
    assert_close(logits(merged, IDS), logits(model, IDS), 1e-4)
    assert merged.model.layers[0].self_attn.k_proj.bits == 4
    losses = train(model, IDS)
    assert losses[-1] < losses[0]


@needs_quantizers
def test_without_our_quantizer_loading_fails_and_importing_it_is_enough(tmp_path):
    native_model("llama", tmp_path / "base")
    folders = [quantize(tmp_path / "base", tmp_path / f"int{bits}", bits=bits).out for bits in (4, 8)]
    run_python(
        """
        import pytest
        from transformers import AutoModelForCausalLM
        for folder in sys.argv[1:]:
            with pytest.raises((KeyError, ValueError), match="glm_doctor"):
                AutoModelForCausalLM.from_pretrained(folder)
        import glm_doctor_quant
        assert AutoModelForCausalLM.from_pretrained(sys.argv[1]).model.layers[0].mlp.up_proj.bits == 4
        """,
        *folders,
    )


def test_a_later_format_is_refused(tmp_path):
    native_model("llama", tmp_path / "base")
    edit_json(tmp_path / "base/config.json", quantization_config={"quant_method": "glm_doctor", "format": 4})
    assert "upgrade glm-doctor" in doctor("convert", tmp_path / "base", "--out", tmp_path / "out").output


@pytest.mark.parametrize("size", [0, 30])
def test_gptq_halves_a_layers_output_error_on_correlated_inputs(size):
    torch.manual_seed(0)
    weight, values = torch.randn(40, 300), torch.randn(2000, 60) @ torch.randn(60, 300) + torch.randn(2000, 300)
    weight[3], values[:, 7] = 0, 0
    (inputs := Inputs(300)).add(values[:1500])
    ways = gptq(weight, inputs, 4, size, torch.float32), quantize_weight(weight, 4, signed=True, group_size=size)
    ours, plain = ((values[1500:] @ (dequantize_weight(*way, 4) - weight).T).norm() for way in ways)
    assert ours < plain / 2


@pytest.fixture
def held_out(monkeypatch):
    """The windows that calibration did not learn from, once it has run."""
    windows, cut = [], calibration._windows

    def spy(*arguments):
        windows.extend((found := cut(*arguments))[calibration.HELD_OUT])
        return found

    monkeypatch.setattr(calibration, "WINDOW", 64)
    monkeypatch.setattr(calibration, "_windows", spy)
    return windows


@pytest.mark.parametrize("name", ["glm1", "glm2", "glm4", "baichuan"])
def test_calibration_on_a_models_own_code(tmp_path, model_folder, held_out, name):
    base, out = lay_out(name, tmp_path / "base"), tmp_path / f"gptq_{name}"
    (tmp_path / "校准.txt").write_bytes(TEXT.encode("utf-16"))
    options = ["--bits", 4, "--calibration", tmp_path / "校准.txt", "--trust-remote-code"]
    report = doctor_json("quantize", base, "--out", out, *options)
    plain = quantize(base, tmp_path / f"plain_{name}").out
    exact, better, worse = (logits(load(each), torch.stack(held_out)) for each in (model_folder(name), out, plain))
    assert report["kl"] == pytest.approx(divergence(exact, better), rel=1e-3)
    assert report["kl"] < divergence(exact, worse)
    assert snapshot(out).keys() == snapshot(plain).keys()


def test_calibration_adds_ordinary_tokens_that_the_model_has_rows_for(model_folder):
    tokenizer = load_tokenizer(model_folder("glm1"))
    marks = [id for side in marks_round_a_text(tokenizer) for id in side]
    windows = torch.stack(calibration._random_windows(tokenizer, 40, 512))
    assert windows.shape == (4, 512)
    assert set(windows.flatten().tolist()) == set(range(40)) - set(tokenizer.all_special_ids) | set(marks)
    assert marks and [int((windows == mark).sum()) for mark in marks] == [4] * len(marks)


@needs_quantizers
@pytest.mark.parametrize("kind", ["glm", "glm4_moe", "tied", "gpt2"])
def test_calibration_of_native_models(tmp_path, held_out, kind):
    model = native_model(kind, tmp_path / "base")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: id for id, word in enumerate(WORDS, 3)}, "the"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "base")
    (tmp_path / "text").write_text(TEXT)
    written = quantize(tmp_path / "base", tmp_path / "gptq", calibration=tmp_path / "text")
    plain, ids = quantize(tmp_path / "base", tmp_path / "plain").out, torch.stack(held_out)
    better, worse = (divergence(logits(model, ids), logits(Auto.from_pretrained(f), ids)) for f in (written.out, plain))
    assert written.kl == pytest.approx(better, rel=1e-2) and better < 0.8 * worse
