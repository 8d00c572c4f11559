"""Repair, as it is imported, the copy of a model's code that a project carries. The project's files do not change."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import spec_from_file_location
from pathlib import Path
from typing import Any

from glm_doctor_quant.common.text import Text

from ..folder import SETTINGS_FILES, Folder, read_files
from ..plan import plan_repairs
from .staging import NOT_STAGED, OnRepair, reachable

MODEL_CODE = ("modeling_", "configuration_", "tokenization_")
# transformers has its own such files, and keeps there the code that `stage_remote_code` sees to.
NOT_A_PROJECTS = ("transformers.", "transformers_modules.")


def stage_imported_code(report: Callable[[Text], None], on_repair: OnRepair) -> None:
    sys.meta_path.insert(0, _StagedCode(report, on_repair))


class _StagedCode:
    def __init__(self, report: Callable[[Text], None], on_repair: OnRepair) -> None:
        self.report, self.on_repair = report, on_repair
        self.copies: dict[Path, tempfile.TemporaryDirectory[str] | None] = {}  # by the project's folder

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        module = name.rpartition(".")[2]
        if module.startswith(MODEL_CODE) and not name.startswith(NOT_A_PROJECTS):
            spec = PathFinder.find_spec(name, path)
            if not (spec and spec.origin) or {"site-packages", "dist-packages"} & {*Path(spec.origin).parts}:
                return None
            folder = Path(spec.origin).absolute().parent
            if folder not in self.copies:
                self.copies[folder] = None  # the planner's own imports come through here
                self.copies[folder] = self._stage(folder)
            folders = [folder]
        elif self.copies and path:  # the helpers, and the other files of a package that is staged
            folders = [Path(entry).absolute() for entry in path]
        else:
            return None
        for copy in filter(None, map(self.copies.get, folders)):
            if (file := Path(copy.name, f"{module}.py")).exists():
                return spec_from_file_location(name, file)
        return None

    def _stage(self, directory: Path) -> tempfile.TemporaryDirectory[str] | None:
        """Real files, because `save_pretrained` copies the code."""
        try:
            files = {name: data for name, data in read_files(directory).items() if name not in SETTINGS_FILES}
            files = reachable(files, Folder(files).model_files)
            plan = plan_repairs(files)
            if not plan.changes:
                return None
            copy = tempfile.TemporaryDirectory(prefix="glm-doctor-")
            for name, data in (files | {change.name: change.after for change in plan.changes}).items():
                Path(copy.name, name).write_bytes(data)
        except Exception as error:  # a fault of ours must not take a healthy run down
            self.report(NOT_STAGED.format(model=directory, error=error))
            return None
        for repair in plan.repairs:
            self.on_repair(directory.name, repair)
        return copy
