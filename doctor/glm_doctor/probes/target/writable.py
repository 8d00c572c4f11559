"""Whether `fix` could write a target's repairs, and where a copy could go."""

from __future__ import annotations

import os
from dataclasses import replace
from itertools import chain, count
from pathlib import Path

from glm_doctor_fixes.apply import require_writable
from glm_doctor_quant.common.text import DoctorError

from ...facts.target import Target


def with_place_to_write(target: Target) -> Target:
    directory = Path(target.directory)
    target = replace(target, is_read_only=not _is_writable(directory))
    is_copied = target.cached or bool(target.adapter and target.adapter.renames)
    if target.script or not (is_copied or target.is_read_only):
        return target
    out = _free_name(directory)
    return target if is_copied and out == copy_name(directory) else replace(target, out=str(out))


def copy_name(directory: Path) -> Path:
    """Where a repaired copy goes by default."""
    name = directory.parent.parent.name.rpartition("--")[2] if directory.parent.name == "snapshots" else directory.name
    return Path(f"{name.replace('.', '_')}-fixed")


def _free_name(directory: Path) -> Path:
    """A copy can lie neither inside its original, nor in a folder that is read-only."""
    directory, here = directory.resolve(), Path.cwd().resolve()
    if _is_writable(here) and not here.is_relative_to(directory):
        home = Path()
    elif _is_writable(directory.parent) and directory.parent.name != "snapshots":
        home = directory.parent
    else:
        home = Path.home()
    first = home / copy_name(directory)
    names = chain([first], (Path(f"{first}-{number}") for number in count(2)))
    return next(name for name in names if not os.path.lexists(name))


def _is_writable(directory: Path) -> bool:
    try:
        require_writable(directory)
    except DoctorError:
        return False
    return True
