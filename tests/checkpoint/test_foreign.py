"""Models that other tools quantized give the numbers that they stand for, or are refused by name."""

import json
import shutil
from functools import partial

import pytest
import torch
import transformers

from glm_doctor.checkpoints import convert, merge, quantize
from glm_doctor_quant.checkpoint.files.foreign import numbers
from glm_doctor_quant.checkpoint.files.reader import read_model
from glm_doctor_quant.common.text import DoctorError
from support.checkpoints import IDS, edit_json, native_model, save_adapter
from support.convertible import remote_model
from support.foreign import awq, compressed, config_of, fp8, gptq, quantize_with, save_state, state_of
from support.models import lay_out
from support.using import assert_close, bitsandbytes_runs_on_cpu, doctor_json, installed, load, logits

FORMS = {
    "fp8 in blocks": fp8(),
    "fp8 by tensor": fp8("tensor", scale="weight_scale"),
    "fbgemm": fp8("row", "fbgemm_fp8", "weight_scale"),
    "gptq": gptq(),
    "gptq by row": gptq(8, -1),
    "gptq short group": gptq(size=64),
    "gptq 2": gptq(2, sym=False),
    "gptq 3": gptq(3, sym=False, desc_act=True),
    "gptq desc_act": gptq(desc_act=True),
    "gptq v2": gptq(8, sym=False, checkpoint_format="gptq_v2"),
    "awq": awq(),
    "awq gemv": awq("gemv"),
    "compressed": compressed(),
    "compressed zero points": compressed(symmetric=False),
    "compressed g_idx": compressed(8, symmetric=False, actorder="group"),
}
EXACTLY_OURS = ("gptq", "gptq by row", "compressed")
DOWN = "model.layers.0.mlp.down_proj"
needs_bitsandbytes = pytest.mark.skipif(not bitsandbytes_runs_on_cpu(), reason="this bitsandbytes needs a GPU")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    native_model("llama", folder, hidden_size=64, intermediate_size=96, head_dim=16)
    return folder


@pytest.fixture
def base(original, tmp_path):
    return shutil.copytree(original, tmp_path / "base")


def plain(folder, state=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(str(folder)).float()
    if state:
        model.load_state_dict(state)
    return model


def assert_reads(folder, floats, tolerance=1e-7):
    """In tiles that start and stop inside blocks and words."""
    for keep_codes in (False, True):
        model = read_model(folder, keep_codes)
        assert model.weights.keys() == floats.keys() and "quantization_config" not in model.config
        for name, weight in model.weights.items():
            values = torch.cat([weight.read(rows) for rows in weight.tiles(13 * 64)])
            assert_close(values.float(), floats[name].float(), tolerance)
    return model


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_its_floats(base, form, monkeypatch):
    monkeypatch.setattr(numbers, "STRIP_BYTES", 300)
    model = assert_reads(base, quantize_with(base, FORMS[form]))
    assert bool(model.weights[f"{DOWN}.weight"].bits) == (form in EXACTLY_OURS)


@pytest.mark.parametrize("dtype", numbers.FLOAT8)
def test_small_floats_are_torchs(dtype):
    if not hasattr(torch, dtype):
        pytest.skip(f"this torch has no {dtype}")
    theirs = torch.arange(256).to(torch.uint8).view(getattr(torch, dtype)).float()
    assert torch.equal(numbers.FLOAT8[dtype].nan_to_num(7), theirs.nan_to_num(7, 7, 7))


def test_a_zero_point_of_zero_borrows_from_its_neighbour_as_in_gptqmodel(base):
    def second_format(state):
        state[f"{DOWN}.qzeros"] &= ~0xF0F
        return state

    quantize_with(base, gptq(sym=False, checkpoint_format="gptq_v2"), second_format)
    floats = {name: weight.whole() for name, weight in read_model(base).weights.items()}
    save_state(base, {name: part - 0x11111111 if "qzeros" in name else part for name, part in state_of(base).items()})
    edit_json(base / "config.json", quantization_config=gptq(sym=False)[0])
    assert_reads(base, floats)


def test_old_autogptq_has_files_of_its_own_and_a_bias_for_every_layer(base):
    def with_biases(state):
        scales = {name: part for name, part in state.items() if name.endswith("scales")}
        return state | {name.replace("scales", "bias"): 0 * part[0] for name, part in scales.items()}

    floats = quantize_with(base, gptq(desc_act=True), with_biases)
    (base / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32, "desc_act": True}))
    (base / "model.safetensors").rename(base / "gptq_model-4bit-32g.safetensors")
    edit_json(base / "config.json", quantization_config=None)
    assert "quantize_config.json" not in assert_reads(base, floats).files


def four_bits(weight, **options):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    data, state = quantize_4bit(weight, **options)
    parts = {f"weight.{name}": part for name, part in state.as_dict(packed=True).items()}
    return parts | {"weight": data}, dequantize_4bit(data, state)


def eight_bits(weight):
    from bitsandbytes.functional import int8_vectorwise_dequant, int8_vectorwise_quant

    codes, largest, _ = int8_vectorwise_quant(weight.half())
    parts = {"weight": codes, "SCB": largest, "weight_format": torch.tensor(0, dtype=torch.uint8)}
    return parts, int8_vectorwise_dequant(codes, largest)


@needs_bitsandbytes
@pytest.mark.parametrize(
    "packer",
    [
        partial(four_bits, quant_type="nf4", compress_statistics=True),
        partial(four_bits, quant_type="fp4", blocksize=128),
        partial(four_bits, quant_type="nf4", quant_storage=torch.bfloat16),
        eight_bits,
    ],
)
def test_bitsandbytes(base, packer):
    assert_reads(base, quantize_with(base, ({"quant_method": "bitsandbytes"}, packer)), 1e-6)


@needs_bitsandbytes
def test_baichuan2s_published_four_bits(tmp_path):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    folder = lay_out("baichuan", tmp_path / "base")
    floats, stored = state_of(folder), state_of(folder)
    for name in [name for name, weight in floats.items() if "layers" in name and weight.dim() == 2]:
        stored[f"{name}.data"], state = quantize_4bit(
            stored.pop(name).float(), quant_type="nf4", compress_statistics=True
        )
        nested = [state.offset, [state.state2.absmax, state.state2.code, 256, False, torch.float32, None, None]]
        stored[f"{name}.quant_state"] = [state.absmax, state.shape, state.dtype, 64, nested, "nf4", state.code]
        floats[name] = dequantize_4bit(stored[f"{name}.data"], state)
    torch.save(stored, folder / "pytorch_model.bin")
    edit_json(folder / "config.json", hidden_size=32, quantization_config={"load_in_4bit": True})
    assert_reads(folder, floats, 1e-6)
    quantize(folder, tmp_path / "int8", bits=8)
    assert logits(load(tmp_path / "int8"), IDS).isfinite().all()


@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "MXFP4"])
def test_what_compressed_tensors_itself_writes(tmp_path, preset):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    folder = tmp_path / "base"
    model = native_model("llama", folder, hidden_size=128, intermediate_size=256, num_hidden_layers=1, head_dim=32)
    names = [*model.state_dict()]
    apply_quantization_config(model, QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"]))
    for layer in (module for module in model.modules() if hasattr(module, "weight_scale")):
        for name, tensor in layer.named_parameters():
            if name.startswith("input") or name.endswith("global_scale"):
                tensor.data.fill_(64)
        sizes = 0.3 + 0.2 * torch.rand(layer.weight_scale.shape)
        whole = getattr(layer, "weight_global_scale", None)
        scales, zeros = calculate_qparams(-0.7 * sizes, sizes, layer.quantization_scheme.weights, whole)
        layer.weight_scale.data = scales
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.data = zeros
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_state(folder, model.state_dict())
    compressor.update_config(folder)
    compressor.decompress_model(model)
    # It decodes 4-bit floats in bf16.
    assert_reads(folder, {name: model.state_dict()[name] for name in names}, 4e-3 if "FP4" in preset else 1e-6)


@pytest.mark.skipif(not installed("transformers", ">=5"), reason="only transformers 5 decodes FP8 without a GPU")
def test_fp8_is_as_transformers_loads_it(tmp_path):
    folder = tmp_path / "base"
    native_model("glm4_moe", folder, n_group=1, topk_group=1)
    quantize_with(folder, fp8((8, 16)))
    ours = {name: weight.whole() for name, weight in read_model(folder).weights.items()}
    theirs = logits(plain(folder), IDS)
    save_state(folder, ours)
    config = {name: value for name, value in config_of(folder).items() if name != "quantization_config"}
    (folder / "config.json").write_text(json.dumps(config))
    assert_close(logits(plain(folder), IDS), theirs, 1e-5)


@pytest.mark.parametrize("form", ["fp8 in blocks", "gptq", "awq"])
def test_merge_gives_a_float_model_with_the_fine_tune(original, base, tmp_path, form):
    floats = quantize_with(base, FORMS[form])
    (base / "recipe.yaml").write_text("GPTQModifier: {}")
    tuned = save_adapter(plain(original, floats), tmp_path / "adapter")
    written = merge(base, tmp_path / "adapter", tmp_path / "out")
    assert_close(logits(plain(tmp_path / "out"), IDS), logits(tuned, IDS), 1e-4)
    assert not written.bits and not (tmp_path / "out/recipe.yaml").exists()
    notes = " ".join(note.en for note in written.notes)
    assert "14 layers were decoded" in notes and ("Warning" in notes) == (form == "awq")


def test_an_adapter_that_was_trained_on_the_awq_model_gets_no_warning(original, base, tmp_path):
    quantize_with(base, awq())
    save_adapter(plain(original), tmp_path / "adapter")
    edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path=str(base))
    assert not any("Warning" in note.en for note in merge(base, tmp_path / "adapter", tmp_path / "out").notes)


def test_codes_that_are_ours_are_not_rounded_again(original, base, tmp_path):
    floats = quantize_with(base, FORMS["gptq"])
    save_adapter(plain(original, floats), tmp_path / "adapter")
    quantize(base, tmp_path / "quantized")
    merge(base, tmp_path / "adapter", tmp_path / "merged", bits=4)
    convert(base, tmp_path / "compressed", to="compressed-tensors")
    for out in ("quantized", "merged", "compressed"):
        weight = read_model(tmp_path / out).weights[f"{DOWN}.weight"]
        assert weight.bits == 4 and torch.equal(weight.whole(), floats[f"{DOWN}.weight"])


def test_quantize_takes_fp8(base, tmp_path):
    floats = quantize_with(base, fp8())
    quantize(base, tmp_path / "out", bits=8)
    weight = read_model(tmp_path / "out").weights[f"{DOWN}.weight"]
    assert weight.bits == 8
    assert_close(weight.whole(), floats[f"{DOWN}.weight"], 3e-3)


def test_convert_to_native(tmp_path):
    remote_model(tmp_path / "base", ffn_hidden_size=24)
    floats = quantize_with(tmp_path / "base", gptq(size=8))
    convert(tmp_path / "base", tmp_path / "out")
    assert "quantization_config" not in config_of(tmp_path / "out")
    fused = floats["transformer.encoder.layers.1.self_attention.query_key_value.weight"]
    assert torch.equal(state_of(tmp_path / "out")["model.layers.1.self_attn.k_proj.weight"], fused[32:48])


def test_gpt2s_layers_lie_the_other_way_round(tmp_path):
    native_model("gpt2", tmp_path)
    state, name = state_of(tmp_path), "h.0.mlp.c_fc.weight"
    settings, packer = gptq()
    parts, floats = packer(state.pop(name).T)
    save_state(tmp_path, state | {name.replace("weight", part): value for part, value in parts.items()})
    edit_json(tmp_path / "config.json", quantization_config=settings)
    assert torch.equal(read_model(tmp_path).weights[name].whole(), floats.T)


def differences(model, original):
    report = doctor_json("verify", model, "--against", original)
    ids = (finding["id"] for finding in report["findings"])
    return {id.removesuffix("-from-original") for id in ids if "differ" in id}


@pytest.mark.parametrize("form", ["fp8 in blocks", "gptq 3"])
def test_verify_passes_a_right_copy_and_names_a_wrong_scale(original, base, tmp_path, form):
    wrong = shutil.copytree(base, tmp_path / "wrong")
    quantize_with(base, FORMS[form])
    assert not differences(base, original) and not differences(base, base)
    scale = f"{DOWN}.scales" if "gptq" in form else f"{DOWN}.weight_scale_inv"
    quantize_with(wrong, FORMS[form], lambda state: state | {scale: state[scale] * 2})
    assert "weights-differ" in differences(wrong, original)


def test_verify_knows_that_awq_moves_scales_between_layers(original, base):
    state, factors = state_of(base), torch.linspace(0.4, 1.1, 64)
    state["model.layers.0.post_attention_layernorm.weight"] /= factors
    for layer in ("gate_proj", "up_proj"):
        state[f"model.layers.0.mlp.{layer}.weight"] *= factors
    save_state(base, state)
    quantize_with(base, awq())
    assert not differences(base, original)
    state = state_of(base)
    save_state(base, state | {f"{DOWN}.scales": state[f"{DOWN}.scales"] * 4})
    assert differences(base, original) == {"outputs-differ"}


def without(part):
    return lambda state: {name: value for name, value in state.items() if name != f"{DOWN}.{part}"}


def changed(part, change):
    return lambda state: state | {f"{DOWN}.{part}": change(state.get(f"{DOWN}.{part}"))}


@pytest.mark.parametrize(
    ("form", "settings", "change", "cause"),
    [
        ("gptq", {"quant_method": "hqq"}, None, "by hqq, and glm-doctor decodes only"),
        ("gptq", {"checkpoint_format": "marlin"}, None, "checkpoint_format='marlin'"),
        ("gptq", {"rotation": "hadamard"}, None, "rotation"),
        ("gptq", {"bits": 8}, None, r"qzeros \(int32"),
        ("gptq", {"group_size": 16}, None, r"scales \(float16"),
        ("gptq", {}, changed("g_idx", lambda groups: groups + 1), "g_idx"),
        ("gptq", {}, changed("lora_A.weight", lambda _: torch.ones(2, 2).char()), "lora_A"),
        ("gptq desc_act", {}, without("g_idx"), "g_idx is missing"),
        ("awq", {"version": "gemv_fast"}, None, "gemv_fast"),
        ("awq", {}, changed("act.scales", lambda _: torch.ones(8)), "act.scales"),
        ("fp8 in blocks", {}, without("weight_scale_inv"), "weight_scale_inv is missing"),
        ("fp8 in blocks", {"weight_block_size": [128, 128]}, None, "does not fit"),
        ("fp8 in blocks", {}, changed("weight_scale_2", lambda _: torch.ones(1)), "weight_scale_2"),
        ("fp8 in blocks", {"quant_method": "gptq"}, None, "cannot decode its model.layers"),
        ("compressed", {"transform_config": {"config_groups": {"R1": {}}}}, None, "transform_config"),
        ("compressed", {"sparsity_config": {"format": "sparse-24-bitmask"}}, None, "sparsity_config"),
        ("compressed", {"format": "lut-b"}, None, "lut-b"),
        ("compressed", {"config_groups": 3}, None, "does not fit"),
        ("compressed", {}, changed("weight_scale", lambda scales: scales[:, :2]), r"weight_scale \(float16"),
        ("compressed zero points", {}, without("weight_zero_point"), "weight_zero_point is missing"),
    ],
)
def test_what_is_not_understood_is_refused(base, tmp_path, form, settings, change, cause):
    quantize_with(base, (FORMS[form][0] | settings, FORMS[form][1]), change)
    with pytest.raises(DoctorError, match=cause):
        quantize(base, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_fp8_without_its_settings_is_refused(base):
    quantize_with(base, (None, fp8()[1]))
    with pytest.raises(DoctorError, match="no quantization_config"):
        read_model(base)
