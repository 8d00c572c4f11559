"""Repairs to a model's JSON settings and tokenizer files."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from glm_doctor_quant.common.families import DRAFT_LAYERS, families_of
from glm_doctor_quant.common.text import Text

from ..editing.document import Document, Entry
from ..folder import Folder, file_and_class, may_define
from ..repair import Defect, Severity, repair_list, setting_defect

REPAIRS, repair = repair_list()
CONFIG, GENERATION, TOKENIZER = "config.json", "generation_config.json", "tokenizer_config.json"
WITHOUT_PAIRS = "<0.20"  # the releases of tokenizers that read merges only as text
USUAL_CLASSES = ("AutoConfig", "AutoModel", "AutoModelForCausalLM")
NO_CLASS = Text("{file} has no class {name}.", "{file} 中没有类 {name}。")
HOLDS = Text(
    "config.json announces {announced} layers, and the weights hold {held}. "
    "`glm-doctor merge` keeps the draft layer. To do without it:",
    "config.json 声明了 {announced} 层，而权重中只有 {held} 层。`glm-doctor merge` 会保留草稿层。如果不需要它：",
)
LACKS = Text("It should list {tokens}.", "其中应包含 {tokens}。")


@repair("complete-auto-map", "list the folder's own classes in auto_map", "在 auto_map 中列出目录内的类")
def complete_auto_map(folder: Folder) -> Iterator[Defect]:
    id, auto_map = "auto-map-entry-missing", folder.settings(CONFIG).get("auto_map")
    generators = {_reference(model.source.name, model.name) for model in folder.generators}
    if (
        isinstance(auto_map, dict)
        and "AutoModelForCausalLM" not in auto_map
        and str(auto_map.get("AutoModel")) in generators
    ):
        document = folder.documents[CONFIG]
        # Found by its text, which spares `check` a parser for so common a case.
        key = re.search(r'("AutoModel")\s*:\s*("[^"]*")', document.text)
        assert key
        entry = Entry(
            "AutoModel", auto_map["AutoModel"], document.text.count("\n", 0, key.start()) + 1, key.span(1), key.span(2)
        )
        edit = document.insert_before(entry, "AutoModelForCausalLM", entry.value)
        yield setting_defect(id, document, entry, edit, severity="warning")
    settings = folder.settings(TOKENIZER)
    for tokenizer in folder.tokenizers:
        if settings.get("tokenizer_class") == tokenizer.name and not settings.get("auto_map"):
            classes = {"AutoTokenizer": [_reference(tokenizer.source.name, tokenizer.name), None]}
            yield set_setting(id, folder.documents[TOKENIZER], "auto_map", classes, "error")


@repair("declare-quantization", "state the weights' bits in config.json", "在 config.json 中写明权重的量化位数")
def declare_quantization(folder: Folder) -> Iterator[Defect]:
    settings, bits = folder.settings(CONFIG), folder.context.packed_bits
    reads_it = any(family.reads_quantization_bit for code in folder.model_code for family in code.base.families)
    if not (settings and reads_it and bits):
        return
    id, document, size = "quantization-bit-missing", folder.documents[CONFIG], folder.context.packed_group_size
    stated = settings.get("quantization_group_size", 0)
    if settings.get("quantization_bit") != bits:
        advice = Text(f"The weights are int{bits}.", f"权重是 int{bits}。")
        yield set_setting(id, document, "quantization_bit", bits, "error", advice)
    # A size that does not divide the layers' widths gave them smaller groups.
    elif type(stated) is not int or bool(stated) != bool(size) or (size and stated % size):
        advice = Text(
            f"The scales' shapes say that quantization_group_size is {size}.",
            f"从缩放系数的形状可知，quantization_group_size 应为 {size}。",
        )
        yield set_setting(id, document, "quantization_group_size", size, "error", advice)


@repair(
    "declare-no-draft-layer", "state in config.json that there is no draft layer", "在 config.json 中写明没有草稿层"
)
def declare_no_draft_layer(folder: Folder) -> Iterator[Defect]:
    """Only speculative decoding uses that layer, so the model's answers stay as they are."""
    if held := folder.context.layers_without_draft:
        document = folder.documents[CONFIG]
        for entry in (table[DRAFT_LAYERS] for table in document.tables if DRAFT_LAYERS in table):
            if type(entry.value) is int and entry.value:
                advice = HOLDS.format(announced=held + entry.value, held=held)
                yield setting_defect("mtp-layer-dropped", document, entry, document.replace(entry, 0), advice=advice)


@repair("pad-on-the-left", "set the padding side that the tokenizer insists on", "设置为分词器唯一支持的左侧填充")
def pad_on_the_left(folder: Folder) -> Iterator[Defect]:
    if folder.settings(TOKENIZER).get("padding_side") == "right" and folder.pads_only_left:
        yield set_setting(
            "tokenizer-right-padding-assert", folder.documents[TOKENIZER], "padding_side", "left", "error"
        )


@repair("restore-stop-ids", "stop generating where a reply ends", "让生成在回复结束处停止")
def restore_stop_ids(folder: Folder) -> Iterator[Defect]:
    name, stops = _stop_ids(folder)
    _, absent = reply_ends(folder)
    if absent:
        advice = LACKS.format(tokens=", ".join(f"{id} ({token})" for token, id in absent.items()))
        complete = [*stops, *absent.values()]
        yield set_setting(
            "runaway-or-garbage-output", folder.documents[name], "eos_token_id", complete, "warning", advice
        )


def reply_ends(folder: Folder) -> tuple[dict[str, int], dict[str, int]]:
    """The tokens that end the model's replies, and those of them that its files do not stop at."""
    ids = dict(folder.context.added_tokens)
    ends = {token: ids[token] for token in _stop_tokens(folder, ids)}
    name, stops = _stop_ids(folder)
    are_stated = folder.settings(name) and "text_config" not in folder.settings(name)
    return ends, {token: id for token, id in ends.items() if are_stated and id not in stops}


def _stop_ids(folder: Folder) -> tuple[str, list[Any]]:
    """With their file. `generate` reads the first of these, and then nothing of the second."""
    name = GENERATION if GENERATION in folder.files else CONFIG
    stops = folder.settings(name).get("eos_token_id")
    if not isinstance(stops, list):
        stops = [] if stops is None else [stops]
    return name, stops


def _stop_tokens(folder: Folder, ids: dict[str, int]) -> tuple[str, ...]:
    config, tokenizer = folder.settings(CONFIG), folder.settings(TOKENIZER)
    for prompt in (family.prompt for family in families_of(config)):
        if prompt.stops and not prompt.builder and all(token in ids for token in prompt.stops):
            return prompt.stops
    end = tokenizer.get("eos_token")
    is_chat_model = "chat_template" in tokenizer and "ForCausalLM" in str(config.get("architectures"))
    return (end,) if is_chat_model and isinstance(end, str) and end in ids else ()


@repair(
    "write-merges-as-text", "save tokenizer.json as older releases read it", "把 tokenizer.json 存成旧版本可读的格式"
)
def write_merges_as_text(folder: Folder) -> Iterator[Defect]:
    """The file is large, so it is among the folder's files only where a repair may need it."""
    if not folder.has("tokenizers", WITHOUT_PAIRS):
        return
    settings = folder.settings("tokenizer.json")
    model = settings.get("model") or {}
    merges = model.get("merges") or []
    # Before 0.19, `ignore_merges` would be passed over, and text split otherwise.
    is_understood = not model.get("ignore_merges") or folder.has("tokenizers", ">=0.19")
    if merges and is_understood and all(isinstance(pair, list) and " " not in "".join(pair) for pair in merges):
        text = json.dumps({**settings, "model": {**model, "merges": [*map(" ".join, merges)]}}, ensure_ascii=False)
        yield Defect("tokenizer-json-too-new", "tokenizer.json", 1, "merges", files={"tokenizer.json": text.encode()})


@repair(
    "report-absent-classes",
    "find classes that auto_map names and their files lack",
    "查找 auto_map 中声明而文件中没有的类",
)
def report_absent_classes(folder: Folder) -> Iterator[Defect]:
    """Those of config.json. A tokenizer's is reported as another model's tokenizer."""
    auto_map = folder.settings(CONFIG).get("auto_map")
    if not isinstance(auto_map, dict):
        return
    for auto_class, reference in auto_map.items():
        if not isinstance(reference, str) or "--" in reference:
            continue
        file, name = file_and_class(reference)
        source = folder.sources.get(file)
        if source and source.tree.body and not may_define(source, name):
            document = folder.documents[CONFIG]
            entry = next(table[auto_class] for table in document.tables if auto_class in table)
            severity: Severity = "error" if auto_class in USUAL_CLASSES else "warning"
            advice = NO_CLASS.format(file=file, name=name)
            yield setting_defect("auto-map-class-missing", document, entry, severity=severity, advice=advice)


def _reference(file: str, cls: str) -> str:
    return f"{file.removesuffix('.py')}.{cls}"


def set_setting(
    id: str, document: Document, key: str, value: Any, severity: Severity, advice: Text | None = None
) -> Defect:
    edit = document.assign(key, value)
    if entry := document.tables[0].get(key):
        return setting_defect(id, document, entry, edit, severity=severity, advice=advice)
    return Defect(id, document.name, 1, f'"{key}": ?', edits=(edit,), severity=severity, advice=advice)
