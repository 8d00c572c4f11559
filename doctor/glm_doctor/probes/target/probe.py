"""Recognise what the user pointed at, and read its settings and weights."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from glm_doctor_fixes import (
    README,
    SETTINGS_FILES,
    SHELL_SUFFIXES,
    SUFFIXES,
    Context,
    Defect,
    Survey,
    can_rewrite_merges,
    is_script,
    model_code_files,
    read_files,
)
from glm_doctor_quant.checkpoint.reading import read_settings, setting
from glm_doctor_quant.common.families import ALL_SIZES
from glm_doctor_quant.common.text import DoctorError

from ...facts.target import Target, TargetKind
from ...facts.unread import Unread
from ...facts.weights import Weights
from ...knowledge.libraries import COMPANIONS, LIBRARIES
from ...shell import joined, user_path
from .adapter import probe_adapter, weights_beside_adapter
from .caches import MODEL_ID, find_cached, is_in_a_cache
from .code import with_code
from .foreign_tokenizer import comparable_rows, foreign_tokenizer
from .gguf import gguf_models, is_gguf, probe_gguf
from .links import linked_weights
from .model_folder import ModelFolder
from .named_folders import NamedFolders
from .original import with_originals
from .project import with_files, with_scripts, with_tree
from .quantization import probe_quantization
from .surroundings import Surroundings
from .training import STATE, probe_training, state_file
from .tree import CODE, REQUIREMENTS, read_tree
from .unread import LARGEST_ARGUMENTS_FILE, imported_files, unread_parts
from .vocabulary import added_ids, foreign_ids, has_paired_merges, read_added_tokens, read_vocabularies, special_tokens
from .weights import probe_weights
from .writable import with_place_to_write

MOST_MODELS = 8  # of a project, that are examined with it
MOST_NEIGHBOURS, LARGEST_NEIGHBOUR = 500, 1 << 20


class NoModelError(DoctorError):
    pass


def probe_targets(names: Sequence[str], libraries: tuple[str, ...] = ()) -> tuple[Target, ...]:
    """`libraries` is the import path of the Python that would run them. A lone model is the others' model too."""
    paths: dict[str, Path] = {}
    for name in names:
        path = _locate(name)
        paths |= {str(Path(name, file.name)): file for file in gguf_models(path)} or {name: path}
    folders = {name: ModelFolder(name, path) for name, path in paths.items() if path.is_dir()}
    models = [folder for folder in folders.values() if folder.is_model]
    model = models[0] if len(models) == 1 else None
    resolved = {path.resolve() for path in paths.values()}

    def probe(name: str, model: ModelFolder | None) -> Target:
        context = Context(libraries, look_up=NamedFolders(paths[name] if name in folders else paths[name].parent))
        if name in folders:
            return _probe_folder(folders[name], context, model, resolved)
        if is_gguf(paths[name]):
            return probe_gguf(name, paths[name])
        return _probe_file(name, paths[name], context, model, resolved)

    targets = []
    for name in paths:
        target = probe(name, model)
        repairs = _repairs(target)
        if model and target.kind != "model" and any(repairs) and repairs != _repairs(probe(name, None)):
            target = replace(target, repaired_with=model.name)
        targets.append(with_place_to_write(target))
    targets = _with_found_models(targets, resolved)
    is_widened = {widens for target in targets for widens in target.widens_model} == {True}
    return with_originals([replace(target, is_widened=is_widened) for target in targets])


def _with_found_models(targets: Sequence[Target], named: Collection[Path]) -> list[Target]:
    """Add the models that the projects name or carry, each once."""
    seen = {*named}
    projects, models = [], []
    for project in targets:
        found = [path for path in map(Path, project.models) if path not in seen]
        seen.update(found)
        faults = {}
        for path in found[:MOST_MODELS]:
            try:
                models.append(_probe_found_model(project, path))
            except (DoctorError, OSError) as error:  # which must not end the project's check
                faults[_name_from(project, path)] = str(error)
        unread = [Unread("unparsable", name, project.name) for name in faults]
        unread += [Unread("more-models", _name_from(project, path), project.name) for path in found[MOST_MODELS:]]
        projects.append(
            replace(project, unread=(*project.unread, *unread), passed_over={**project.passed_over, **faults})
        )
    return projects + models


def _probe_found_model(project: Target, path: Path) -> Target:
    context = Context(project.context.libraries)
    model = with_place_to_write(_probe_folder(ModelFolder(_name_from(project, path), path), context, None, ()))
    root = Path(project.directory).resolve()
    is_inside = path.is_relative_to(root) and not any(part.startswith(".") for part in path.relative_to(root).parts)
    # Copying weights is left to a `fix` that names the model.
    is_carried = is_inside and not (model.cached or model.is_read_only or model.linked_weights or project.out)
    return replace(model, found_in=project.name, is_carried=is_carried)


def _name_from(project: Target, model: Path) -> str:
    """As the user would type it."""
    root = Path(project.directory).resolve()
    return joined(project.name, str(model.relative_to(root))) if model.is_relative_to(root) else str(model)


def _repairs(target: Target) -> tuple[list[Defect], Mapping[str, str]]:
    return [defect for defect in target.defects if defect.repair], target.adapter.renames if target.adapter else {}


def target_files(target: Target) -> dict[str, bytes]:
    """The model's files that `fix` may change."""
    if target.script or target.kind == "gguf":
        return {}
    files = read_files(Path(target.directory))
    return model_code_files(files) if target.is_project else files


def project_files(target: Target) -> dict[str, bytes]:
    """All that a project's scripts are examined with. For a single file, that is its neighbours."""
    if target.script:
        return _with_neighbours(Path(target.directory, target.script))
    return read_tree(Path(target.directory)).files if target.is_project else {}


def _with_neighbours(path: Path) -> dict[str, bytes]:
    """Also what it imports, the shell scripts that may start it, and the scripts that it may start."""
    files = {path.name: path.read_bytes()}
    patterns = ["*.py", *(f"{place}*{suffix}" for place in ("", "scripts/") for suffix in SHELL_SUFFIXES)]
    if not is_script(path.name):
        patterns += ["../*.py", "../src/*.py"]
    others = chain(
        (path.parent / name for name in imported_files(Survey(files), path.parent)), *map(path.parent.glob, patterns)
    )
    for other in islice(others, MOST_NEIGHBOURS):
        with suppress(OSError):
            if other.is_file() and other.stat().st_size < LARGEST_NEIGHBOUR:
                files.setdefault(other.relative_to(path.parent).as_posix(), other.read_bytes())
    return files


def _locate(name: str) -> Path:
    path = user_path(name)
    if path.exists():
        return path.absolute().parent if path.name in (*SETTINGS_FILES, STATE) and path.is_file() else path.absolute()
    if cached := find_cached(name):
        return cached.absolute()
    if MODEL_ID.fullmatch(name):
        raise DoctorError(
            f"{name} does not exist, and is not in the Hugging Face or ModelScope cache",
            f"{name} 不存在，也不在 Hugging Face 或 ModelScope 的缓存中",
        )
    raise DoctorError(f"{name} does not exist", f"{name} 不存在")


def _probe_file(name: str, path: Path, context: Context, model: ModelFolder | None, others: Collection[Path]) -> Target:
    suffix = path.suffix.lower()
    is_arguments = suffix in SUFFIXES and path.stat().st_size <= LARGEST_ARGUMENTS_FILE
    if not (path.is_file() and (suffix in CODE or is_arguments or REQUIREMENTS.fullmatch(path.name))):
        raise DoctorError(
            f"{name} is not a model folder, a project, a script, a notebook, a requirements file, or JSON or YAML "
            "arguments of up to 64 KiB (for a log, use `glm-doctor explain`)",
            f"{name} 不是模型目录、项目、脚本、notebook 或依赖清单，也不是 64 KiB 以内的 JSON 或 YAML 参数文件"
            "（日志请用 `glm-doctor explain`）",
        )
    code = Survey({path.name: path.read_bytes()})
    if error := code.unreadable.get(path.name):
        raise DoctorError(f"{name} cannot be read: {error}", f"{name} 无法读取：{error}")
    if document := code.documents.get(path.name):
        document.tables  # noqa: B018 - to refuse one that cannot be parsed
    if code.is_part_of_a_model:  # a model's files are repaired together
        return _probe_folder(ModelFolder(name, path.parent), context, model, others)
    target = Target(
        name,
        "script",
        str(path.parent),
        path.name,
        cached=is_in_a_cache(path.parent),
        unrecognised=tuple(code.unrecognised),
        unknown_classes=tuple(name for name in code.unknown_companions if name not in code.unrecognised),
        context=context,
    )
    if not code.unrecognised:
        target = with_files(target, project_files(target), [path.name], Surroundings(path.parent, model))
    if error := target.passed_over.get(path.name):
        raise DoctorError(f"{name} cannot be read: {error}", f"{name} 无法读取：{error}")
    target = replace(target, imports=_outside_imports(target))
    return replace(target, unread=(*target.unread, *unread_parts(target, code, others)))


def _outside_imports(target: Target) -> tuple[str, ...]:
    """What the scripts import, other than the project's own modules."""
    own = {part.removesuffix(".py") for script in target.scripts for part in script.split("/")}
    directory = Path(target.directory)
    names = (name for name in target.script_imports if name not in own)
    return tuple(name for name in names if not (directory / name).is_dir() and not (directory / f"{name}.py").is_file())


def _probe_folder(place: ModelFolder, context: Context, model: ModelFolder | None, others: Collection[Path]) -> Target:
    directory, checkpoint = place.directory, place.checkpoint
    tokenizer_settings = read_settings(directory / "tokenizer_config.json")
    read_settings(directory / "generation_config.json")  # to refuse a damaged one
    for file, settings in (("config.json", place.config), ("tokenizer_config.json", tokenizer_settings)):
        if not isinstance(settings.get("auto_map"), list):
            setting(settings, "auto_map", dict, directory / file)  # to refuse anything else
    weights = probe_weights(checkpoint)
    kind = _kind(place, weights)
    tree = read_tree(directory) if kind == "scripts" else None
    if tree and not any(map(is_script, tree.files)) and state_file(directory):
        kind, tree = "run", None
    code = Survey(model_code_files(read_files(directory)) if tree else read_files(directory))
    if tree and code.files:
        kind = "code"
    added_tokens = read_added_tokens(directory, tokenizer_settings)
    context = replace(
        context,
        packed_bits=checkpoint.packed_bits,
        packed_group_size=checkpoint.packed_group_size,
        layers_without_draft=checkpoint.layers_without_draft,
        added_tokens=special_tokens(added_tokens),
    )
    context = Surroundings(directory, place if place.is_model else model).added_to(context, code.loads)
    base_model = setting(place.adapter_config, "base_model_name_or_path", str, directory / "adapter_config.json")
    vocabularies = read_vocabularies(directory, code, added_tokens)
    is_paired = has_paired_merges(directory)
    _, stated_size = checkpoint.setting(*ALL_SIZES.vocabulary, *ALL_SIZES.hidden)
    target = Target(
        place.name,
        kind,
        str(directory),
        cached=is_in_a_cache(directory),
        model_type=place.setting("model_type", str),
        architectures=tuple(map(str, place.setting("architectures", list) or ())),
        dtype=place.setting("torch_dtype", str) or place.setting("dtype", str),
        quantization_bit=place.setting("quantization_bit", int) or 0,
        quantization=probe_quantization(directory, place.config),
        is_bitsandbytes=bool(place.bitsandbytes_bits),
        bitsandbytes_bits=place.bitsandbytes_bits,
        base_model=base_model,
        wants=code.wants,
        weights=weights,
        linked_weights={} if is_in_a_cache(directory) or not weights else linked_weights(directory),
        is_compared_with_config=checkpoint.is_comparable and bool(stated_size),
        vocabulary_files=tuple(vocabularies),
        vocabulary_faults={name: found.fault for name, found in vocabularies.items() if found.fault},
        is_vocabulary_compared=bool(comparable_rows(place.config)) and any(v.pieces for v in vocabularies.values()),
        foreign_tokenizer=foreign_tokenizer(code, vocabularies, added_ids(directory, added_tokens)),
        has_tokenizer_settings=bool(tokenizer_settings),
        has_paired_merges=is_paired,
        can_rewrite_merges=is_paired and can_rewrite_merges(directory / "tokenizer.json", context),
        foreign_ids=tuple(foreign_ids(place.config)),
        adapter=probe_adapter(place, model) if kind == "adapter" and weights and not weights.prefix else None,
        training=probe_training(directory, is_needed=kind == "run"),
        beside_adapter=weights_beside_adapter(place) if kind == "model" else None,
        context=context,
    )
    target = with_scripts(with_code(target, Survey(code.files, context)), code)
    if tree:
        target = with_tree(target, tree, model, others)
        _require_work(target, tree.files)
        # Not every script of a project need be run, so only the libraries whose absence is a warning.
        target = replace(target, imports=tuple(sorted({*target.imports, *{*_outside_imports(target)} & {*COMPANIONS}})))
    return replace(target, unread=(*target.unread, *unread_parts(target, code, others)))


def _kind(place: ModelFolder, weights: Weights | None) -> TargetKind:
    if place.is_model:
        return "model"
    if place.adapter_config:
        return "adapter"
    if weights and (weights.has_peft_names or weights.prefix or weights.files[0].startswith("adapter")):
        return "adapter"
    return "scripts"


def _require_work(target: Target, files: Mapping[str, bytes]) -> None:
    has_work = target.kind == "code" or target.models or target.defects or {*target.script_imports} & {*LIBRARIES}
    code = (data for name, data in files.items() if not README.fullmatch(name))
    if has_work or any(re.search(b"transformers|output_dir", data) for data in code):
        return
    if folders := [item.name for item in target.unread if item.kind == "subfolder"]:
        raise NoModelError(
            f"{target.name} is not a model folder or a project; name a folder inside it, such as {folders[0]}",
            f"{target.name} 不是模型目录或项目；请指定其中的某个目录，例如 {folders[0]}",
        )
    raise NoModelError(
        f"{target.name} is not a model folder or a project: it has no model config, adapter, model code or "
        "training script",
        f"{target.name} 不是模型目录或项目：其中没有模型的 config.json、适配器、模型代码或训练脚本",
    )
