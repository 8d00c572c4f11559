"""Files that an import finds in place of the installed library, and libraries that are installed twice."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from glm_doctor_fixes.libraries import Installed, version_of

from ...facts.environment import Interpreter
from ...facts.packages import Duplicate, Shadow
from ...knowledge.libraries import LIBRARIES, MAIN, SUPPORTING
from .packages import own_version
from .requirements import requirements
from .startup import imported_at_start


def probe_shadows(
    python: Interpreter, installed: Installed, folders: Sequence[str], packages: Sequence[str] = ()
) -> tuple[Shadow, ...]:
    """`folders` are where scripts start, which Python searches first. A running job has got past its imports.

    `packages` are those of them that are imported rather than run, where a `logging.py` is the package's own.
    """
    starts = [(folder, *installed.path) for folder in folders] or [installed.path]
    in_front = [*folders, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    local = {name.removesuffix(".py") for folder in {*in_front} - {*packages} for name in installed.listing(folder)}
    names = sorted({*MAIN} if python.is_running else {*MAIN, *filter(str.isidentifier, local)})
    shadows = [*dict.fromkeys(shadow for path in starts for shadow in _shadows(installed, path, names))]
    behind = Installed(tuple(entry for entry in installed.path if entry not in in_front))
    is_fatal = dict.fromkeys(MAIN, True)
    if lesser := {shadow.module for shadow in shadows} - {*MAIN}:
        declared = {name: False for library in LIBRARIES for name, _ in requirements(python, behind, library)}
        is_fatal = declared | imported_at_start(behind, lesser) | is_fatal
    return tuple(replace(shadow, is_fatal=is_fatal[shadow.module]) for shadow in shadows if shadow.module in is_fatal)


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
