"""Repairs to fast tokenizers, which transformers 5 builds in a way of its own."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from glm_doctor_quant.common.families import TOKENIZERS_WITH_NEW_PAD, TOKENIZERS_WITH_SETTINGS

from ..editing.source import last_name, parameters
from ..folder import Folder
from ..repair import Defect, call, defect, repair_list, setting_defect

REPAIRS, repair = repair_list()
DRIFT = "tokenizer-output-drift"
MARKER_SETTINGS = {"add_bos_token": True, "add_eos_token": False}  # with their defaults


def follows_settings(name: object) -> bool:
    """Whether transformers 4 lets this built-in tokenizer's settings overrule its tokenizer.json."""
    return str(name).removesuffix("Fast") in TOKENIZERS_WITH_SETTINGS


@repair("keep-tokenizer-pipeline", "build the fast tokenizer from its whole file", "用完整的文件构建快速分词器")
def keep_tokenizer_pipeline(folder: Folder) -> Iterator[Defect]:
    for tokenizer in folder.tokenizers:
        constructor = tokenizer.method("__init__")
        if tokenizer.is_fast_tokenizer and constructor and "vocab" not in parameters(constructor):
            names = sorted(parameters(constructor) & MARKER_SETTINGS.keys())
            wire = call("tokenizer.keep_pipeline", tokenizer.name, *map(repr, names))
            yield defect(DRIFT, tokenizer.source, constructor, wire, form="own-fast-class", severity="error")


@repair(
    "write-start-token", "make tokenizer.json add what the settings ask for", "让 tokenizer.json 按设置添加起止 token"
)
def write_start_token(folder: Folder) -> Iterator[Defect]:
    """tokenizer.json is large, so it is among the folder's files only where this can apply."""
    settings, document = folder.settings("tokenizer_config.json"), folder.documents.get("tokenizer.json")
    classes = [settings.get("tokenizer_class"), *(last_name(it) for own in folder.tokenizers for it in own.node.bases)]
    if not (document and folder.model_code and "add_bos_token" in settings and any(map(follows_settings, classes))):
        return
    # Found by their text, which spares `check` the parsing of the vocabulary.
    added, processor = (_value(document.text, key) for key in ("added_tokens", "post_processor"))
    if not (added and processor):
        return
    ids = {token["content"]: token["id"] for token in added[0] or ()}
    start, end = (
        [_content(settings.get(name[4:]))] if settings.get(name, default) else []
        for name, default in MARKER_SETTINGS.items()
    )
    wanted = _template(start, end, ids) if ids.keys() >= {*start, *end} else None
    if wanted and _markers(processor[0]) != _markers(wanted):
        text = document.text[: processor[1]] + json.dumps(wanted, ensure_ascii=False) + document.text[processor[2] :]
        code = f'"add_bos_token": {json.dumps(settings["add_bos_token"])}'
        yield Defect(
            DRIFT, "tokenizer_config.json", 1, code, "markers-in-settings", files={document.name: text.encode()}
        )


@repair("declare-no-pad-token", "state that the tokenizer has no pad token", "写明分词器没有填充 token")
def declare_no_pad_token(folder: Folder) -> Iterator[Defect]:
    """transformers 5 would pad with a token of its own choice, which the model may have no row for."""
    settings = folder.settings("tokenizer_config.json")
    gains_one = str(settings.get("tokenizer_class")).removesuffix("Fast") in TOKENIZERS_WITH_NEW_PAD
    if folder.model_code and gains_one and "pad_token" not in settings | folder.settings("special_tokens_map.json"):
        document = folder.documents["tokenizer_config.json"]
        entry = document.tables[0]["tokenizer_class"]
        edit = document.insert_before(entry, "pad_token", None)
        yield setting_defect(DRIFT, document, entry, edit, form="default-pad-token")


def _value(text: str, key: str) -> tuple[Any, int, int] | None:
    """The first value under this key, and where it starts and ends."""
    match = re.search(rf'"{key}"\s*:\s*(?=[\[{{n])', text)
    if match is None:
        return None
    try:
        value, end = json.JSONDecoder().raw_decode(text, match.end())
    except ValueError:  # a damaged file has a finding of its own
        return None
    return value, match.end(), end


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _markers(processor: Any) -> list[str]:
    """The tokens that it adds to one text."""
    steps = (processor or {}).get("processors", [processor or {}])
    return [part["SpecialToken"]["id"] for step in steps for part in step.get("single", ()) if "SpecialToken" in part]


def _template(start: list[str], end: list[str], ids: dict[str, int]) -> dict[str, Any]:
    """What `update_post_processor` builds in transformers 4."""

    def around(text: str, type_id: int) -> list[dict[str, Any]]:
        before, after = ([{"SpecialToken": {"id": it, "type_id": type_id}} for it in side] for side in (start, end))
        return [*before, {"Sequence": {"id": text, "type_id": type_id}}, *after]

    return {
        "type": "TemplateProcessing",
        "single": around("A", 0),
        "pair": around("A", 0) + around("B", 1),
        "special_tokens": {token: {"id": token, "ids": [ids[token]], "tokens": [token]} for token in start + end},
    }
