"""Files that an import finds in place of the installed library, and libraries that are installed twice."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from glm_doctor_fixes.libraries import Installed, version_of

from ...facts.environment import Interpreter
from ...facts.packages import Duplicate, Shadow
from ...knowledge.libraries import LIBRARIES, SUPPORTING
from .packages import own_version


def probe_shadows(installed: Installed, folders: Sequence[str], names: Sequence[str]) -> tuple[Shadow, ...]:
    """`folders` are where scripts start, which Python searches first."""
    starts = [(folder, *installed.path) for folder in folders] or [installed.path]
    return tuple(dict.fromkeys(shadow for path in starts for shadow in _shadows(installed, path, names)))


def _shadows(installed: Installed, path: Sequence[str], names: Sequence[str]) -> Iterator[Shadow]:
    listings = {entry: installed.listing(entry) for entry in path}
    for name in names:
        holders = [entry for entry, files in listings.items() if name in files or f"{name}.py" in files]
        if len(holders) < 2:
            continue
        files = [file for entry in holders if (file := Installed((entry,)).source(name))]
        if len(files) < 2 or files[0].resolve() == files[1].resolve():
            continue
        first, hidden = files[:2]
        root = first.parent.parent if first.name == "__init__.py" else first.parent
        is_standard_library = "os.py" in installed.listing(str(root))
        if not is_standard_library and not any(entry.endswith("-info") for entry in _beside(installed, root, name)):
            yield Shadow(name, str(first), str(hidden), is_copy=own_version(first) is not None)


def _beside(installed: Installed, root: Path, module: str) -> list[str]:
    prefixes = (f"{module}-", f"{module}.", f"py{module}-")
    return [entry for entry in installed.listing(str(root)) if entry.lower().startswith(prefixes)]


def is_on_pythonpath(python: Interpreter, installed: Installed, name: str) -> bool:
    """Whether PYTHONPATH brings the package in from outside the environment."""
    if not (metadata := installed.metadata(name)):
        return False
    home = metadata.parent.resolve()
    in_front = {Path(entry).resolve() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry}
    return home in in_front and not home.is_relative_to(Path(python.prefix).resolve())


def probe_duplicates(python: Interpreter, installed: Installed) -> tuple[Duplicate, ...]:
    found = []
    for name in (*LIBRARIES, *SUPPORTING):
        first, *others = installed.distributions.get(name) or [Path()]
        others = [other for other in others if version_of(other) != version_of(first)]
        side_by_side = any(other.parent == first.parent for other in others)
        hides_our_own = not first.is_relative_to(python.prefix) and any(o.is_relative_to(python.prefix) for o in others)
        if side_by_side or hides_our_own:
            found.append(Duplicate(name, tuple(map(str, (first, *others))), side_by_side))
    return tuple(found)
