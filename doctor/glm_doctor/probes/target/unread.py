"""Find what a folder holds that glm-doctor does not examine, so that the verdict can say so."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from glm_doctor_fixes import SETTINGS_FILES, SHELL_SUFFIXES, SUFFIXES, Survey, may_hold_arguments
from glm_doctor_fixes.libraries import Installed

from ...facts.target import Target
from ...facts.unread import Kind, Unread

LARGEST_ARGUMENTS_FILE = 64 << 10  # larger JSON beside a script is mostly data
SEARCHED_BYTES = 256 << 10  # of such a file, for the names of training arguments
MOST_ENTRIES = 2000  # of one subfolder, which may hold a million pictures
SHELL_SCRIPTS = (*SHELL_SUFFIXES, ".ps1")
WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".ggml", ".onnx", ".h5", ".msgpack", ".distcp")
WORTH_READING = (".py", ".ipynb", *SHELL_SCRIPTS, *WEIGHTS, ".yaml", ".yml", "config.json")
NOT_THE_USERS = ("__pycache__", "node_modules", "site-packages", "dist-packages", "wandb")
# What Trainer and the tokenizers save beside the weights: neither weights nor arguments.
BY_PRODUCT = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|random_states|training_args|trainer_state|tokenizer|vocab|added_tokens)"
    r"[\w-]*\.(pth?|bin|json)|.*\.index\.json|.*_results\.json"
)
# transformers loads the safetensors files, and never this second copy of the same weights.
SPARE_PICKLE = re.compile(r"pytorch_model(-\d+-of-\d+)?\.bin")


def unread_parts(target: Target, code: Survey, other_targets: Collection[Path]) -> tuple[Unread, ...]:
    """`code` has the files that the finders were given. `other_targets` are examined by themselves."""
    parts = [*_unread_code(target), *_unread_weights(target)]
    directory = Path(target.directory).resolve()
    if target.script:
        parts += [
            ("imported", name)
            for name in imported_files(code, directory)
            if _is_no_target(directory / name, other_targets)
        ]
    else:
        weights = target.weights.files if target.weights else ()
        for path in sorted(directory.iterdir()):
            is_examined = path.name in code.files or path.name in weights or path in other_targets
            is_walked = target.is_project and path.suffix.lower() not in WEIGHTS  # see `tree`
            if not (is_examined or is_walked) and (kind := _kind(path, target, other_targets)):
                parts.append((kind, f"{path.name}/" if kind == "subfolder" else path.name))
    return tuple(Unread(kind, name, target.name) for kind, name in parts)


def imported_files(code: Survey, directory: Path) -> Iterator[str]:
    for name in sorted(os.path.normpath(path + end) for path in code.imported_paths for end in (".py", "/__init__.py")):
        if (directory / name).is_file():
            yield Path(name).as_posix()


def _is_no_target(file: Path, other_targets: Collection[Path]) -> bool:
    return {file.resolve(), *file.resolve().parents}.isdisjoint(other_targets)


def _unread_code(target: Target) -> Iterator[tuple[Kind, str]]:
    yield from (("unknown-code", name) for name in (*target.unrecognised, *target.unknown_classes))
    yield from (("hub-code", name) for name in target.code_elsewhere)
    yield from (("broken-code", name) for name in target.unreadable)
    yield from (("unparsable", name) for name in target.passed_over)
    libraries = target.context.libraries
    uses_it = target.scripts and "transformers" in target.script_imports
    if uses_it and libraries and not Installed(libraries).has_module("transformers"):
        yield "no-library", "transformers"


def _unread_weights(target: Target) -> Iterator[tuple[Kind, str]]:
    if target.weights:
        yield from (("weights-absent", name) for name in target.weights.absent)
        yield from (("weights-damaged", name) for name in target.weights.damaged)
        if target.adapter and not target.adapter.has_base:
            yield "no-base", target.weights.files[0]
    elif target.kind in ("model", "adapter"):
        yield "weights-absent", "model.safetensors" if target.kind == "model" else "adapter_model.safetensors"


def _kind(path: Path, target: Target, other_targets: Collection[Path]) -> Kind | None:
    suffix = path.suffix.lower()
    if path.name.startswith("."):
        return None
    if path.is_dir():
        return "subfolder" if _may_hold_work(path, other_targets) else None
    if BY_PRODUCT.fullmatch(path.name) or path.name in SETTINGS_FILES or not path.is_file():
        return None
    if suffix == ".ipynb":
        return "notebook"
    if suffix in SHELL_SCRIPTS:
        return "shell-script"
    if suffix in WEIGHTS:
        is_spare = SPARE_PICKLE.fullmatch(path.name) and target.weights and target.weights.files[0].startswith("model")
        return None if is_spare else "weights-format"
    if suffix not in SUFFIXES:
        return None
    if not names_arguments(path):
        return None
    return "large-arguments" if path.stat().st_size > LARGEST_ARGUMENTS_FILE else "arguments-beside-model"


def names_arguments(path: Path) -> bool:
    """Whether its start or its end does."""
    try:
        with path.open("rb") as file:
            start = file.read(SEARCHED_BYTES)
            file.seek(max(path.stat().st_size - SEARCHED_BYTES, len(start)))
            return may_hold_arguments(start + file.read())
    except OSError:
        return True


def _may_hold_work(folder: Path, other_targets: Collection[Path]) -> bool:
    """Code, arguments or weights. A folder that cannot be searched to its end may hold them."""
    waiting, left = [folder], MOST_ENTRIES
    while waiting:
        current = waiting.pop()
        if current in other_targets or is_not_the_users(current):
            continue
        try:
            with os.scandir(current) as listing:
                entries = list(islice(listing, left))
        except OSError:
            return True
        left -= len(entries)
        named = (Path(entry) for entry in entries if entry.name.lower().endswith(WORTH_READING))
        if not left or any(path not in other_targets for path in named):
            return True
        waiting += [Path(entry) for entry in entries if entry.is_dir(follow_symlinks=False)]
    return False


def is_not_the_users(folder: Path) -> bool:
    is_environment = any(os.path.lexists(folder / name) for name in ("pyvenv.cfg", "conda-meta"))
    return is_environment or folder.name.startswith((".", "models--")) or folder.name in NOT_THE_USERS
