"""What a repair is: a pure function from a folder to the defects in it, each with the changes that remove it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from glm_doctor_quant.common.text import Text

from .editing.document import Document, Entry
from .editing.source import Edit, Located, Source
from .folder import Folder

Severity = Literal["error", "warning", "info"]
Finder = Callable[[Folder], Iterable["Defect"]]


@dataclass(frozen=True)
class Wire:
    """A name that the repaired file imports from a module of `runtime`, and the line that then uses it."""

    module: str
    name: str
    statement: str = ""


def call(function: str, *arguments: str) -> Wire:
    """The wire that calls `module.function` with these arguments, given as source text."""
    module, name = function.split(".")
    return Wire(module, name, f"{name}({', '.join(arguments)})")


@dataclass(frozen=True)
class Defect:
    """A place in a file where a failure lies, with the changes that repair it, if any are known."""

    id: str
    file: str
    line: int
    code: str
    form: str = ""  # a name for the shape of the code, where the signature has a range of releases for each shape
    edits: tuple[Edit, ...] = ()
    wires: tuple[Wire, ...] = ()
    files: Mapping[str, bytes] = field(default_factory=dict)  # whole files to write
    safe: bool = True  # False if repairing it can change what a run means
    severity: Severity | None = None  # where the finder knows better than the signature
    advice: Text | None = None
    repair: str | None = None  # set by `reported_defects`: the name of the repair that has changes for it
    cell: int | None = None  # of a notebook; `line` then counts within it

    @property
    def place(self) -> str:
        return place(self.file, self.cell, self.line)

    @property
    def has_changes(self) -> bool:
        return bool(self.edits or self.wires or self.files)


def place(file: str, cell: int | None, line: int) -> str:
    return f"{file}:cell {cell}:{line}" if cell else f"{file}:{line}"


def setting_defect(id: str, document: Document, entry: Entry, *edits: Edit, **fields: Any) -> Defect:
    edits = edits if document.can_take(edits) else ()
    cell, line = document.locate(entry.line)
    return Defect(id, document.name, line, document.code(entry), edits=edits, cell=cell, **fields)


def defect(id: str, source: Source, node: Located, *changes: Edit | Wire, **fields: Any) -> Defect:
    """`fields` are the other fields of `Defect`."""
    code = source.lines[node.lineno - 1].decode().strip()[:100]
    edits = tuple(change for change in changes if isinstance(change, Edit))
    wires = tuple(change for change in changes if isinstance(change, Wire))
    cell, line = source.locate(node.lineno)
    return Defect(id, source.name, line, code, edits=edits, wires=wires, cell=cell, **fields)


@dataclass(frozen=True)
class Repair:
    """`find` need not know what is wired already: the planner leaves out a defect whose changes are all in place."""

    name: str
    summary: Text
    find: Finder = lambda folder: ()  # a repair of weights has none, since a `Folder` holds no weights


def repair_list() -> tuple[list[Repair], Callable[[str, str, str], Callable[[Finder], Repair]]]:
    """A file's own list, and the decorator that makes a `Repair` of a finder and appends it."""
    repairs: list[Repair] = []

    def add(repair: Repair) -> Repair:
        repairs.append(repair)
        return repair

    return repairs, lambda name, en, zh: lambda find: add(Repair(name, Text(en, zh), find))
