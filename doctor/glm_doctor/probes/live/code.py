"""The code that a model's classes really came from."""

from __future__ import annotations

import sys
from pathlib import Path

from glm_doctor_fixes import Folder, open_defects, read_files

from .parts import Parts


def remote_files(parts: Parts) -> list[Path]:
    names = {type(module).__module__ for module in parts.modules.values()}
    modules = (sys.modules[name] for name in names & sys.modules.keys() if name.startswith("transformers_modules."))
    return sorted(filter(Path.is_file, (Path(str(module.__file__)) for module in modules)))


def unrepaired_code(parts: Parts) -> tuple[str, ...]:
    """The ids of the defects in that code."""
    paths = remote_files(parts)
    ids = (
        defect.id
        for folder in dict.fromkeys(path.parent for path in paths)
        for _, defect in open_defects(Folder(read_files(folder)))
        if folder / defect.file in paths
    )
    return tuple(dict.fromkeys(ids))
