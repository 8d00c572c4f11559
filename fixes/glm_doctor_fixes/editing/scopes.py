"""The index of a script: where each node stands, which variable each name means, and what was last bound to it."""

from __future__ import annotations

import ast
import sys
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from .memory import remembered
from .source import Source, calls, constant, defaults, keyword, last_name, nodes

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
SCOPES = (ast.Module, ast.ClassDef, *FUNCTIONS, *COMPREHENSIONS)
LOOPS = (ast.For, ast.AsyncFor, ast.While)
# The parts of a node that may run, or not, or again. Some of these nodes are newer than Python 3.9.
BLOCKS = {
    **dict.fromkeys(("If", "IfExp", "For", "AsyncFor"), ("body", "orelse")),
    **dict.fromkeys(("Try", "TryStar"), ("body", "handlers", "orelse")),
    **dict.fromkeys(("ExceptHandler", "match_case"), ("body",)),
    "While": ("test", "body", "orelse"),
    "BoolOp": ("values",),
}
OUTSIDE = ...  # stands for a value from the command line, or from a caller that we do not see
Position = tuple[int, int]


class Block:
    def __init__(self, owner: ast.AST, outer: Block | None, end: Position) -> None:
        self.owner, self.outer, self.end = owner, outer, end
        self.scope: Block = self
        self.loop: ast.AST | None = None  # the innermost in this scope
        self.is_conditional: bool = outer is not None and outer.is_conditional
        if outer and not isinstance(owner, SCOPES):
            self.scope = outer.scope
            self.loop = owner if isinstance(owner, LOOPS) else outer.loop
            self.is_conditional |= not isinstance(owner, LOOPS)


@dataclass(frozen=True)
class Item:
    """What unpacking `whole` gives at `index`."""

    whole: Hashable
    index: int


@dataclass(eq=False)
class Binding:
    node: ast.AST  # a target, a parameter, an imported name or a definition
    block: Block
    position: Position  # from which it holds
    value: ast.expr | Item | None = None
    origin: str = ""  # the dotted path of an import
    previous: Binding | None = None

    def is_sure_at(self, place: ast.expr | ast.stmt) -> bool:
        """Whether every way to `place` leads past it."""
        return self.position <= (place.lineno, place.col_offset) <= self.block.end


@dataclass(frozen=True)
class UpTo:
    """This binding of a variable, or an earlier one."""

    last: Binding


@dataclass(eq=False)
class Variable:
    scope: Block | None  # None for an attribute of a variable, such as `self.model`
    bindings: list[Binding] = field(default_factory=list)
    reads: list[ast.expr] = field(default_factory=list)
    positions: list[Position] = field(default_factory=list)  # of the bindings
    bound_in: set[Block] = field(default_factory=set)  # scopes
    origin: str = ""  # if it is only ever one import


@remembered
def index(script: Source) -> Index:
    return Index(script.tree)


class Index:
    def __init__(self, tree: ast.Module) -> None:
        self.tree = tree
        self.module = Block(tree, None, (sys.maxsize, 0))
        self.parents: dict[ast.AST, ast.AST] = {}
        self.blocks: dict[ast.AST, Block] = {tree: self.module}  # the one that each node stands in, outermost first
        self.scopes: dict[ast.AST, Block] = {}  # the one that a function, class or comprehension opens
        self.following: dict[ast.AST, ast.stmt] = {}
        self.preceding: dict[ast.AST, ast.stmt] = {}
        self.variables: dict[ast.AST, Variable] = {}  # of each node that reads or binds one
        self.imported_as: dict[str, dict[str, None]] = defaultdict(dict)  # the local names of each dotted path
        self.stars: list[str] = []
        self.named: dict[tuple[object, str], Variable] = {}
        self._declared: dict[tuple[Block, str], ast.AST] = {}  # by `global` or `nonlocal`
        self._place()
        self._resolve()

    def lookup(self, name: str, place: ast.AST) -> Variable | None:
        return self._lookup(name, self.blocks[place].scope)

    def call_of(self, node: ast.AST) -> ast.Call | None:
        """The call of which `node` is the function."""
        parent = self.parents.get(node)
        return parent if isinstance(parent, ast.Call) and parent.func is node else None

    def class_of(self, name: ast.AST) -> ast.ClassDef | None:
        """The class whose instance `name` is, as a method's first parameter."""
        variable = self.variables.get(name)
        if not (variable and variable.scope and len(variable.bindings) == 1):
            return None
        method = variable.scope.owner
        if not isinstance(method, ast.FunctionDef) or method.args.args[:1] != [variable.bindings[0].node]:
            return None
        cls = self.blocks[method].scope.owner
        is_static = "staticmethod" in map(last_name, method.decorator_list)
        return cls if isinstance(cls, ast.ClassDef) and not is_static else None

    def reaching(self, read: ast.expr) -> Binding | UpTo | Variable:
        """The binding that `read` is sure to see; or else the bindings that it may see."""
        variable, block = self.variables[read], self.blocks[read]
        if len(variable.bindings) == 1 and variable.scope:
            return variable.bindings[0]
        count = bisect_right(variable.positions, (read.lineno, read.col_offset))
        if not count or variable.bound_in != {block.scope}:
            return variable
        latest = variable.bindings[count - 1]
        if latest.is_sure_at(read) and (latest.block.loop is block.loop or count == len(variable.bindings)):
            return latest
        return variable if block.loop else UpTo(latest)

    @cached_property
    def words(self) -> set[object]:
        """The script's strings, and the names of its keywords."""
        texts = (node.value for node in nodes(self.tree, ast.Constant) if isinstance(node.value, str))
        return {*texts, *(node.arg for node in nodes(self.tree, ast.keyword))}

    @cached_property
    def in_f_strings(self) -> set[ast.AST]:
        return {node for field in nodes(self.tree, ast.FormattedValue) for node in ast.walk(field)}

    @cached_property
    def options(self) -> dict[str, list[ast.expr]]:
        """The fields and command-line options that the script declares, with their defaults."""
        pairs: list[tuple[object, ast.expr | None]] = []
        for member in nodes(self.tree, ast.AnnAssign):
            if isinstance(self.blocks[member].scope.owner, ast.ClassDef):
                default = keyword(member.value, "default") if isinstance(member.value, ast.Call) else None
                pairs.append((last_name(member.target), default or member.value))
        for option in calls(self.tree, "add_argument"):
            default = keyword(option, "default")
            pairs += [(constant(flag), default) for flag in (*option.args, keyword(option, "dest")) if flag]
        declared: dict[str, list[ast.expr]] = {}
        for name, default in pairs:
            values = declared.setdefault(str(name).lstrip("-").replace("-", "_"), [])
            if default:
                values.append(default)
        return declared

    @cached_property
    def only_called(self) -> set[ast.AST]:
        """The functions whose every use is a call that we see."""
        plain = {node: self.variables[node] for node in nodes(self.tree, ast.FunctionDef) if not node.decorator_list}
        return {
            function
            for function, variable in plain.items()
            if len(variable.bindings) == 1 and variable.reads and all(map(self.call_of, variable.reads))
        }

    @cached_property
    def handed_over(self) -> dict[ast.AST, list[Hashable]]:
        """What each of the script's functions returns, and what each of their parameters is given."""
        values: dict[ast.AST, list[Hashable]] = defaultdict(list)
        for statement in nodes(self.tree, ast.Return):
            values[self.blocks[statement].scope.owner].append(statement.value or OUTSIDE)
        for function in nodes(self.tree, ast.FunctionDef):
            positional = [*function.args.posonlyargs, *function.args.args]
            named = {parameter.arg: parameter for parameter in (*positional, *function.args.kwonlyargs)}
            given: list[tuple[str | None, Any]] = [*defaults(function).items()]
            given += zip((parameter.arg for parameter in function.args.kwonlyargs), function.args.kw_defaults)
            variable = self.variables[function]
            if len(variable.bindings) == 1:
                for use in filter(None, map(self.call_of, variable.reads)):
                    given += [(parameter.arg, value) for parameter, value in zip(positional, use.args)]
                    given += [(argument.arg, argument.value) for argument in use.keywords]
            is_spread = any(name is None or isinstance(value, ast.Starred) for name, value in given)
            if is_spread or function not in self.only_called:
                given += [(name, OUTSIDE) for name in named]
            for name, value in given:
                if value and name in named:
                    values[named[name]].append(value)
        return dict(values)

    def _place(self) -> None:
        waiting: list[Any] = [self.tree]
        for node in waiting:
            block = self.blocks[node]
            parts = BLOCKS.get(type(node).__name__, ())
            if isinstance(node, SCOPES) and node is not self.tree:
                self.scopes[node] = Block(node, block, _end(node))
            elif isinstance(node, ast.If) and not node.orelse and _is_main_test(node.test):
                parts = ()
            for part in node._fields:
                children = getattr(node, part, None)
                if type(children) is list:
                    children = [child for child in children if isinstance(child, ast.AST)]
                elif isinstance(children, ast.AST) and part != "ctx":
                    children = [children]
                else:
                    continue
                inner = Block(node, block, _end(children[-1])) if children and part in parts else block
                if node in self.scopes and (part == "body" or isinstance(node, COMPREHENSIONS)):
                    inner = self.scopes[node]
                elif part == "iter" and node is getattr(block.owner, "generators", [None])[0]:
                    inner = self.blocks[block.owner]  # a comprehension's first source is read outside it
                for child in children:
                    self.parents[child], self.blocks[child] = node, inner
                if children and isinstance(children[0], ast.stmt):
                    self.following.update(zip(children, children[1:]))
                    self.preceding.update(zip(children[1:], children))
                waiting += children

    def _resolve(self) -> None:
        for node, block in self.blocks.items():
            if isinstance(node, (ast.Global, ast.Nonlocal)):
                self._declared.update({(block.scope, name): node for name in node.names})
        bound = [*self._bindings()]
        for name, scope, _ in bound:
            if (scope, name) not in self._declared:
                self.named.setdefault((scope, name), Variable(scope))
        for name, scope, binding in bound:
            self._variable(binding.node, name, scope).bindings.append(binding)
        for node, block in self.blocks.items():
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                self._variable(node, node.id, block.scope).reads.append(node)
        for node in self.blocks:
            if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
                holder = self.class_of(node.value) or self.variables[node.value]
                variable = self.variables[node] = self.named.setdefault((holder, node.attr), Variable(None))
                if isinstance(node.ctx, ast.Load):
                    variable.reads.append(node)
                else:
                    variable.bindings.append(self._assignment(node))
        for variable in self.named.values():
            if variable.bindings:
                _put_in_order(variable)

    def _bindings(self) -> Iterator[tuple[str, Block, Binding]]:
        for node, block in self.blocks.items():
            if isinstance(node, ast.Name):
                if not isinstance(node.ctx, ast.Load):
                    scope = block.scope
                    while isinstance(self.parents[node], ast.NamedExpr) and isinstance(scope.owner, COMPREHENSIONS):
                        scope = self.blocks[scope.owner].scope
                    yield node.id, scope, self._assignment(node)
            elif isinstance(node, ast.arg):
                scope = self.scopes[self.parents[self.parents[node]]]
                yield node.arg, scope, Binding(node, scope, (0, 0))
            elif isinstance(node, (ast.Import, ast.ImportFrom)):
                prefix = import_prefix(node)
                for alias in node.names:
                    path = alias.name if alias.asname else alias.name.partition(".")[0]
                    if path == "*":
                        self.stars.append(prefix)
                        continue
                    self.imported_as[prefix + path][alias.asname or path] = None
                    yield alias.asname or path, block.scope, Binding(alias, block, _end(node), origin=prefix + path)
            elif not isinstance(node, (ast.expr, ast.alias)):  # a definition, `except ... as`, or a pattern
                name = getattr(node, "name", None) or getattr(node, "rest", None)
                if isinstance(name, str):
                    position = _end(node.type if isinstance(node, ast.ExceptHandler) else node)
                    yield name, block.scope, Binding(node, block, position)

    def _assignment(self, target: ast.expr) -> Binding:
        parent, block = self.parents[target], self.blocks[target]
        if isinstance(parent, (ast.Assign, ast.AnnAssign, ast.NamedExpr)):
            return Binding(target, block, _end(parent), parent.value)
        statement = self.parents[parent]
        if isinstance(parent, ast.Tuple) and isinstance(statement, ast.Assign):
            first = parent.elts[:8]  # a longer tuple is data
            is_plain = target in first and not any(isinstance(item, ast.Starred) for item in first)
            value = Item(statement.value, first.index(target)) if is_plain else None
            return Binding(target, block, _end(statement), value)
        return Binding(target, block, _end(parent if isinstance(parent, ast.AugAssign) else target))

    def _variable(self, node: ast.AST, name: str, scope: Block) -> Variable:
        variable = self._lookup(name, scope) or self.named.setdefault((self.module, name), Variable(self.module))
        self.variables[node] = variable
        return variable

    def _lookup(self, name: str, start: Block) -> Variable | None:
        scope = start
        while scope.outer and not isinstance(self._declared.get((scope, name)), ast.Global):
            if (scope, name) in self.named and (scope is start or not isinstance(scope.owner, ast.ClassDef)):
                return self.named[scope, name]
            scope = scope.outer.scope
        return self.named.get((self.module, name))


def _put_in_order(variable: Variable) -> None:
    bindings = variable.bindings
    bindings.sort(key=lambda binding: binding.position)
    for earlier, later in zip(bindings, bindings[1:]):
        later.previous = earlier
    variable.positions = [binding.position for binding in bindings]
    variable.bound_in = {binding.block.scope for binding in bindings}
    # `except ImportError: name = None` makes it no other thing.
    origins = {binding.origin for binding in bindings if not is_none(binding.value)}
    variable.origin = origins.pop() if len(origins) == 1 else ""


def import_prefix(node: ast.Import | ast.ImportFrom) -> str:
    """What stands before each imported name in its dotted path."""
    if isinstance(node, ast.Import):
        return ""
    return "." * node.level + (f"{node.module}." if node.module else "")


def is_none(node: object) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def _is_main_test(test: ast.expr) -> bool:
    """Not `type(model).__name__ == ...`, which is a condition like any other."""
    sides = (test.left, *test.comparators) if isinstance(test, ast.Compare) else ()
    return any(isinstance(side, ast.Name) and side.id == "__name__" for side in sides)


def _end(node: Any) -> Position:
    return node.end_lineno, node.end_col_offset
