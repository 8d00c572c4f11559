"""Work out, in memory, the bytes that a folder has after its repairs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from glm_doctor_quant.common.text import DoctorError

from .context import NO_CONTEXT, Context
from .editing.document import Document
from .editing.memory import remembered
from .editing.source import Edit, Source
from .folder import HELPER_PREFIX, Folder, relative_imports
from .libraries.installed import Installed
from .project.files import Project
from .project.parts import batches
from .registry import REPAIRS
from .repair import Defect, Repair, Wire
from .wiring import block_edit, block_lines, helper_files, is_wired

MOST_PASSES = 10


@dataclass(frozen=True)
class Change:
    name: str
    before: bytes | None  # None: the file is new
    after: bytes

    @property
    def is_helper(self) -> bool:
        return self.name.rpartition("/")[2].startswith(HELPER_PREFIX)


@dataclass(frozen=True)
class Plan:
    changes: tuple[Change, ...]
    repairs: tuple[Repair, ...]


class TooDeepError(DoctorError):
    def __init__(self, files: Iterable[str]) -> None:
        names = ", ".join(files)
        super().__init__(
            f"one of these is nested too deeply to examine: {names}", f"以下文件之一嵌套过深，无法检查：{names}"
        )


def open_defects(folder: Folder) -> list[tuple[Repair, Defect]]:
    """The defects that are not repaired yet. `check` reports these, so it cannot disagree with `fix`."""
    return [(repair, defect) for repair, defect in _all_defects(folder) if not _is_repaired(defect, folder)]


def reported_defects(folder: Folder) -> tuple[Defect, ...]:
    """The open defects as a report holds them: with the name of their repair in the place of their changes."""
    return tuple(
        replace(defect, edits=(), wires=(), files={}, repair=repair.name if defect.has_changes else None)
        for repair, defect in open_defects(folder)
    )


def stale_files(folder: Folder) -> list[str]:
    """The blocks and helpers of earlier repairs that are missing, or differ from what this release writes."""
    repaired = [defect for _, defect in _all_defects(folder) if _is_repaired(defect, folder)]
    return sorted(_rewire(folder, repaired))


def plan_repairs(
    files: Mapping[str, bytes],
    repairs: Sequence[Repair] = REPAIRS,
    unsafe: bool = False,
    context: Context = NO_CONTEXT,
    ignore: frozenset[str] = frozenset(),
    only: Collection[str] | None = None,
) -> Plan:
    """Scripts are rewritten for the libraries of `context`; model code, for all. Defects in `ignore` stay.

    `files` are a model's folder; or a project, of which `only` names the scripts and arguments to repair.
    """
    names = None if only is None else frozenset(only)
    return _plan(tuple(files.items()), tuple(repairs), unsafe, context, ignore, names)


@lru_cache(maxsize=8)  # `fix` asks again just before it writes, and the pre-flight for each class that is loaded
def _plan(
    contents: tuple[tuple[str, bytes], ...],
    repairs: tuple[Repair, ...],
    unsafe: bool,
    context: Context,
    ignore: frozenset[str],
    only: frozenset[str] | None,
) -> Plan:
    files = dict(contents)
    current = dict(files)
    installed = Installed(context.libraries)
    used = set()
    broken_before: set[str] = set()
    for number in range(MOST_PASSES):
        changed: dict[str, bytes] = {}
        project = Project(current, installed)
        for batch in [current] if only is None else batches(current, only):
            folder = Folder(batch, context, None if only is None else project)
            if number == 0:
                broken_before.update(folder.unreadable)
            _require_unbroken(folder, broken_before)
            wanted = []
            for repair, defect in _all_defects(folder):
                if _is_repaired(defect, folder):
                    wanted.append(defect)
                elif repair in repairs and defect.has_changes and (defect.safe or unsafe) and defect.id not in ignore:
                    wanted.append(defect)
                    used.add(repair)
            # One kind of change a pass, because each is located in the text that the one before it leaves.
            changed |= _replace_files(folder, wanted) or _edit(folder, wanted) or _rewire(folder, wanted)
        if not changed:
            changes = (Change(name, files.get(name), data) for name, data in current.items() if data != files.get(name))
            return Plan(tuple(changes), tuple(repair for repair in REPAIRS if repair in used))
        current.update(changed)
    raise AssertionError(f"the repairs keep changing {sorted(changed)}")


def _require_unbroken(folder: Folder, broken_before: set[str]) -> None:
    if broken := sorted(folder.unreadable.keys() - broken_before):  # which no longer compile
        name, cause = broken[0], folder.unreadable[broken[0]]
        raise DoctorError(
            f"repairing {name} would break it ({cause}); nothing was changed",
            f"修复 {name} 会破坏该文件（{cause}），未做任何修改",
        )


@remembered  # `check` asks twice about each folder
def _all_defects(folder: Folder) -> list[tuple[Repair, Defect]]:
    try:
        return [(repair, defect) for repair in REPAIRS for defect in repair.find(folder)]
    except RecursionError:
        raise TooDeepError(folder.files) from None


def _is_repaired(defect: Defect, folder: Folder) -> bool:
    """A defect that has no changes is never repaired: only the user can do that."""
    if defect.edits or defect.files or not defect.wires:
        return False
    lines = block_lines(folder.sources[defect.file])
    return all(is_wired(wire, lines) for wire in defect.wires)


def _replace_files(folder: Folder, defects: Iterable[Defect]) -> dict[str, bytes]:
    return {name: data for defect in defects for name, data in defect.files.items() if data != folder.files.get(name)}


def _edit(folder: Folder, defects: Iterable[Defect]) -> dict[str, bytes]:
    """A defect's edits are made together. If one of them meets another defect's, they all wait for the next pass."""
    by_file: dict[str, list[Edit]] = defaultdict(list)
    # Places count in half steps, so that an insertion meets a replacement only if it lies inside it.
    replaced: dict[str, set[int]] = defaultdict(set)
    inserted: dict[str, set[int]] = defaultdict(set)
    for defect in defects:
        covers = {place for edit in defect.edits for place in range(2 * edit.start + 1, 2 * edit.end)}
        points = {2 * edit.start for edit in defect.edits if edit.start == edit.end}
        if replaced[defect.file].isdisjoint(covers | points) and inserted[defect.file].isdisjoint(covers):
            by_file[defect.file] += defect.edits
            replaced[defect.file] |= covers
            inserted[defect.file] |= points
    editable: dict[str, Source | Document] = {**folder.commands, **folder.sources, **folder.documents}
    return {name: editable[name].edited(edits) for name, edits in by_file.items() if edits}


def _rewire(folder: Folder, defects: Iterable[Defect]) -> dict[str, bytes]:
    wires: dict[str, list[Wire]] = defaultdict(list)
    for defect in defects:
        for wire in defect.wires:
            wires[defect.file].append(wire)
    files = helper_files(wire.module for own in wires.values() for wire in own)
    for name, own in wires.items():
        source = folder.sources[name]
        theirs = [wire.module for node in relative_imports(source) for wire in wires.get(f"{node.module}.py", ())]
        files[name] = source.edited([block_edit(source, own, theirs)])
    # git may have changed a helper's line ends, which is no reason to write it again.
    return {name: data for name, data in files.items() if data.splitlines() != folder.files.get(name, b"").splitlines()}
