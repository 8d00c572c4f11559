"""Removed training arguments that a script hands over in a way that the other finders cannot follow."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Any

from ...editing.scopes import index
from ...editing.source import Located, Source, calls, constant, last_name, nodes
from .flow import origin
from .guards import allows_for_versions

ARGUMENT_CLASS = re.compile(r"transformers\.[\w.]*TrainingArguments|trl\.[\w.]*Config")
ALSO_OF_ACCELERATE = {"split_batches", "dispatch_batches"}


def leftovers(script: Source, removed: set[str]) -> Iterator[tuple[str, Located]]:
    """Where one is set. A name that the script also reads, other than to set it, is the script's own."""
    names = removed - ALSO_OF_ACCELERATE
    given = [(name, place, value) for name, place, value in _settings(script) if name in names]
    if not (given and _has_unseen_arguments(script)):
        return
    setting = {(name, part) for name, place, value in given for part in (place, *nodes(value, ast.expr))}
    read = {name for node in nodes(script.tree, ast.expr) if ((name := _read(node)), node) not in setting}
    for name, place, _ in given:
        if name not in read and _may_reach_the_library(script, place):
            yield name, place


def _settings(script: Source) -> Iterator[tuple[Any, Any, ast.expr | None]]:
    """Each keyword, key and annotated field that is given a value."""
    for argument in nodes(script.tree, ast.keyword):
        yield argument.arg, argument, argument.value
    for table in nodes(script.tree, ast.Dict):
        yield from ((constant(key), key, value) for key, value in zip(table.keys, table.values))
    for assignment in nodes(script.tree, ast.Assign):
        items = (target for target in assignment.targets if isinstance(target, ast.Subscript))
        yield from ((constant(item.slice), item.slice, assignment.value) for item in items)
    for call in calls(script.tree, "setdefault"):
        if len(call.args) == 2:
            yield constant(call.args[0]), call.args[0], call.args[1]
    for cls in nodes(script.tree, ast.ClassDef):
        if any(_is_argument_class(script, base) for base in cls.bases):
            members = (member for member in cls.body if isinstance(member, ast.AnnAssign))
            yield from ((last_name(member.target), member.target, member.value) for member in members)


def _read(node: ast.expr) -> object:
    return last_name(node) if isinstance(getattr(node, "ctx", None), ast.Load) else constant(node)


def _is_argument_class(script: Source, node: ast.expr) -> bool:
    return bool(ARGUMENT_CLASS.fullmatch(origin(script, node)))


def _has_unseen_arguments(script: Source) -> bool:
    """Whether it does more with the class than to call it with plain keywords, or to annotate with it."""
    for node in nodes(script.tree, ast.expr):
        if isinstance(node, (ast.Name, ast.Attribute)) and _is_argument_class(script, node):
            call = index(script).call_of(node)
            is_plain = call and all(argument.arg for argument in call.keywords) and "trl" not in origin(script, node)
            is_annotation = isinstance(index(script).parents[node], (ast.arg, ast.FunctionDef, ast.AnnAssign))
            if not (is_plain or is_annotation or allows_for_versions(script, call or node)):
                return True
    return False


def _may_reach_the_library(script: Source, place: Located) -> bool:
    """Not what is handed straight to another library, such as the settings that are logged."""
    parents = index(script).parents
    holder: Any = parents[place]
    while isinstance(holder, (ast.Dict, ast.keyword)) or last_name(holder) == "dict":
        holder = parents[holder]
    taker = origin(script, holder.func) if isinstance(holder, ast.Call) else ""
    is_for_it = taker in ("", "functools.partial") or ARGUMENT_CLASS.fullmatch(taker)
    return bool(is_for_it) and not allows_for_versions(script, holder)
