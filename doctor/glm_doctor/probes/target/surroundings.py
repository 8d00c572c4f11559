"""What lies around a project's scripts: the model that they load, the paths that they name, and their launchers."""

from __future__ import annotations

import ast
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from glm_doctor_fixes.context import Context, KnownModel
from glm_doctor_fixes.editing.source import Source, calls, constant
from glm_doctor_fixes.repairs.scripts.flow import is_conditional
from glm_doctor_fixes.repairs.scripts.launch import launched_scripts
from glm_doctor_fixes.repairs.scripts.paths import loaded_paths, model_names
from glm_doctor_fixes.wiring import BLOCK
from glm_doctor_quant.common.decoding import decode
from glm_doctor_quant.common.text import DoctorError

from .caches import MODEL_ID
from .model_folder import ModelFolder, existing_path

LARGEST_SHELL_SCRIPT = 1 << 20
CHATGLM_LAYERS = ("query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h")
# Published models, for a script whose model is not on this machine: pattern of the name, model type, layers.
PUBLISHED = (
    (r"glm-4-\d+b(-chat)?(-1m)?-hf", "glm", ("q_proj", "k_proj", "v_proj", "o_proj", "gate_up_proj", "down_proj")),
    (r"glm-(4|z1)-\d+b(-base)?-0414", "glm4", ("q_proj", "k_proj", "v_proj", "o_proj", "gate_up_proj", "down_proj")),
    (r"chatglm[23]?-6b(-base|-32k|-128k)?(-int[48])?|codegeex2-6b|glm-4-9b(-chat)?(-1m)?", "chatglm", CHATGLM_LAYERS),
    (r"baichuan2?-(7|13)b(-base|-chat)?", "baichuan", ("W_pack", "o_proj", "gate_proj", "up_proj", "down_proj")),
)


def with_surroundings(context: Context, scripts: list[Source], directory: Path, model: ModelFolder | None) -> Context:
    """`model` is one that the user named beside the scripts. Without it, they say themselves what they load."""
    if not scripts:
        return context
    fixed = [(path, is_adapter) for script in scripts for path, _, is_adapter in loaded_paths(script)]
    found = {path: existing_path(path, directory) for path, _ in fixed}
    shell_scripts = [path for pattern in ("*.sh", "scripts/*.sh", "*.bat") for path in directory.glob(pattern)]
    commands = []
    for path in shell_scripts:
        if path.is_file() and path.stat().st_size < LARGEST_SHELL_SCRIPT:
            with suppress(UnicodeError):  # the verdict lists shell scripts as not examined
                commands.append(decode(path.read_bytes()))
    return replace(
        context,
        model=replace(model.known, is_named=True) if model else _own_model(scripts, directory),
        launched=tuple(sorted({name for text in commands for name in launched_scripts(text)})),
        absent_paths=tuple(path for path, place in found.items() if place is None and _is_no_hub_id(path)),
        without_adapter=tuple(
            path for path, place in found.items() if place and not (place / "adapter_config.json").is_file()
        ),
    )


def cuda_calls(scripts: list[Source]) -> tuple[str, ...]:
    return tuple(
        f"{script.name}:{move.lineno}"
        for script in scripts
        if "is_available" not in script.text
        for move in calls(script.tree, "cuda", "to")
        if isinstance(move.func, ast.Attribute)
        and (move.func.attr == "cuda" or any(str(constant(place)).startswith("cuda") for place in move.args[:1]))
        and not is_conditional(script, move)
    )


def carried_code(directory: Path, model: ModelFolder | None) -> tuple[str, ...]:
    names = ("modeling_chatglm.py", "modeling_baichuan.py")
    files = [path for depth in ("*", "*/*") for name in names for path in directory.glob(f"{depth}/{name}")]
    unrepaired = (path.parent for path in files if path.is_file() and not BLOCK.search(path.read_bytes()))
    return tuple(
        sorted(
            str(folder.relative_to(directory))
            for folder in unrepaired
            if not (model and folder.samefile(model.directory))
        )
    )


def _is_no_hub_id(path: str) -> bool:
    return not MODEL_ID.fullmatch(path) and re.search(r"[/\\]", path) is not None


def _own_model(scripts: list[Source], directory: Path) -> KnownModel | None:
    names = {name for script in scripts for name in model_names(script)}
    if len(names) != 1:
        return None
    [name] = names
    try:
        if (folder := ModelFolder.find(name, directory)) and folder.known.layers:
            return folder.known
    except DoctorError:  # its own check says what is wrong with it
        return None
    last_part = re.split(r"[/\\]", name.rstrip("/\\"))[-1]
    for pattern, model_type, layers in PUBLISHED:
        if re.fullmatch(pattern, last_part, re.I):
            return KnownModel(name, model_type, tuple(f"layers.0.{layer}" for layer in layers), is_guessed=True)
    return None
