"""`verify` on GGUF files that are written here as llama.cpp's converter writes them, with no code of our `convert`."""

import json
import re
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import sentencepiece
import tokenizers
from click.testing import CliRunner

import glm_doctor
from glm_doctor.cli import main
from glm_doctor_quant.checkpoint.measuring.gguf import GgufTokenizer, settings_in_use
from glm_doctor_quant.common.text import DoctorError
from support.checkpoints import edit_json, native_model, save_adapter, varied_lines
from support.convertible import pieces, remote_model

WEIGHTS, MISSING, CONFIG = "weights-differ-from-original", "weights-missing", "config-changed"
TOKENS, IDS, CHAT = "token-ids-changed", "tokenizer-behaves-differently", "chat-template-replaced"
STOPS, T, TEMPLATE_KEY = "runaway-or-garbage-output", "tokenizer.ggml.", "tokenizer.chat_template"
TEMPLATE = "{% for m in messages %}<|{{ m['role'] }}|>{{ m['content'] }}<|done|>{% endfor %}<|assistant|>"
SPECIAL = ["<|user|>", "<|assistant|>", "<|system|>", "<|done|>", "<|finis|>"]
OUT, OTHER_OUT, QUERY, TABLE = (
    f"{name}.weight" for name in ("blk.1.attn_output", "blk.0.attn_output", "blk.1.attn_q", "token_embd")
)
SIZES = {
    "vocab_size": 704,
    "hidden_size": 64,
    "intermediate_size": 96,
    "head_dim": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 4096,
}


def named(state, architecture):
    names = gguf.get_tensor_name_map(architecture, 2)
    return {
        names.get_name(name.removeprefix("transformer."), (".weight", ".bias")): one.numpy()
        for name, one in state.items()
        if not name.endswith("inv_freq")
    }


def in_pairs(values):
    return values.reshape(-1, 2, 8, values.shape[-1]).swapaxes(1, 2).reshape(values.shape)


def llama_tensors(model):
    tensors = named(model.state_dict(), gguf.MODEL_ARCH.LLAMA)
    return {name: in_pairs(one) if re.search(r"attn_[qk]\.", name) else one for name, one in tensors.items() if name}


def sizes_of(architecture, hidden, inner, context, epsilon, key_heads):
    sizes = {"block_count": 2, "embedding_length": hidden, "feed_forward_length": inner, "context_length": context}
    sizes |= {
        "attention.head_count": 4,
        "attention.head_count_kv": key_heads,
        "attention.layer_norm_rms_epsilon": epsilon,
    }
    return {"general.architecture": architecture} | {f"{architecture}.{name}": size for name, size in sizes.items()}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    model = native_model("llama", folder, **SIZES, eos_token_id=[4, 3])
    fast = tokenizers.ByteLevelBPETokenizer()
    fast.train_from_iterator(varied_lines(300), 700, show_progress=False, special_tokens=SPECIAL)
    fast.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|finis|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    bpe = json.loads(fast.to_str())["model"]
    vocabulary = {
        **{"model": "gpt2", "pre": "gpt-2", "eos_token_id": 4, "eot_token_id": 3},
        "tokens": sorted(bpe["vocab"], key=bpe["vocab"].get) + [f"[PAD{id}]" for id in range(4)],
        "token_type": [3] * 5 + [1] * 695 + [5] * 4,
        "merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in bpe["merges"]],
    }
    stated = sizes_of("llama", 64, 96, 4096, 1e-6, 4) | {T + key: value for key, value in vocabulary.items()}
    return SimpleNamespace(
        folder=folder, settings=stated | {TEMPLATE_KEY: TEMPLATE}, tensors=llama_tensors(model), fast=fast
    )


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    pytest.importorskip("google.protobuf")
    folder = tmp_path_factory.mktemp("glm") / "remote"
    state = remote_model(folder, code="base = base * self.rope_ratio", rope_ratio=50, seq_length=8192, eos_token_id=2)
    (folder / "tokenization_chatglm.py").write_text("raise SystemExit('<|observation|>: this code must not run')")
    model = sentencepiece.SentencePieceProcessor(model_proto=pieces())
    markers = [
        "[MASK]",
        "[gMASK]",
        "[sMASK]",
        "<sop>",
        "<eop>",
        "<|system|>",
        "<|user|>",
        "<|assistant|>",
        "<|observation|>",
    ]
    vocabulary = {
        **{"model": "llama", "add_bos_token": False, "eot_token_id": 606, "eom_token_id": 608},
        "tokens": [
            "<unk>",
            "<bos>",
            "<eos>",
            *map(model.id_to_piece, range(3, 600)),
            *markers,
            *(f"[PAD{id}]" for id in range(31)),
        ],
        "token_type": [2, 3, 3] + [6] * 256 + [1] * 341 + [3] * 9 + [5] * 31,
        "scores": [*map(model.get_score, range(600))] + [0.0] * 40,
    }
    stated = sizes_of("chatglm", 32, 24, 8192, 1e-3, 2) | {T + key: value for key, value in vocabulary.items()}
    stated |= {"chatglm.rope.dimension_count": 4, "chatglm.rope.freq_base": 500000.0}
    stated[TEMPLATE_KEY] = (
        "[gMASK]<sop>{% for m in messages %}<|{{ m.role }}|>\n {{ m.content }}{% endfor %}<|assistant|>"
    )
    stated[T + "add_space_prefix"] = True
    return SimpleNamespace(folder=folder, settings=stated, tensors=named(state, gguf.MODEL_ARCH.CHATGLM), model=model)


@pytest.fixture
def write(tmp_path):
    """A tensor or a setting that is None is left out."""

    def write(model, tensors=(), settings=(), kind="F16", in_int8="no tensor", **splitting):
        stated, kind = model.settings | dict(settings), gguf.GGMLQuantizationType[kind]
        writer = gguf.GGUFWriter(tmp_path / "model.gguf", stated.pop("general.architecture"), **splitting)
        for key, value in stated.items():
            if value is not None:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, values in (model.tensors | dict(tensors)).items():
            if values is not None:
                own = gguf.GGMLQuantizationType.Q8_0 if in_int8 in name else kind
                own = own if values.ndim > 1 else gguf.GGMLQuantizationType.F32
                writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), own), raw_dtype=own)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return max(tmp_path.glob("model*.gguf"))

    return write


def verify(path, model=None, **options):
    return glm_doctor.verify(path, against=model and model.folder, language="en", **options)


def faults(path, model=None, **options):
    return {found.id: " ".join(found.evidence) for found in verify(path, model, **options).findings}


def changed(values, place, value):
    values = values.copy()
    values[place] = value
    return values


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0", "Q5_1", "Q4_0", "MXFP4"])
def test_a_right_file_passes_in_each_type(llama, write, kind):
    report = verify(write(llama, kind=kind), llama)
    assert report.findings == []
    assert {WEIGHTS, MISSING, CONFIG, TOKENS, IDS, CHAT, STOPS} <= {*report.passed}
    assert [*report.skipped] == ["outputs-differ-from-original"]
    assert report.measurements["tensors"] == {"compared": 21, "changed": 0}


@pytest.mark.parametrize("bits", [None, 8, 4])
def test_our_own_conversion_passes(llama, tmp_path, bits):
    assert faults(glm_doctor.convert(llama.folder, tmp_path / "ours.gguf", to="gguf", bits=bits).out, llama) == {}


def test_a_vocabulary_may_be_padded_with_zeros(llama, write):
    tables = {name: np.pad(llama.tensors[name], ((0, 64), (0, 0))) for name in (TABLE, "output.weight")}
    settings = {T + "tokens": llama.settings[T + "tokens"] + [f"[MORE{id}]" for id in range(64)]}
    settings[T + "token_type"] = llama.settings[T + "token_type"] + [5] * 64
    assert faults(write(llama, tables, settings), llama) == {}


def test_a_converters_own_choices_are_no_fault(llama, write):
    fused = {f"blk.1.attn_{letter}.weight": None for letter in "qkv"}
    fused["blk.1.attn_qkv.weight"] = np.concatenate([llama.tensors[name] for name in fused])
    unpadded = {name: llama.tensors[name][:700] for name in (TABLE, "output.weight")}
    draft = {"blk.2.nextn.enorm.weight": np.ones(64, "float32"), "blk.0.attn_output.bias": np.zeros(64, "float32")}
    settings = {T + key: llama.settings[T + key][:700] for key in ("tokens", "token_type")}
    settings |= {"llama.block_count": 3, "llama.nextn_predict_layers": 1, "llama.attention.head_count": [4] * 3}
    settings |= {"llama.rope.scaling.type": "none", "llama.rope.scaling.factor": 8.0}
    settings[TEMPLATE_KEY] = "{% generation %}{% endgeneration %}" + TEMPLATE.replace("m['role']", "m.role")
    assert faults(write(llama, fused | unpadded | draft, settings, split_max_tensors=8), llama) == {}


@pytest.mark.parametrize("kind", ["F16", "Q4_0"])
@pytest.mark.parametrize(
    ("change", "id", "place"),
    [
        (lambda t: {OUT: None}, MISSING, OUT),
        (lambda t: {"output.weight": None}, MISSING, "output.weight"),
        (lambda t: {OUT: t[OUT][:32]}, MISSING, "(32, 64), and not (64, 64)"),
        (lambda t: {OUT: t[OTHER_OUT], OTHER_OUT: t[OUT]}, WEIGHTS, OUT),
        (lambda t: {OUT: t[OUT] * 0.9}, WEIGHTS, f"{OUT} is 0."),
        (lambda t: {QUERY: in_pairs(t[QUERY])}, WEIGHTS, QUERY),
        (lambda t: {TABLE: changed(t[TABLE], 9, t[TABLE][8])}, WEIGHTS, "from 9 to 9"),
        (lambda t: {"blk.0.attn_q.bias": np.ones(64, "float32")}, WEIGHTS, "not in the original"),
        (lambda t: {OUT: changed(t[OUT], (3, 5), np.nan)}, "weights-not-finite", f"{OUT}, rows 3 to 3"),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_wrong_tensor_is_named(llama, write, kind, change, id, place):
    [found] = verify(write(llama, change(llama.tensors), kind=kind), llama).findings
    assert (found.id, found.severity) == (id, "error")
    assert place in " ".join(found.evidence)


@pytest.mark.parametrize(
    ("change", "id", "severity", "place"),
    [
        (lambda s: {"llama.rope.freq_base": 5e5}, CONFIG, "error", "is 500000, and the original has 10000"),
        (lambda s: {"llama.attention.head_count_kv": 2}, CONFIG, "error", "head_count_kv is 2"),
        (lambda s: {"llama.rope.scale_linear": 2.0}, CONFIG, "error", "rope.scaling.factor"),
        (lambda s: {"llama.context_length": 2048}, CONFIG, "warning", "context_length"),
        (lambda s: {T + "tokens": [*s[T + "tokens"][:-5], "other", *s[T + "tokens"][-4:]]}, TOKENS, "error", "id 699"),
        (lambda s: {T + "token_type": [*s[T + "token_type"][:699], 5, 5, 5, 5, 5]}, TOKENS, "error", "wrong type"),
        (lambda s: {T + "merges": s[T + "merges"][:-1]}, IDS, "error", ""),
        (lambda s: {T + "merges": s[T + "merges"][::-1]}, IDS, "error", "in a text"),
        (lambda s: {T + "pre": None}, IDS, "error", "in a text"),
        (lambda s: {T + "pre": "newer"}, IDS, "warning", "newer"),
        (lambda s: {T + "add_bos_token": True, T + "bos_token_id": 4}, IDS, "error", "puts '<|finis|>'"),
        (lambda s: {T + "eot_token_id": None}, STOPS, "error", "<|done|> (id 3)"),
        (lambda s: {T + "eom_token_id": 300}, STOPS, "error", "ordinary text"),
        (lambda s: {TEMPLATE_KEY: None}, CHAT, "error", "no chat template"),
        (lambda s: {TEMPLATE_KEY: TEMPLATE + " "}, CHAT, "error", "in a conversation"),
        (lambda s: {TEMPLATE_KEY: "{{ messages.__class__.__mro__ }}"}, CHAT, "error", "SecurityError"),
    ],
)
def test_a_wrong_setting_is_named(llama, write, change, id, severity, place):
    found, *others = verify(write(llama, settings=change(llama.settings)), llama).findings
    assert (found.id, found.severity) == (id, severity)
    assert place in found.evidence[0]
    assert "glm-doctor convert" in found.remedy
    assert {one.id for one in others} <= {IDS}


def test_the_tokenizers_give_the_ids_of_their_originals(llama, glm):
    for line in varied_lines(40, seed=2):
        assert GgufTokenizer(llama.settings)(line)["input_ids"] == llama.fast.encode(line).ids
        if not re.search(r"MASK", line):  # llama.cpp takes it for a marker
            assert GgufTokenizer(glm.settings)(line)["input_ids"] == glm.model.encode(line)


def test_a_model_with_its_own_code_is_compared_without_running_it(glm, write):
    assert faults(write(glm), glm) == {}
    defaults = {"rope.freq_base": None, "context_length": 32, "attention.layer_norm_rms_epsilon": 1e-5}
    found = faults(write(glm, settings={f"chatglm.{name}": value for name, value in defaults.items()}), glm)
    assert [*found] == [CONFIG]
    assert all(name in found[CONFIG] for name in defaults)
    assert "freq_base is not stated, so llama.cpp takes 10000, and the original has 500000" in found[CONFIG]
    swapped = {"blk.1.ffn_up.weight": np.roll(glm.tensors["blk.1.ffn_up.weight"], 24, 0), "blk.0.attn_qkv.bias": None}
    found = faults(write(glm, swapped), glm)
    assert ("blk.1.ffn_up.weight[ffn_gate]" in found[WEIGHTS], found[MISSING]) == (True, "absent: blk.0.attn_qkv.bias")


def test_what_only_the_models_code_knows_is_a_warning(glm, write):
    tokens = [{"<sop>": "sop", "<eop>": "eop"}.get(token, token) for token in glm.settings[T + "tokens"]]
    report = verify(write(glm, settings={TEMPLATE_KEY: None, T + "eot_token_id": None, T + "tokens": tokens}), glm)
    assert {found.id: found.severity for found in report.findings} == dict.fromkeys((CHAT, STOPS, IDS), "warning")


def test_a_file_without_its_fine_tune(llama, write, tmp_path):
    tuned = save_adapter(native_model("llama", tmp_path / "again", **SIZES), tmp_path / "lora", spread=0.02)
    merged, options = llama_tensors(tuned.merge_and_unload()), {"adapter": tmp_path / "lora"}
    assert faults(write(llama, merged, kind="Q8_0"), llama, **options) == {}
    assert [*faults(write(llama, kind="Q8_0"), llama, **options)] == ["adapter-merged-wrongly"]
    folder = SimpleNamespace(folder=glm_doctor.merge(llama.folder, tmp_path / "lora", tmp_path / "merged").out)
    assert faults(write(llama, merged, kind="Q4_0"), folder) == {}
    for kind in ("F16", "Q4_0"):  # whose rounding is larger than the fine-tune
        [found] = verify(write(llama, kind=kind), folder).findings
        assert (found.id, "made without it" in found.remedy) == (WEIGHTS, True)


def test_mixed_types_made_from_a_file_in_fp16_pass(llama, write):
    """That first rounding moves many of Q8_0's scales, and hardly any of Q4_0's."""
    halves = {name: one.astype("float16").astype("float32") for name, one in llama.tensors.items() if one.ndim > 1}
    assert faults(write(llama, halves, kind="Q4_0", in_int8="attn_v"), llama) == {}


def test_codes_with_one_scale_a_row_pass(llama, write, tmp_path):
    """As from ChatGLM's own int8, where one large weight makes a whole row coarse."""
    model = native_model("llama", tmp_path / "wide", **SIZES)
    model.model.layers[1].mlp.down_proj.weight.data[:, 0] = 9
    model.save_pretrained(tmp_path / "wide")
    name = "blk.1.ffn_down.weight"
    path, values = write(llama, llama_tensors(model), kind="Q8_0"), llama_tensors(model)[name]
    blocks = next(one for one in gguf.GGUFReader(path, "r+").tensors if one.name == name).data.reshape(64, 3, 34)
    blocks[:, :, :2] = np.array([9 / 127], "float16").view("uint8")
    blocks[:, :, 2:] = np.round(values * 127 / 9).astype("int8").view("uint8").reshape(64, 3, 32)
    del blocks
    report = verify(path, SimpleNamespace(folder=tmp_path / "wide"))
    assert (report.errors, report.measurements["tensors"]["changed"]) == ([], 0)
    assert {TOKENS, IDS, CHAT, STOPS} <= {*report.skipped}  # that folder has no tokenizer


def test_alone_it_finds_damage_and_passes_nothing_else(llama, write):
    padded = changed(llama.tensors[TABLE], (slice(680, None),), 0)
    padded[679, -2:] = 0  # as quantized rows often end
    report = verify(write(llama, {TABLE: padded}, kind="Q4_0"))
    assert (report.findings, sorted(report.passed)) == (
        [],
        ["weights-file-corrupt", "weights-not-finite", "weights-zeroed"],
    )
    assert report.skipped[CONFIG] == "it needs --against"
    assert [*faults(write(llama, {OUT: changed(llama.tensors[OUT], 1, np.inf)}))] == ["weights-not-finite"]
    assert faults(write(llama, {OUT: None, TABLE: llama.tensors[TABLE][:700]})).keys() == {MISSING, TOKENS}


@pytest.mark.parametrize("kept", [0, 100, 30_000, -64])
def test_a_file_that_is_cut_off(llama, write, kept):
    path = write(llama)
    path.write_bytes(path.read_bytes()[:kept])
    report = verify(path, llama)
    assert ([found.id for found in report.errors], report.passed) == (["weights-file-corrupt"], [])


def test_what_cannot_be_compared_is_never_a_pass(llama, write, tmp_path):
    path = write(llama, settings={"general.architecture": "novel"})
    result = CliRunner().invoke(main, ["verify", str(path), "--against", str(llama.folder), "--lang", "en"])
    assert (result.exit_code, "were not compared" in result.output) == (2, True)
    report = verify(write(llama, settings={"general.architecture": "novel", TEMPLATE_KEY: None}), llama)
    assert ([found.id for found in report.errors], {WEIGHTS, MISSING, CONFIG} <= {*report.skipped}) == ([CHAT], True)
    native_model("llama", tmp_path / "other", **SIZES)
    edit_json(tmp_path / "other/config.json", model_type="novel")
    with pytest.raises(DoctorError, match="its type is novel"):
        glm_doctor.verify(write(llama), against=tmp_path / "other")


def test_bad_input_is_refused(llama, write, tmp_path):
    path = write(llama)
    for model, options, words in [
        (path, {"data": path}, "--data needs"),
        (path, {"dtype": "float16"}, "--dtype needs"),
        (path, {"adapter": llama.folder}, "needs --against"),
        (llama.folder, {"against": path}, "is a GGUF file"),
        (tmp_path / "absent.gguf", {}, "does not exist"),
    ]:
        with pytest.raises(DoctorError, match=words):
            glm_doctor.verify(model, **options)
    assert faults(tmp_path, llama) == faults(path.rename(tmp_path / "sha256-as-ollama-names-it"), llama) == {}
    with pytest.raises(DoctorError, match="no language model"):
        verify(write(llama, settings={"general.type": "adapter"}))


def test_llama_cpp_tells_some_models_by_their_sizes():
    def used(architecture, layers, tokens=0):
        stated = {"general.architecture": architecture, f"{architecture}.block_count": layers}
        return settings_in_use(stated | {T + "tokens": [""] * tokens})

    assert [used("baichuan", layers)["positions"] for layers in (32, 40, 2)] == ["rope", "ALiBi", "none"]
    assert [used("deepseek2", 47, tokens)["expert_gating_func"] for tokens in (154880, 154881)] == [2, 1]
