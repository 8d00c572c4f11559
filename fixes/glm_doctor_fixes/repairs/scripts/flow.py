"""Follow names and values through a script.

To stay linear, a finder traces all the values that it asks about together, in one `Trace`.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from typing import Any

from ...editing.memory import remembered
from ...editing.scopes import OUTSIDE, Binding, Block, Item, UpTo, Variable, index, is_none
from ...editing.source import Source, calls, constant, keyword, last_name, nodes

AUTOMATIC_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")
BITSANDBYTES_SWITCHES = {"load_in_4bit": 4, "load_in_8bit": 8}
AS_A_DICT = ("to_dict", "vars", "asdict", "__dict__")
MOST_ALIASES = 8  # that one name is followed through


def only_value(script: Source, value: ast.expr) -> ast.expr:
    """What a variable is sure to have been assigned here; else `value` itself."""
    for _ in range(MOST_ALIASES):
        binding = sure_binding(script, value)
        if not (binding and isinstance(binding.value, ast.expr)):
            break
        value = binding.value
    return value


def sure_binding(script: Source, value: ast.expr) -> Binding | None:
    names = index(script)
    binding = names.reaching(value) if value in names.variables else None
    return binding if isinstance(binding, Binding) else None


def origin(script: Source, node: ast.expr) -> str:
    """`transformers.Trainer` for `Trainer`, `tf.Trainer` or an alias, as the imports say; "" for anything else."""
    if not isinstance(node, (ast.Name, ast.Attribute)):
        return ""
    tail = ""
    for _ in range(MOST_ALIASES):
        node = only_value(script, node)
        if not isinstance(node, ast.Attribute):
            break
        tail = f".{node.attr}{tail}"
        node = node.value
    if not isinstance(node, ast.Name):
        return ""
    if is_unbound(script, node):  # a class can only have come with the one `import *`
        stars = index(script).stars
        return f"{stars[0]}{node.id}{tail}" if len(stars) == 1 and node.id[0].isupper() else ""
    binding = sure_binding(script, node)
    path = binding.origin if binding else index(script).variables[node].origin
    return path and path + tail


def library_class(script: Source, node: ast.expr, library: str) -> str:
    """The name of `node` in `library`, or "" if it comes from elsewhere."""
    path = origin(script, node)
    return path.rpartition(".")[2] if path.startswith(f"{library}.") else ""


def is_unbound(script: Source, node: ast.expr) -> bool:
    """Whether it is a name that only `import *` or a notebook's other cells can have given a meaning."""
    return isinstance(node, ast.Name) and not index(script).variables[node].bindings


def is_conditional(script: Source, node: ast.AST) -> bool:
    return index(script).blocks[node].is_conditional


def stands_under(script: Source, node: ast.expr, pattern: str) -> bool:
    """Whether it stands in a `try`, or under a test whose text has this pattern."""
    block: Block | None = index(script).blocks[node]
    while block and block.is_conditional:
        owner = block.owner
        test = owner.values[0] if isinstance(owner, ast.BoolOp) else getattr(owner, "test", None)
        if isinstance(owner, ast.Try) or (test and re.search(pattern, script.segment(test))):
            return True
        block = block.outer
    return False


def owner_of(call: ast.Call) -> ast.expr:
    """`a.b` for `a.b.c(...)`."""
    return call.func.value if isinstance(call.func, ast.Attribute) else call.func


def member_uses(script: Source, names: Container[object]) -> list[tuple[str, ast.expr, ast.expr]]:
    """Each use of a member of these names, with its owner: `x.name`, and the ways that spell it in a string."""
    uses: list[tuple[Any, ast.expr, ast.expr]] = []
    uses += [(node.attr, node, node.value) for node in nodes(script.tree, ast.Attribute)]
    for call in calls(script.tree, "getattr", "setattr", "replace"):
        if len(call.args) > 1 and last_name(call) != "replace":
            uses.append((constant(call.args[1]), call.args[1], call.args[0]))
        if call.args:
            uses += [(argument.arg, argument.value, call.args[0]) for argument in call.keywords]
    keys = [(item.slice, item.value) for item in nodes(script.tree, ast.Subscript)]
    keys += [(call.args[0], owner_of(call)) for call in calls(script.tree, "get", "pop") if call.args]
    for key, table in keys:
        if constant(key) in names and last_name(made := only_value(script, table)) in AS_A_DICT:
            if isinstance(made, ast.Call):
                uses.append((constant(key), key, made.args[0] if made.args else owner_of(made)))
            else:
                uses.append((constant(key), key, getattr(made, "value", made)))
    return [use for use in uses if use[0] in names]


@remembered
def model_loads(script: Source) -> list[ast.Call]:
    """The calls of `from_pretrained` on one of transformers' model classes."""
    loads = calls(script.tree, "from_pretrained")
    owners = {load: library_class(script, owner_of(load), "transformers") for load in loads}
    return [load for load, owner in owners.items() if "Model" in owner or "For" in owner.replace("Former", "")]


def certain_bits(script: Source, load: ast.Call) -> int:
    """4 or 8 if this load always quantizes with bitsandbytes, else 0."""
    given = keyword(load, "quantization_config")
    config = load if given is None or is_none(only_value(script, given)) else only_value(script, given)
    if not isinstance(config, ast.Call):
        return 0
    name = last_name(config) if is_unbound(script, config.func) else library_class(script, config.func, "transformers")
    if config is not load and name != "BitsAndBytesConfig":
        return 0
    return next((bits for name, bits in BITSANDBYTES_SWITCHES.items() if constant(keyword(config, name)) is True), 0)


class Trace:
    """All that can be reached from `starts` by taking `step` again and again."""

    def __init__(self, starts: Iterable[Hashable], step: Callable[[Any], Iterable[Hashable]]) -> None:
        self.reached: dict[Any, list[Hashable]] = {start: [] for start in starts}  # each with what led to it
        self.ends: list[Any] = []
        waiting = [*self.reached]
        for node in waiting:
            others = [*step(node)]
            if not others:
                self.ends.append(node)
            for other in others:
                if other not in self.reached:
                    self.reached[other] = []
                    waiting.append(other)
                self.reached[other].append(node)

    def leading_to(self, goals: Iterable[Hashable]) -> set[Any]:
        return {*Trace(goals, self.reached.__getitem__).reached}

    def split(self, is_goal: Callable[[Any], object]) -> tuple[set[Any], set[Any]]:
        """What may end in a goal, and what can end in nothing else."""
        goals = {end for end in self.ends if is_goal(end)}
        possible = self.leading_to(goals)
        return possible, possible - self.leading_to(end for end in self.ends if end not in goals)


def trace_values(script: Source, values: Iterable[ast.expr]) -> Trace:
    return Trace(values, lambda node: sources(script, node))


def sources(script: Source, node: Any) -> list[Hashable]:
    """One step back: what `node` may have its value from. Empty if it makes the value, or if we cannot tell."""
    if isinstance(node, Item):
        if isinstance(node.whole, ast.Tuple):
            return [*node.whole.elts[node.index : node.index + 1]]
        return [] if isinstance(node.whole, Item) else [Item(part, node.index) for part in sources(script, node.whole)]
    if isinstance(node, Variable):
        return [*node.bindings]
    if isinstance(node, UpTo):
        last = node.last
        return [last, UpTo(last.previous)] if last.previous and last.block is not last.block.scope else [last]
    if isinstance(node, Binding):
        if isinstance(node.node, ast.arg):
            return index(script).handed_over.get(node.node, [])
        return [node.value] if node.value else []
    if isinstance(node, ast.IfExp):
        return [node.body, node.orelse]
    if isinstance(node, ast.BoolOp):
        return [*node.values]
    if isinstance(node, ast.Call):
        function = sure_binding(script, node.func)
        return [function.node] if function and isinstance(function.node, ast.FunctionDef) else []
    if isinstance(node, ast.Name):
        return [index(script).reaching(node)]
    if isinstance(node, ast.Attribute):
        variable = index(script).variables.get(node)
        if not (variable and variable.bindings):
            return [node.attr] if node.attr in index(script).options else []
        if sure_binding(script, node) or index(script).class_of(node.value):
            return [index(script).reaching(node)]
        return [variable, node.attr]
    if isinstance(node, str):
        return [*index(script).options.get(node, ()), OUTSIDE]
    return index(script).handed_over.get(node, []) if isinstance(node, ast.FunctionDef) else []


def running(script: Source, parts: Iterable[ast.AST]) -> set[ast.AST]:
    """The nodes that hold one of `parts`, or that use a function of the script's that does."""

    def outward(node: ast.AST | Variable) -> Iterator[Hashable]:
        if isinstance(node, Variable):
            yield from node.reads
        elif isinstance(node, ast.FunctionDef):
            yield index(script).variables[node]
        elif node is not script.tree:
            yield index(script).parents[node]

    return {*Trace(parts, outward).reached}


def trains(script: Source) -> bool:
    return any(last_name(use) == "backward" or "Trainer" in last_name(use) for use in nodes(script.tree, ast.Call))
