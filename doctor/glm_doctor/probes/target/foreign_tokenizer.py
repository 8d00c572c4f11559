"""Find tokenizer files that belong to another model than the folder's."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from glm_doctor_fixes.editing.source import constant, defaults, mentions
from glm_doctor_fixes.folder import Folder
from glm_doctor_fixes.generations import GLM_1, PUBLISHED, embedding_rows, published_with
from glm_doctor_quant.checkpoint.adapter.base_model import is_plain_decoder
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
# In these families, the embeddings have a row for each token, and only some more for padding.
PLAIN_FAMILIES = ("chatglm", "glm", "baichuan", "llama", "qwen", "mistral", "gpt2")
MOST_PADDING = 4096  # rows, or a tenth of them if that is more
IMAGE_TOKENS = 20000  # which ChatGLM-6B's first revision keeps before its text tokens
IMAGE_TOKENS_BY_ROWS = {130528: 0, 150528: IMAGE_TOKENS}
READERS = {"sentencepiece": ("SentencePieceProcessor",), "tiktoken": ("tiktoken",)}


def foreign_tokenizer(
    folder: Folder, vocabularies: Mapping[str, Vocabulary], added: Collection[int]
) -> dict[str, Text]:
    """Each such file, with what shows it."""
    faults = {file: NO_CLASS.format(name=name) for file, name in folder.absent_tokenizer_classes}
    for file, found in folder.other_models_tokenizers.items():
        faults[file] = OTHER_CODE.format(found=" / ".join(found), wanted=" / ".join(folder.generations))
    for name, vocabulary in vocabularies.items():
        if fault := next(_vocabulary_faults(folder, vocabulary, added), None):
            faults[name] = fault
    if not faults and (fault := _image_tokens_fault(folder)):
        faults["tokenizer_config.json"] = fault
    return faults


def comparable_rows(config: dict[str, Any]) -> int | None:
    """The size of the model's vocabulary, where the tokenizer's must be close to it."""
    is_plain = str(config.get("model_type") or "chatglm").startswith(PLAIN_FAMILIES)
    return embedding_rows(config) if is_plain and is_plain_decoder(config) else None


def _vocabulary_faults(folder: Folder, vocabulary: Vocabulary, added: Collection[int]) -> Iterator[Text]:
    for tokenizer in folder.tokenizers_in_use:
        formats = [name for name, marks in READERS.items() if mentions(tokenizer.source.tree, *marks)]
        if len(formats) == 1 and vocabulary.format in READERS and vocabulary.format not in formats:
            yield OTHER_FORMAT.format(found=vocabulary.format, wanted=formats[0], code=tokenizer.source.name)
    rows = comparable_rows(folder.settings("config.json"))
    # The quick look at a tokenizer.json trusts its order and reads only its start, so an alarm waits for the whole.
    if rows and vocabulary.pieces and not _fits(folder, vocabulary.pieces, rows, added):
        pieces, listed = vocabulary.read_in_full()
        if pieces and not _fits(folder, pieces, rows, {*added, *listed}):
            sizes = OTHER_SIZE.format(pieces=pieces, rows=rows)
            known = next((model for model in PUBLISHED if model.pieces == pieces), None)
            yield OF_A_KNOWN_MODEL.format(sizes=sizes, found=" / ".join(known.generations)) if known else sizes


def _image_tokens_fault(folder: Folder) -> Text | None:
    """ChatGLM-6B's tokenizer adds `num_image_tokens` to each id, so with other settings every id is wrong."""
    rows, settings = embedding_rows(folder.settings("config.json")), folder.settings("tokenizer_config.json")
    if not settings or rows not in IMAGE_TOKENS_BY_ROWS:
        return None
    for tokenizer in folder.tokenizers_in_use:
        constructor = tokenizer.method("__init__")
        default = constant(defaults(constructor).get("num_image_tokens")) if constructor else None
        found, wanted = settings.get("num_image_tokens", default), IMAGE_TOKENS_BY_ROWS[rows]
        if type(default) is int and found != wanted:
            return OTHER_OFFSET.format(found=found, wanted=wanted, rows=rows)
    return None


def _fits(folder: Folder, pieces: int, rows: int, added: Collection[int]) -> bool:
    published = published_with(rows) if folder.model_code else None
    if published and pieces in (model.pieces for model in PUBLISHED):
        return pieces == published.pieces
    spare = rows - pieces - sum(id >= pieces for id in added)
    if GLM_1 in folder.generations:
        spare -= IMAGE_TOKENS
    return pieces <= rows and spare <= max(MOST_PADDING, rows // 10)
