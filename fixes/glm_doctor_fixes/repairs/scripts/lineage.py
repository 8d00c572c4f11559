"""Follow a name, and the bases of a class, across the files of a project.

`folder.scripts` may be only a part of a large project. A finder reports on those scripts, and learns about the others
here, or through `folder.project.ask_all`.
"""

from __future__ import annotations

import ast
from dataclasses import dataclass

from ...editing.source import Source, nodes
from ...folder import Folder
from ...project.exports import Definition, Meaning
from ...project.files import Project
from .flow import is_unbound, only_value, origin, sure_binding

MOST_ANCESTORS = 32


@dataclass(frozen=True)
class Lineage:
    own: list[Definition]  # the project's classes, the nearest first
    outside: list[str]  # the dotted paths of the classes that they derive from; "" for one that we cannot tell

    def derives_from(self, library: str) -> list[str]:
        """The names of those classes that are this library's."""
        return [path.rpartition(".")[2] for path in self.outside if path.startswith(f"{library}.")]


def resolve(folder: Folder, script: Source, node: ast.expr) -> Meaning:
    """As `origin`, and on through the project's own files: a library's dotted path, a `Definition`, or ""."""
    return folder.project.resolve(script.name, meaning_in(script, node))


def lineage(folder: Folder, script: Source, node: ast.expr | ast.ClassDef) -> Lineage:
    """Of a class, or of an expression that names one. A library's own class has nothing in `own`."""
    return lineage_of(folder.project, script.name, meaning_in(script, node))


def lineage_of(project: Project, file: str, start: Meaning) -> Lineage:
    found = Lineage([], [])
    waiting = [(file, start)]
    while waiting:
        meaning = project.resolve(*waiting.pop())
        if isinstance(meaning, str):
            found.outside.append(meaning)
        elif len(found.own) == MOST_ANCESTORS:
            found.outside.append("")
        elif meaning not in found.own:
            found.own.append(meaning)
            waiting += [(meaning.file, base) for base in reversed(meaning.bases)]
    return found


def class_node(folder: Folder, definition: Definition) -> tuple[Source, ast.ClassDef] | None:
    """None for a function. It parses the file, so ask only once `lineage` has shown that the class matters."""
    source = folder.project.source(definition.file)
    classes = nodes(source.tree, ast.ClassDef) if source else []
    return next(((source, cls) for cls in classes if source and cls.lineno == definition.line), None)


def meaning_in(script: Source, node: ast.expr | ast.ClassDef, steps: int = MOST_ANCESTORS) -> Meaning:
    """As far as the script itself tells."""
    defined: ast.AST = node
    if isinstance(node, ast.expr):
        if is_unbound(script, node) and ast.unparse(node) == "object":
            return "builtins.object"
        binding = sure_binding(script, only_value(script, node))
        if not (binding and isinstance(binding.node, (ast.ClassDef, ast.FunctionDef))):
            return origin(script, node)
        defined = binding.node
    assert isinstance(defined, (ast.ClassDef, ast.FunctionDef))
    bases = getattr(defined, "bases", [])
    if not steps:
        return ""
    inherited = tuple(meaning_in(script, base, (steps - 1) // len(bases)) for base in bases)
    return Definition(script.name, defined.name, defined.lineno, inherited)
