"""The places where a script needs an NVIDIA GPU, and has not asked whether there is one."""

from __future__ import annotations

import ast
import re

from ...editing.source import Source, calls, constant, last_name, nodes
from .flow import only_value, origin, stands_under

ABOUT_THE_DEVICE = r"(?i)cuda|gpu|cpu|device|available|mps|\bnpu"
NEED_A_GPU = ("set_device", "current_device", "synchronize", "get_device_name", "get_device_properties")


def gpu_lines(script: Source) -> list[int]:
    if "cuda" not in script.text or re.search(r"is_\w*available|device_count", script.text):
        return []
    uses = [move for move in calls(script.tree, "cuda") if isinstance(move.func, ast.Attribute)]
    uses += [move for move in calls(script.tree, "to") if move.args and _is_gpu(script, move.args[0])]
    uses += [call for call in calls(script.tree, *NEED_A_GPU) if origin(script, call.func).startswith("torch.cuda.")]
    places = [argument for argument in nodes(script.tree, ast.keyword) if argument.arg in ("device", "device_map")]
    found: list[ast.expr] = [*uses, *(place.value for place in places if _is_gpu(script, place.value))]
    return sorted(
        {node.end_lineno or node.lineno for node in found if not stands_under(script, node, ABOUT_THE_DEVICE)}
    )


def _is_gpu(script: Source, value: ast.expr) -> bool:
    """`"cuda"`, `f"cuda:{n}"`, `"cuda:{}".format(n)`, `torch.device("cuda")` or `{"": "cuda"}`."""
    value = only_value(script, value)
    if isinstance(value, ast.Call) and last_name(value) == "device" and value.args:
        value = only_value(script, value.args[0])
    if isinstance(value, ast.Dict) and value.values:
        value = only_value(script, value.values[0])
    if isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute) and value.func.attr == "format":
        value = value.func.value
    elif isinstance(value, ast.JoinedStr) and value.values:
        value = value.values[0]
    elif isinstance(value, ast.BinOp):
        value = value.left
    return str(constant(value)).partition(":")[0] == "cuda"
