"""The parameters, fields and constants of an installed library, read from its source."""

from __future__ import annotations

import ast
import re
import warnings
from contextlib import suppress
from pathlib import Path

from .installed import Installed, read_if_possible


def source_text(installed: Installed, *modules: str) -> str:
    """The source of those of the modules that exist."""
    return "\n".join(read_if_possible(file) for file in map(installed.source, modules) if file)


# These two only cut a definition out. Parsing all of trainer.py and modeling_utils.py would add a fifth to `check`.
def class_body(text: str, name: str) -> str:
    """Without its docstring, whose lines can look like code. Empty if `text` does not define the class."""
    match = re.search(
        rf"^class {name}\b[^:]*:\n(?:\s*r?\"\"\".*?\"\"\")?((?:(?!class |def |@)[^\n]*\n?)*)", text, re.M | re.S
    )
    return match[1] if match else ""


def method_body(body: str, name: str) -> str:
    """Empty if the class has no such method."""
    match = re.search(rf"^    def {name}\(.*\n?(?:(?!    def |    @).*\n?)*", body, re.M)
    return match[0] if match else ""


def fields(text: str, *classes: str) -> set[str]:
    """The annotated attributes of these classes."""
    definitions = (node for node in parse(text).body if isinstance(node, ast.ClassDef) and node.name in classes)
    return {ast.unparse(node.target) for cls in definitions for node in cls.body if isinstance(node, ast.AnnAssign)}


def assigned_texts(file: Path) -> dict[str, str]:
    """The strings that a file's top level assigns to names."""
    found = {}
    for node in parse(read_if_possible(file)).body:
        if isinstance(node, (ast.Assign, ast.AnnAssign)) and (text := _text(node.value)) is not None:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                found[ast.unparse(target)] = text
    return found


def texts_in(file: Path) -> list[str]:
    """Every string that a file's code holds."""
    return [text for node in ast.walk(parse(read_if_possible(file))) if (text := _text(node))]


def _text(node: ast.AST | None) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def parse(text: str) -> ast.Module:
    """Source that is damaged, or written for a later Python than ours, tells nothing."""
    with warnings.catch_warnings(), suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        warnings.simplefilter("ignore")  # the library's own invalid escapes
        return ast.parse(text)
    return ast.Module([], [])
