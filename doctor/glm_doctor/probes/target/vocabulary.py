"""Look at a tokenizer's files without loading them: some hold tens of megabytes."""

from __future__ import annotations

import json
import mmap
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from glm_doctor_fixes import Survey
from glm_doctor_quant.checkpoint.reading import LFS_POINTER, POINTER, read_settings
from glm_doctor_quant.common.decoding import decode
from glm_doctor_quant.common.families import VOCABULARY_FILES, family_of
from glm_doctor_quant.common.text import DoctorError, Text

ABSENT = Text("absent", "不存在")
CUT_OFF = Text("cut off", "文件不完整")
WEB_PAGE = Text("a web page, not the file itself", "是网页，不是文件本身")
BEYOND = Text("{name} is {id}, but the vocabulary ends at {last}", "{name} 是 {id}，而词表的最大 id 是 {last}")
ADDED_TOKENS_BYTES = 1 << 20
LARGEST_PIECES_FILE = 64 << 20
PIECES_IN_A_RUN = 128
SHORT_PIECE = b"|".join(b"\\x%02x.{%d}" % (size, size) for size in range(6, 64))
SHORT_PIECES = rb"(?s)(?:\n(?:%s)){%d}" % (SHORT_PIECE, PIECES_IN_A_RUN)


@dataclass(frozen=True)
class Vocabulary:
    path: Path
    fault: Text | None = None
    format: Literal["sentencepiece", "tiktoken", "json"] | None = None
    pieces: int | None = None  # without the added tokens

    def read_in_full(self) -> tuple[int | None, set[int]]:
        """The number of pieces, and the ids of the added tokens that the file itself lists."""
        if self.format != "json":
            return self.pieces, set()
        try:
            content = json.loads(decode(self.path.read_bytes()))
            if self.path.name != "tokenizer.json":
                return len(content), set()
            return len(content["model"]["vocab"]), {int(token["id"]) for token in content.get("added_tokens") or ()}
        except (ValueError, LookupError, TypeError, RecursionError, DoctorError):
            return None, set()


def read_vocabularies(directory: Path, code: Survey, added_tokens: dict[str, int]) -> dict[str, Vocabulary]:
    """The files that the tokenizer would read."""
    names = {name for tokenizer in code.tokenizer_code for name in tokenizer.vocabulary_files}
    if not names or "tokenizer_config.json" not in code.files:
        names = {name for name in VOCABULARY_FILES if (directory / name).is_file()}
        if "tokenizer.json" in names:  # a tokenizer with this file reads nothing else
            names = {"tokenizer.json"}
    return {name: _vocabulary(directory / name, added_tokens) for name in sorted(names)}


def _vocabulary(path: Path, added_tokens: dict[str, int]) -> Vocabulary:
    if not path.is_file():
        return Vocabulary(path, ABSENT)
    start, end = _ends(path)
    if start.startswith(LFS_POINTER):
        return Vocabulary(path, POINTER)
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return Vocabulary(path, WEB_PAGE)
    if path.suffix == ".json":
        # Inside a quoted token a brace can stand anywhere, but never last in a whole file.
        if not re.search(rb"[\d\s\]}]\}[\s\0]*\Z", end.replace(b"\0", b"")):
            return Vocabulary(path, CUT_OFF)
        return Vocabulary(path, format="json", pieces=_pieces_in_json(path, end))
    if path.suffix != ".model" or path.stat().st_size > LARGEST_PIECES_FILE:
        return Vocabulary(path)
    if re.match(rb"[A-Za-z0-9+/=]+ 0\r?\n", start):  # tiktoken's ranks, which GLM-4's added tokens follow
        last = re.search(rb" (\d+)\s*\Z", end)
        if not last or int(last[1]) + 1 < min(added_tokens.values(), default=0):
            return Vocabulary(path, CUT_OFF)
        return Vocabulary(path, format="tiktoken", pieces=int(last[1]) + 1)
    if start and not start.startswith(b"\n"):
        return Vocabulary(path)
    pieces = _pieces_in_protobuf(path.read_bytes())
    return Vocabulary(path, format="sentencepiece", pieces=pieces) if pieces else Vocabulary(path, CUT_OFF)


def _pieces_in_protobuf(data: bytes) -> int | None:
    """None if it is cut off. A sentencepiece model is a run of pieces and then its settings, each with its length."""
    many_pieces, one_header = re.compile(SHORT_PIECES), re.compile(rb"(?s)(.)([\x80-\xff]{0,4}[\x00-\x7f])")
    position, field, pieces, next_run = 0, 0, 0, 0
    while position < len(data):
        if pieces >= next_run:
            if run := many_pieces.match(data, position):
                position, field, pieces = run.end(), 1, pieces + PIECES_IN_A_RUN
                continue
            next_run = pieces + PIECES_IN_A_RUN  # a long piece or the end is near, so go one by one
        header = one_header.match(data, position)
        if header is None:
            return None
        field = header[1][0] >> 3
        if field == 1:
            pieces += 1
        position = header.end() + sum((byte & 127) << 7 * index for index, byte in enumerate(header[2]))
    return pieces if position == len(data) and field > 1 else None


def _pieces_in_json(path: Path, end: bytes) -> int | None:
    """By the last id of the table, which ends vocab.json and stands before the merges in tokenizer.json."""
    if path.name == "tokenizer.json":
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            merges = data.find(b'"merges"')
            while merges >= 0 and not re.match(rb"\s*:\s*\[", data[merges + 8 : merges + 40]):  # that was a token
                merges = data.find(b'"merges"', merges + 1)
            end = data[max(merges - 256, 0) : max(merges, 0)]
    last = re.search(rb":\s*(\d{1,9})\s*\}[\s,]*\Z", end)
    return int(last[1]) + 1 if last else None


def has_paired_merges(directory: Path) -> bool:
    path = directory / "tokenizer.json"
    return path.is_file() and re.search(rb'"\s*\]\s*\]\s*\}\s*\}\s*\Z', _ends(path)[1]) is not None


def read_added_tokens(directory: Path, settings: dict[str, Any]) -> dict[str, int]:
    """From tokenizer_config.json, or else from the start of tokenizer.json, where transformers 5 keeps them."""
    try:
        if "added_tokens_decoder" in settings:
            return {token["content"]: int(id) for id, token in settings["added_tokens_decoder"].items()}
        with (directory / "tokenizer.json").open(encoding="utf-8", errors="replace") as file:
            rest = file.read(ADDED_TOKENS_BYTES).partition('"added_tokens":')[2]
        return {token["content"]: int(token["id"]) for token in json.JSONDecoder().raw_decode(rest.lstrip())[0]}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}


def special_tokens(added_tokens: dict[str, int]) -> tuple[tuple[str, int], ...]:
    return tuple((token, id) for token, id in added_tokens.items() if token.startswith("<"))


def added_ids(directory: Path, added_tokens: dict[str, int]) -> set[int]:
    """With those of added_tokens.json, which is their only place before transformers 4.34."""
    try:
        older = read_settings(directory / "added_tokens.json")
    except DoctorError:
        older = {}
    return {id for id in (*added_tokens.values(), *older.values()) if type(id) is int}


def marker_ids(config: dict[str, Any]) -> dict[str, int]:
    """The ids that the model searches its input for."""
    published = family_of(config).prompt.marker_ids
    ids = {name: config.get(name, default) for name, (default, *_) in published.items()}
    return {name: id for name, id in ids.items() if type(id) is int}


def foreign_ids(config: dict[str, Any]) -> Iterator[Text]:
    size = config.get("vocab_size")
    for name, id in marker_ids(config).items():
        if type(size) is int and id >= size:
            yield BEYOND.format(name=name, id=id, last=size - 1)


def _ends(path: Path) -> tuple[bytes, bytes]:
    with path.open("rb") as file:
        start = file.read(256)
        file.seek(max(file.seek(0, os.SEEK_END) - 256, 0))
        return start, file.read()
