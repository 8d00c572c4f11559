"""Repairs to generation and chat."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from ..editing.source import Edit, calls, constant, keyword, last_name, mentions, methods, nodes, parameters
from ..folder import Folder
from ..recognition import subclasses
from ..repair import Defect, Wire, call, defect, repair_list
from .scripts.edits import remove_item

REPAIRS, repair = repair_list()
PRIVATE_SAMPLING_HELPERS = ("_get_logits_warper", "_get_logits_processor", "_get_stopping_criteria")
SAMPLING_DEFAULTS = {"temperature": 1, "top_p": 1, "top_k": 50}
STREAM_PACKAGE = "transformers_stream_generator"
SWAPPED_METHOD = re.compile(r"NewGenerationMixin\.\w+|PreTrainedModel\.generate")
# What cache objects have lost, each with a name for the release that took it.
OLD_CACHE_MEMBERS = {
    "max-length": ("get_max_length",),
    "usable-length": ("get_usable_length", "seen_tokens"),
    "tuples": ("from_legacy_cache", "to_legacy_cache"),
}


@repair(
    "read-cache-directly",
    "read the cache from the outputs, not through a private helper",
    "直接从输出读取缓存，不再调用私有函数",
)
def read_cache_directly(folder: Folder) -> Iterator[Defect]:
    for model in folder.generators:
        if model.method("_extract_past_from_model_output"):
            continue
        for use in calls(model.node, "_extract_past_from_model_output"):
            outputs = use.args[0] if use.args else keyword(use, "outputs")
            wants_pair = _wants_pair(model.node, use)
            if outputs is None or wants_pair is None:
                continue
            cache = f"{model.source.segment(outputs)}.past_key_values"
            edit = model.source.replace(use, f'("past_key_values", {cache})' if wants_pair else cache)
            form = "passes-cache-format" if keyword(use, "standardize_cache_format") else "plain-call"
            yield defect("extract-past-api-drift", model.source, use, edit, form=form)
            yield defect("kv-cache-tuple-drift", model.source, use, edit, form="expects-pair" if wants_pair else form)


@repair(
    "bridge-generate",
    "give generate's cache, mask and positions the form that the model expects",
    "把 generate 的缓存、掩码和位置转换成模型需要的形式",
)
def bridge_generate(folder: Folder) -> Iterator[Defect]:
    for model, prepare in ((it, code.prepare_of(it)) for code in folder.model_code for it in code.generators):
        source, forward = model.source, model.method("forward")
        is_bridged = _prepares_as_in_2024(prepare, source.tree)
        helper = "generation.bridge_generation" if is_bridged else "generation.take_cache_by_old_name"
        wires = [call(helper, cls.name) for cls in (model.node, *subclasses(source, model.name))]
        if not model.inherits("GenerationMixin"):
            yield defect("remote-code-transformers-5", source, model.node, *wires, form="no-generation-mixin")
        elif forward and {"past_key_values", "cache"} & parameters(forward) == {"past_key_values"}:
            yield defect("remote-code-transformers-5", source, forward, *wires, form="old-cache-name")
        if not (prepare and is_bridged) or mentions(source.tree, "Cache"):
            continue
        update = model.method("_update_model_kwargs_for_generation")
        form = "own-cache-update" if update else "inherited-cache-update"
        yield defect("dynamic-cache-into-legacy-code", source, prepare, *wires, form=form)
        if update and model.method("_reorder_cache"):
            yield defect("beam-cache-not-reordered", source, update, *wires)
        for branch in nodes(prepare, ast.If):
            if mentions(branch.test, "is_first_forward") and not mentions(branch, "past_key_values"):
                yield defect("generate-without-cache-wrong", source, branch, *wires)


def _prepares_as_in_2024(prepare: ast.FunctionDef | None, tree: ast.Module) -> bool:
    """Whether it works out each step's inputs all by itself, and makes its own cache when it is given none."""
    if prepare is None or calls(prepare, prepare.name) or parameters(prepare) & {"cache", "next_sequence_length"}:
        return False
    return bool(mentions(tree, "DynamicCache")) or not mentions(tree, "Cache")


@repair("keep-old-cache", "give the model's cache the methods that it calls", "为模型的缓存补上它调用的方法")
def keep_old_cache(folder: Folder) -> Iterator[Defect]:
    for code in folder.model_code:
        tree = code.source.tree
        imports = (alias.name for node in tree.body if isinstance(node, ast.ImportFrom) for alias in node.names)
        if "DynamicCache" not in imports:
            continue
        wires = [Wire("old_cache", "OldCache", "DynamicCache = OldCache")]
        wires += [call("old_cache.use_old_cache", model.name) for model in code.models]
        for form, members in OLD_CACHE_MEMBERS.items():
            if place := mentions(tree, *members):
                yield defect("cache-method-removed", code.source, place, *wires, form=form)


@repair(
    "stream-through-generate",
    "let generate set up stream_generate's sampling",
    "由 generate 为 stream_generate 准备采样设置",
)
def stream_through_generate(folder: Folder) -> Iterator[Defect]:
    for model in folder.generators:
        stream = model.method("stream_generate")
        if place := mentions(stream, *PRIVATE_SAMPLING_HELPERS):
            last_yield = max((node.lineno for node in nodes(stream, ast.Yield)), default=0)
            yields_last_token = all(node.lineno > last_yield for node in nodes(stream, ast.Break))
            wire = call("streaming.stream_through_generate", model.name, f"{yields_last_token=}")
            yield defect("stream-generate-private-api", model.source, place, wire)


@repair(
    "stream-without-package",
    "stream replies without transformers_stream_generator",
    "流式输出不再依赖 transformers_stream_generator",
)
def stream_without_package(folder: Folder) -> Iterator[Defect]:
    wires = Wire("streaming", "StreamGenerationConfig"), Wire("streaming", "stream_tokens")
    for model in folder.generators:
        source = model.source
        for chat in methods(model.node):
            if not (place := mentions(chat, "StreamGenerationConfig")):
                continue
            imports = [node for node in nodes(chat, ast.ImportFrom) if (node.module or "").startswith(STREAM_PACKAGE)]
            # It puts the package's methods on the model's class, and the library's back.
            swaps = [node for node in nodes(chat, ast.Assign) if SWAPPED_METHOD.fullmatch(ast.unparse(node.value))]
            loops = (node.iter for node in nodes(chat, ast.For) if isinstance(node.iter, ast.Call))
            streams = [
                use for use in loops if use.args and ast.unparse(use.func) in ("self.generate", "self.generate_stream")
            ]
            if calls(chat, "stream_tokens"):
                yield defect("stream-package-unusable", source, place, *wires)
            elif imports and streams and all(map(source.has_own_lines, (*imports, *swaps))):
                edits = [Edit(*source.line_span(node), "") for node in (*imports, *swaps)]
                for use in streams:
                    start, first = source.span(use)[0], source.span(use.args[0])[0]
                    opening = source.between(source.span(use.func)[1], first)
                    edits.append(Edit(start, first, f"stream_tokens{opening}self, "))
                yield defect("stream-package-unusable", source, imports[0], *edits, *wires)


@repair("save-sampling-settings", "save sampling settings that are not in use", "允许保存未启用的采样设置")
def save_sampling_settings(folder: Folder) -> Iterator[Defect]:
    settings = folder.settings("generation_config.json")
    unused = [name for name, default in SAMPLING_DEFAULTS.items() if settings.get(name) not in (None, default)]
    if unused and not settings.get("do_sample"):
        for code in folder.model_code:
            # Part of a helper that every model gets, because the pre-flight sees no settings.
            wire = call("saving.save_code_too", code.base.name, repr("config.json"))
            yield defect("sampling-settings-refused", code.source, code.base.node, wire)


@repair(
    "read-tool-calls-as-data",
    "parse the model's tool calls instead of running them",
    "解析模型的工具调用，而不是执行它",
)
def read_tool_calls_as_data(folder: Folder) -> Iterator[Defect]:
    wire = Wire("tool_calls", "read_tool_call")
    for model in folder.generators:
        for use in calls(model.method("process_response"), "eval", wire.name):
            if isinstance(use.func, ast.Name) and len(use.args) == 1:
                edits = [model.source.replace(use.func, wire.name)] if use.func.id == "eval" else []
                yield defect("eval-on-model-output", model.source, use, wire, *edits)
    # Others parse the call, and then run each argument that is more than a literal.
    wire = Wire("tool_calls", "read_argument")
    for source in folder.model_sources:
        for use in calls(source.tree, "eval", wire.name):
            if isinstance(use.func, ast.Name) and len(use.args) == 1 and last_name(use.args[0]) == "unparse":
                edits = [source.replace(use.func, wire.name)] if use.func.id == "eval" else []
                yield defect("eval-on-model-output", source, use, wire, *edits)


@repair("accept-one-line-replies", "take a reply of one line as its content", "把只有一行的回复当作正文")
def accept_one_line_replies(folder: Folder) -> Iterator[Defect]:
    for model in folder.generators:
        parse = model.method("process_response")
        guards = [node for node in nodes(parse, ast.Compare) if constant(node.left) == "\n"]
        tries = nodes(parse, ast.Try)
        if guards or tries:
            continue
        for statement in nodes(parse, ast.Assign):
            split = re.fullmatch(r"\(?\w+, \w+\)? = (\w+)\.split\('\\n', (?:maxsplit=)?1\)", ast.unparse(statement))
            if split:
                guarded = f'{model.source.segment(statement.value)} if "\\n" in {split[1]} else ("", {split[1]})'
                edit = model.source.replace(statement.value, guarded)
                yield defect("process-response-unpack", model.source, statement, edit)


def _wants_pair(cls: ast.ClassDef, use: ast.Call) -> bool | None:
    """Whether the caller takes the result as `(name, cache)`, or None if its use does not tell."""
    if any(node.value is use for node in nodes(cls, ast.Subscript)):
        return True
    target = next((node.targets[0] for node in nodes(cls, ast.Assign) if node.value is use), None)
    return isinstance(target, ast.Tuple) if isinstance(target, (ast.Tuple, ast.Subscript)) else None


@repair("multiply-plainly", "multiply attention scores without a scratch buffer", "计算注意力分数时不再使用临时缓冲区")
def multiply_plainly(folder: Folder) -> Iterator[Defect]:
    for source in (code.source for code in folder.model_code):
        for use in calls(source.tree, "baddbmm"):
            # Another `alpha` stays: it scales before the rounding to fp16, which could otherwise overflow.
            options = {"alpha": 1, **{option.arg: constant(option.value) for option in use.keywords}}
            if ast.unparse(use.func) == "torch.baddbmm" and len(use.args) == 3 and options == {"alpha": 1, "beta": 0}:
                spans = (source.span(use.args[0]), *map(source.span, use.keywords))
                removals = (remove_item(source.utf8, *span) for span in spans)
                yield defect(
                    "attention-reads-stale-memory", source, use, source.replace(use.func, "torch.bmm"), *removals
                )
