"""Repairs to scripts that wrap their whole training in autocast."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from glm_doctor_quant.common.text import Text

from ...editing.scopes import index
from ...editing.source import Source, calls, constant, keyword, last_name, nodes
from ...folder import Folder
from ...libraries.interfaces import source_text
from ...repair import Defect, repair_list
from .edits import BY_HAND, Rewrite, add_keywords, report, writing
from .flow import is_unbound, only_value, origin, owner_of, running

REPAIRS, repair = repair_list()
INSIDE_THE_LOOP = Text(
    "Move this autocast inside the loop, around the forward pass alone.",
    "请把这个 autocast 移到循环内部，只包住前向计算。",
)


@repair(
    "autocast-each-step",
    "stop autocast from reusing its first cast of the weights",
    "避免 autocast 一直沿用权重的首次转换结果",
)
def autocast_each_step(folder: Folder) -> Iterator[Defect]:
    for script in folder.scripts:
        if "autocast" not in script.text:
            continue
        loops = {*nodes(script.tree, ast.For), *nodes(script.tree, ast.While)}
        for name in ("backward", "step"):
            loops &= running(script, calls(script.tree, name))
        trainings = [use for use in calls(script.tree, "train") if _is_trainer(script, owner_of(use))]
        training = running(script, [*loops, *trainings])
        scopes: list[tuple[ast.AST, ast.expr]] = [
            *((block, item.context_expr) for block in nodes(script.tree, ast.With) for item in block.items),
            *((function, mark) for function in nodes(script.tree, ast.FunctionDef) for mark in function.decorator_list),
        ]
        autocasts = {
            context: scope
            for scope, context in scopes
            if isinstance(context, ast.Call) and _keeps_casts(script, context)
        }
        # The older `torch.cuda.amp.autocast` turns the cache on again, and only the outermost block empties it.
        inner = [use for use, scope in autocasts.items() if scope not in training and _is_older(script, use)]
        if _trainer_caches(folder, script):
            inner += trainings
        caching_again = running(script, inner)
        for autocast, scope in autocasts.items():
            if scope in training:
                rewrite = BY_HAND if scope in caching_again else _without_cache(script, autocast)
                advice = None if rewrite.edits else INSIDE_THE_LOOP
                yield report("whole-loop-autocast", script, autocast, rewrite, advice)


def _keeps_casts(script: Source, call: ast.Call) -> bool:
    switches = (keyword(call, "enabled"), keyword(call, "cache_enabled"), *call.args)
    if any(switch and constant(only_value(script, switch)) is False for switch in switches):
        return False
    return _is_torchs(script, call) or (last_name(call) == "autocast" and "accelerator" in last_name(owner_of(call)))


def _is_torchs(script: Source, call: ast.Call) -> bool:
    if path := origin(script, call.func):
        return path.startswith("torch.") and path.endswith(".autocast")
    owner = owner_of(call)
    return last_name(call) == "autocast" and last_name(owner) in ("torch", "autocast") and is_unbound(script, owner)


def _is_older(script: Source, autocast: ast.Call) -> bool:
    return origin(script, autocast.func).startswith(("torch.cuda.amp.", "torch.cpu.amp."))


def _trainer_caches(folder: Folder, script: Source) -> bool:
    if not index(script).words & {"fp16", "bf16"}:
        return False
    return "torch.cuda.amp.autocast(dtype" in source_text(folder.installed, "accelerate.accelerator")


def _is_trainer(script: Source, owner: ast.expr) -> bool:
    """Whether this is the owner of `trainer.train()`, and not of `model.train()`."""
    return last_name(owner).lower().endswith("trainer") or "Trainer" in last_name(only_value(script, owner))


def _without_cache(script: Source, autocast: ast.Call) -> Rewrite:
    """Every operation keeps its dtype, and the weights are cast anew at each use."""
    if switch := keyword(autocast, "cache_enabled"):
        return Rewrite.of(script.replace(switch, "False")) if isinstance(switch, ast.Constant) else BY_HAND
    if not _is_torchs(script, autocast) or len(autocast.args) > 2 or ast.Starred in map(type, autocast.args):
        return BY_HAND
    return writing(script, autocast, ["cache_enabled"], *add_keywords(script, autocast, "cache_enabled=False"))
