"""The forms in which people save training data."""

import json

import pytest

from glm_doctor import DoctorError
from glm_doctor.verification.data_file import read_data

TURNS = [{"role": "user", "content": "你好"}, {"role": "assistant", "content": "Hi"}]


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "data").write_bytes(text.encode(encoding))
    return read_data(tmp_path / "data")


@pytest.mark.parametrize(
    "record",
    [
        {"messages": TURNS},
        {"conversations": TURNS, "system": None},
        TURNS,
        {"conversations": [{"from": "human", "value": "你好"}, {"from": "gpt", "value": "Hi"}]},
        {"messages": [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "你好"}]}, TURNS[1]]},
        {"conversation": [{"input": "你好", "output": "Hi"}]},
        {"conversation": [{"human": "你好", "assistant": "Hi"}]},
        {"instruction": "你好", "input": "", "output": "Hi", "history": []},
        {"instruction": "", "input": "你好", "output": "Hi"},
        {"prompt": "你好", "response": "Hi"},
        {"prompt": TURNS[:1], "completion": TURNS[1:]},
        {"prompt": "你好", "chosen": "Hi", "rejected": "No"},
        {"content": "你好", "summary": "Hi"},
    ],
)
def test_forms_of_a_sample(tmp_path, record):
    (messages,) = read(tmp_path, json.dumps(record))
    assert [{"role": turn["role"], "content": turn["content"]} for turn in messages] == TURNS


def test_system_history_and_input(tmp_path):
    record = {"system": "s", "history": [["a", "b"]], "instruction": "c", "input": "d", "output": 5}
    (messages,) = read(tmp_path, json.dumps(record))
    assert [turn["content"] for turn in messages] == ["s", "a", "b", "c\nd", "5"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "gbk", "utf-16"])
@pytest.mark.parametrize("form", ["{0}\r\n\r\n{0}\r\n", "[{0}, {0}]", "{0},\n{0},", '{{"data": [{0}, {0}]}}'])
def test_forms_of_a_file(tmp_path, form, encoding):
    record = json.dumps({"messages": TURNS}, ensure_ascii=False, indent=1)
    assert read(tmp_path, form.format(record), encoding) == [TURNS, TURNS]


@pytest.mark.parametrize(
    ("text", "words"),
    [("", "no samples"), ("[]", "no samples"), ('{"a": 1}', '{"a": 1}'), ('{"text": "a"}\n{"te', "line 2")],
)
def test_bad_files(tmp_path, text, words):
    with pytest.raises(DoctorError, match=words):
        read(tmp_path, text)
