"""Find the model that another was made from, and compare their files. Nothing here needs torch."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from glm_doctor_quant.common.families import DRAFT_LAYERS, EMBEDDINGS, FAMILIES, HEADS, family_of, of_all
from glm_doctor_quant.common.text import DoctorError

from ...facts.original import Comparison
from ...facts.target import Target
from .model_folder import ModelFolder, last_part

PUBLISHED = "|".join(of_all(lambda family: [family.published], FAMILIES))
DERIVED = r"(?<![a-z])(merge|export|sft|lora|qlora|dpo|fine|tuned|ft\b|quant|int[48]|convert|native|checkpoint|out)"
ORIGINAL = r"base([-_]?model)?|orig(inal)?([-_]?model)?"


def against(target: Target, name: str) -> Target:
    """The target, compared with the original that the user named."""
    original = ModelFolder.find(name)
    if original is None:
        raise DoctorError(
            f"{name} is not a model folder, and is not in the Hugging Face or ModelScope cache",
            f"{name} 不是模型目录，也不在 Hugging Face 或 ModelScope 的缓存中",
        )
    comparison = compare(ModelFolder(target.name, Path(target.directory)), original)
    return replace(target, comparison=replace(comparison, is_asked_for=True))


def compare(model: ModelFolder, original: ModelFolder, reads_vocabularies: bool = True) -> Comparison:
    """Two large vocabularies take a second to read, unless their files are the same."""
    from .original_config import config_differences
    from .original_tokenizer import Tokenizer, chat_differences, stop_differences, token_differences

    new, old = Tokenizer(model), Tokenizer(original)
    has_tokenizers = new.is_present and old.is_present
    differences = [*token_differences(new, old, reads_vocabularies)] if has_tokenizers else []
    differences += config_differences(model, original)
    if has_tokenizers:
        differences += chat_differences(new, old)
    differences += stop_differences(new, old)
    if not (is_same_shape := _is_same_shape(model, original)):
        differences = [replace(found, restored_by=()) for found in differences]
    return Comparison(original.name, tuple(differences), has_tokenizers, is_same_shape)


def with_originals(targets: Sequence[Target]) -> tuple[Target, ...]:
    """Compare each model with its original, if that is among the targets or its config names one on disk."""
    models = {
        target.name: ModelFolder(target.name, Path(target.directory)) for target in targets if target.kind == "model"
    }
    return tuple(
        replace(target, comparison=_comparison(target, models)) if target.name in models else target
        for target in targets
    )


def _comparison(target: Target, models: dict[str, ModelFolder]) -> Comparison | None:
    model = models[target.name]
    if target.cached or _is_published(model):  # publishers leave the name of a sister model in the config
        return None
    others = [other for other in models.values() if not other.directory.samefile(model.directory)]
    with suppress(DoctorError, OSError):  # the other's own check says what is wrong with it
        recorded = _recorded_name(model)
        on_disk = ModelFolder.find(recorded, model.directory.parent) if recorded else None
        named = [other for other in others if on_disk and other.directory.samefile(on_disk.directory)]
        likely = named or [other for other in others if _looks_like_its_original(model, other)]
        original = likely[0] if len(likely) == 1 else on_disk
        if original and not original.directory.samefile(model.directory) and _is_same_shape(model, original):
            comparison = compare(model, original, reads_vocabularies=original in others)
            return comparison if named else _as_warnings(comparison)
    return None


def _as_warnings(comparison: Comparison) -> Comparison:
    """Where we chose the original ourselves."""
    lower = (replace(one, severity="warning") if one.severity == "error" else one for one in comparison.differences)
    return replace(comparison, differences=tuple(lower))


def _recorded_name(model: ModelFolder) -> str:
    """transformers 4 saves the name that a model was loaded by. Its latest releases do not."""
    name = model.config.get("_name_or_path")
    return name if isinstance(name, str) else ""


def _looks_like_its_original(model: ModelFolder, other: ModelFolder) -> bool:
    own_name, other_name = last_part(model.name), last_part(other.name)
    if recorded := last_part(_recorded_name(model)):
        if recorded == other_name:
            return True
        if recorded != last_part(_recorded_name(other)):
            return False
    if re.fullmatch(ORIGINAL, own_name) or re.search(DERIVED, other_name):
        return False
    return bool(re.search(DERIVED, own_name) or re.fullmatch(ORIGINAL, other_name))


def _is_published(model: ModelFolder) -> bool:
    return re.fullmatch(PUBLISHED, model.directory.name, re.I) is not None


def _is_same_shape(model: ModelFolder, original: ModelFolder) -> bool:
    """By the weights, since the configs are what may be wrong. New tokens and packing change some shapes."""
    new_type, old_type = model.config.get("model_type"), original.config.get("model_type")
    if new_type and old_type and new_type not in (old_type, family_of(original.config).native_type):
        return False
    new, old = model.checkpoint, original.checkpoint
    _, drafts = old.setting(DRAFT_LAYERS)
    if new.is_whole and old.is_whole and old.layer_count - new.layer_count not in (0, drafts):
        return False
    if new.embeddings and old.embeddings and new.embeddings[1].shape[1] != old.embeddings[1].shape[1]:
        return False
    tables = tuple(f"{name}.weight" for name in (*EMBEDDINGS, *HEADS))
    pairs = ((info, old.tensors.get(name)) for name, info in new.tensors.items() if not name.endswith(tables))
    floats = (pair for pair in pairs if all(info and "float" in info.dtype and len(info.shape) > 1 for info in pair))
    return all(other and info.shape == other.shape for info, other in floats)
