"""Recognise what the user pointed at, and read its settings and weights."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from glm_doctor_fixes import (
    SETTINGS_FILES,
    SUFFIXES,
    Context,
    Defect,
    Survey,
    can_rewrite_merges,
    may_hold_arguments,
    read_files,
)
from glm_doctor_quant.checkpoint.reading import read_settings, setting
from glm_doctor_quant.common.families import ALL_SIZES
from glm_doctor_quant.common.text import DoctorError

from ...facts.target import Target, TargetKind
from ...facts.weights import Weights
from ...knowledge.libraries import COMPANIONS, LIBRARIES
from ...shell import user_path
from .adapter import probe_adapter, weights_beside_adapter
from .caches import MODEL_ID, find_cached, is_in_a_cache
from .code import with_code
from .foreign_tokenizer import comparable_rows, foreign_tokenizer
from .links import linked_weights
from .model_folder import ModelFolder
from .named_folders import NamedFolders
from .original import with_originals
from .quantization import probe_quantization
from .surroundings import carried_code, outside_imports, with_surroundings
from .training import STATE, probe_training, state_file
from .unread import LARGEST_ARGUMENTS_FILE, unread_parts
from .vocabulary import added_ids, foreign_ids, has_paired_merges, read_added_tokens, read_vocabularies, special_tokens
from .weights import probe_weights
from .writable import with_place_to_write


class NoModelError(DoctorError):
    pass


def probe_targets(names: Sequence[str], libraries: tuple[str, ...] = ()) -> tuple[Target, ...]:
    """`libraries` is the import path of the Python that would run them. A lone model is the others' model too."""
    paths = {name: _locate(name) for name in names}
    folders = {name: ModelFolder(name, path) for name, path in paths.items() if path.is_dir()}
    models = [folder for folder in folders.values() if folder.is_model]
    model = models[0] if len(models) == 1 else None
    resolved = {path.resolve() for path in paths.values()}

    def probe(name: str, model: ModelFolder | None) -> Target:
        context = Context(libraries, look_up=NamedFolders(paths[name] if name in folders else paths[name].parent))
        if name in folders:
            return _probe_folder(folders[name], context, model, resolved)
        return _probe_file(name, paths[name], context, model, resolved)

    targets = []
    for name in paths:
        target = probe(name, model)
        repairs = _repairs(target)
        if model and target.kind != "model" and any(repairs) and repairs != _repairs(probe(name, None)):
            target = replace(target, repaired_with=model.name)
        targets.append(with_place_to_write(target))
    return with_originals(targets)


def _repairs(target: Target) -> tuple[list[Defect], Mapping[str, str]]:
    return [defect for defect in target.defects if defect.repair], target.adapter.renames if target.adapter else {}


def target_files(target: Target) -> dict[str, bytes]:
    """The files that `fix` may change."""
    directory = Path(target.directory)
    return {target.script: (directory / target.script).read_bytes()} if target.script else _read_files(directory)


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


def _read_files(directory: Path) -> dict[str, bytes]:
    """Code and settings, and in a project's folder the files that may hold training arguments."""
    files = read_files(directory)
    if re.search(rb"model_type|auto_map|architectures", files.get("config.json", b"")):
        return files
    others = (path for path in sorted(directory.iterdir()) if path.suffix in SUFFIXES)
    small = (path for path in others if path.is_file() and path.stat().st_size <= LARGEST_ARGUMENTS_FILE)
    contents = ((path.name, path.read_bytes()) for path in small if path.name != "tokenizer.json")
    return files | {name: data for name, data in contents if may_hold_arguments(data)}


def _probe_file(name: str, path: Path, context: Context, model: ModelFolder | None, others: Collection[Path]) -> Target:
    suffix = path.suffix.lower()
    if (
        not path.is_file()
        or suffix not in (".py", *SUFFIXES)
        or (suffix != ".py" and path.stat().st_size > LARGEST_ARGUMENTS_FILE)
    ):
        raise DoctorError(
            f"{name} is not a model folder, a Python script, or JSON or YAML arguments "
            "of up to 64 KiB (for a log, use `glm-doctor explain`)",
            f"{name} 不是模型目录、Python 脚本，也不是 64 KiB 以内的 JSON 或 YAML 参数文件"
            "（日志请用 `glm-doctor explain`）",
        )
    code = Survey({path.name: path.read_bytes()})
    if error := code.unreadable.get(path.name):
        raise DoctorError(f"{name} cannot be read: {error}", f"{name} 无法读取：{error}")
    if document := code.documents.get(path.name):
        document.tables  # noqa: B018 - to refuse one that cannot be parsed
    if code.is_part_of_a_model:  # a model's files are repaired together
        return _probe_folder(ModelFolder(name, path.parent), context, model, others)
    loads = code.loads()
    context = with_surroundings(context, loads, path.parent, model)
    target = Target(
        name,
        "script",
        str(path.parent),
        path.name,
        cached=is_in_a_cache(path.parent),
        defects=Survey(code.files, context).defects,
        scripts=code.script_names,
        unrecognised=tuple(code.unrecognised),
        unknown_classes=tuple(name for name in code.unknown_companions if name not in code.unrecognised),
        imports=tuple(sorted(outside_imports(code, path.parent))),
        bitsandbytes_bits=code.bits_loaded,
        cuda_calls=loads.cuda_calls if loads else (),
        context=context,
    )
    return replace(target, unread=unread_parts(target, code, others))


def _probe_folder(place: ModelFolder, context: Context, model: ModelFolder | None, others: Collection[Path]) -> Target:
    directory, checkpoint = place.directory, place.checkpoint
    tokenizer_settings = read_settings(directory / "tokenizer_config.json")
    read_settings(directory / "generation_config.json")  # to refuse a damaged one
    for file, settings in (("config.json", place.config), ("tokenizer_config.json", tokenizer_settings)):
        if not isinstance(settings.get("auto_map"), list):
            setting(settings, "auto_map", dict, directory / file)  # to refuse anything else
    code = Survey(_read_files(directory))
    weights = probe_weights(checkpoint)
    kind = _kind(place, code, weights)
    added_tokens = read_added_tokens(directory, tokenizer_settings)
    context = replace(
        context,
        packed_bits=checkpoint.packed_bits,
        layers_without_draft=checkpoint.layers_without_draft,
        added_tokens=special_tokens(added_tokens),
    )
    loads = code.loads(containing="from_pretrained")
    context = with_surroundings(context, loads, directory, place if place.is_model else model)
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
        bitsandbytes_bits=place.bitsandbytes_bits or code.bits_loaded,
        base_model=base_model,
        cuda_calls=loads.cuda_calls if loads else (),
        # Not every script of a project need be run, so only the libraries whose absence is a warning.
        imports=tuple(outside_imports(code, directory) & {*COMPANIONS}) if kind == "scripts" else (),
        carried_code=carried_code(directory, model) if kind == "scripts" else (),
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
    target = with_code(target, Survey(code.files, context))
    return replace(target, unread=unread_parts(target, code, others))


def _kind(place: ModelFolder, code: Survey, weights: Weights | None) -> TargetKind:
    if place.is_model:
        return "model"
    if place.adapter_config:
        return "adapter"
    if weights and (weights.has_peft_names or weights.prefix or weights.files[0].startswith("adapter")):
        return "adapter"
    if code.model_files or code.unrecognised:
        return "code"
    if (
        code.script_imports & {*LIBRARIES}
        or any("output_dir" in document.text for document in code.documents.values())
        or any(re.search(b"transformers|output_dir", code.files[name]) for name in code.unreadable)
    ):
        return "scripts"
    if state_file(place.directory):
        return "run"
    raise NoModelError(
        f"{place.name} is not a model folder: it has no model config, adapter, model code or training script",
        f"{place.name} 不是模型目录：其中没有模型的 config.json、适配器、模型代码或训练脚本",
    )
