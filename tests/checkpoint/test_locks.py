"""A transformers that would load our output wrongly cannot load it at all."""

import json
from importlib.util import find_spec

import pytest
import torch
import transformers

from glm_doctor.checkpoints import convert, merge, quantize
from support.checkpoints import IDS, edit_json, native_model, save_adapter
from support.convertible import remote_model
from support.models import snapshot
from support.using import assert_close, doctor, doctor_json, found, installed, logits, run_python

Auto = transformers.AutoModelForCausalLM
HAS_QUANTIZERS = bool(find_spec("transformers.quantizers"))
needs_quantizers = pytest.mark.skipif(not HAS_QUANTIZERS, reason="transformers is too old")
MARK = " (import glm_doctor_quant before loading this model)"
EXPOSED = "quantized-codes-load-as-weights"


def int8(kind, root, **settings):
    """BLOOM's config names no activation."""
    if kind == "bloom":
        config = transformers.BloomConfig(vocab_size=64, hidden_size=32, n_layer=2, n_head=2, **settings)
        (model := Auto.from_config(config).eval()).save_pretrained(root / kind)
    else:
        model = native_model(kind, root / kind, **settings)
    return model, quantize(root / kind, root / f"{kind}-int8", bits=8).out


def as_format_1(folder):
    config = json.loads((folder / "config.json").read_bytes())
    del config["id2label"]
    config["quantization_config"]["format"] = 1
    if "hidden_act" in config:
        config["hidden_act"] += MARK
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def assert_locked(*folders):
    run_python(
        """
        import json, pathlib, pytest, transformers as tf
        for folder in sys.argv[1:]:
            own = json.loads(pathlib.Path(folder, "config.json").read_bytes())["architectures"][0]
            for name in (own, "AutoModel", "AutoModelForCausalLM", "AutoModelForSequenceClassification"):
                for options in ({}, {"ignore_mismatched_sizes": True, "num_labels": 3}):
                    with pytest.raises(ValueError, match="import glm_doctor_quant"):
                        getattr(tf, name).from_pretrained(folder, **options)
        """,
        *folders,
    )


def test_no_class_loads_codes_as_weights_nor_what_is_saved_or_merged_from_them(tmp_path):
    folders = []
    for kind in ("bloom", "llama"):
        model, out = int8(kind, tmp_path)
        folders.append(out)
        if not HAS_QUANTIZERS:
            with pytest.raises(ValueError, match=r"transformers 4\.38"):
                Auto.from_pretrained(out)
            continue
        assert_close(logits(loaded := Auto.from_pretrained(out), IDS), logits(model, IDS), 0.05)
        assert loaded.config.id2label == model.config.id2label
        loaded.save_pretrained(tmp_path / f"{kind}-saved")
        Auto.from_pretrained(
            as_format_1(quantize(tmp_path / kind, tmp_path / f"{kind}-1", bits=8).out)
        ).save_pretrained(tmp_path / f"{kind}-1-saved")
        folders += [tmp_path / f"{kind}-saved", tmp_path / f"{kind}-1-saved"]
    save_adapter(model, tmp_path / "adapter")
    assert_locked(*folders, merge(out, tmp_path / "adapter", tmp_path / "merged").out)


@needs_quantizers
def test_labels_survive_and_the_config_can_be_read_first(tmp_path):
    _, out = int8("llama", tmp_path, id2label={0: "no", 1: "yes", 2: "是"})
    run_python(
        """
        import glm_doctor_quant, transformers as tf
        config = tf.AutoConfig.from_pretrained(sys.argv[1])
        assert config.id2label == tf.LlamaConfig.from_json_file(sys.argv[1] + "/config.json").id2label
        assert config.id2label == {0: "no", 1: "yes", 2: "\\u662f"}
        assert tf.AutoModelForCausalLM.from_pretrained(sys.argv[1], config=config).model.layers[0].mlp.up_proj.bits == 8
        assert not any("glm" in name for name in tf.activations.ACT2FN)
        """,
        out,
    )


@needs_quantizers
@pytest.mark.parametrize("kind", ["bloom", "llama"])
def test_format_1_loads_the_same_and_is_locked_by_fix_if_it_is_exposed(tmp_path, kind):
    _, out = int8(kind, tmp_path)
    expected = logits(Auto.from_pretrained(out), IDS)
    assert EXPOSED not in found(out)
    before = snapshot(as_format_1(out))
    assert torch.equal(logits(Auto.from_pretrained(out), IDS), expected)
    assert (EXPOSED in found(out)) == (kind == "bloom")
    if kind == "bloom":
        doctor("fix", out, "--apply")
        assert EXPOSED not in found(out) and torch.equal(logits(Auto.from_pretrained(out), IDS), expected)
        assert_locked(out)
        assert doctor("undo", out).exit_code == 0 and snapshot(out) == before


def test_scaled_positions_need_a_release_that_scales_them(tmp_path):
    remote_model(tmp_path / "remote", rope_ratio=16, code="seq_idx = torch.arange(n) / self.rope_ratio")
    out = convert(tmp_path / "remote", tmp_path / "out").out
    small = quantize(out, tmp_path / "int8", bits=8).out
    assert ("rope-scaling-ignored" in found(out)) == installed("transformers", "<4.48")
    if installed("transformers", ">=4.48"):
        exact, model = logits(Auto.from_pretrained(out), IDS), Auto.from_pretrained(small)
        assert model.model.layers[0].mlp.down_proj.bits == 8
        assert (logits(model, IDS) - exact).norm() < 0.05 * exact.norm()
    elif installed("transformers", ">=4.46"):
        for folder in (out, small):
            with pytest.raises(ValueError, match=r"needs transformers 4\.48") as raised:
                Auto.from_pretrained(folder)
        report = doctor_json("explain", "-", input=f"ValueError: {raised.value}")
        assert report["findings"][0]["id"] == "rope-scaling-ignored"
    edit_json(out / "config.json", rope_scaling=None)
    assert "rope-scaling-ignored" not in found(out)
