"""The estimate of how much each column is used, and what it does for the default int4."""

import itertools
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from glm_doctor.checkpoints import merge, quantize
from glm_doctor_quant.checkpoint.files.reader import read_model
from glm_doctor_quant.checkpoint.quantizing import usage
from glm_doctor_quant.checkpoint.quantizing.model import block_linears, quantize_checkpoint, usage_for
from glm_doctor_quant.common.families import family_of
from support.checkpoints import IDS, native_model, save_adapter
from support.models import snapshot


def estimate(model):
    return usage_for(model, 4, 32)


def measured(model):
    """What the real model's layers are fed on the sketch's tokens. At position 0, nothing is rotated."""
    found = {}

    def note(name, x):
        energy = x.flatten(0, -2).square().mean(0)
        found[f"{name}.weight"] = (energy / energy.median() + usage.FLOOR) ** usage.TRUST

    for name, layer in model.named_modules():
        if type(layer).__name__ in ("Linear", "Conv1D"):
            layer.register_forward_pre_hook(lambda _, args, name=name: note(name, args[0]))
    ids = torch.tensor([usage.sample_ids(model.get_input_embeddings().num_embeddings)])
    places = {} if model.config.model_type == "gpt2" else {"position_ids": torch.zeros_like(ids)}
    with torch.no_grad():
        model(input_ids=ids, attention_mask=torch.ones_like(ids), **places)
    return found


def with_uneven_vectors(model, folder):
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            parameter.data += (0.1 if name.endswith("bias") else 0.5) * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("kind", ["tied", "gpt2", "glm", "glm4", "qwen3"])
def test_the_sketch_follows_native_models(tmp_path, kind):
    model = with_uneven_vectors(native_model(kind, tmp_path), tmp_path)
    stored, right = read_model(tmp_path), measured(model)
    found = estimate(stored)
    assert found.keys() == set(block_linears(stored.weights))
    for name, columns in found.items():
        torch.testing.assert_close(columns, right[name], rtol=0.02, atol=0)


def test_chatglms_fused_layers_give_the_same(tmp_path):
    state = with_uneven_vectors(native_model("glm", tmp_path / "native"), tmp_path / "native").state_dict()
    family, fused, places = family_of({"model_type": "chatglm"}), {}, {}
    for (own, parts), index, kind in itertools.product(family.native_names.items(), "01", (".weight", ".bias")):
        names = [part.replace("*", index) + kind for part in parts]
        if names[0] in state:
            fused[own.replace("*", index) + kind] = torch.cat([state[name] for name in names])
            places[own.replace("*", index) + kind] = names[0]
    save_file(fused, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "chatglm", "num_attention_heads": 4}')
    found, right = estimate(read_model(tmp_path)), estimate(read_model(tmp_path / "native"))
    assert len(found) == 8
    torch.testing.assert_close(found, {name: right[places[name]] for name in found}, rtol=1e-3, atol=0)


def test_experts_share_what_they_read(tmp_path):
    native_model("glm4_moe", tmp_path)
    found = estimate(read_model(tmp_path))
    shared, expert = (f"model.layers.1.mlp.{part}" for part in ("shared_experts", "experts.2"))
    assert torch.equal(found[f"{expert}.up_proj.weight"], found[f"{shared}.gate_proj.weight"])
    assert f"{shared}.down_proj.weight" in found and f"{expert}.down_proj.weight" not in found


def test_what_the_sketch_cannot_follow_is_left_even(tmp_path):
    native_model("llama", tmp_path)
    model = read_model(tmp_path)
    assert estimate(replace(model, config=model.config | {"model_type": "gemma"})) == {}
    assert estimate(replace(model, config={"model_type": "chatglm", "position_encoding_2d": True})) == {}
    for heads in (None, 0, 5, "4", [4]):
        found = estimate(replace(model, config=model.config | {"num_attention_heads": heads}))
        assert {name.split(".")[-2] for name in found} == {f"{part}_proj" for part in (*"qkv", "gate", "up", "down")}
    for missing in model.weights:
        weights = {name: weight for name, weight in model.weights.items() if name != missing}
        for name, columns in estimate(replace(model, weights=weights)).items():
            assert columns.shape == weights[name].shape[1:] and columns.isfinite().all()


def test_a_few_loud_columns_are_protected(tmp_path):
    model = native_model("llama", tmp_path, hidden_size=128, intermediate_size=128, initializer_range=0.02)
    model.model.embed_tokens.weight.data[:, 3::32] *= 50
    model.save_pretrained(tmp_path)
    floats, exact = read_model(tmp_path), model(IDS).logits

    def error(given):
        weights = quantize_checkpoint(floats, 4, usage=given).weights
        model.load_state_dict({name: weight.whole() for name, weight in weights.items()})
        return (model(IDS).logits - exact).square().mean()

    assert error(None) < 0.7 * error({})


def test_the_bytes_do_not_depend_on_threads_or_kernels(tmp_path, monkeypatch):
    native_model("llama", tmp_path / "base", hidden_size=256, intermediate_size=2560, num_hidden_layers=1)
    threads = torch.get_num_threads()
    first = snapshot(quantize(tmp_path / "base", tmp_path / "first").out)
    monkeypatch.setenv("GLM_DOCTOR_KERNELS", "off")
    torch.set_num_threads(threads + 1)
    try:
        assert snapshot(quantize(tmp_path / "base", tmp_path / "second").out) == first
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("spread", [0.002, 0.02])
def test_a_small_change_survives_the_search_as_reported(tmp_path, spread):
    model = native_model("llama", tmp_path / "base", hidden_size=256, intermediate_size=256)
    tuned = save_adapter(model, tmp_path / "adapter", spread, target_modules=["up_proj", "down_proj"])
    written = merge(tmp_path / "base", tmp_path / "adapter", tmp_path / "merged", bits=4)
    folders = tmp_path / "base", quantize(tmp_path / "base", tmp_path / "plain").out, written.out
    floats, before, after = (read_model(folder).weights for folder in folders)
    exact = tuned.merge_and_unload().state_dict()
    change = torch.cat([(exact[name] - floats[name].whole()).flatten() for name in floats])
    moved = torch.cat([(after[name].whole() - before[name].whole()).flatten() for name in floats])
    share = float(change.dot(moved) / change.dot(change))
    assert all(after[name].bits == 4 for name in block_linears(after))
    assert share == pytest.approx(1, abs=0.07) and written.survived == pytest.approx(min(share, 1), abs=0.005)
