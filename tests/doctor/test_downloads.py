"""Folders as they are published today: quantized by other tools, or saved by transformers 5."""

import json

import gguf
import numpy
import pytest
import tokenizers
import transformers

from glm_doctor.diagnose import diagnose
from glm_doctor.facts import Facts
from glm_doctor.report.fit_table import fit_lines, fits
from support.checkpoints import IDS, edit_json, native_model
from support.hollow import hollow_flash, write_hollow
from support.machines import GIB, card, machine
from support.targets import probe_target
from support.using import assert_close, doctor, doctor_json, found, installed, logits

QUANTIZED, SAVED_BY_5 = "quantized-by-another-tool", "saved-by-transformers-5"
# For each method: its settings, and what it stores for a layer of 4096 x 4096.
FORMS = {
    "fp8": (
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        {"weight": ("float8_e4m3fn", (4096, 4096)), "weight_scale_inv": ("float32", (32, 32))},
    ),
    "gptq": (
        {"quant_method": "gptq", "bits": 4, "group_size": 128},
        {"qweight": ("int32", (512, 4096)), "scales": ("float16", (32, 4096)), "g_idx": ("int32", (4096,))},
    ),
    "awq": (
        {"quant_method": "awq", "bits": 4},
        {"qweight": ("int32", (4096, 512)), "scales": ("float16", (32, 4096)), "qzeros": ("int32", (32, 512))},
    ),
    "compressed-tensors": (
        {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": {"num_bits": 4}}}},
        {"weight_packed": ("int32", (4096, 512)), "weight_scale": ("bfloat16", (4096, 128))},
    ),
    "bitsandbytes": (
        {"load_in_4bit": True},
        {"weight": ("uint8", (4096 * 2048, 1)), "weight.absmax": ("float32", (4096 * 64,))},
    ),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, {"weight": ("uint8", (4096, 2048))}),
}


def download(folder, method):
    settings, parts = FORMS[method]
    tensors = {f"model.layers.{n}.self_attn.o_proj.{name}": part for n in range(900) for name, part in parts.items()}
    write_hollow(folder / "model.safetensors", tensors | {"model.embed_tokens.weight": ("bfloat16", (1000, 4096))})
    config = {"model_type": "glm4", "hidden_size": 4096, "num_hidden_layers": 900, "num_key_value_heads": 1}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return probe_target(str(folder))


def report_on(target, packages=(), **options):
    environment = machine({"transformers": "5.27.1", **dict(packages)}, **options)
    report = diagnose(Facts(environment, (target,)), "en")
    return report, next(finding for finding in report.findings if finding.id == QUANTIZED)


@pytest.mark.parametrize("method", FORMS)
def test_the_true_size_and_no_advice_that_would_be_refused(tmp_path, method):
    report, finding = report_on(download(tmp_path, method), nvidia=card(), available=2 * GIB)
    [fit] = fits(report)
    stored = (tmp_path / "model.safetensors").stat().st_size
    assert stored < fit.as_stored.inference < stored + 1.2 * GIB
    assert [need.precision for need in fit.needs[1:]] == (["int4"] if method == "fp8" else [])
    assert finding.evidence[0].endswith(f"{8 if method == 'fp8' else 4}-bit), {stored / GIB:.1f} GiB as stored")
    words = " ".join([*(finding.remedy for finding in report.findings), *fit_lines(fit, "en")])
    assert "host-ram-exhausted" in [finding.id for finding in report.findings]
    assert ("glm-doctor merge" in words) == (method != "modelopt")
    assert ("glm-doctor quantize" in words) == (method == "fp8")


@pytest.mark.parametrize(
    ("method", "packages", "install"),
    [
        ("gptq", {}, "optimum gptqmodel"),
        ("gptq", {"optimum": "1.24", "auto-gptq": "0.7.1"}, "gptqmodel"),
        ("gptq", {"optimum": "1.24", "auto-gptq": "0.7.1", "transformers": "4.57.6"}, None),
        ("awq", {"transformers": "4.57.6"}, "autoawq"),
        ("awq", {"autoawq": "0.2.9"}, "gptqmodel"),
        ("compressed-tensors", {}, "compressed-tensors"),
        ("compressed-tensors", {"compressed-tensors": "0.12"}, None),
        ("bitsandbytes", {"bitsandbytes": None}, "bitsandbytes"),
        ("modelopt", {}, None),
    ],
)
def test_the_library_that_it_needs(tmp_path, method, packages, install):
    _, finding = report_on(download(tmp_path, method), packages)
    assert finding.severity == ("warning" if install else "info")
    assert (f"`pip install {install}`" in finding.remedy) == bool(install)


@pytest.mark.parametrize(("nvidia", "bits"), [(card((8, 9)), 8), (card((8, 6)), 16), (None, 16)])
def test_fp8_takes_twice_the_memory_on_an_older_card(tmp_path, nvidia, bits):
    report, finding = report_on(download(tmp_path, "fp8"), nvidia=nvidia)
    assert (fits(report)[0].as_stored.bits, finding.severity) == (bits, "info" if bits == 8 else "warning")


@pytest.mark.parametrize(
    ("file", "settings", "name"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, "NVIDIA ModelOpt (4-bit)"),
        ("quantize_config.json", {"bits": 3}, "GPTQ (3-bit)"),
        ("config.json", {"model_type": "glm4", "quantization": {"group_size": 64, "bits": 6}}, "MLX (6-bit)"),
        ("config.json", {"model_type": "glm4", "quantization_config": {"quant_method": "new"}}, "new"),
    ],
)
def test_other_ways_to_say_it(tmp_path, file, settings, name):
    (tmp_path / "config.json").write_text('{"model_type": "glm4"}')
    assert QUANTIZED not in found(tmp_path)
    (tmp_path / file).write_text(json.dumps(settings))
    assert report_on(probe_target(str(tmp_path)))[1].evidence[0] == name


def test_experts_stay_in_floats_under_bitsandbytes(tmp_path):
    report = diagnose(Facts(machine({"transformers": "5.27.1"}), (probe_target(str(hollow_flash(tmp_path))),)), "en")
    [finding] = (finding for finding in report.findings if finding.id == "moe-experts-not-adapted")
    assert finding.evidence == ("under bitsandbytes the experts stay in bf16, and take 51.8 GiB",)


def as_5_saves_it(folder, rope):
    config = json.loads((folder / "config.json").read_bytes())
    kept = {name: value for name, value in config.items() if not name.startswith(("rope_", "partial_rotary"))}
    (folder / "config.json").write_text(json.dumps(kept | {"rope_parameters": rope}, indent=2))


@pytest.mark.skipif(installed("transformers", "<4.45"), reason="it has no yarn")
@pytest.mark.parametrize("kind", ["llama", "glm4_moe"])
@pytest.mark.parametrize("scaling", [None, {"rope_type": "yarn", "factor": 4.0}])
def test_rope_settings_come_to_mean_the_same_on_4_and_5(tmp_path, kind, scaling):
    expected = logits(native_model(kind, tmp_path, rope_theta=50.0, rope_scaling=scaling and dict(scaling)), IDS)
    partial = {"partial_rotary_factor": 0.5} if kind == "glm4_moe" else {}
    as_5_saves_it(tmp_path, {"rope_type": "default", "rope_theta": 50.0, **partial, **(scaling or {})})
    gap = (logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), IDS) - expected).abs().max()
    assert (gap > 1e-3, found(tmp_path)[SAVED_BY_5]) == (
        (True, "error") if installed("transformers", "<5") else (False, "info")
    )
    doctor("fix", tmp_path, "--apply")
    assert_close(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), IDS), expected, 1e-5)
    assert json.loads((tmp_path / "config.json").read_bytes())["rope_theta"] == 50
    assert SAVED_BY_5 not in found(tmp_path)


def test_rope_settings_that_are_the_defaults(tmp_path):
    native_model("llama", tmp_path)
    as_5_saves_it(tmp_path, {"rope_type": "default", "rope_theta": 10000.0})
    assert SAVED_BY_5 not in found(tmp_path)


def test_the_sections_of_a_vision_model(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [8, 12, 12]}
    parts = {"vision_config": {"rope_parameters": {"rope_type": "axial"}}, "text_config": {"rope_parameters": rope}}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "glm4v", **parts}))
    doctor("fix", tmp_path, "--apply")
    config = json.loads((tmp_path / "config.json").read_bytes())
    assert config["text_config"]["rope_scaling"]["mrope_section"] == [8, 12, 12]
    assert config["vision_config"] == parts["vision_config"]


def test_layers_with_settings_that_we_cannot_spell_are_only_reported(tmp_path):
    rope = {"full_attention": {"rope_theta": 5.0}, "sliding_attention": {"rope_theta": 7.0}}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "olmo3", "rope_parameters": rope}))
    findings = doctor_json("check", tmp_path)["findings"]
    assert [finding["repair"] for finding in findings if finding["id"] == SAVED_BY_5] == [None]


def test_the_tokenizer_comes_to_load_on_4_and_5(tmp_path):
    native_model("llama", tmp_path)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "box": 1, "<|user|>": 2}, "?"))
    words.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text("{}")
    edit_json(
        tmp_path / "tokenizer_config.json", tokenizer_class="TokenizersBackend", extra_special_tokens=["<|user|>"]
    )
    if installed("transformers", "<5"):
        with pytest.raises(ValueError) as raised:
            transformers.AutoTokenizer.from_pretrained(tmp_path)
        assert doctor_json("explain", "-", input=f"ValueError: {raised.value}")["findings"][0]["id"] == SAVED_BY_5
    doctor("fix", tmp_path, "--apply")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert (tokenizer.encode("<|user|>box"), tokenizer.all_special_tokens) == ([2, 1], ["<|user|>"])


@pytest.mark.parametrize(
    ("module", "release", "is_found"),
    [("experts.base_layer", "4.57.6", True), ("experts", "5.27.1", False), ("experts.0.up_proj", "4.57.6", False)],
)
def test_an_adapter_on_stacked_experts(tmp_path, module, release, is_found):
    names = (f"base_model.model.model.layers.1.mlp.{module}.lora_{side}.weight" for side in "AB")
    write_hollow(tmp_path / "adapter_model.safetensors", dict.fromkeys(names, ("float32", (8, 8))))
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 8}')
    report = diagnose(Facts(machine({"transformers": release}), (probe_target(str(tmp_path)),)), "en")
    assert ("expert-adapter-needs-transformers-5" in [finding.id for finding in report.errors]) == is_found


def write_gguf(path, **splitting):
    """With the makers' own package."""
    writer = gguf.GGUFWriter(path, "glm4moe", **splitting)
    writer.add_token_list(["a", "词元", "<|user|>"])
    writer.add_token_scores([0.0, 1.0, 2.0])
    writer.add_tensor("output_norm.weight", numpy.ones(256, "float32"))
    for layer in range(3):
        codes = gguf.quantize(numpy.ones((256, 256), "float32"), gguf.GGMLQuantizationType.Q4_0)
        writer.add_tensor(f"blk.{layer}.attn_q.weight", codes, raw_dtype=gguf.GGMLQuantizationType.Q4_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("splitting", [{}, {"split_max_tensors": 2}])
def test_gguf(tmp_path, splitting):
    write_gguf(tmp_path / "模型.gguf", **splitting)
    (tmp_path / "config.json").write_text('{"model_type": "glm4_moe"}')
    for path in (tmp_path, max(tmp_path.glob("*.gguf"))):
        report = doctor_json("check", path)
        [target] = report["facts"]["targets"]
        [finding] = (finding for finding in report["findings"] if finding["target"])
        assert (target["model_type"], target["weights"]["tensors"]) == ("glm4moe", 4)
        assert target["weights"]["bytes_by_dtype"] == {"Q4_0": 3 * 256 * 8 * 18, "F32": 1024}
        assert (finding["evidence"], "llama.cpp, Ollama" in finding["remedy"]) == (
            ["GGUF (Q4_0), 0.1 MiB as stored"],
            True,
        )
    assert doctor("fix", path, "--apply").exit_code == 0
    assert not (tmp_path / ".glm-doctor").exists()


@pytest.mark.parametrize("kept", [0, 3, 30, 150, 5000, -2000])
def test_a_gguf_file_that_is_cut_off(tmp_path, kept):
    path = write_gguf(tmp_path / "model.gguf")
    path.write_bytes(path.read_bytes()[:kept])
    assert found(path)["weights-file-corrupt"] == "error"


def test_a_gguf_model_that_lacks_a_part(tmp_path):
    write_gguf(tmp_path / "model.gguf", split_max_tensors=2)
    (tmp_path / "model-00002-of-00002.gguf").unlink()
    [error] = (finding for finding in doctor_json("check", tmp_path)["findings"] if finding["severity"] == "error")
    assert "model-00002-of-00002.gguf" in error["evidence"][0]
