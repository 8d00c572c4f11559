"""A model's tokenizer, chat template and stop ids, as llama.cpp takes them."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gguf import TokenType

from ...common.chat_templates import AS_TEXT, ASSISTANT, TWO_MARKERS, USER
from ...common.decoding import decode
from ...common.families import Family, families_by_code, family_of
from ...common.text import DoctorError, Text
from ..converting.model import CHAT_SAMPLING
from ..converting.tokenizer import added_tokens, fast_tokenizer, is_spelt, respelt, tokenizer_family
from ..files.reader import Checkpoint
from .pieces import NEVER_MERGED, Pieces, from_json, from_sentencepiece

SAMPLING: dict[str, type] = {"temperature": float, "top_k": int, "top_p": float, "repetition_penalty": float}
NO_TEMPLATE = Text(
    "It has no chat template, so use it to complete text. llama.cpp's chat would use a format that it never saw.",
    "它没有对话模板，请只用于续写文本。llama.cpp 的对话功能会使用它没见过的格式。",
)


@dataclass(frozen=True)
class Vocabulary:
    tokens: list[str]  # one for each row of the embeddings
    types: list[TokenType]
    scores: list[float]  # sentencepiece's kind has these
    merges: list[str]  # and byte-level BPE these
    splitter: str  # `tokenizer.ggml.pre`
    adds_blank: bool  # before a text, and after each special token
    special: dict[str, int]  # the ids of "bos", "unk" and "pad", as far as it has them
    adds_bos: bool
    stops: list[int]  # the tokenizer's own end first
    template: str
    sampling: dict[str, float]  # by the names in generation_config.json
    notes: tuple[Text, ...]


def read_vocabulary(model: Checkpoint, rows: int) -> Vocabulary:
    try:
        return _vocabulary(model, rows)
    except (ValueError, LookupError, TypeError, AttributeError, StopIteration, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise DoctorError(
            f"cannot convert the tokenizer in {model.folder}: {cause}", f"无法转换 {model.folder} 中的分词器：{cause}"
        ) from None


def _vocabulary(model: Checkpoint, rows: int) -> Vocabulary:
    settings = model.settings("tokenizer_config.json")
    generation = model.settings("generation_config.json")
    family, pieces = _read_pieces(model, settings)
    if max(pieces.tokens) >= rows:
        raise ValueError(f"it has the id {max(pieces.tokens)}, and the model has only {rows} embeddings")
    if family.native_type:
        generation = generation or CHAT_SAMPLING
    template = _template(model, settings, family) or _template_by_ids(pieces, generation, family)
    ids = {text: id for id, (text, _) in pieces.tokens.items()}
    special = {}
    for role in ("bos", "eos", "unk", "pad"):
        named = settings.get(f"{role}_token")
        text = named.get("content") if isinstance(named, dict) else named
        id = ids.get(text or "", model.config.get(f"{role}_token_id"))
        if type(id) is int and id in pieces.tokens:
            special[role] = id
    stops = [special.pop("eos", None), *_listed(generation), *_listed(model.config), *map(ids.get, family.prompt.stops)]
    stops = [id for id in dict.fromkeys(stops) if type(id) is int and id in pieces.tokens]
    if not stops:
        raise ValueError("it names no token that ends a reply; set eos_token in tokenizer_config.json")
    start = _start(pieces, settings, family, special)
    if len(start) == 1:  # llama.cpp can add no more. Several stand in the chat template.
        special["bos"] = start[0]
    tokens, types = zip(*(pieces.tokens.get(id, (f"[PAD{id}]", TokenType.UNUSED)) for id in range(rows)))
    if len(set(tokens)) < rows:
        raise ValueError(f"two ids have the token {Counter(tokens).most_common(1)[0][0]!r}, which llama.cpp refuses")
    return Vocabulary(
        tokens=list(tokens),
        types=list(types),
        scores=[pieces.scores.get(id, NEVER_MERGED) for id in range(rows)] if pieces.scores else [],
        merges=pieces.merges,
        splitter=pieces.splitter,
        adds_blank=pieces.adds_blank,
        special=special,
        adds_bos=len(start) == 1,
        stops=stops,  # type: ignore[arg-type]
        template=template,
        sampling=_sampling(generation),
        notes=(*pieces.notes, *([] if template else [NO_TEMPLATE])),
    )


def _sampling(generation: Mapping[str, Any]) -> dict[str, float]:
    """transformers ignores the other settings of a model that does not sample."""
    kinds = SAMPLING if generation.get("do_sample") else {"repetition_penalty": float}
    given = {name: generation.get(name) for name in kinds}
    return {
        name: kinds[name](value)
        for name, value in given.items()
        if isinstance(value, (int, float)) and 0 <= value < 1e9
    }


def _listed(settings: Mapping[str, Any]) -> list[Any]:
    ids = settings.get("eos_token_id")
    return ids if isinstance(ids, list) else [ids]


def _read_pieces(model: Checkpoint, settings: Mapping[str, Any]) -> tuple[Family, Pieces]:
    """The family too, because only the tokenizer tells ChatGLM's generations apart."""
    family = family_of(model.config)
    data = model.content("tokenizer.model")
    is_fast = "tokenizer.json" in model.files and not (data and families_by_code(model.config))
    if is_fast:
        pieces = from_json(model.settings("tokenizer.json"))
    elif not data:
        raise ValueError("tokenizer.json or tokenizer.model is missing; copy it from the original model")
    else:
        if family.native_type:
            family = tokenizer_family(model, data, settings)
        if family.word_pattern:
            pieces = from_json(json.loads(fast_tokenizer(model, 0).files["tokenizer.json"]))
        else:
            pieces = from_sentencepiece(data)
        for marker in family.prompt.markers:
            kind = TokenType.CONTROL if is_spelt(marker, family.prompt) else TokenType.UNUSED
            pieces.tokens[len(pieces.tokens)] = (marker, kind)
    for id, token in added_tokens(settings, model.settings("added_tokens.json")).items():
        if id not in pieces.tokens or (not family.prompt.markers and pieces.tokens[id][1] == TokenType.NORMAL):
            pieces.add(id, token)
    return family, pieces


def _start(pieces: Pieces, settings: Mapping[str, Any], family: Family, special: Mapping[str, int]) -> list[int]:
    if pieces.start is not None:
        return pieces.start
    is_usual = bool(pieces.scores) and not family.code_names  # Llama's tokenizer adds it unless it is told not to
    return [special["bos"]] if settings.get("add_bos_token", is_usual) and "bos" in special else []


def _template(model: Checkpoint, settings: Mapping[str, Any], family: Family) -> str:
    template = decode(model.content("chat_template.jinja")) or settings.get("chat_template")
    if isinstance(template, list):
        template = {named["name"]: named["template"] for named in template}["default"]
    if family.prompt.markers:
        template = respelt(template, family.prompt)
    # llama.cpp would not drop the character by which our templates keep a marker in a message as text.
    return (template or family.prompt.template).replace(AS_TEXT, "")


def _template_by_ids(pieces: Pieces, generation: Mapping[str, Any], family: Family) -> str:
    """For a chat model whose format is only in its code. This makes special tokens of its markers."""
    ids = [generation[name] for name in family.prompt.role_ids if name in generation]
    if len(ids) != 2:
        return ""
    template = TWO_MARKERS
    for word, id in zip((USER, ASSISTANT), ids):
        marker = pieces.tokens[id][0]
        pieces.tokens[id] = (marker, TokenType.CONTROL)
        template = template.replace(word, "{{ " + json.dumps(marker, ensure_ascii=False) + " }}")
    return template
