"""Repairs to scripts that merge an adapter."""

from __future__ import annotations

import ast
import json
from collections.abc import Hashable, Iterator
from functools import partial

from glm_doctor_quant.common.text import Text

from ...editing.scopes import index
from ...editing.source import Source, calls, constant, keyword, last_name, nodes
from ...folder import Folder
from ...repair import Defect, defect, repair_list
from .edits import BY_HAND, Rewrite, is_inert, report
from .flow import (
    AUTOMATIC_MAPS,
    BITSANDBYTES_SWITCHES,
    Trace,
    certain_bits,
    is_conditional,
    owner_of,
    sources,
    trace_values,
    trains,
)

REPAIRS, repair = repair_list()
CPU = '{"": "cpu"}'
SAVES = ("save_pretrained", "push_to_hub")
SAME_ON_ANY_DEVICE = ("merge_and_unload", "quantize", "half", "float", "bfloat16", "cpu", "eval", *SAVES)
RUNS = ("generate", "chat", "stream_chat", "stream_generate", "forward", "pipeline")
MERGE_APART = Text(
    'If the model does not fit the GPU, merge in a script of its own that loads with `device_map={"": "cpu"}`.',
    '如果 GPU 放不下该模型，请在单独的脚本中用 `device_map={"": "cpu"}` 加载并合并。',
)


@repair(
    "merge-on-cpu",
    "load on the CPU for a merge, so that no layer is offloaded",
    "合并时在 CPU 上加载，避免任何层被卸载",
)
def merge_on_cpu(folder: Folder) -> Iterator[Defect]:
    for script in folder.scripts:
        behind = Trace(calls(script.tree, "merge_and_unload"), partial(_made_from, script, but="get_peft_model"))
        loads = _loads(behind)
        switches = (keyword(load, name) for load in loads for name in (*BITSANDBYTES_SWITCHES, "quantization_config"))
        if any(switch and constant(switch) not in (False, None) for switch in switches):
            continue  # bitsandbytes refuses to offload, and on old releases cannot load on a CPU
        maps = {given: load for load in loads if (given := keyword(load, "device_map")) and not _is_repaired(given)}
        possible, certain = trace_values(script, maps).split(lambda end: constant(end) in AUTOMATIC_MAPS)
        if not (faulty := [device_map for device_map in maps if device_map in possible]):
            continue
        uses = Trace(nodes(script.tree, ast.expr), partial(_made_from, script))
        models = {node for node in uses.leading_to(loads) if isinstance(node, ast.expr)}
        needs_gpu = trains(script) or calls(script.tree, *RUNS) or any(map(index(script).call_of, models))
        is_movable = not needs_gpu and all(map(is_inert, faulty))
        # Old peft multiplies in the model's dtype, and a CPU may not have that product in half precision.
        dtypes = {last_name(keyword(load, "torch_dtype") or load) for load in loads} - {"float32", "from_pretrained"}
        safe = certain >= {*faulty} and _are_only_saved(script, models) and not (dtypes and folder.has("peft", "<0.7"))
        for device_map in faulty:
            text = CPU if isinstance(device_map, ast.Constant) else _cpu_if_automatic(script, device_map)
            rewrite = Rewrite.of(script.replace(device_map, text), safe=safe) if is_movable else BY_HAND
            advice = None if is_movable else MERGE_APART
            yield report("offload-dir-required", script, device_map, rewrite, advice)
            if keyword(maps[device_map], "offload_folder") and folder.has("peft", "==0.7.*"):
                yield report("offloaded-merge-wrong", script, device_map, rewrite, advice, "warning")


@repair("report-quantized-merge", "find merges into a bitsandbytes model", "查找合并到 bitsandbytes 量化模型上的操作")
def report_quantized_merge(folder: Folder) -> Iterator[Defect]:
    for script in folder.scripts:
        merges = calls(script.tree, "merge_and_unload")
        behind = Trace(merges, partial(_made_from, script))
        quantized = behind.leading_to(load for load in _loads(behind) if certain_bits(script, load))
        for merge in merges:
            if merge in quantized:
                yield defect("merge-into-quantized-base", script, merge, severity="warning")


def _made_from(script: Source, node: object, but: str = "") -> list[Hashable]:
    """One step back from a model: a call is taken to pass on its owner and its first argument."""
    earlier = sources(script, node)
    if isinstance(node, ast.Call) and not earlier and last_name(node) != but:
        return [owner_of(node), *node.args[:1], *filter(None, [keyword(node, "model")])]
    if isinstance(node, ast.Attribute) and node.attr in ("model", "base_model"):
        return [*earlier, node.value]
    return earlier


def _loads(trace: Trace) -> list[ast.Call]:
    loads = (node for node in trace.reached if isinstance(node, ast.Call) and last_name(node) == "from_pretrained")
    return sorted(loads, key=lambda load: load.lineno)


def _cpu_if_automatic(script: Source, device_map: ast.expr) -> str:
    """Any other map that a flag or a caller gives still counts."""
    value = script.segment(device_map)
    if isinstance(device_map, (ast.IfExp, ast.BoolOp)):
        value = f"({value})"
    names = [name for name in AUTOMATIC_MAPS if name in index(script).words]
    test = f'== "{names[0]}"' if len(names) == 1 else f"in {json.dumps(names)}"
    return f"{CPU} if {value} {test} else {value}"


def _is_repaired(device_map: ast.expr) -> bool:
    if not (isinstance(device_map, ast.IfExp) and isinstance(device_map.test, ast.Compare)):
        return False
    return isinstance(device_map.body, ast.Dict) and ast.dump(device_map.test.left) == ast.dump(device_map.orelse)


def _are_only_saved(script: Source, models: set[ast.expr]) -> bool:
    """Whether the script always saves the model, and does nothing with it that could depend on its device."""
    names = index(script)
    is_saved = False
    for model in models:
        parent = names.parents[model]
        if isinstance(parent, ast.keyword):
            parent = names.parents[parent]
        if isinstance(parent, ast.Attribute):
            is_followed = parent.attr in SAME_ON_ANY_DEVICE and names.call_of(parent) is not None
            is_saved |= parent.attr in SAVES and not is_conditional(script, parent)
        elif isinstance(parent, ast.Call):
            is_followed = last_name(parent) in ("from_pretrained", "print") or _takes_plainly(script, parent)
        elif isinstance(parent, ast.Assign):
            is_followed = all(isinstance(target, ast.Name) for target in parent.targets)
        elif isinstance(parent, ast.Return):
            is_followed = names.blocks[parent].scope.owner in names.only_called
        else:
            is_followed = isinstance(parent, (ast.Expr, ast.Delete))
        if not is_followed:
            return False
    return is_saved


def _takes_plainly(script: Source, call: ast.Call) -> bool:
    """Whether it calls a function of the script's, each of whose parameters we follow."""
    function = next(iter(sources(script, call)), None)
    is_plain = isinstance(function, ast.FunctionDef) and not (function.args.vararg or function.args.kwarg)
    return is_plain and function in index(script).only_called
