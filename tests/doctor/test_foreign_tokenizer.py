"""Tokenizer files of another model."""

import base64
import json
import shutil

import pytest

from support.models import SOURCES, edit, edit_json, lay_out, repair
from support.using import doctor, doctor_json

ID = "tokenizer-of-another-model"
CODE = "tokenization_chatglm.py"


def evidence(folder):
    findings = doctor_json("check", folder)["findings"]
    return " ".join(line for found in findings if found["id"] == ID for line in found["evidence"])


def sentencepiece_file(pieces):
    """Every 1000th piece is too long for the quick count."""
    texts = (b"x" * (100 if index % 1000 == 0 else 5) for index in range(pieces))
    fields = (b"\n" + bytes([len(text)]) + text + b"\x15\0\0\0\0" for text in texts)
    return b"".join(b"\n" + bytes([len(field)]) + field for field in fields) + b"\x12\x02\x18\x02"


def tiktoken_file(pieces):
    return b"".join(base64.b64encode(b"%d" % rank) + b" %d\n" % rank for rank in range(pieces))


def with_sizes(folder, rows, pieces):
    edit_json(folder / "config.json", padded_vocab_size=rows)
    (folder / "tokenizer.model").write_bytes(sentencepiece_file(pieces))
    return folder


@pytest.mark.parametrize(
    ("model", "other"), [("glm4", "glm2"), ("glm2", "glm4"), ("glm1", "glm2"), ("glm2", "glm1"), ("glm4", "glm1")]
)
def test_another_generations_code_is_an_error_that_stays(tmp_path, model, other):
    folder = lay_out(model, tmp_path / "model")
    edit_json(
        folder / "config.json", **{"position_encoding_2d": True} if model == "glm1" else {"padded_vocab_size": 128}
    )
    assert not evidence(folder)
    shutil.copy(SOURCES / other / CODE, folder)
    assert CODE in evidence(folder)
    done = doctor("fix", folder, "--apply")
    assert done.exit_code == 1
    assert ID in done.stdout.splitlines()[0]
    assert (folder / CODE).read_bytes() == (SOURCES / other / CODE).read_bytes()
    assert "nothing to repair" not in doctor("fix", folder, "--apply").stdout


def test_another_familys_code_with_its_own_settings(tmp_path):
    folder, other = lay_out("glm2", tmp_path / "model"), lay_out("baichuan", tmp_path / "other")
    edit_json(folder / "config.json", padded_vocab_size=128)
    shutil.copy(other / "tokenization_baichuan.py", folder)
    assert not evidence(folder)  # nothing loads it
    shutil.copy(other / "tokenizer_config.json", folder)
    assert "Baichuan" in evidence(folder)


def test_a_model_trained_with_another_familys_tokenizer(tmp_path):
    folder, other = lay_out("baichuan", tmp_path / "model"), lay_out("glm2", tmp_path / "other")
    for name in (CODE, "tokenizer_config.json"):
        shutil.copy(other / name, folder)
    edit_json(folder / "config.json", vocab_size=65024)
    (folder / "tokenizer.model").write_bytes(sentencepiece_file(64789))
    assert not evidence(folder)


def test_chatglm2_is_told_from_chatglm3(tmp_path):
    folder = with_sizes(lay_out("glm2", tmp_path / "model"), 65024, 64789)
    edit(
        folder / "modeling_chatglm.py", "from .maths", "prompt = lambda tokenizer: tokenizer.build_prompt\nfrom .maths"
    )
    assert "ChatGLM3, and the model is ChatGLM2" in evidence(folder)
    edit_json(folder / "config.json", _name_or_path="THUDM/chatglm3-6b")
    assert not evidence(folder)


def test_settings_that_shift_every_id(tmp_path):
    folder = lay_out("glm1", tmp_path / "model")
    edit_json(folder / "config.json", vocab_size=130528)
    (folder / "tokenizer.model").write_bytes(sentencepiece_file(130344))
    assert not evidence(folder)
    edit_json(folder / "tokenizer_config.json", num_image_tokens=...)
    assert "num_image_tokens is 5" in evidence(folder)


def test_a_class_that_its_file_lacks(tmp_path):
    folder = lay_out("glm2", tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["tokenization_chatglm.Other", None]})
    assert "no class Other" in evidence(folder)
    with (folder / CODE).open("a") as file:
        file.write("Other = ChatGLMTokenizer\n")
    assert not evidence(folder)


def test_a_vocabulary_in_another_format(tmp_path):
    folder = repair(lay_out("glm2", tmp_path / "model"))
    (folder / "tokenizer.model").write_bytes(tiktoken_file(60))
    assert "it is a tiktoken file" in evidence(folder)


@pytest.mark.parametrize(
    ("rows", "pieces", "fits"),
    [
        (65024, 64789, True),
        (65024, 65024, True),
        (65536, 64789, True),
        (65024, 65025, False),
        (65024, 64000, False),
        (65024, 32000, False),
    ],
)
def test_the_size_of_the_vocabulary(tmp_path, rows, pieces, fits):
    found = evidence(with_sizes(lay_out("glm2", tmp_path / "model"), rows, pieces))
    assert not found if fits else f"it has {pieces} tokens" in found


def test_added_tokens_count(tmp_path):
    folder = with_sizes(lay_out("glm2", tmp_path / "model"), 20000, 10000)
    assert evidence(folder)
    (folder / "added_tokens.json").write_text(json.dumps({f"<{id}>": id for id in range(10000, 20000)}))
    assert not evidence(folder)


@pytest.mark.parametrize("sort_keys", [False, True])
def test_a_tokenizer_json(tmp_path, sort_keys):
    vocabulary = {"merges": 0, **{f"t{9999 - id}": id for id in range(1, 9000)}}
    content = {"added_tokens": [], "model": {"vocab": vocabulary, "merges": ["a b"]}}
    if sort_keys:
        content["model"]["vocab"] = dict(sorted(vocabulary.items()))
    (tmp_path / "tokenizer.json").write_text(json.dumps(content, indent=2))
    edit_json(tmp_path / "config.json", model_type="llama", vocab_size=9024)
    assert not evidence(tmp_path)
    edit_json(tmp_path / "config.json", vocab_size=32000)
    assert "it has 9000 tokens" in evidence(tmp_path)


def test_more_added_tokens_than_the_quick_look_reads(tmp_path):
    added = [{"id": id, "content": f"<{id}>".ljust(200)} for id in range(1, 6001)]
    content = {"added_tokens": added, "model": {"vocab": {"a": 0}, "merges": ["a a"]}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(content, indent=2))
    edit_json(tmp_path / "config.json", model_type="gpt2", vocab_size=6001)
    assert not evidence(tmp_path)
