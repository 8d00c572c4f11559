"""Scripts that were written for another generation of the model. Only their authors can say what they meant."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from glm_doctor_quant.common.families import FAMILIES, PREFIX_ENCODER, UNKNOWN, of_all
from glm_doctor_quant.common.text import Text

from ...context import KnownModel
from ...editing.source import Source, calls, constant, last_name, nodes
from ...folder import Folder
from ...repair import Defect, Severity, defect, repair_list
from .flow import is_conditional, library_class, model_loads, owner_of
from .guards import allows_for_versions
from .paths import scripts_of_the_model

REPAIRS, repair = repair_list()
CHAT_METHODS = ("chat", "stream_chat", "stream_generate")
PROMPT_BUILDERS = of_all(lambda family: [family.prompt.builder, *family.prompt.helpers])
MARKER_IDS = {id for family in FAMILIES for ids in family.prompt.marker_ids.values() for id in ids}
HEAD = UNKNOWN.layers.head  # as most scripts name it
LACKS = Text("{model} has no `{name}`.", "{model} 没有 `{name}`。")
OTHER_IDS = Text("The marker ids of {model} are {ids}.", "{model} 的标记 id 是 {ids}。")
NO_LENGTH = Text("Nothing sets `pre_seq_len` before the model is built.", "构建模型之前没有设置 `pre_seq_len`。")
LAYERS_ARE = Text("The layers of {model} are `{stack}.N`.", "{model} 的层名是 `{stack}.N`。")
Mismatch = tuple[str, ast.expr, Text]


@repair("report-other-generation", "find what a script expects and the model lacks", "查找脚本需要而模型没有的内容")
def report_other_generation(folder: Folder) -> Iterator[Defect]:
    for script, model in scripts_of_the_model(folder):
        if model.is_guessed or not calls(script.tree, "from_pretrained"):
            continue
        for id, node, advice in (*_members(script, model), *_numbers_and_names(script, model)):
            severity: Severity = "warning" if is_conditional(script, node) else "error"
            if not allows_for_versions(script, node):
                yield defect(id, script, node, severity=severity, advice=advice)


def _members(script: Source, model: KnownModel) -> Iterator[Mismatch]:
    own = {function.name for function in nodes(script.tree, ast.FunctionDef)}
    own |= {node.attr for node in nodes(script.tree, ast.Attribute) if isinstance(node.ctx, ast.Store)}
    has_length = model.pre_seq_len or "pre_seq_len" in script.text
    chat_methods = model.members or (() if model.auto_classes is None else CHAT_METHODS)
    builders = model.tokenizer_members or PROMPT_BUILDERS
    for node in nodes(script.tree, ast.Attribute):
        if node.attr not in (HEAD, PREFIX_ENCODER, *CHAT_METHODS, *PROMPT_BUILDERS):
            continue
        owner, lacks = last_name(node.value).lower(), LACKS.format(model=model.name, name=node.attr)
        if node.attr == HEAD and "model" in owner and model.members and HEAD not in model.members:
            if isinstance(node.ctx, ast.Load):
                yield "script-model-generation-mismatch", node, lacks
        elif node.attr in own:
            continue
        elif node.attr in CHAT_METHODS and "model" in owner and node.attr not in chat_methods:
            yield "model-chat-method-missing", node, lacks
        elif node.attr in PROMPT_BUILDERS and "tokenizer" in owner and node.attr not in builders:
            yield "script-model-generation-mismatch", node, lacks
        elif node.attr == PREFIX_ENCODER and model.members and PREFIX_ENCODER not in model.members:
            yield "prefix-encoder-missing", node, lacks
        elif node.attr == PREFIX_ENCODER and model.members and not has_length:
            yield "prefix-encoder-missing", node, NO_LENGTH
    for load in model_loads(script):
        auto = library_class(script, owner_of(load), "transformers")
        if auto.startswith("Auto") and model.auto_classes and auto not in model.auto_classes:
            yield "auto-map-entry-missing", load, LACKS.format(model=model.name, name=f"auto_map.{auto}")


def _numbers_and_names(script: Source, model: KnownModel) -> Iterator[Mismatch]:
    for search in calls(script.tree, "index"):
        number = constant(search.args[0]) if search.args else None
        if number in MARKER_IDS and model.marker_ids is not None and number not in model.marker_ids:
            yield "special-token-not-in-list", search, OTHER_IDS.format(model=model.name, ids=model.marker_ids)
    stacks = [*dict.fromkeys(layer.partition(".0.")[0] for layer in model.layers if ".0." in layer)]
    for key in (node.slice for node in nodes(script.tree, ast.Subscript) if last_name(node.value) == "device_map"):
        stack = re.fullmatch(r"f'((?:transformer|model)[\w.]*)\.\{.*\}'", ast.unparse(key))
        if stack and stacks and not any(stack[1].endswith(known) for known in stacks):
            yield "device-map-wrong-module-names", key, LAYERS_ARE.format(model=model.name, stack=stacks[0])


@repair("pad-scripts-on-the-left", "pad on the only side that the tokenizer allows", "改用分词器唯一支持的左侧填充")
def pad_scripts_on_the_left(folder: Folder) -> Iterator[Defect]:
    for script, model in scripts_of_the_model(folder):
        if not model.pads_only_left:
            continue
        sides = [node.value for node in nodes(script.tree, ast.keyword) if node.arg == "padding_side"]
        sides += [node.value for node in nodes(script.tree, ast.Assign) if last_name(node.targets[0]) == "padding_side"]
        for side in sides:
            if constant(side) == "right" and not is_conditional(script, side):
                # A collator may count on labels that start at the left edge.
                yield defect("tokenizer-right-padding-assert", script, side, script.replace(side, '"left"'), safe=False)
