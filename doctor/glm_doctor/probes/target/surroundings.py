"""What lies around a project's scripts: the model that they load, the paths that they name, and their launchers."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from glm_doctor_fixes import Context, KnownModel, Loads, Survey, is_repaired, launched_scripts
from glm_doctor_quant.common.decoding import decode
from glm_doctor_quant.common.families import FAMILIES, WITH_CODE
from glm_doctor_quant.common.text import DoctorError

from .caches import MODEL_ID
from .model_folder import ModelFolder, existing_path

LARGEST_SHELL_SCRIPT = 1 << 20


def with_surroundings(context: Context, loads: Loads | None, directory: Path, model: ModelFolder | None) -> Context:
    """`model` is one that the user named beside the scripts. Without it, they say themselves what they load."""
    if loads is None:
        return context
    found = {path: existing_path(path, directory) for path in loads.paths}
    return replace(
        context,
        model=replace(model.known, is_named=True) if model else _own_model(loads.models, directory),
        launched=tuple(sorted(_launched(directory))),
        absent_paths=tuple(path for path, place in found.items() if place is None and _is_no_hub_id(path)),
        without_adapter=tuple(
            path for path, place in found.items() if place and not (place / "adapter_config.json").is_file()
        ),
    )


def outside_imports(code: Survey, directory: Path) -> set[str]:
    """What the scripts import, other than their neighbours."""
    names = code.script_imports
    return {name for name in names if not (directory / name).is_dir() and not (directory / f"{name}.py").is_file()}


def _launched(directory: Path) -> set[str]:
    names: set[str] = set()
    for pattern in ("*.sh", "scripts/*.sh", "*.bat"):
        for path in directory.glob(pattern):
            if path.is_file() and path.stat().st_size < LARGEST_SHELL_SCRIPT:
                with suppress(UnicodeError):  # the verdict lists shell scripts as not examined
                    names.update(launched_scripts(decode(path.read_bytes())))
    return names


def carried_code(directory: Path, model: ModelFolder | None) -> tuple[str, ...]:
    names = {f"modeling_{family.model_type}.py" for family in WITH_CODE}
    files = [path for depth in ("*", "*/*") for name in names for path in directory.glob(f"{depth}/{name}")]
    unrepaired = (path.parent for path in files if path.is_file() and not is_repaired(path.read_bytes()))
    others = (folder for folder in unrepaired if not (model and folder.samefile(model.directory)))
    return tuple(sorted(str(folder.relative_to(directory)) for folder in others))


def _is_no_hub_id(path: str) -> bool:
    return not MODEL_ID.fullmatch(path) and re.search(r"[/\\]", path) is not None


def _own_model(names: set[str], directory: Path) -> KnownModel | None:
    if len(names) != 1:
        return None
    [name] = names
    try:
        if (folder := ModelFolder.find(name, directory)) and folder.known.layers:
            return folder.known
    except DoctorError:  # its own check says what is wrong with it
        return None
    last_part = re.split(r"[/\\]", name.rstrip("/\\"))[-1]
    for family in FAMILIES:
        if family.published and re.fullmatch(family.published, last_part, re.I):
            layers = tuple(f"layers.0.{layer}" for layer in family.layers.linears)
            return KnownModel(name, family.model_type, layers, is_guessed=True)
    return None
