"""What lies around a project's scripts: the models that they load, and the paths that they name."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath

from glm_doctor_fixes import Context, KnownModel, Loads, is_script
from glm_doctor_quant.common.families import FAMILIES
from glm_doctor_quant.common.text import DoctorError

from .caches import MODEL_ID
from .model_folder import ModelFolder, existing_path, last_part


class Surroundings:
    """It is told of a project's files a batch at a time, and remembers the models that they name."""

    def __init__(self, root: Path, model: ModelFolder | None) -> None:
        """`model` is one that the user named beside the scripts. Without it, they say themselves what they load."""
        self.root, self.model = root, model
        self.found: dict[Path, ModelFolder] = {}
        self.absent: dict[str, None] = {}  # the names of models that are not on this machine
        self._in_folder: dict[str, dict[str, str]] = defaultdict(
            dict
        )  # each name with a file that has it; "" if unseen

    def added_to(self, context: Context, loads: Mapping[str, Loads]) -> Context:
        """With what is known about these files."""
        for file, own in loads.items():
            if is_script(file):
                self._in_folder[posixpath.dirname(file)] |= dict.fromkeys(own.models or [""] * own.has_load, file)
        found: dict[str, Path | None] = {}
        for file, own in loads.items():
            found |= {path: found.get(path) or existing_path(path, *self._homes(file)) for path in own.paths}
        models = {file: self._model(file, own) for file, own in loads.items() if not self.model}
        return replace(
            context,
            model=self.model.known if self.model and loads else context.model,
            models=(*context.models, *((file, model) for file, model in models.items() if model)),
            absent_paths=tuple(path for path, place in found.items() if place is None and _is_no_hub_id(path)),
            without_adapter=tuple(
                path for path, place in found.items() if place and not (place / "adapter_config.json").is_file()
            ),
        )

    def _homes(self, file: str) -> list[Path]:
        return [self.root / folder for folder in PurePosixPath(file).parents]

    def _model(self, file: str, own: Loads) -> KnownModel | None:
        """A file that loads no model takes that of the nearest scripts, if they all name the same one."""
        models = [self._find(name, file) for name in sorted(own.models)]
        if own.models or own.has_load:
            return models[0] if len(models) == 1 else None
        folders = ("" if folder == PurePosixPath() else str(folder) for folder in PurePosixPath(file).parents)
        names = next((self._in_folder[folder] for folder in folders if folder in self._in_folder), {})
        return self._find(*next(iter(names.items()))) if len(names) == 1 and "" not in names else None

    def _find(self, name: str, file: str) -> KnownModel | None:
        try:
            if folder := ModelFolder.find(name, *self._homes(file)):
                folder = self.found.setdefault(folder.directory.resolve(), folder)
                if folder.known.layers:
                    return folder.known
        except (DoctorError, OSError):  # its own check says what is wrong with it
            return None
        for family in FAMILIES:
            if family.published and re.fullmatch(family.published, last_part(name), re.I):
                if not folder:
                    self.absent[name] = None
                layers = tuple(f"layers.0.{layer}" for layer in family.layers.linears)
                return KnownModel(name, family.model_type, layers, is_guessed=True)
        return None


def _is_no_hub_id(path: str) -> bool:
    return not MODEL_ID.fullmatch(path) and re.search(r"[/\\]", path) is not None
