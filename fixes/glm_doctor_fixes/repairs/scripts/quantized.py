"""Casts and moves of a bitsandbytes model that the installed transformers refuses."""

from __future__ import annotations

import ast
from collections.abc import Hashable, Iterator
from functools import partial

from glm_doctor_quant.common.text import Text

from ...editing.scopes import index, is_none
from ...editing.source import Edit, Located, Source, calls, constant, keyword, last_name, mentions, nodes
from ...folder import Folder
from ...libraries.interfaces import class_body, method_body, source_text
from ...repair import Defect, Severity, defect, repair_list
from .edits import BY_HAND, Rewrite, add_keywords, is_inert, remove_statement, report, together, use, writing
from .flow import (
    BITSANDBYTES_SWITCHES,
    Trace,
    certain_bits,
    is_conditional,
    model_loads,
    only_value,
    origin,
    owner_of,
    sources,
)
from .guards import allows_for_versions
from .paths import scripts_of_the_model

REPAIRS, repair = repair_list()
CASTS = {"half": "float16", "float": "float32", **{name: name for name in ("float16", "float32", "bfloat16")}}
MOVES = ("half", "float", "cuda", "to")
SAME_MODEL = (*MOVES, "bfloat16", "eval", "train")
CAST_WHILE_LOADING = Text(
    "Remove this cast, and pass that dtype to `from_pretrained` as `torch_dtype`, under the same condition.",
    "请删除这次类型转换，并在相同条件下通过 `torch_dtype` 把该类型传给 `from_pretrained`。",
)
PLACE_WHILE_LOADING = Text(
    'Remove this move, and pass `device_map={"": DEVICE}` to `from_pretrained`. To free the GPU, `del` the model.',
    '请删除这次移动，并给 `from_pretrained` 传入 `device_map={"": 设备}`。要释放显存，请 `del` 该模型。',
)


@repair(
    "place-while-loading",
    "choose a bitsandbytes model's dtype and device as it loads",
    "在加载时指定 bitsandbytes 模型的 dtype 和设备",
)
def place_while_loading(folder: Folder) -> Iterator[Defect]:
    prequantized = {script for script, model in scripts_of_the_model(folder) if model.is_bitsandbytes}
    for script in folder.scripts:
        stored_bits = 4 if script in prequantized else 0
        bits = {load: certain_bits(script, load) or stored_bits for load in model_loads(script)}
        if not any(bits.values()):
            continue
        moves = [move for move in calls(script.tree, *MOVES) if not _is_to_meta(move)]  # that has its own finding
        trace = Trace(moves, partial(_same_model, script))
        unsure = trace.leading_to(end for end in trace.ends if not bits.get(end) and not is_none(end))
        of_width = {width: trace.leading_to(end for end in trace.ends if bits.get(end) == width) for width in (4, 8)}
        refusals = _refusals(folder)
        refused = {
            move: None
            for move in moves
            if move not in unsure
            and any(move in of_width[width] for width in refusals["dtype" if _dtype(script, move) else last_name(move)])
            and not allows_for_versions(script, move)
        }
        rewrites: dict[Located, Rewrite] = {}
        for load in bits:
            at_once = [*_calls_right_after(script, load)]
            casts = [call for call in at_once if _dtype(script, call) or last_name(call) == "bfloat16"]
            places = [call for call in at_once if last_name(call) in ("cuda", "to") and not _dtype(script, call)]
            if len(casts) < 2 and len(places) < 2:
                rewrites |= together({call: _as_argument(script, load, call) for call in at_once if call in refused})
        for move in refused:
            rewrite = rewrites.get(move, BY_HAND)
            advice = CAST_WHILE_LOADING if _dtype(script, move) else PLACE_WHILE_LOADING
            severity: Severity = "warning" if is_conditional(script, move) else "error"
            yield report("quantized-model-moved", script, move, rewrite, None if rewrite.edits else advice, severity)


def _refusals(folder: Folder) -> dict[str, set[int]]:
    """For a cast and for each move, the widths for which the library's own method raises."""
    model = class_body(source_text(folder.installed, "transformers.modeling_utils"), "PreTrainedModel")
    refusals: dict[str, set[int]] = {"dtype": {4, 8} if "raise" in method_body(model, "half") else set()}
    for name in ("cuda", "to"):
        body = method_body(model, name)
        widths = refusals.setdefault(name, set())
        if "not supported for `4-bit` or `8-bit`" in body:
            widths |= {4, 8}
        if "not supported for `8-bit`" in body or (">=0.48" in body and folder.has("bitsandbytes", "<0.48")):
            widths.add(8)
        if "0.43.2" in body and folder.has("bitsandbytes", "<0.43.2"):
            widths.add(4)
    return refusals


def _same_model(script: Source, node: object) -> list[Hashable]:
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in SAME_MODEL:
        return [node.func.value]
    return sources(script, node)


def widens_model(script: Source) -> list[bool]:
    """For each load, whether the script goes on to cast that model to fp32 or bf16, if only where it has no GPU."""
    if not (loads := model_loads(script)):
        return []
    casts = {cast: _dtype(script, cast) or last_name(cast) for cast in calls(script.tree, *MOVES, "bfloat16")}
    halved = (cast for cast, dtype in casts.items() if dtype == "float16" and not is_conditional(script, cast))
    undone = Trace(halved, partial(_same_model, script)).reached
    wide = [cast for cast, dtype in casts.items() if dtype in ("float32", "bfloat16") and cast not in undone]
    widened = Trace(wide, partial(_same_model, script)).reached
    return [load in widened for load in loads]


def _arguments(move: ast.Call) -> list[ast.expr]:
    return [*move.args, *(argument.value for argument in move.keywords)]


def _dtype(script: Source, move: ast.Call) -> str | None:
    if last_name(move) != "to":
        return CASTS.get(last_name(move))
    named = [origin(script, value).removeprefix("torch.") for value in _arguments(move)]
    return next((CASTS[name] for name in named if name in CASTS), "unknown" if keyword(move, "dtype") else None)


def _is_to_meta(move: ast.Call) -> bool:
    places = (part for value in _arguments(move) for part in (value, *getattr(value, "args", ())))
    return last_name(move) == "to" and any(isinstance(p, ast.Constant) and p.value == "meta" for p in places)


def _calls_right_after(script: Source, load: ast.Call) -> Iterator[ast.Call]:
    """Those that every way from the load goes through before anything else sees the model."""
    names = index(script)
    variable = None
    node: ast.AST = load
    while True:
        method = names.parents[node]
        if isinstance(method, ast.Attribute) and method.attr in SAME_MODEL and (call := names.call_of(method)):
            yield (node := call)
            continue
        statement = method
        if isinstance(statement, ast.Assign) and len(statement.targets) == 1:
            variable = names.variables.get(statement.targets[0])
        elif not isinstance(statement, ast.Expr):
            return
        start = getattr(names.following.get(statement), "value", None)
        while isinstance(start, ast.Call) and isinstance(start.func, ast.Attribute) and last_name(start) in SAME_MODEL:
            start = start.func.value
        if variable is None or start is None or names.variables.get(start) is not variable:
            return
        node = start


def _as_argument(script: Source, load: ast.Call, move: ast.Call) -> Rewrite:
    arguments = _arguments(move)
    dtype = _dtype(script, move)
    gone = _cut(script, move)
    if dtype == "unknown" or len(arguments) > 1 or not all(map(is_inert, arguments)) or not gone:
        return BY_HAND
    if dtype:
        chosen = keyword(load, "torch_dtype") or keyword(load, "dtype")
        earlier = chosen and CASTS.get(origin(script, chosen).removeprefix("torch."))
        if earlier == dtype:
            return Rewrite.of(gone)
        if not (spelling := use(script, "torch", load.func)):
            return BY_HAND
        torch, imports = spelling
        value = f"{torch}.{dtype}"
        if chosen is None:
            added = add_keywords(script, load, f"torch_dtype={value}")
            return writing(script, load, ["torch_dtype", "dtype"], gone, *added, *imports)
        is_fixed = isinstance(chosen, ast.Constant) or (earlier and isinstance(chosen, ast.Attribute))
        return Rewrite.of(gone, script.replace(chosen, value), *imports, safe=False) if is_fixed else BY_HAND
    place = constant(arguments[0]) if arguments else "cuda"
    if device_map := keyword(load, "device_map"):  # which may spread the model, where the move gathered it
        is_plain = place == "cuda" and constant(only_value(script, device_map)) in ("auto", "cuda")
        return Rewrite.of(gone, safe=False) if is_plain else BY_HAND
    if place == "cuda":  # with no map, bitsandbytes loads onto the current GPU
        return writing(script, load, ["device_map"], gone)
    if not (isinstance(place, int) or str(place).startswith("cuda:")):
        return BY_HAND  # a variable may hold a dtype or the CPU
    return writing(script, load, ["device_map"], gone, *add_keywords(script, load, f'device_map={{"": {place!r}}}'))


def _cut(script: Source, move: ast.Call) -> Edit | None:
    names = index(script)
    owner = owner_of(move)
    statement = names.parents[move]
    if isinstance(statement, (ast.Assign, ast.Expr)) and owner in names.variables:
        targets = getattr(statement, "targets", ())
        if all(names.variables.get(target) is names.variables[owner] for target in targets):
            return remove_statement(script, statement)
    start, end = script.span(owner)[1], script.span(move)[1]
    return None if b"#" in script.utf8[start:end] else Edit(script.utf8.index(b".", start, end), end, "")


@repair("report-meta-move", "find 4-bit models that are moved to the meta device", "查找被移到 meta 设备的 4-bit 模型")
def report_meta_move(folder: Folder) -> Iterator[Defect]:
    """There is nothing to edit here: the pre-flight repairs this move inside bitsandbytes."""
    for script in folder.scripts:
        moves = [move for move in calls(script.tree, "to") if _is_to_meta(move)]
        if not moves or calls(script.tree, "preflight"):
            continue
        switches = (node.value for node in nodes(script.tree, ast.keyword) if node.arg in BITSANDBYTES_SWITCHES)
        if mentions(script.tree, "Linear4bit", "Linear8bitLt") or any(constant(on) is not False for on in switches):
            on_models = (move for move in moves if last_name(owner_of(move)) not in ("weight", "data"))
            yield from (defect("params4bit-rewrapped", script, move) for move in on_models)
