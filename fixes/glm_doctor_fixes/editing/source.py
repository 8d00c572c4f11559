"""A Python file that can be searched with `ast` and edited in place, keeping its comments, line ends and encoding."""

from __future__ import annotations

import ast
import io
import itertools
import re
import tokenize
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, TypeVar, Union, cast

from .memory import remembered

LARGEST_SOURCE, MOST_LINES = 16 << 20, 100_000  # a quantization.py can hold megabytes of kernels, on one line
HOLD_NO_NODE = ("ctx", "op", "ops", "id", "attr", "arg", "type_comment")
UNPARSABLE = (SyntaxError, ValueError, RecursionError)
REST_OF_LINE = re.compile(rb"[ \t]*(#[^\r\n]*)?(?=[\r\n]|\Z)")
Node = TypeVar("Node", bound=ast.AST)
Located = Union[ast.expr, ast.stmt, ast.keyword]


@dataclass(frozen=True, order=True)
class Edit:
    """Replace the bytes `start:end` of the file's text in UTF-8, which is how `ast` counts columns."""

    start: int
    end: int
    text: str


class Source:
    def __init__(self, name: str, data: bytes) -> None:
        """Raises one of `UNPARSABLE` if Python could not decode `data` either, or it is too large."""
        if len(data) > LARGEST_SOURCE or data.count(b"\n") > MOST_LINES:
            raise ValueError("over 16 MiB or 100,000 lines")
        self.name = name
        self.encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
        self.text = data.decode(self.encoding)
        self.utf8 = self.text.encode()

    def require_compilable(self) -> None:
        """Raises one of `UNPARSABLE`. The compiler refuses more than the parser, builds no tree, and runs nothing."""
        parse_python(self.text, self.name, flags=0)

    @cached_property
    def tree(self) -> ast.Module:
        return parse_python(self.text, self.name)

    def locate(self, line: int) -> tuple[int | None, int]:
        """A notebook's cell, and the line as the user sees it."""
        return None, line

    @cached_property
    def lines(self) -> list[bytes]:
        return self.utf8.splitlines(keepends=True)

    @cached_property
    def newline(self) -> str:
        return "\r\n" if self.lines and self.lines[0].endswith(b"\r\n") else "\n"

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *itertools.accumulate(map(len, self.lines))]

    def span(self, node: Located) -> tuple[int, int]:
        assert node.end_lineno is not None and node.end_col_offset is not None
        starts = self._line_starts
        return starts[node.lineno - 1] + node.col_offset, starts[node.end_lineno - 1] + node.end_col_offset

    def line_span(self, node: Located) -> tuple[int, int]:
        """The whole lines that `node` stands on."""
        assert node.end_lineno is not None
        return self._line_starts[node.lineno - 1], self._line_starts[node.end_lineno]

    def between(self, start: int, end: int) -> str:
        return self.utf8[start:end].decode()

    def segment(self, node: Located) -> str:
        return self.between(*self.span(node))

    def indent(self, node: ast.stmt) -> str:
        """What precedes `node` on its line."""
        return self.lines[node.lineno - 1][: node.col_offset].decode()

    def margin(self, node: Located) -> str | None:
        """The blanks before `node` on its line, or None if there is more than that."""
        start = self.span(node)[0]
        first = blanks_before(self.utf8, start)
        return self.between(first, start) if first == self._line_starts[node.lineno - 1] else None

    def has_own_lines(self, node: ast.stmt) -> bool:
        return self.margin(node) is not None and REST_OF_LINE.match(self.utf8, self.span(node)[1]) is not None

    def replace(self, node: Located, text: str) -> Edit:
        return Edit(*self.span(node), text)

    def edited(self, edits: Iterable[Edit]) -> bytes:
        """The file with edits that do not overlap. Their new lines end as the file's do."""
        return self.spliced(edits, 0, len(self.utf8)).encode(self.encoding)

    def spliced(self, edits: Iterable[Edit], start: int, end: int) -> str:
        parts, position = [], start
        for edit in sorted(set(edits)):
            assert edit.start >= position or not edit.text, "edits overlap"  # removals may share a comma
            parts += [self.between(position, edit.start), edit.text.replace("\r\n", "\n").replace("\n", self.newline)]
            position = max(position, edit.end)
        return "".join([*parts, self.between(position, end)])


def parse_python(text: str, name: str, flags: int = ast.PyCF_ONLY_AST) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the file's own invalid escapes
        try:
            return compile(text, name, "exec", flags, dont_inherit=True)
        except MemoryError:  # how the parser says that its stack is full
            raise ValueError("nested too deeply") from None


def blanks_before(code: bytes, position: int) -> int:
    """Where the blanks that end at `position` begin. It does not look at the rest of the line, which may be long."""
    while position and code[position - 1] in b" \t":
        position -= 1
    return position


def nodes(root: ast.AST | None, kind: type[Node]) -> list[Node]:
    """Every node of this kind under `root`, outermost first."""
    return [] if root is None else [*_of_kind(root, kind)]


@remembered
def _of_kind(root: ast.AST, kind: Any) -> list[Any]:
    by_type = _by_type(root)
    types = [found for found in by_type if issubclass(found, kind)]
    if len(types) < 2:
        return by_type[types[0]] if types else []
    wanted = {*types}
    return [node for node in (root, *parents(root)) if type(node) in wanted]


@remembered
def _by_type(root: ast.AST) -> dict[type, list[ast.AST]]:
    found: dict[type, list[ast.AST]] = defaultdict(list, {type(root): [root]})
    for node in parents(root):
        found[type(node)].append(node)
    return found


@remembered
def parents(root: ast.AST) -> dict[ast.AST, ast.AST]:
    """The one walk of a tree: each node under `root`, outermost first, with its parent. Less operators and contexts."""
    found: dict[ast.AST, ast.AST] = {}
    waiting = [root]
    for node in waiting:
        for name in _child_fields(cast(Any, type(node))):
            child = getattr(node, name, None)
            if type(child) is list:
                for item in child:
                    if isinstance(item, ast.AST):
                        found[item] = node
                        waiting.append(item)
            elif isinstance(child, ast.AST):
                found[child] = node
                waiting.append(child)
    return found


@cache
def _child_fields(kind: Any) -> tuple[str, ...]:
    return () if kind is ast.Constant else tuple(name for name in kind._fields if name not in HOLD_NO_NODE)


def last_name(node: ast.AST) -> str:
    """`c` for `a.b.c`, `c` and `a.b.c(...)`; "" for anything else."""
    if isinstance(node, ast.Call):
        return last_name(node.func)
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


def calls(root: ast.AST | None, *names: str) -> list[ast.Call]:
    named = {} if root is None else _named_calls(root)
    return [call for _, call in sorted(pair for name in {*names} for pair in named.get(name, ()))]


@remembered
def _named_calls(root: ast.AST) -> dict[str, list[tuple[int, ast.Call]]]:
    named = defaultdict(list)
    for place, call in enumerate(nodes(root, ast.Call)):
        if not isinstance(call.func, ast.Call):
            named[last_name(call.func)].append((place, call))
    return named


def mentions(root: ast.AST | None, *names: str) -> ast.expr | None:
    """A place under `root` that uses one of these as a variable or an attribute."""
    first = {} if root is None else _first_mentions(root)
    return min((first[name] for name in names if name in first), default=(0, None))[1]


@remembered
def _first_mentions(root: ast.AST) -> dict[str, tuple[int, ast.expr]]:
    named = [node for node in nodes(root, ast.expr) if isinstance(node, (ast.Name, ast.Attribute))]
    return {last_name(node): (place, node) for place, node in reversed([*enumerate(named)])}


def keyword(call: ast.Call, name: str) -> ast.expr | None:
    return next((argument.value for argument in call.keywords if argument.arg == name), None)


def constant(node: ast.AST | None) -> object:
    """The value of a literal, or `...` for any other node."""
    return node.value if isinstance(node, ast.Constant) else ...


def methods(cls: ast.ClassDef) -> Iterator[ast.FunctionDef]:
    return (node for node in cls.body if isinstance(node, ast.FunctionDef))


def method(cls: ast.ClassDef, name: str) -> ast.FunctionDef | None:
    return next((function for function in methods(cls) if function.name == name), None)


def parameters(function: ast.FunctionDef) -> set[str]:
    return {argument.arg for argument in (*function.args.posonlyargs, *function.args.args, *function.args.kwonlyargs)}


def defaults(function: ast.FunctionDef) -> dict[str, ast.expr]:
    """The default of each positional parameter that has one."""
    pairs = zip(reversed(function.args.args), reversed(function.args.defaults))
    return {parameter.arg: default for parameter, default in pairs}


def assigned(scope: ast.AST, target: ast.expr) -> list[ast.expr]:
    """The values that `scope` assigns to this variable or attribute."""
    return [*_assignments(scope).get(ast.unparse(target), ())]


@remembered
def _assignments(scope: ast.AST) -> dict[str, list[ast.expr]]:
    values = defaultdict(list)
    for node in nodes(scope, ast.Assign):
        for name in map(ast.unparse, node.targets):
            values[name].append(node.value)
    return values
