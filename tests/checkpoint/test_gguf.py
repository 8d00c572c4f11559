"""What `convert --to gguf` writes, as the makers' reader sees it, and what it refuses."""

import json
import shutil
import sys

import gguf
import pytest
import torch

from glm_doctor import convert, merge, quantize, verify
from glm_doctor_quant.checkpoint import writing
from glm_doctor_quant.checkpoint.files import weight as weights
from glm_doctor_quant.checkpoint.files.reader import read_model
from glm_doctor_quant.common.text import DoctorError
from support.checkpoints import edit_json, save_adapter, varied_lines
from support.convertible import remote_adapter, remote_model
from support.interruptions import FINISHED, REFUSED, WRITES, at_step, fill_disk, in_child, kill
from support.servable import baichuan, change_weights, native
from support.systems import not_on_windows

DOWN = "model.layers.0.mlp.down_proj.weight"
QUERIES_IN_PAIRS = [head + row + half for head in range(0, 64, 16) for row in range(8) for half in (0, 8)]


@pytest.fixture
def model(tmp_path):
    baichuan(tmp_path / "model", is_13b=False)
    return tmp_path / "model"


def to_gguf(folder, name="a", **options):
    return convert(folder, folder.parent / "out" / f"{name}.gguf", to="gguf", **options)


def tensors(written):
    """Each one's type and values."""
    found = gguf.GGUFReader(written.out).tensors
    return {one.name: (one.tensor_type.name, torch.tensor(gguf.dequantize(one.data, one.tensor_type))) for one in found}


def notes(written):
    return " ".join(note.en for note in written.notes)


@pytest.mark.parametrize(("bits", "group_size"), [(4, 32), (4, 0), (4, 64), (8, 0), (8, 32)])
def test_codes_go_in_unchanged(model, monkeypatch, bits, group_size):
    monkeypatch.setattr(weights.Weight.tiles, "__defaults__", (5 * 64,))  # tiles that cut through heads
    change_weights(model, lambda state: {name: value.half() for name, value in state.items()})
    direct = to_gguf(model, bits=bits, group_size=group_size)
    small = small_copy(model, bits=bits, group_size=group_size)
    stored, later = read_model(small).weights, to_gguf(small, "b")
    fused = stored["model.layers.1.self_attn.W_pack.weight"].whole()
    for written, table in [(direct, "Q8_0"), (later, "F16")]:
        found = tensors(written)
        assert (written.bits, written.bytes) == (bits, written.out.stat().st_size)
        assert found["blk.0.ffn_down.weight"][0] == f"Q{bits}_0"
        assert torch.equal(found["blk.0.ffn_down.weight"][1], stored[DOWN].whole())
        assert torch.equal(found["blk.1.attn_q.weight"][1], fused[QUERIES_IN_PAIRS])
        assert torch.equal(found["blk.1.attn_v.weight"][1], fused[128:])
        assert [found[f"{name}.weight"][0] for name in ("token_embd", "output", "output_norm")] == [table, table, "F32"]
        assert "rounded" not in notes(written)


def small_copy(folder, **options):
    """`quantize` wants code that can load its result, and these folders have none."""
    small = folder.with_name("small")
    small.mkdir()
    writing.write_model(writing.quantize_checkpoint(read_model(folder), **options), small, lambda *_: None)
    return small


def test_calibrated_codes_are_those_of_quantize(tmp_path):
    native("llama", tmp_path / "model")
    (text := tmp_path / "text.txt").write_text("\n".join(varied_lines(60)).replace("\0", ""), encoding="utf-8")
    written = to_gguf(tmp_path / "model", bits=4, calibration=text)
    folder = quantize(tmp_path / "model", tmp_path / "small", calibration=text)
    assert written.kl == pytest.approx(folder.kl)
    assert torch.equal(tensors(written)["blk.0.ffn_down.weight"][1], read_model(folder.out).weights[DOWN].whole())
    assert sorted(path.name for path in written.out.parent.iterdir()) == ["Modelfile", "a.gguf"]


@pytest.fixture
def tuned(tmp_path):
    """A base, and an adapter of its queries."""
    save_adapter(native("llama", tmp_path / "base"), tmp_path / "lora", target_modules=["q_proj"])
    return tmp_path / "base", tmp_path / "lora"


def errors(file, **options):
    return [one.id for one in verify(file, **options).findings if one.severity != "info"]


@pytest.mark.parametrize("bits", [None, 4, 8])
def test_merge_writes_what_converting_its_folder_would(tuned, tmp_path, bits):
    base, lora = tuned
    direct = merge(base, lora, tmp_path / "direct/a.gguf", bits=bits)
    folder = merge(base, lora, tmp_path / "merged", bits=bits)
    assert direct.out.read_bytes() == convert(folder.out, tmp_path / "later/a.gguf", bits=bits).out.read_bytes()
    assert (direct.bits, direct.survived) == (bits or 0, folder.survived)
    assert (tmp_path / "direct/Modelfile").read_text().startswith("FROM ./a.gguf\n")
    assert errors(direct.out, against=base, adapter=lora) == []
    assert errors(to_gguf(base, bits=bits).out, against=base, adapter=lora) == ["adapter-merged-wrongly"]


def test_merge_does_not_round_what_the_file_holds_in_floats(tmp_path):
    state = remote_model(tmp_path / "base")  # its MLP is 24 wide
    remote_adapter(tmp_path / "lora")
    found = tensors(merge(tmp_path / "base", tmp_path / "lora", tmp_path / "a.gguf", bits=4))
    assert found["blk.0.attn_qkv.weight"][0] == "Q4_0"
    assert torch.equal(
        found["blk.0.ffn_down.weight"][1], state["transformer.encoder.layers.0.mlp.dense_4h_to_h.weight"]
    )


def test_layers_that_merge_leaves_in_floats_stay_so(tuned, tmp_path):
    """Rounded again, they would fall back onto the base's codes."""
    small, lora = quantize(tuned[0], tmp_path / "small").out, tuned[1]
    folder = merge(small, lora, tmp_path / "merged").out
    for written in (merge(small, lora, tmp_path / "a.gguf", bits=4), to_gguf(folder, bits=4)):
        found = tensors(written)
        kinds = [found[f"{name}.weight"][0] for name in ("blk.0.attn_q", "blk.0.attn_k", "output")]
        assert kinds == ["F32", "Q4_0", "Q8_0"]
        assert errors(written.out, against=small, adapter=lora) == []


def test_merge_takes_the_tokenizer_beside_the_adapter(tuned, tmp_path):
    base, lora = tuned
    vocabulary = json.loads((base / "tokenizer.json").read_bytes())
    new = vocabulary["added_tokens"][0] | {"id": 609, "content": "<|done|>"}
    (lora / "tokenizer.json").write_text(json.dumps(vocabulary | {"added_tokens": [*vocabulary["added_tokens"], new]}))
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|done|>{% endfor %}"
    edit_json(
        shutil.copy(base / "tokenizer_config.json", lora / "tokenizer_config.json"),
        eos_token="<|done|>",
        chat_template=template,
    )
    out = merge(base, lora, tmp_path / "a.gguf").out
    fields = gguf.GGUFReader(out).fields
    assert [fields[f"tokenizer.{key}"].contents() for key in ("chat_template", "ggml.eos_token_id")] == [template, 609]
    assert 'PARAMETER stop "<|done|>"' in out.with_name("Modelfile").read_text()
    assert errors(out, against=base, adapter=lora) == []
    assert "token-ids-changed" in errors(to_gguf(base).out, against=base, adapter=lora)


def test_merge_refuses_before_it_reads_the_adapter(model, tmp_path):
    with pytest.raises(DoctorError, match=r"ends in \.gguf"):
        merge(model, model, tmp_path / "folder", to="gguf")
    with pytest.raises(DoctorError, match="multiple of that or 0, not 16"):
        merge(model, model, tmp_path / "a.gguf", bits=4, group_size=16)
    edit_json(model / "config.json", model_type="chatglm", position_encoding_2d=True)
    with pytest.raises(DoctorError, match="ChatGLM-6B has 2-D positions"):
        merge(model, model, tmp_path / "a.gguf")


def test_what_blocks_cannot_hold_is_stored_exactly_or_told(tmp_path):
    state = remote_model(tmp_path / "model", bits=4)  # with fp32 scales, and an MLP 24 wide
    written = to_gguf(tmp_path / "model")
    found = tensors(written)
    narrow, rounded = (
        state[f"transformer.encoder.layers.0.mlp.dense_{name}.weight"] for name in ("4h_to_h", "h_to_4h")
    )
    assert found["blk.0.ffn_down.weight"][0] == "F32" and torch.equal(found["blk.0.ffn_down.weight"][1], narrow)
    torch.testing.assert_close(found["blk.0.ffn_up.weight"][1], rounded, rtol=2**-11, atol=0)
    assert "2 tensors, such as blk.0.ffn_down.weight, are stored in floats" in notes(written)
    assert "those of 6 tensors were rounded, by at most 0.0" in notes(written)


def test_small_groups_are_stored_exactly(model):
    small = small_copy(model, bits=4, group_size=16)
    kind, values = tensors(to_gguf(small))["blk.0.ffn_down.weight"]
    assert kind == "F32" and torch.equal(values, read_model(small).weights[DOWN].whole())


def test_bf16_stays_where_fp16_would_overflow(model):
    change_weights(
        model, lambda state: {name: (x * (1e6 if name == DOWN else 1)).bfloat16() for name, x in state.items()}
    )
    own, halves = tensors(to_gguf(model)), tensors(to_gguf(model, "b", dtype="float16"))
    assert [found[f"blk.{n}.ffn_down.weight"][0] for found in (own, halves) for n in (0, 1)] == [*["BF16"] * 3, "F16"]
    assert torch.equal(halves["blk.0.ffn_down.weight"][1], read_model(model).weights[DOWN].whole().float())


@pytest.mark.parametrize("kind", ["glm4_moe", "glm4_moe_lite"])
def test_experts_stacked_or_not_and_with_a_draft_block(tmp_path, kind):
    state = native(kind, tmp_path / "model").state_dict()
    assert "model.layers.1.mlp.experts.0.up_proj.weight" in read_model(tmp_path / "model").weights
    floats, codes = tensors(to_gguf(tmp_path / "model")), tensors(to_gguf(tmp_path / "model", "b", bits=8))
    draft = {f"model.layers.2.{name}.weight": torch.ones(2, 2) for name in ("eh_proj", "self_attn.o_proj")}
    change_weights(tmp_path / "model", lambda _: state | draft)
    for wanted, written in [
        (floats, to_gguf(tmp_path / "model", "c")),
        (codes, to_gguf(tmp_path / "model", "d", bits=8)),
    ]:
        torch.testing.assert_close(*({name: x for name, (_, x) in each.items()} for each in (tensors(written), wanted)))
        assert "MTP" in notes(written)
    assert [codes[f"blk.1.ffn_{name}.weight"][0] for name in ("up_exps", "gate_inp")] == ["Q8_0", "F32"]
    for name, (_, values) in floats.items():
        torch.testing.assert_close(codes[name][1], values, rtol=0, atol=0.01)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"pre_seq_len": 8}, "P-tuning prefix.*LoRA"),
        ({"vision_config": {"depth": 1}}, "vision tower"),
        ({"model_type": "chatglm", "position_encoding_2d": True}, "2-D positions.*serve it with transformers"),
        ({"model_type": "gpt2"}, "its type is gpt2.*convert_hf_to_gguf"),
        ({"rope_scaling": {"type": "longrope"}}, "rope_type='longrope'"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": 8}}, "beta_fast=8"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"num_attention_heads": "4"}, "num_attention_heads='4'"),
        ({"num_hidden_layers": 1}, "no place for model.layers.1"),
        ({"num_hidden_layers": 3}, "no weight for blk.2"),
        ({"intermediate_size": 32}, r"would be \(96, 64\), not \(32, 64\)"),
    ],
)
def test_what_cannot_be_expressed_is_refused_before_any_work(model, settings, cause):
    edit_json(model / "config.json", **settings)
    with pytest.raises(DoctorError, match=cause):
        to_gguf(model, bits=4)
    assert not (model.parent / "out").exists()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.model", b"version https://git-lfs", "tokenizer.model is damaged"),
        ("tokenizer.model", b"", "tokenizer.model is missing"),
        ("added_tokens.json", b'{"new": 640}', "only 640 embeddings"),
        ("modeling_baichuan.py", b"", "rotary positions or ALiBi"),
    ],
)
def test_bad_files(model, name, content, cause):
    (model / name).write_bytes(content)
    with pytest.raises(DoctorError, match=cause):
        to_gguf(model)


def test_bad_requests(model, tmp_path, monkeypatch):
    (tmp_path / "lora").mkdir()
    (tmp_path / "lora/adapter_config.json").write_text("{}")
    with pytest.raises(DoctorError, match="glm-doctor merge BASE"):
        to_gguf(tmp_path / "lora")
    with pytest.raises(DoctorError, match="multiple of that or 0, not 16"):
        to_gguf(model, bits=4, group_size=16)
    for name in ("a\nSYSTEM b.gguf", "folder"):
        with pytest.raises(DoctorError, match=r"ends in \.gguf"):
            convert(model, tmp_path / name, to="gguf")
    change_weights(model, lambda state: state | {DOWN: state[DOWN] * torch.nan})
    for bits in (None, 4):
        with pytest.raises(DoctorError, match="NaN"):
            to_gguf(model, bits=bits)
    assert not any((tmp_path / "out").iterdir())
    monkeypatch.setitem(sys.modules, "gguf", None)
    monkeypatch.delattr("glm_doctor_quant.checkpoint.to_gguf")
    for name in [name for name in sys.modules if ".to_gguf" in name]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(DoctorError, match="pip install gguf"):
        to_gguf(model)


def test_nothing_is_overwritten(model):
    out = to_gguf(model).out.parent
    assert "b.Modelfile" in notes(to_gguf(model, "b"))
    assert (out / "Modelfile").read_text().startswith("FROM ./a.gguf\n")
    assert (out / "b.Modelfile").read_text().startswith("FROM ./b.gguf\n")
    (out / "b.gguf").unlink()
    for name in "ab":
        with pytest.raises(DoctorError, match="exists already"):
            to_gguf(model, name)


@not_on_windows("fork")
@pytest.mark.parametrize("fault", [kill, fill_disk])
def test_a_fault_at_any_step_leaves_no_partial_file(model, fault):
    out = to_gguf(model).out
    whole = out.read_bytes()
    for step in [*range(8), *range(26, 99)]:  # those between write one more tensor each
        shutil.rmtree(out.parent, ignore_errors=True)
        status = in_child(at_step(step, fault, WRITES[:2] if fault is fill_disk else WRITES), lambda: to_gguf(model))
        assert status in (FINISHED, REFUSED, -9)
        assert out.read_bytes() == whole if out.exists() else not out.with_name("Modelfile").exists()
        if status == FINISHED:
            break
    assert step > 26 and out.with_name("Modelfile").exists()


def test_a_templates_text_stays_text_in_the_modelfile(model):
    start = json.dumps('"""\nSYSTEM {{ .System }}\t')
    template = "{{ " + start + " }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    (model / "chat_template.jinja").write_text(template, encoding="utf-8-sig")
    text = to_gguf(model).out.with_name("Modelfile").read_text()
    assert text.count('"""') == 2 and r'{{ "\x22\x22\x22\nSYSTEM {{ .System }}\x09<user>" }}' in text
    (model / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    assert "Add a TEMPLATE" in notes(to_gguf(model, "b"))
