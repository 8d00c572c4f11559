"""Look up the models and adapters that scripts and arguments name."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from glm_doctor_fixes import NamedFolder
from glm_doctor_quant.common.families import (
    FAMILIES,
    NATIVE_TYPES,
    NOT_FOR_CHAT,
    WITH_CODE,
    Family,
    embedding_rows,
    families_of,
    published_with,
)
from glm_doctor_quant.common.text import DoctorError

from .caches import find_cached
from .model_folder import ModelFolder, existing_path, last_part


@dataclass(frozen=True)
class NamedFolders:
    directory: Path  # of the scripts

    def __call__(self, name: str) -> NamedFolder | None:
        try:
            place = existing_path(name, self.directory) or find_cached(name)
            return self._on_disk(ModelFolder(name, place)) if place else _published(name)
        except (DoctorError, OSError):  # its own check says what is wrong with it
            return None

    def _on_disk(self, folder: ModelFolder) -> NamedFolder | None:
        if folder.is_model:
            names = folder.name, str(folder.config.get("_name_or_path"))
            dtype = folder.config.get("dtype") or folder.config.get("torch_dtype")
            is_descendant = folder.config.get("model_type") not in (
                *NATIVE_TYPES,
                *(row.model_type for row in WITH_CODE),
            )
            return NamedFolder(_families(folder), dtype == "bfloat16", all(map(_is_for_chat, names)), is_descendant)
        if not folder.adapter_config:
            return None
        base = folder.adapter_config.get("base_model_name_or_path")
        return NamedFolder(
            is_adapter=True,
            has_tokenizer=(folder.directory / "tokenizer_config.json").is_file(),
            base=base if isinstance(base, str) and ModelFolder.find(base, self.directory) else None,
        )


def _published(name: str) -> NamedFolder | None:
    for family in FAMILIES:
        if family.published and re.fullmatch(family.published, last_part(name), re.I):
            return NamedFolder((family.name,), family.is_bfloat16, _is_for_chat(name))
    return None


def _is_for_chat(name: str) -> bool:
    return re.search(NOT_FOR_CHAT, last_part(name), re.I) is None


def _families(folder: ModelFolder) -> tuple[str, ...]:
    """A config cannot tell all generations apart. The vocabulary and the tokenizer's code can."""
    rows: list[Family] = families_of(folder.config)
    if any(family.owners for family in rows):  # a converted model keeps its vocabulary, and so its prompts
        rows = published_with(embedding_rows(folder.config)) or rows
    code = b"".join(path.read_bytes() for path in folder.directory.glob("tokenization*.py"))
    marked = [family for family in rows if any(mark.encode() in code for mark in family.tokenizer_marks)]
    builders = [family for family in rows if f"def {family.prompt.builder}(".encode() in code]
    return tuple(family.name for family in marked or builders[-1:] or rows)
