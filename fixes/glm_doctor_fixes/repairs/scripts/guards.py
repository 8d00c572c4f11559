"""The places where a script has thought of other releases itself, and so runs as it is."""

from __future__ import annotations

import ast
import re

from ...editing.memory import remembered
from ...editing.scopes import Block, index
from ...editing.source import Source, last_name, nodes
from .flow import Trace, sources

ASKS_THE_LIBRARY = re.compile(
    r"(?<!con)version|hasattr|type_checking|is_\w+_available|signature|^fields$|_fields__|co_varnames", re.I
)
OF_IMPORTS = frozenset({"ImportError", "ModuleNotFoundError"})
OF_CALLS = frozenset({"TypeError", "ValueError"})
OF_ATTRIBUTES = frozenset({"AttributeError"})
ANY_ERROR = OF_IMPORTS | OF_CALLS | OF_ATTRIBUTES


def allows_for_versions(script: Source, node: ast.stmt | ast.expr) -> bool:
    """Whether `node` stands under a test of the libraries, or in a `try` that gets past its failure."""
    expected, returns = _guards(script)
    block = index(script).blocks[node]
    errors = OF_IMPORTS if isinstance(node, ast.stmt) else OF_CALLS if isinstance(node, ast.Call) else OF_ATTRIBUTES
    is_guarded = bool(errors & expected[block]) or returns.get(block.scope, node.lineno) < node.lineno
    return is_guarded and not (isinstance(node, ast.Attribute) and _is_read_by_its_test(script, node))


def _is_read_by_its_test(script: Source, node: ast.Attribute) -> bool:
    """`if hasattr(self.tokenizer, "pad_token_id")` does not ask whether there is a `self.tokenizer`."""
    inner: ast.AST = node
    while outer := index(script).parents.get(inner):
        if isinstance(outer, (ast.If, ast.IfExp)) and inner is not outer.test:
            twins = (twin for twin in nodes(outer.test, ast.Attribute) if ast.unparse(twin) == ast.unparse(node))
            if not all(allows_for_versions(script, twin) for twin in twins):
                return True
        inner = outer
    return False


@remembered
def _guards(script: Source) -> tuple[dict[Block | None, frozenset[str]], dict[Block, int]]:
    """The errors that each block expects; and for a function, the first line where a test of releases returns."""
    tests: dict[ast.AST, ast.expr] = {choice: choice.values[0] for choice in nodes(script.tree, ast.BoolOp)}
    tests.update((branch, branch.test) for branch in nodes(script.tree, ast.If))
    tests.update((choice, choice.test) for choice in nodes(script.tree, ast.IfExp))
    asking = _asking(script, [*tests.values()])
    own = {owner: ANY_ERROR for owner, test in tests.items() if test in asking}
    returns: dict[Block, int] = {}
    for branch in nodes(script.tree, ast.If):
        if branch in own and isinstance(branch.body[-1], ast.Return):
            scope = index(script).blocks[branch].scope
            returns[scope] = min(branch.lineno, returns.get(scope, branch.lineno))
    own.update({attempt: _survived(attempt) for attempt in nodes(script.tree, ast.Try)})
    expected: dict[Block | None, frozenset[str]] = {None: frozenset()}
    for block in dict.fromkeys(index(script).blocks.values()):
        expected[block] = expected.get(block.outer, frozenset()).union(own.get(block.owner, ()))
    return expected, returns


def _asking(script: Source, tests: list[ast.expr]) -> set[ast.expr]:
    """The tests that ask about the libraries, themselves or through variables and functions."""

    def parts(node: object) -> list[object]:
        if isinstance(node, ast.Call) and not isinstance(node.func, ast.Name):
            return [node.func]  # a model that is loaded for some version is no test of it
        inner = [part for part in ast.iter_child_nodes(node) if part._fields] if isinstance(node, ast.expr) else []
        return [*inner, *sources(script, node)]

    trace = Trace(tests, parts)
    named = (node for node in trace.reached if isinstance(node, (ast.Name, ast.Attribute)))
    return trace.leading_to(node for node in named if ASKS_THE_LIBRARY.search(last_name(node)))


def _survived(attempt: ast.Try) -> frozenset[str]:
    errors: set[str] = set()
    for handler in attempt.handlers:
        last = handler.body[-1]
        if isinstance(last, ast.Raise) or last_name(getattr(last, "value", last)) == "exit":
            continue
        caught = {last_name(name) for name in nodes(handler.type, ast.expr)} or {"Exception"}
        if caught & {"Exception", "BaseException"}:
            # Around a whole job, such a handler only reports the failure. Around one statement it is a fallback.
            caught = {*ANY_ERROR} if len(attempt.body) == 1 else {*OF_IMPORTS}
        errors |= caught
    return ANY_ERROR & errors
