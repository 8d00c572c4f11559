"""Read training data in the forms that people save it in."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Union

from glm_doctor_quant.common.decoding import decode
from glm_doctor_quant.common.text import DoctorError

from .chat import Message, Sample, conversation

# A conversation, a text that is learnt whole, or ids with their labels. None is a record of no known form.
Record = Union[list[Message], str, Sample, None]

LARGEST_FILE = 512 << 20
BLANKS = re.compile(r"[\s,\ufeff]*")
TURNS = ("messages", "conversations", "conversation", "dialog", "chat")
QUESTIONS = ("instruction", "prompt", "query", "question", "human", "context", "content", "input", "source", "src")
ANSWERS = (
    *("output", "response", "completion", "answer", "assistant", "target", "summary", "tgt", "chosen"),
    "label",
)
ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "function_call": "assistant"}


def read_data(path: Path) -> list[Record]:
    if not path.is_file():
        raise DoctorError(f"{path} is not a file", f"{path} 不是文件")
    if path.stat().st_size > LARGEST_FILE:
        raise DoctorError(
            f"{path} is over {LARGEST_FILE >> 20} MiB; give a part of it",
            f"{path} 超过 {LARGEST_FILE >> 20} MiB；请只提供其中一部分",
        )
    try:
        values = [*_json_values(decode(path.read_bytes()))]
    except (ValueError, RecursionError) as error:
        raise DoctorError(
            f"{path} is not JSON or JSON Lines: {error}", f"{path} 不是 JSON 或 JSON Lines：{error}"
        ) from None
    if len(values) == 1 and _record(values[0]) is None:  # one array, or an object round one
        inner = values[0].values() if isinstance(values[0], dict) else values
        values = next((value for value in inner if isinstance(value, list) and any(map(_record, value))), values)
    records = [*map(_record, values)]
    if all(record is None for record in records):
        first = json.dumps(values[0] if values else None, ensure_ascii=False)[:80]
        raise DoctorError(
            f"{path} has no samples in a known form: messages, conversations, instruction and output, prompt and "
            f"response, text, or input_ids. It starts with {first}",
            f"{path} 中没有已知格式的样本：messages、conversations、instruction 与 output、prompt 与 response、"
            f"text 或 input_ids。它的开头是 {first}",
        )
    return records


def _json_values(text: str) -> Iterator[Any]:
    """One after another, whether each has one line or many."""
    decoder, place = json.JSONDecoder(strict=False), 0
    while (blanks := BLANKS.match(text, place)) and blanks.end() < len(text):
        value, place = decoder.raw_decode(text, blanks.end())
        yield value


def _record(value: Any) -> Record:
    if _are_turns(value):
        return [*map(_message, value)]
    if not isinstance(value, dict):
        return None
    if _are_ids(value.get("input_ids")):
        ids = value["input_ids"]
        labels = value.get("labels") or ids
        if not _are_ids(labels) or len(labels) != len(ids) or min(ids, default=0) < 0:
            return None
        return Sample(ids, [label >= 0 for label in labels])
    if (messages := _messages(value)) is None:
        return _text(value["text"]) if "text" in value else None
    if value.get("system"):
        messages.insert(0, {"role": "system", "content": _text(value["system"])})
    if messages and isinstance(value.get("tools"), list) and value["tools"]:
        messages[0]["tools"] = value["tools"]
    return messages


def _messages(record: dict[str, Any]) -> list[Message] | None:
    turns = _first(record, TURNS)
    if isinstance(turns, list):
        # Some forms have a question and its answer in each item.
        parts = [[_message(turn)] if _are_turns([turn]) else _record(turn) for turn in turns]
        if not all(isinstance(part, list) for part in parts):
            return None
        messages = [message for part in parts if isinstance(part, list) for message in part]
        return messages + _turns_of(record.get("chosen") or [], "assistant")
    if record.keys().isdisjoint(QUESTIONS) or record.keys().isdisjoint(ANSWERS):
        return None
    question = _first(record, QUESTIONS)
    if record.get("instruction") and record.get("input"):
        question = f"{_text(record['instruction'])}\n{_text(record['input'])}"
    history = record.get("history") or []
    if not _are_turns(history):
        pairs = (pair for pair in history if isinstance(pair, list)) if isinstance(history, list) else ()
        history = [message for pair in pairs for message in conversation(*map(_text, pair))]
    return [*map(_message, history), *_turns_of(question, "user"), *_turns_of(_first(record, ANSWERS), "assistant")]


def _first(record: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """A table that was saved as JSON has every column in every row, so a key may be there and empty."""
    values = [record[key] for key in keys if key in record]
    return next((value for value in values if value not in (None, "")), None)


def _turns_of(value: Any, role: str) -> list[Message]:
    turns = [value] if isinstance(value, dict) else value
    return [*map(_message, turns)] if turns == [] or _are_turns(turns) else [{"role": role, "content": _text(value)}]


def _are_turns(value: Any) -> bool:
    is_list = isinstance(value, list) and bool(value)
    return is_list and all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in value)


def _are_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(id) is int for id in value)


def _message(turn: dict[str, Any]) -> Message:
    role = str(turn.get("role") or turn.get("from")).lower()
    kept = {key: value for key, value in turn.items() if value is not None}
    return kept | {"role": ROLES.get(role, role), "content": _text(_first(turn, ("content", "value", "text")))}


def _text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value):
        return "".join(_text(part.get("text")) for part in value)  # beside images
    return json.dumps(value, ensure_ascii=False)
