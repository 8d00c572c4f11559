"""The index of a script: where each node stands, which variable each name means, and what was last bound to it."""

from __future__ import annotations

import ast
import sys
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .memory import remembered
from .source import Source, calls, constant, defaults, keyword, last_name, nodes, parents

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
OPENERS = {*SCOPES, *(getattr(ast, name, None) for name in BLOCKS)}
# What binds a name that it holds as a string.
DEFINERS = ("FunctionDef", "AsyncFunctionDef", "ClassDef", "ExceptHandler", "MatchAs", "MatchStar", "MatchMapping")
TYPE_PARAMETERS = ("TypeVar", "ParamSpec", "TypeVarTuple")
NAMED = [getattr(ast, name) for name in (*DEFINERS, *TYPE_PARAMETERS) if hasattr(ast, name)]
OUTSIDE = ...  # stands for a value from the command line, or from a caller that we do not see
Position = tuple[int, int]


class Block:
    def __init__(self, owner: ast.AST, outer: Block | None, end: Position) -> None:
        self.owner, self.outer, self.end = owner, outer, end
        self._scope: Block | None = None  # not itself: a cycle would keep the whole tree until a collection
        self.loop: ast.AST | None = None  # the innermost in this scope
        self.is_conditional: bool = outer is not None and outer.is_conditional
        if outer and not isinstance(owner, SCOPES):
            self._scope = outer.scope
            self.loop = owner if isinstance(owner, LOOPS) else outer.loop
            self.is_conditional |= not isinstance(owner, LOOPS)

    @property
    def scope(self) -> Block:
        return self._scope or self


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


class Variable:
    positions: Sequence[Position] = ()  # of the bindings
    bound_in: Set[Block] = frozenset()  # scopes
    origin = ""  # if it is only ever one import

    def __init__(self, scope: Block | None) -> None:
        self.scope = scope  # None for an attribute of a variable, such as `self.model`
        self.bindings: list[Binding] = []
        self.reads: list[ast.expr] = []


@remembered
def index(script: Source) -> Index:
    return Index(script.tree)


class Index:
    def __init__(self, tree: ast.Module) -> None:
        self.tree = tree
        self.module = Block(tree, None, (sys.maxsize, 0))
        self.parents = parents(tree)
        self.blocks: dict[ast.AST, Block] = {tree: self.module}  # the one that each node stands in, outermost first
        self.scopes: dict[ast.AST, Block] = {}  # the one that a function, class or comprehension opens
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
        if not count:
            return variable
        latest = variable.bindings[count - 1]
        if variable.bound_in != {block.scope}:
            # A function that is defined after the last binding of an outer variable can see no other.
            is_final = variable.bound_in == {variable.scope} and latest is variable.bindings[-1]
            return latest if is_final and latest.is_sure_at(read) and not latest.block.loop else variable
        if latest.is_sure_at(read) and (latest.block.loop is block.loop or count == len(variable.bindings)):
            return latest
        return variable if block.loop else UpTo(latest)

    @cached_property
    def following(self) -> dict[ast.AST, ast.stmt]:
        owners = {self.parents[statement] for statement in nodes(self.tree, ast.stmt)}
        bodies = (getattr(owner, part, ()) for owner in owners for part in ("body", "orelse", "finalbody"))
        return {first: second for body in bodies for first, second in zip(body, body[1:])}

    @cached_property
    def preceding(self) -> dict[ast.AST, ast.AST]:
        return {second: first for first, second in self.following.items()}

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
        return declared_options(self.tree)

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
        blocks = self.blocks
        opened: dict[ast.AST, Block] = {}  # the block of each child that does not share its parent's
        for node, parent in self.parents.items():
            blocks[node] = opened.get(node) or blocks[parent]
            if type(node) in OPENERS:
                opened.update(self._open(node))

    def _open(self, node: Any) -> Iterator[tuple[ast.AST, Block]]:
        block = self.blocks[node]
        if isinstance(node, SCOPES):
            scope = self.scopes[node] = Block(node, block, _end(node))
            if isinstance(node, COMPREHENSIONS):
                yield from ((child, scope) for child in ast.iter_child_nodes(node))
                yield node.generators[0].iter, block  # the first source is read outside it
            else:
                yield from ((child, scope) for child in _children(node, "body"))
        elif not (isinstance(node, ast.If) and not node.orelse and _is_main_test(node.test)):
            for part in BLOCKS[type(node).__name__]:
                if children := _children(node, part):
                    inner = Block(node, block, _end(children[-1]))
                    yield from ((child, inner) for child in children)

    def _resolve(self) -> None:
        declarations: list[Any] = [*nodes(self.tree, ast.Global), *nodes(self.tree, ast.Nonlocal)]
        for declaration in declarations:
            self._declared.update({(self.blocks[declaration].scope, name): declaration for name in declaration.names})
        bound = [*self._bindings()]
        for name, scope, _ in bound:
            if (scope, name) not in self._declared and (scope, name) not in self.named:
                self.named[scope, name] = Variable(scope)
        seen = dict(self.named)  # what each name means in each scope
        for name, scope, binding in bound:
            variable = self.variables[binding.node] = seen.get((scope, name)) or self._variable(name, scope)
            variable.bindings.append(binding)
        for read in nodes(self.tree, ast.Name):
            if type(read.ctx) is ast.Load:
                scope = self.blocks[read].scope
                if (key := (scope, read.id)) not in seen:
                    seen[key] = self._variable(read.id, scope)
                variable = self.variables[read] = seen[key]
                variable.reads.append(read)
        holders: dict[Variable, object] = {}
        for node in nodes(self.tree, ast.Attribute):
            if type(node.value) is ast.Name:
                if (owner := self.variables[node.value]) not in holders:
                    holders[owner] = self.class_of(node.value) or owner
                if (member := (holders[owner], node.attr)) not in self.named:
                    self.named[member] = Variable(None)
                variable = self.variables[node] = self.named[member]
                if type(node.ctx) is ast.Load:
                    variable.reads.append(node)
                else:
                    variable.bindings.append(self._assignment(node))
        for variable in self.named.values():
            if variable.bindings:
                _put_in_order(variable)

    def _bindings(self) -> Iterator[tuple[str, Block, Binding]]:
        for target in nodes(self.tree, ast.Name):
            if type(target.ctx) is not ast.Load:
                scope = self.blocks[target].scope
                while isinstance(self.parents[target], ast.NamedExpr) and isinstance(scope.owner, COMPREHENSIONS):
                    scope = self.blocks[scope.owner].scope
                yield target.id, scope, self._assignment(target)
        for parameter in nodes(self.tree, ast.arg):
            scope = self.scopes[self.parents[self.parents[parameter]]]
            yield parameter.arg, scope, Binding(parameter, scope, (0, 0))
        imports: list[ast.Import | ast.ImportFrom] = [*nodes(self.tree, ast.Import), *nodes(self.tree, ast.ImportFrom)]
        for statement in imports:
            block, prefix = self.blocks[statement], import_prefix(statement)
            for alias in statement.names:
                path = alias.name if alias.asname else alias.name.partition(".")[0]
                if path == "*":
                    self.stars.append(prefix)
                    continue
                self.imported_as[prefix + path][alias.asname or path] = None
                yield alias.asname or path, block.scope, Binding(alias, block, _end(statement), origin=prefix + path)
        for node in (node for kind in NAMED for node in nodes(self.tree, kind)):
            if name := getattr(node, "name", None) or getattr(node, "rest", None):
                block, position = self.blocks[node], _end(node.type if isinstance(node, ast.ExceptHandler) else node)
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

    def _variable(self, name: str, scope: Block) -> Variable:
        return self._lookup(name, scope) or self.named.setdefault((self.module, name), Variable(self.module))

    def _lookup(self, name: str, start: Block) -> Variable | None:
        scope = start
        while scope.outer and not isinstance(self._declared.get((scope, name)), ast.Global):
            if (scope, name) in self.named and (scope is start or not isinstance(scope.owner, ast.ClassDef)):
                return self.named[scope, name]
            scope = scope.outer.scope
        return self.named.get((self.module, name))


def declared_options(tree: ast.Module) -> dict[str, list[ast.expr]]:
    """The fields and command-line options that a script declares, with their defaults. It needs no index."""
    pairs: list[tuple[object, ast.expr | None]] = []
    for member in nodes(tree, ast.AnnAssign):
        owner = parents(tree)[member]
        while not isinstance(owner, SCOPES):
            owner = parents(tree)[owner]
        if isinstance(owner, ast.ClassDef):
            default = keyword(member.value, "default") if isinstance(member.value, ast.Call) else None
            pairs.append((last_name(member.target), default or member.value))
    for option in calls(tree, "add_argument"):
        default = keyword(option, "default")
        pairs += [(constant(flag), default) for flag in (*option.args, keyword(option, "dest")) if flag]
    declared: dict[str, list[ast.expr]] = {}
    for name, default in pairs:
        values = declared.setdefault(str(name).lstrip("-").replace("-", "_"), [])
        if default:
            values.append(default)
    return declared


def _put_in_order(variable: Variable) -> None:
    bindings = variable.bindings
    if len(bindings) == 1:  # as most are
        [only] = bindings
        variable.positions, variable.bound_in, variable.origin = [only.position], {only.block.scope}, only.origin
        return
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


def _children(node: ast.AST, part: str) -> list[ast.AST]:
    children = getattr(node, part)
    return children if isinstance(children, list) else [children]


def _end(node: Any) -> Position:
    return node.end_lineno, node.end_col_offset
