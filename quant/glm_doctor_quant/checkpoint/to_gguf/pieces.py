"""Read a sentencepiece file, or a tokenizer.json, as llama.cpp's list of tokens."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gguf import TokenType

from ...common.families import WORD_SPLITTERS
from ...common.text import Text

BYTE = re.compile(r"<0x[0-9A-F]{2}>")
NEVER_MERGED = -1e9
NOT_NORMALIZED = Text(
    "Its tokenizer rewrites some characters ({rule}), such as full-width letters and brackets, and llama.cpp does not. "
    "Text with those gets other ids.",
    "它的分词器会改写部分字符（{rule}），例如全角字母和括号，而 llama.cpp 不会。含有这些字符的文本会得到不同的 id。",
)
SPELT_OUT = Text(
    "llama.cpp spells out the tokenizer's hand-made pieces, such as {piece}, since it would put a blank after each.",
    "分词器中手工添加的词（如 {piece}）在 llama.cpp 中会被拆开，否则每个词后都会多出一个空格。",
)
BLANK_AFTER_MARKERS = Text(
    "llama.cpp puts a blank after each special token, where this tokenizer puts one only at the start of a text.",
    "llama.cpp 会在每个特殊 token 之后加一个空格，而该分词器只在文本开头添加。",
)


@dataclass
class Pieces:
    """The errors of the functions that make it are ValueError, and the like for a damaged file."""

    tokens: dict[int, tuple[str, TokenType]]
    scores: dict[int, float] = field(default_factory=dict)  # sentencepiece's kind has these
    merges: list[str] = field(default_factory=list)  # and byte-level BPE these
    splitter: str = "default"  # llama.cpp's name for the way that text is cut into words
    adds_blank: bool = False
    start: list[int] | None = None  # the ids before every text, if the file says
    notes: list[Text] = field(default_factory=list)

    def add(self, id: int, token: Mapping[str, Any]) -> None:
        self.tokens[id] = (token["content"], TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED)


def from_sentencepiece(data: bytes) -> Pieces:
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

    try:
        model = ModelProto.FromString(data)
    except DecodeError:
        raise ValueError("tokenizer.model is damaged, or not a sentencepiece file") from None
    rules = model.normalizer_spec
    if model.trainer_spec.model_type != TrainerSpec.BPE or rules.remove_extra_whitespaces:
        raise ValueError("llama.cpp reads only BPE that keeps every blank, and tokenizer.model is of another kind")
    pieces = Pieces({}, adds_blank=rules.add_dummy_prefix)
    spelt_out = []
    for id, piece in enumerate(model.pieces):
        text, kind = piece.piece, TokenType(piece.type)  # both number their types alike
        if kind == TokenType.USER_DEFINED and rules.add_dummy_prefix:
            kind = TokenType.NORMAL
            spelt_out += [text] if len(text) > 1 else []
        elif kind == TokenType.USER_DEFINED:  # llama.cpp looks for it in the raw text
            text = text.replace("▁", " ")
        pieces.tokens[id], pieces.scores[id] = (text, kind), piece.score
    if spelt_out:
        pieces.notes.append(SPELT_OUT.format(piece=spelt_out[0]))
    if rules.precompiled_charsmap:
        pieces.notes.append(NOT_NORMALIZED.format(rule=rules.name))
    return _with_every_byte(pieces)


def from_json(tokenizer: Mapping[str, Any]) -> Pieces:
    model = tokenizer["model"]
    if model.get("type", "BPE") != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise ValueError("llama.cpp reads only plain BPE, and tokenizer.json is of another kind")
    pieces = Pieces({id: (text, TokenType.NORMAL) for text, id in model["vocab"].items()})
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    steps = _steps(tokenizer.get("normalizer")) + _steps(tokenizer.get("pre_tokenizer"))
    if any(step["type"] == "ByteLevel" for step in steps):
        pieces.merges, pieces.splitter = merges, _splitter(steps)
    else:
        _score(pieces, model, merges, steps)
    for token in tokenizer.get("added_tokens") or ():
        pieces.add(token["id"], token)
    for step in _steps(tokenizer.get("post_processor")):
        if step["type"] == "TemplateProcessing":
            text = next(place for place, part in enumerate(step["single"]) if "Sequence" in part)
            names = [part["SpecialToken"]["id"] for part in step["single"][:text]]
            pieces.start = [id for name in names for id in step["special_tokens"][name]["ids"]]
    return pieces


def _steps(step: Mapping[str, Any] | None) -> list[Mapping[str, Any]]:
    if not step:
        return []
    if step["type"] != "Sequence":
        return [step]
    inner = next(value for value in step.values() if isinstance(value, list))
    return [leaf for part in inner for leaf in _steps(part)]


def _splitter(steps: list[Mapping[str, Any]]) -> str:
    """llama.cpp has each pattern built in, under a name."""
    rules = []
    for step in steps:
        if step["type"] == "Split" and step["behavior"] == "Isolated" and not step.get("invert"):
            rules.append(step["pattern"].get("Regex"))
        elif step["type"] == "Digits" and step.get("individual_digits"):
            rules.append("digits")
        elif step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
            rules += ["words"] if step.get("use_regex", True) else []
        elif step["type"] != "NFC":  # nearly all text is in that form already
            rules.append(None)
    if tuple(rules) not in WORD_SPLITTERS:
        raise ValueError("tokenizer.json cuts text into words in an unknown way; try llama.cpp's convert_hf_to_gguf.py")
    return WORD_SPLITTERS[tuple(rules)]


def _score(pieces: Pieces, model: Mapping[str, Any], merges: list[str], steps: list[Mapping[str, Any]]) -> None:
    """This BPE came from sentencepiece. Give each token a score that puts the merges in the same order."""
    for step in steps:
        if step["type"] not in ("Prepend", "Replace", "Metaspace") or step.get("split"):
            raise ValueError(f"llama.cpp has nothing like the step {step['type']} in tokenizer.json")
        if step["type"] == "Prepend":
            pieces.adds_blank = True
        elif step["type"] == "Metaspace":
            scheme = step.get("prepend_scheme", "always" if step.get("add_prefix_space", True) else "never")
            pieces.adds_blank |= scheme != "never"
            pieces.notes += [BLANK_AFTER_MARKERS] if scheme == "first" else []
    pieces.scores = dict.fromkeys(pieces.tokens, NEVER_MERGED)
    for rank, merge in reversed([*enumerate(merges)]):
        pieces.scores[model["vocab"][merge.replace(" ", "")]] = -float(rank)
    for id, (text, _) in pieces.tokens.items():
        if BYTE.fullmatch(text):
            pieces.tokens[id] = (text, TokenType.BYTE)
    _with_every_byte(pieces)


def _with_every_byte(pieces: Pieces) -> Pieces:
    if sum(kind == TokenType.BYTE for _, kind in pieces.tokens.values()) < 256:
        raise ValueError("it has no token for each byte, so llama.cpp would fail on a character that it lacks")
    return pieces
