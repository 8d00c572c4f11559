"""Small changes to calls and statements that keep the comments around them, and the tests of when they may be made."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from glm_doctor_quant.common.text import Text

from ...editing.memory import remembered
from ...editing.scopes import Binding, index
from ...editing.source import (
    REST_OF_LINE,
    Edit,
    Located,
    Source,
    blanks_before,
    constant,
    last_name,
)
from ...repair import Defect, Severity, defect
from .flow import MOST_ALIASES, is_unbound, only_value, sure_binding

REST_OF_ITEM = re.compile(rb"(?:((?:\s|#[^\n]*\n)*)(,))?([ \t]*)(\r?\n)?")
UP_TO_VALUE = re.compile(rb"\w+((?:[\s\\]|#[^\n]*\n)*=)")
INERT_NODES = (
    ast.Constant,
    ast.Name,
    ast.Attribute,
    ast.Compare,
    ast.BoolOp,
    ast.UnaryOp,
    ast.IfExp,
    ast.Tuple,
    ast.List,
)


@dataclass(frozen=True)
class Rewrite:
    """With no edits, the change is left to the user."""

    edits: tuple[Edit, ...] = ()
    safe: bool = True

    @classmethod
    def of(cls, *edits: Edit, safe: bool = True) -> Rewrite:
        return cls(edits, safe)

    def safe_only_if(self, condition: bool) -> Rewrite:
        return Rewrite(self.edits, self.safe and condition)


BY_HAND = Rewrite()


def together(parts: dict[Located, Rewrite]) -> dict[Located, Rewrite]:
    """The parts of one change, such as a rename: `fix` makes all of them, or none."""
    if not all(part.edits for part in parts.values()):
        return dict.fromkeys(parts, BY_HAND)
    safe = all(part.safe for part in parts.values())
    return {node: Rewrite(part.edits, safe) for node, part in parts.items()}


def report(
    id: str, script: Source, node: Located, rewrite: Rewrite, advice: Text | None, severity: Severity | None = None
) -> Defect:
    if not isinstance(node, ast.Attribute) and node in index(script).in_f_strings:
        rewrite = BY_HAND  # new text may hold the string's own quotes
    return defect(id, script, node, *rewrite.edits, safe=rewrite.safe, severity=severity, advice=advice)


def is_inert(value: ast.expr) -> bool:
    """Whether it only reads variables, so that it may be worked out again, earlier, or not at all."""
    parts = (node for node in ast.walk(value) if isinstance(node, ast.expr))
    return all(isinstance(part, (*INERT_NODES, ast.JoinedStr, ast.FormattedValue)) for part in parts)


def spread_names(script: Source, call: ast.Call, among: Iterable[str]) -> list[str] | None:
    """Which of these keywords the call gets through `**`, or None if we cannot see them all."""
    tables = [_keys(script, argument.value) for argument in call.keywords if not argument.arg]
    known = [keys for keys in tables if keys is not None]
    return [name for name in among if any(name in keys for keys in known)] if len(known) == len(tables) else None


def spread_keys(script: Source, call: ast.Call) -> list[str]:
    """The keywords that the call is sure to get through `**`."""
    tables = (_keys(script, argument.value) for argument in call.keywords if not argument.arg)
    return sorted(key for keys in tables for key in keys or () if isinstance(key, str))


def _keys(script: Source, value: ast.expr) -> frozenset[object] | None:
    binding = sure_binding(script, value) if isinstance(value, ast.Name) else None
    return _keys_of_display(script, binding or value)


@remembered
def _keys_of_display(script: Source, value: object) -> frozenset[object] | None:
    if isinstance(value, Binding):
        variable = index(script).variables[value.node]
        parents = index(script).parents
        if len(variable.bindings) > 1 or len(getattr(parents[value.node], "targets", ())) > 1:
            return None
        if any(getattr(parents[read], "arg", "") is not None for read in variable.reads):
            return None  # anything but `**` may add a key
        value = value.value
    keys: list[object] = [...]
    if isinstance(value, ast.Dict):
        keys = [constant(key) for key in value.keys]
    elif isinstance(value, ast.Call) and last_name(value) == "dict" and is_unbound(script, value.func):
        keys = [...] if value.args else [argument.arg or ... for argument in value.keywords]
    return None if ... in keys else frozenset(keys)


def writing(script: Source, call: ast.Call, names: Iterable[str], *edits: Edit) -> Rewrite:
    """`edits`, which give the call keywords of these names, as far as it is sure not to have them already."""
    names = {*names}
    spread = spread_names(script, call, names)
    if spread or any(argument.arg in names for argument in call.keywords):
        return BY_HAND
    return BY_HAND if spread is None and names & index(script).words else Rewrite(edits, safe=spread is not None)


def rename_keyword(script: Source, call: ast.Call, argument: ast.keyword, name: str) -> Rewrite:
    start = script.span(argument)[0]
    return writing(script, call, [name], Edit(start, start + len(str(argument.arg)), name))


def rename_attribute(script: Source, node: ast.expr, old: str, name: str) -> Rewrite:
    end = script.span(node)[1]
    # Before Python 3.12, `ast` misplaces what stands in an f-string of several lines.
    is_there = isinstance(node, ast.Attribute) and script.utf8.endswith(f".{old}".encode(), 0, end)
    return Rewrite.of(Edit(end - len(old), end, name)) if is_there else BY_HAND


def choose_by(script: Source, switch: ast.keyword, name: str, on: str, off: str) -> list[Edit]:
    """`name=on if value else off` for `switch=value`."""
    if constant(switch.value) is True:
        return [script.replace(switch, f"{name}={on}")]
    start, end = script.span(switch)
    head = UP_TO_VALUE.match(script.utf8, start)
    assert head
    opening, closing = ("(", ")") if isinstance(switch.value, (ast.IfExp, ast.Lambda)) else ("", "")
    return [
        Edit(start, head.end(), f"{name}{head[1].decode()}{on} if {opening}"),
        Edit(end, end, f"{closing} else {off}"),
    ]


def remove_keyword(script: Source, argument: ast.keyword) -> Edit:
    return remove_item(script.utf8, *script.span(argument))


def remove_item(code: bytes, start: int, end: int) -> Edit:
    """Take `code[start:end]` out of a list, with its comma, and with its line if nothing else is on it."""
    first = blanks_before(code, start)
    rest = REST_OF_ITEM.match(code, end)
    assert rest
    gap, comma, line_end = rest[1] or b"", rest[2], rest[4]
    if gap.strip():  # a comment stands before the comma
        return Edit(start, rest.end(2), gap.decode())
    if not comma and code.endswith(b",", 0, first):
        return Edit(first - 1, end, "")
    if line_end and code.endswith(b"\n", 0, first):
        return Edit(first, rest.end(), "")
    return Edit(first if line_end else start, rest.end(3), "")


def add_keywords(script: Source, call: ast.Call, *arguments: str) -> list[Edit]:
    """Before the first keyword if there is one, so that they need not follow a trailing comma or a comment."""
    if call.keywords:
        start, margin = script.span(call.keywords[0])[0], script.margin(call.keywords[0])
        gap = ", " if margin is None else f",\n{margin}"
        return [Edit(start, start, "".join(text + gap for text in arguments))]
    closing = script.span(call)[1] - 1
    text = ", ".join(arguments)
    if not call.args:
        return [Edit(closing, closing, text)]
    start, end = script.span(call.args[-1])
    if end > closing:  # a lone generator shares the call's brackets
        return [Edit(start, start, "("), Edit(end, end, f", {text})")]
    end += without_comments(script.utf8[end:closing]).rfind(b")") + 1  # after any brackets around the last one
    return [Edit(end, end, f", {text}")]


def without_comments(code: bytes) -> bytes:
    """Code that has no strings, with blanks in place of its comments."""
    return re.sub(rb"#[^\n]*", lambda comment: b" " * len(comment[0]), code)


def import_line(path: str, local: str) -> str:
    module, _, name = path.rpartition(".")
    line = f"from {module} import {name}" if module else f"import {name}"
    return line if local == name else f"{line} as {local}"


def insert_before(script: Source, statement: ast.stmt, line: str) -> Edit:
    start, margin = script.span(statement)[0], script.margin(statement)
    return Edit(start, start, f"{line}; " if margin is None else f"{line}\n{margin}")


def remove_statement(script: Source, statement: ast.stmt) -> Edit:
    """The first of a block becomes `pass`, so that no block is left empty and no string becomes a docstring."""
    start, end = script.span(statement)
    rest = REST_OF_LINE.match(script.utf8, end)
    if not rest or script.margin(statement) is None or statement not in index(script).preceding:
        return script.replace(statement, "pass")
    return Edit(start, rest.start(1), "") if rest[1] else Edit(*script.line_span(statement), "")


def use(script: Source, path: str, place: ast.expr) -> tuple[str, list[Edit]] | None:
    """How to spell the module or class `path` at `place`, and the import to add for that; None if there is no way.

    `place` begins with a library's name. The import goes after that name's own, so it runs on the same paths, in the
    same scope, and after whatever the script sets before it imports the library.
    """
    names = index(script)
    module, _, name = path.rpartition(".")
    for source, tail in ((path, ""), (module if "." not in module else "", f".{name}")):
        for local in islice(names.imported_as.get(source, ()), MOST_ALIASES):
            variable = names.lookup(local, place)
            if variable and variable.origin == source and variable.bindings[0].is_sure_at(place):
                return local + tail, []
    if names.stars == [f"{module}."] and not getattr(names.lookup(name, place), "bindings", None):
        return name, []
    if not (anchor := _import_behind(script, place)):
        return None
    local = f"{name}_" if names.stars else name
    while any(
        variable and (variable.origin != path or variable.scope is not names.blocks[anchor].scope)
        for variable in (names.lookup(local, place), names.lookup(local, anchor))
    ):
        local += "_"
    line = import_line(path, local)
    end, margin = script.span(anchor)[1], script.margin(anchor)
    rest = REST_OF_LINE.match(script.utf8, end)
    if rest and margin is not None:
        return local, [Edit(rest.end(), rest.end(), f"\n{margin}{line}")]
    return local, [Edit(end, end, f"; {line}")]


def _import_behind(script: Source, place: ast.expr) -> ast.stmt | None:
    names = index(script)
    root = only_value(script, place)
    while isinstance(root, ast.Attribute):
        root = root.value
    variable = names.variables.get(only_value(script, root))
    if not (variable and variable.origin and variable.bound_in == {variable.scope}):
        return None
    first, last = variable.bindings[0], variable.bindings[-1]
    is_enough = first.is_sure_at(place) or first is last or (len(variable.bindings) == 2 and not last.origin)
    statement = names.parents[first.node]
    is_visible = first.origin and names.lookup(last_name(only_value(script, root)), place) is variable
    return statement if is_enough and is_visible and isinstance(statement, ast.stmt) else None
