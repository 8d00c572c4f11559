"""The names at the top level of a file, as plain data that outlives its syntax tree."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from typing import Union

from ..editing.scopes import import_prefix, is_none
from ..editing.source import Source


@dataclass(frozen=True)
class Definition:
    """A class or a function of the project."""

    file: str
    name: str
    line: int
    bases: tuple[Meaning, ...] = ()  # as its own file imports them


Meaning = Union[str, Definition]  # a string is the dotted path of an import, or "" for what we cannot tell


class Exports:
    def __init__(self, source: Source) -> None:
        self.file = source.name
        self.names: dict[str, Meaning] = {}
        self.stars: list[str] = []
        self._read(source.tree, is_sure=True)

    def _read(self, block: ast.AST, is_sure: bool) -> None:
        for node in ast.iter_child_nodes(block):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                for alias in node.names:
                    path = alias.name if alias.asname else alias.name.partition(".")[0]
                    if path == "*":
                        self.stars.append(import_prefix(node))
                    else:
                        self._bind(alias.asname or path, import_prefix(node) + path, is_sure)
            elif isinstance(node, (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)):
                bases = tuple(map(self._meaning, getattr(node, "bases", ())))
                self._bind(node.name, Definition(self.file, node.name, node.lineno, bases), is_sure)
            elif isinstance(node, (ast.Assign, ast.AnnAssign)):
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    if isinstance(target, ast.Name) and node.value and not is_none(node.value):
                        self._bind(target.id, self._meaning(node.value), is_sure)
            elif not isinstance(node, ast.expr):
                self._read(node, is_sure=False)

    def _bind(self, name: str, meaning: Meaning, is_sure: bool) -> None:
        self.names[name] = meaning if is_sure or self.names.get(name, meaning) == meaning else ""

    def _meaning(self, node: ast.expr) -> Meaning:
        if isinstance(node, ast.Attribute):
            owner = self._meaning(node.value)
            return f"{owner}.{node.attr}" if owner and isinstance(owner, str) else ""
        if not isinstance(node, ast.Name):
            return ""
        if node.id == "object":
            return "builtins.object"
        return self.names.get(node.id, self.stars[0] + node.id if len(self.stars) == 1 else "")
