"""int4 in groups, from the command to a loaded, trained and merged model."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from glm_doctor.checkpoints import quantize
from glm_doctor_quant import QuantizedLinear, dequantize_weight, quantize_model, quantize_weight
from support import journeys
from support.checkpoints import edit_json, save_adapter
from support.models import lay_out, reference_logits
from support.using import assert_close, doctor, doctor_json, found, load, logits, prompt


@pytest.fixture(scope="module")
def grouped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("groups")
    return quantize(lay_out("glm2", folder / "floats"), folder / "in_groups").out


def config_of(folder):
    return json.loads((folder / "config.json").read_bytes())


def packed_layers(model):
    return [module for module in model.modules() if getattr(module, "is_packed_linear", False)]


def test_the_default_is_groups_of_32_with_a_format_of_its_own(grouped):
    config, model = config_of(grouped), load(grouped)
    assert [config[f"quantization_{key}"] for key in ("bit", "group_size", "format")] == [4, 32, 2]
    assert {layer.group_size for layer in packed_layers(model)} == {32}
    expected = reference_logits(load_file(grouped / "model.safetensors"), prompt(grouped)[0], 4)
    assert_close(logits(model, prompt(grouped))[0], expected)
    assert "error" not in found(grouped).values()


@pytest.mark.parametrize(
    "journey",
    [journeys.generate, journeys.load_with_device_map, journeys.lora_with_checkpointing, journeys.merge, journeys.save],
)
def test_a_users_steps(grouped, journey):
    journey(grouped)


def test_what_it_saves_has_its_code(grouped):
    journeys.save_alone(grouped)


def test_its_own_method_keeps_chatglms_format(model_folder):
    model = load(model_folder("glm2")).quantize(4)
    assert {layer.weight_scale.dim() for layer in packed_layers(model)} == {1}
    assert not hasattr(model.config, "quantization_group_size")


@pytest.mark.parametrize(("options", "size"), [((), 32), (("--bits", 8), 32), (("--bits", 4, "--group-size", 16), 16)])
def test_a_merge_leaves_the_other_layers_weights_as_they_are(grouped, tmp_path, options, size):
    adapted = save_adapter(load(grouped), tmp_path / "adapter", 0.2, target_modules=["query_key_value"])
    out = tmp_path / f"merged_groups_{len(options)}"
    assert doctor_json("merge", grouped, tmp_path / "adapter", "--out", out, *options)["group_size"] == size
    merged = load(out)
    for new, old in zip(merged.transformer.layers, load(grouped).transformer.layers):
        assert torch.equal(new.dense_4h_to_h.dequantize(), old.dense_4h_to_h.dequantize())
    if not options:
        assert_close(logits(merged, prompt(grouped)), logits(adapted, prompt(grouped)))


@pytest.mark.parametrize("size", [-2, 7])
def test_a_bad_group_size_is_refused(model_folder, tmp_path, size):
    result = doctor("quantize", model_folder("glm2"), "--out", tmp_path / "out", "--bits", 4, "--group-size", size)
    assert result.exit_code == 2 and "an even number" in result.output and not (tmp_path / "out").exists()


def test_a_later_format_is_refused(tmp_path):
    edit_json(lay_out("glm2-int4", tmp_path / "model") / "config.json", quantization_format=3)
    assert "upgrade glm-doctor" in doctor("convert", tmp_path / "model", "--out", tmp_path / "out").output


def test_a_width_that_the_size_does_not_divide_gets_smaller_groups():
    model = quantize_model(nn.Sequential(nn.Linear(96, 40), nn.Linear(40, 8)), group_size=32)
    assert [layer.group_size for layer in model] == [32, 8]
    copy = QuantizedLinear(40, 8, group_size=32)
    copy.load_state_dict(model[1].state_dict())
    assert torch.equal(copy.dequantize(), model[1].dequantize())


def test_two_kinds_of_scale_are_not_mixed_in_one_model():
    model = quantize_model(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 8)), group_size=32, skip=["1"])
    with pytest.raises(ValueError, match="group_size=32"):
        quantize_model(model)


@pytest.mark.parametrize("magnitude", [1e-4, 0.02, 30])
def test_a_cast_of_the_model_changes_no_weight(magnitude):
    torch.manual_seed(0)
    packed, scales = quantize_weight(torch.randn(16, 128) * magnitude, 4, group_size=32)
    for dtype in (torch.float16, torch.bfloat16):
        assert torch.equal(dequantize_weight(packed, scales.to(dtype).float(), 4), dequantize_weight(packed, scales, 4))
