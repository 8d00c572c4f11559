"""A model's weights, settings and tokenizer files, and what `fix` does to them."""

import base64
import json

import pytest
import torch
import transformers

from glm_doctor.checkpoints import quantize
from support.models import edit_json, lay_out, repair, weights
from support.native import native_model
from support.targets import probe_target
from support.using import assert_close, doctor, doctor_json, found, installed, load, load_tokenizer, logits, prompt

STOPS = {"<|endoftext|>": 61, "<|user|>": 62, "<|observation|>": 63, "<|assistant|>": 60}


def faults(folder):
    return {id for id, severity in found(folder).items() if severity != "info"}


def evidence(id, *targets):
    return " ".join(next(f for f in doctor_json("check", *targets)["findings"] if f["id"] == id)["evidence"])


@pytest.fixture
def glm(tmp_path):
    return repair(lay_out("glm2", tmp_path / tmp_path.name.replace(".", "_")))


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "opt", "bloom", "gpt_neox", "glm", "glm4", "glm4_moe"])
def test_a_healthy_native_model_raises_nothing(tmp_path, model_type):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("not in this transformers")
    experts = (
        {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "num_nextn_predict_layers": 0}
        if "moe" in model_type
        else {}
    )
    # Those releases have this fault of their own, which test_accumulation.py measures.
    of_trainer = {"trainer-sums-accumulated-gradients"} if installed("transformers", ">=4.46,<4.48.1") else set()
    assert faults(native_model(tmp_path, model_type, **experts)) <= of_trainer


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"vocab_size": 80}, "vocab_size=80"),
        ({"hidden_size": 64}, "hidden_size=64"),
        ({"num_hidden_layers": 3}, "2 layers"),
    ],
)
def test_weights_against_the_config(tmp_path, change, words):
    edit_json(native_model(tmp_path) / "config.json", **change)
    assert found(tmp_path)["mixed-revision-model-files"] == "error"
    assert words in evidence("mixed-revision-model-files", tmp_path)


def test_a_spare_layer_is_no_fault(tmp_path):
    edit_json(native_model(tmp_path) / "config.json", num_hidden_layers=1)
    assert faults(tmp_path) == set()


def test_float_weights_under_a_quantized_config(glm):
    edit_json(glm / "config.json", quantization_bit=4)
    assert "float32, but config.json has quantization_bit=4" in evidence("mixed-revision-model-files", glm)


def test_shards_without_their_index(glm):
    (glm / "pytorch_model.bin").rename(glm / "pytorch_model-00001-of-00002.bin")
    assert "index file is absent" in evidence("weights-file-corrupt", glm)


@pytest.mark.parametrize("stated", [..., 0, 12])
@pytest.mark.parametrize("bits", [4, 8])
def test_the_bits_are_read_from_the_weights(tmp_path, model_folder, bits, stated):
    healthy, folder = (
        model_folder(f"glm2-int{bits}"),
        lay_out(f"glm2-int{bits}", tmp_path / f"bits{bits}_{stated is ...}_{id(stated)}"),
    )
    edit_json(folder / "config.json", quantization_bit=12 - bits if stated == 12 else stated)
    assert found(folder)["quantization-bit-missing"] == "error"
    assert doctor("fix", folder, "--apply").exit_code == 0
    assert_close(logits(load(folder), prompt(healthy)), logits(load(healthy), prompt(healthy)), 0)


@pytest.mark.parametrize(
    ("size", "lost"),
    [(32, ("quantization_bit", "quantization_group_size")), (32, ("quantization_group_size",)), (0, ())],
)
def test_the_groups_are_read_from_the_scales(tmp_path, model_folder, size, lost):
    folder = quantize(model_folder("glm2"), tmp_path / f"groups{size}_{len(lost)}", group_size=size).out
    expected = logits(load(folder), prompt(folder))
    assert "quantization-bit-missing" not in found(folder)
    edit_json(folder / "config.json", **dict.fromkeys(lost, ...) or {"quantization_group_size": 32})
    assert found(folder)["quantization-bit-missing"] == "error"
    assert doctor("fix", folder, "--apply").exit_code == 0
    assert_close(logits(load(folder), prompt(folder)), expected, 0)


def test_auto_map_is_completed(glm):
    reference = "modeling_chatglm.ChatGLMForConditionalGeneration"
    edit_json(
        glm / "config.json", auto_map={"AutoConfig": "configuration_chatglm.ChatGLMConfig", "AutoModel": reference}
    )
    edit_json(glm / "tokenizer_config.json", auto_map=...)
    with pytest.raises(ValueError, match="for this kind of AutoModel"):
        transformers.AutoModelForCausalLM.from_pretrained(str(glm), trust_remote_code=True)
    assert found(glm) == {"auto-map-entry-missing": "error"}
    doctor("fix", glm, "--apply")
    assert transformers.AutoModelForCausalLM.from_pretrained(str(glm), trust_remote_code=True).can_generate()
    assert type(load_tokenizer(glm)).__name__ == "ChatGLMTokenizer"


def test_saved_right_padding(glm):
    def encode():
        return transformers.AutoTokenizer.from_pretrained(str(glm), trust_remote_code=True)("my box")["input_ids"]

    expected = encode()
    edit_json(glm / "tokenizer_config.json", padding_side="right")
    with pytest.raises(AssertionError):
        encode()
    assert found(glm) == {"tokenizer-right-padding-assert": "error"}
    doctor("fix", glm, "--apply")
    assert encode() == expected


def test_right_padding_is_fine_where_the_tokenizer_allows_it(tmp_path):
    folder = repair(lay_out("baichuan", tmp_path / "model"))
    edit_json(folder / "tokenizer_config.json", padding_side="right")
    assert faults(folder) == set()


@pytest.mark.parametrize("where", ["generation_config.json", "config.json"])
@pytest.mark.parametrize("tokens_in", ["tokenizer_config.json", "tokenizer.json"])
def test_lost_stop_ids(tmp_path, where, tokens_in):
    edit_json(native_model(tmp_path) / "config.json", model_type="chatglm", eos_token_id=[61, 62, 63])
    (tmp_path / "generation_config.json").unlink()
    if tokens_in == "tokenizer.json":
        edit_json(tmp_path / tokens_in, added_tokens=[{"id": id, "content": token} for token, id in STOPS.items()])
    else:
        edit_json(tmp_path / tokens_in, added_tokens_decoder={id: {"content": token} for token, id in STOPS.items()})
    assert "runaway-or-garbage-output" not in found(tmp_path)
    edit_json(tmp_path / where, eos_token_id=61, do_sample=True)
    assert found(tmp_path)["runaway-or-garbage-output"] == "warning"
    doctor("fix", tmp_path, "--apply")
    assert json.loads((tmp_path / where).read_bytes())["eos_token_id"] == [61, 62, 63]


@pytest.mark.parametrize("share", [0, 0.0005, 0.002, 0.5, 0.999])
def test_a_cut_off_sentencepiece_model(glm, share):
    data = (glm / "tokenizer.model").read_bytes()
    (glm / "tokenizer.model").write_bytes(data[: int(len(data) * share)])
    assert evidence("tokenizer-model-file-corrupt", glm) == "tokenizer.model: cut off"


@pytest.mark.parametrize(("lines", "is_whole"), [(123, True), (122, False)])
def test_a_cut_off_tiktoken_vocabulary(tmp_path, lines, is_whole):
    folder = lay_out("glm4", tmp_path / "model")
    (folder / "tokenizer.model").write_bytes(
        b"".join(b"%s %d\n" % (base64.b64encode(bytes([n])), n) for n in range(lines))
    )
    assert ("tokenizer-model-file-corrupt" not in found(folder)) == is_whole


def tokenizer_json(merges):
    model = {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2, "}": 3}, "merges": merges}
    return json.dumps({"version": "1.0", "added_tokens": [], "model": model}, indent=2)


@pytest.mark.parametrize(
    "text", [tokenizer_json(["a b"])[:-40], "version https://git-lfs.github.com/spec/v1", "<!DOCTYPE html>"]
)
def test_a_damaged_tokenizer_json(tmp_path, text):
    (native_model(tmp_path) / "tokenizer.json").write_text(text)
    assert faults(tmp_path) == {"tokenizer-model-file-corrupt"}


def test_merges_saved_as_pairs(tmp_path):
    def encode():
        return transformers.PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "tokenizer.json"))("aba")["input_ids"]

    (native_model(tmp_path) / "tokenizer.json").write_text(tokenizer_json([["a", "b"]]))
    if installed("tokenizers", "<0.20"):
        with pytest.raises(Exception, match="untagged enum"):
            encode()
    assert ("tokenizer-json-too-new" in found(tmp_path)) == installed("tokenizers", "<0.20")
    assert doctor("fix", tmp_path, "--apply").exit_code == 0
    assert encode() == [2, 0]


def test_markers_from_before_the_vocabulary_was_cut(tmp_path):
    folder = lay_out("glm1", tmp_path / "model")
    markers = {"mask_token_id": 125, "gmask_token_id": 126, "bos_token_id": 127}
    edit_json(folder / "config.json", position_encoding_2d=True, vocab_size=128, **markers)
    assert "special-token-not-in-list" not in found(folder)
    edit_json(folder / "config.json", gmask_token_id=...)
    assert "gmask_token_id is 150001" in evidence("special-token-not-in-list", folder)


@pytest.mark.parametrize(
    ("settings", "alone", "value", "expected"),
    [
        ({"pre_seq_len": 4}, False, 0.0, {}),
        ({"pre_seq_len": 4}, True, 0.0, {"ptuning-checkpoint-misloaded": "warning"}),
        ({"pre_seq_len": 8}, False, 0.0, {"ptuning-checkpoint-misloaded": "error"}),
        ({}, False, 0.0, {"ptuning-checkpoint-misloaded": "error"}),
        ({"pre_seq_len": 4}, False, torch.nan, {"non-finite-loss-or-logits": "error"}),
    ],
)
def test_p_tuning_checkpoints(glm, settings, alone, value, expected):
    prefix = {"transformer.prefix_encoder.embedding.weight": torch.full((4, 128), value)}
    torch.save(prefix if alone else weights("glm2") | prefix, glm / "pytorch_model.bin")
    edit_json(glm / "config.json", **settings)
    assert found(glm) == expected
    assert probe_target(str(glm)).weights.prefix.length == 4
