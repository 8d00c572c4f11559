"""Recognise what the user pointed at, and read its settings and weights."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from glm_doctor_fixes.apply.local_copy import linked_weights
from glm_doctor_fixes.context import Context
from glm_doctor_fixes.editing.document import SUFFIXES
from glm_doctor_fixes.folder import SETTINGS_FILES, Folder, read_files
from glm_doctor_fixes.plan import reported_defects
from glm_doctor_fixes.repair import Defect
from glm_doctor_fixes.repairs.adapters import FIRST_RELEASES
from glm_doctor_fixes.repairs.quantization import FILE as QUANTIZATION_FILE
from glm_doctor_fixes.repairs.scripts.arguments import may_hold_arguments
from glm_doctor_fixes.repairs.settings import WITHOUT_PAIRS, write_merges_as_text
from glm_doctor_quant.checkpoint.adapter.base_model import is_plain_decoder
from glm_doctor_quant.checkpoint.files.settings import read_settings, setting
from glm_doctor_quant.common.text import DoctorError

from ...facts.target import Target, TargetKind
from ...knowledge.libraries import COMPANIONS, LIBRARIES
from ...shell import user_path
from .adapter import probe_adapter
from .caches import MODEL_ID, find_cached, is_in_a_cache
from .code import auto_map, bits_loaded, outside_imports, top_imports, with_code
from .foreign_tokenizer import comparable_rows, foreign_tokenizer
from .model_folder import ModelFolder
from .surroundings import carried_code, cuda_calls, with_surroundings
from .unread import LARGEST_ARGUMENTS_FILE, unread_parts
from .vocabulary import added_ids, foreign_ids, has_paired_merges, read_added_tokens, read_vocabularies
from .weights import probe_weights
from .writable import with_place_to_write


class NoModelError(DoctorError):
    pass


def probe_targets(names: Sequence[str], libraries: tuple[str, ...] = ()) -> tuple[Target, ...]:
    """`libraries` is the import path of the Python that would run them. A lone model is the others' model too."""
    paths = {name: _locate(name) for name in names}
    folders = {name: ModelFolder(name, path) for name, path in paths.items() if path.is_dir()}
    models = [folder for folder in folders.values() if folder.is_model]
    model, context = models[0] if len(models) == 1 else None, Context(libraries)
    resolved = {path.resolve() for path in paths.values()}

    def probe(name: str, model: ModelFolder | None) -> Target:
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
    return tuple(targets)


def _repairs(target: Target) -> tuple[list[Defect], Mapping[str, str]]:
    return [defect for defect in target.defects if defect.repair], target.adapter.renames if target.adapter else {}


def probe_target(name: str, libraries: tuple[str, ...] = ()) -> Target:
    return probe_targets([name], libraries)[0]


def target_files(target: Target) -> dict[str, bytes]:
    """The files that `fix` may change."""
    directory = Path(target.directory)
    return {target.script: (directory / target.script).read_bytes()} if target.script else _read_files(directory)


def _locate(name: str) -> Path:
    path = user_path(name)
    if path.exists():
        return path.absolute().parent if path.name in SETTINGS_FILES and path.is_file() else path.absolute()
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
    is_model = re.search(rb"model_type|auto_map|architectures", files.get("config.json", b""))
    others = () if is_model else (path for path in sorted(directory.iterdir()) if path.suffix in SUFFIXES)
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
    folder = Folder({path.name: path.read_bytes()})
    for error in folder.unreadable.values():
        raise DoctorError(f"{name} cannot be read: {error}", f"{name} 无法读取：{error}")
    for document in folder.documents.values():
        document.tables  # noqa: B018 - to refuse one that cannot be parsed
    if folder.model_files or path.name == QUANTIZATION_FILE:  # a model's files are repaired together
        return _probe_folder(ModelFolder(name, path.parent), context, model, others)
    context = with_surroundings(context, folder.scripts, path.parent, model)
    defects = reported_defects(Folder(folder.files, context))
    target = Target(
        name,
        "script",
        str(path.parent),
        path.name,
        cached=is_in_a_cache(path.parent),
        defects=defects,
        scripts=tuple(script.name for script in folder.scripts),
        unrecognised=tuple(folder.unrecognised),
        unknown_classes=tuple(name for name in folder.unknown_companions if name not in folder.unrecognised),
        imports=tuple(sorted(outside_imports(folder.scripts, path.parent))),
        bitsandbytes_bits=bits_loaded(folder),
        cuda_calls=cuda_calls(folder.scripts),
        context=context,
    )
    return replace(target, unread=unread_parts(target, folder.files, others))


def _probe_folder(place: ModelFolder, context: Context, model: ModelFolder | None, others: Collection[Path]) -> Target:
    directory, checkpoint = place.directory, place.checkpoint
    tokenizer_settings = read_settings(directory / "tokenizer_config.json")
    read_settings(directory / "generation_config.json")  # to refuse a damaged one
    references = auto_map(place.config, directory / "config.json")
    references += auto_map(tokenizer_settings, directory / "tokenizer_config.json")
    folder, weights = Folder(_read_files(directory)), probe_weights(checkpoint)
    has_adapter_weights = weights and (
        weights.has_peft_names or weights.prefix or weights.files[0].startswith("adapter")
    )
    kind: TargetKind
    if place.is_model:
        kind = "model"
    elif place.adapter_config or has_adapter_weights:
        kind = "adapter"
    elif folder.model_files or folder.unrecognised:
        kind = "code"
    elif (
        any(top_imports(script) & {*LIBRARIES} for script in folder.scripts)
        or any("output_dir" in document.text for document in folder.documents.values())
        or any(re.search(b"transformers|output_dir", folder.files[name]) for name in folder.unreadable)
    ):
        kind = "scripts"
    else:
        raise NoModelError(
            f"{place.name} is not a model folder: it has no model config, adapter, model code or training script",
            f"{place.name} 不是模型目录：其中没有模型的 config.json、适配器、模型代码或训练脚本",
        )
    added_tokens = read_added_tokens(directory, tokenizer_settings)
    context = replace(
        context,
        packed_bits=checkpoint.packed_bits,
        added_tokens=tuple((token, id) for token, id in added_tokens.items() if token.startswith("<")),
    )
    users = [script for script in folder.scripts if "from_pretrained" in script.text]
    context = with_surroundings(context, users, directory, place if place.is_model else model)
    base_model = setting(place.adapter_config, "base_model_name_or_path", str, directory / "adapter_config.json")
    vocabularies, is_paired = read_vocabularies(directory, folder, added_tokens), has_paired_merges(directory)
    target = Target(
        place.name,
        kind,
        str(directory),
        cached=is_in_a_cache(directory),
        model_type=place.setting("model_type", str),
        dtype=place.setting("torch_dtype", str) or place.setting("dtype", str),
        quantization_bit=place.setting("quantization_bit", int) or 0,
        is_bitsandbytes=bool(place.bitsandbytes_bits),
        bitsandbytes_bits=place.bitsandbytes_bits or bits_loaded(folder),
        base_model=base_model,
        cuda_calls=cuda_calls(users),
        # Not every script of a project need be run, so only the libraries whose absence is a warning.
        imports=tuple(outside_imports(folder.scripts, directory) & {*COMPANIONS}) if kind == "scripts" else (),
        carried_code=carried_code(directory, model) if kind == "scripts" else (),
        wants=tuple(f"peft>={release}" for key, release in FIRST_RELEASES.items() if place.adapter_config.get(key)),
        weights=weights,
        linked_weights={} if is_in_a_cache(directory) or not weights else linked_weights(directory),
        is_compared_with_config=_can_compare_weights(place),
        vocabulary_files=tuple(vocabularies),
        vocabulary_faults={name: found.fault for name, found in vocabularies.items() if found.fault},
        is_vocabulary_compared=bool(comparable_rows(place.config)) and any(v.pieces for v in vocabularies.values()),
        foreign_tokenizer=foreign_tokenizer(folder, vocabularies, added_ids(directory, added_tokens)),
        has_tokenizer_settings=bool(tokenizer_settings),
        has_paired_merges=is_paired,
        can_rewrite_merges=is_paired and _can_rewrite_merges(directory, context),
        foreign_ids=tuple(foreign_ids(place.config)),
        adapter=probe_adapter(place, model) if kind == "adapter" and weights and not weights.prefix else None,
        context=context,
    )
    target = with_code(target, Folder(folder.files, context), references)
    return replace(target, unread=unread_parts(target, folder.files, others))


def _can_compare_weights(place: ModelFolder) -> bool:
    checkpoint = place.checkpoint
    has_sizes = checkpoint.setting("padded_vocab_size", "vocab_size", "hidden_size", "n_embd")[1]
    is_plain = is_plain_decoder(place.config) and "quantization_config" not in place.config
    return bool(checkpoint.is_whole and has_sizes and is_plain and checkpoint.embeddings)


def _can_rewrite_merges(directory: Path, context: Context) -> bool:
    if not Folder({}, context).has("tokenizers", WITHOUT_PAIRS):  # which spares the parsing of a large file
        return False
    folder = Folder({"tokenizer.json": (directory / "tokenizer.json").read_bytes()}, context)
    return any(write_merges_as_text.find(folder))
