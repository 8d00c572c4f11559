"""Find tokenizer files that belong to another model than the folder's."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from glm_doctor_fixes import READERS, Survey
from glm_doctor_quant.checkpoint.reading import is_plain_decoder
from glm_doctor_quant.common.families import FAMILIES, Family, embedding_rows, family_of, published_with
from glm_doctor_quant.common.text import Text

from .vocabulary import Vocabulary

OTHER_CODE = Text(
    "it is the tokenizer of {found}, and the model is {wanted}", "它是 {found} 的分词器，而模型是 {wanted}"
)
NO_CLASS = Text(
    "it has no class {name}, which tokenizer_config.json names", "其中没有 tokenizer_config.json 指定的类 {name}"
)
OTHER_FORMAT = Text(
    "it is a {found} file, and {code} reads a {wanted} file", "它是 {found} 格式，而 {code} 读取的是 {wanted} 格式"
)
OTHER_SIZE = Text(
    "it has {pieces} tokens, and config.json has a vocabulary of {rows}",
    "其中有 {pieces} 个 token，而 config.json 的词表大小是 {rows}",
)
OTHER_OFFSET = Text(
    "with it, num_image_tokens is {found}, and a vocabulary of {rows} needs {wanted}",
    "按它的设置 num_image_tokens 为 {found}，而大小为 {rows} 的词表需要 {wanted}",
)
OF_A_KNOWN_MODEL = Text("{sizes}; it has the size of {found}'s", "{sizes}；它的大小与 {found} 的词表相同")
MOST_PADDING = 4096  # rows, or a tenth of them if that is more


def foreign_tokenizer(code: Survey, vocabularies: Mapping[str, Vocabulary], added: Collection[int]) -> dict[str, Text]:
    """Each such file, with what shows it."""
    faults = {file: NO_CLASS.format(name=name) for file, name in code.absent_tokenizer_classes}
    for file, found in code.other_models_tokenizers.items():
        faults[file] = OTHER_CODE.format(found=_names(found), wanted=_names(code.fitting_tokenizers))
    for name, vocabulary in vocabularies.items():
        if fault := _format_fault(code, vocabulary) or _size_fault(code, vocabulary, added):
            faults[name] = fault
    if not faults and (fault := _image_tokens_fault(code)):
        faults["tokenizer_config.json"] = fault
    return faults


def comparable_rows(config: dict[str, Any]) -> int | None:
    """The size of the model's vocabulary, where the tokenizer's must be close to it."""
    return embedding_rows(config) if family_of(config).has_plain_vocabulary and is_plain_decoder(config) else None


def _format_fault(code: Survey, vocabulary: Vocabulary) -> Text | None:
    for tokenizer in code.tokenizer_code:
        if len(tokenizer.formats) == 1 and vocabulary.format in READERS and vocabulary.format not in tokenizer.formats:
            return OTHER_FORMAT.format(found=vocabulary.format, wanted=tokenizer.formats[0], code=tokenizer.file)
    return None


def _size_fault(code: Survey, vocabulary: Vocabulary, added: Collection[int]) -> Text | None:
    rows = comparable_rows(code.settings("config.json"))
    if not rows or not vocabulary.pieces or _fits(code, vocabulary.pieces, rows, added):
        return None
    # The quick look at a tokenizer.json trusts its order and reads only its start, so an alarm waits for the whole.
    pieces, listed = vocabulary.read_in_full()
    if not pieces or _fits(code, pieces, rows, {*added, *listed}):
        return None
    sizes = OTHER_SIZE.format(pieces=pieces, rows=rows)
    known = _with_pieces(pieces)
    return OF_A_KNOWN_MODEL.format(sizes=sizes, found=_names(known)) if known else sizes


def _image_tokens_fault(code: Survey) -> Text | None:
    """The tokenizer adds `num_image_tokens` to each id, so with other settings every id is wrong."""
    rows = embedding_rows(code.settings("config.json")) or 0
    wanted = next((family.image_tokens[rows] for family in FAMILIES if rows in family.image_tokens), None)
    settings = code.settings("tokenizer_config.json")
    if not settings or wanted is None:
        return None
    for tokenizer in code.tokenizer_code:
        default = tokenizer.defaults.get("num_image_tokens")
        found = settings.get("num_image_tokens", default)
        if type(default) is int and found != wanted:
            return OTHER_OFFSET.format(found=found, wanted=wanted, rows=rows)
    return None


def _fits(code: Survey, pieces: int, rows: int, added: Collection[int]) -> bool:
    published = published_with(rows)
    if code.fitting_tokenizers and published and _with_pieces(pieces):
        return any(family.pieces[rows] == pieces for family in published)
    images = max((count for family in code.fitting_tokenizers for count in family.image_tokens.values()), default=0)
    spare = rows - pieces - images - sum(id >= pieces for id in added)
    return pieces <= rows and spare <= max(MOST_PADDING, rows // 10)


def _with_pieces(pieces: int) -> list[Family]:
    return [family for family in FAMILIES if pieces in family.pieces.values()]


def _names(families: list[Family]) -> str:
    return " / ".join(family.name for family in families)
