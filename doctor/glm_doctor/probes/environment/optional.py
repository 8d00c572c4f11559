"""Whether a library's import fails on a package that it uses only because it is installed."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from glm_doctor_fixes.libraries import Api, Definition, Installed, parse, read_if_possible, source_text

LATER = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.If, ast.IfExp, ast.Try)  # may not run at import


def uses_at_import(installed: Installed, module: str, package: str) -> Iterator[bool]:
    """For each use that `module` makes of an optional package as it is imported, whether that is sure to fail.

    It imports the package in a `try`, or under `if is_package_available():`. An import that works is no use.
    """
    file = installed.source(module)
    for node in parse(read_if_possible(file) if file else "").body:
        if isinstance(node, ast.Try):
            caught = {ast.unparse(handler.type) if handler.type else "Exception" for handler in node.handlers}
            is_exposed, forgives = caught <= {"ImportError", "ModuleNotFoundError"}, "ImportError" in caught
        elif isinstance(node, ast.If) and ast.unparse(node.test) == f"is_{package}_available()":
            is_exposed, forgives = _asks_only_for_presence(installed, module, package), False
        else:
            continue
        if is_exposed:
            yield from _uses_in(installed, node.body, package, forgives)


def _asks_only_for_presence(installed: Installed, module: str, package: str) -> bool:
    library = module.partition(".")[0]
    tests = source_text(
        installed, f"{library}.utils.import_utils", f"{library}.utils.imports", f"{library}.import_utils"
    )
    test = re.search(rf"^def is_{package}_available\(.*\n(?:\s.*\n)*", tests, re.M)
    return test is not None and not re.search("[<>]=? (?!bool)|compare|is_.*_version", test[0])


def _uses_in(installed: Installed, block: list[ast.stmt], package: str, forgives_imports: bool) -> Iterator[bool]:
    api, paths = Api(installed, (package,)), dict[str, str]()
    for statement in block:
        if isinstance(statement, ast.ImportFrom) and not statement.level and statement.module:
            if statement.module.partition(".")[0] != package:
                continue
            if any(installed.has_name(statement.module, alias.name) is False for alias in statement.names):
                yield not forgives_imports
                return
            paths |= {alias.asname or alias.name: f"{statement.module}.{alias.name}" for alias in statement.names}
        for call in _calls_made(statement):
            if path := paths.get(ast.unparse(call.func)):
                callee = api.find(path)
                yield callee is not None and _is_refused(call, callee)


def _calls_made(node: ast.AST) -> Iterator[ast.Call]:
    if isinstance(node, ast.Call):
        yield node
    if not isinstance(node, LATER):
        for child in ast.iter_child_nodes(node):
            yield from _calls_made(child)


def _is_refused(call: ast.Call, callee: Definition) -> bool:
    """By the signature, or by a test such as `if a is None and b is None: raise`."""
    taken, named = callee.parameters, {argument.arg for argument in call.keywords}
    if None in named or ast.Starred in map(type, call.args):
        return False
    given = {*named, *taken.positional[: len(call.args)]}
    if taken.required - given or not (taken.is_open or given <= taken.keywords):
        return True
    function = callee.method("__init__") if callee.is_class else callee
    if not (function and isinstance(function.node, ast.FunctionDef)):
        return False
    declared = function.node.args
    defaults = [*zip(declared.args[::-1], declared.defaults[::-1]), *zip(declared.kwonlyargs, declared.kw_defaults)]
    unset = {
        f"{name.arg} is None"
        for name, value in defaults
        if value and ast.unparse(value) == "None" and name.arg not in given
    }
    for statement in function.node.body:
        if isinstance(statement, ast.If) and isinstance(statement.body[0], ast.Raise):
            if unset.issuperset(ast.unparse(statement.test).split(" and ")):
                return True
        elif not isinstance(statement, ast.Expr):  # which may have given one of them a value
            break
    return False
