"""A folder that a target is or refers to. Each part is read once, and only if it is asked for."""

from __future__ import annotations

import re
from functools import cached_property
from pathlib import Path
from typing import Any

from glm_doctor_fixes import SETTINGS_FILES, Context, Folder, KnownModel, Survey, read_files
from glm_doctor_quant.checkpoint.reading import read_settings, setting

from ...shell import user_path
from .caches import find_cached
from .vocabulary import marker_ids, read_added_tokens, special_tokens
from .weights import WeightHeaders


class ModelFolder:
    def __init__(self, name: str, directory: Path) -> None:
        self.name, self.directory = name, directory

    @classmethod
    def find(cls, name: str, *beside: Path) -> ModelFolder | None:
        """The model that a script or an adapter in one of these folders means by `name`."""
        directory = existing_path(name, *beside) or find_cached(name)
        folder = cls(name, directory) if directory else None
        return folder if folder and folder.is_model else None

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_settings(self.directory / "config.json")

    @cached_property
    def adapter_config(self) -> dict[str, Any]:
        return read_settings(self.directory / "adapter_config.json")

    @cached_property
    def checkpoint(self) -> WeightHeaders:
        return WeightHeaders(self.directory, self.config)

    @property
    def is_model(self) -> bool:
        return bool(self.config.keys() & {"model_type", "auto_map", "architectures"})

    @property
    def bitsandbytes_bits(self) -> int:
        quantization = self.setting("quantization_config", dict) or {}
        return next((bits for bits in (4, 8) if quantization.get(f"load_in_{bits}bit")), 0)

    def setting(self, name: str, kind: type) -> Any:
        return setting(self.config, name, kind, self.directory / "config.json")

    @property
    def settings(self) -> Folder:
        """Its JSON files, as the repairs see them."""
        files = {name: data for name, data in read_files(self.directory).items() if name in SETTINGS_FILES}
        added = read_added_tokens(self.directory, read_settings(self.directory / "tokenizer_config.json"))
        return Folder(files, Context(added_tokens=special_tokens(added)))

    @cached_property
    def known(self) -> KnownModel:
        code = Survey(read_files(self.directory))
        auto_map = self.setting("auto_map", dict)
        return KnownModel(
            self.name,
            self.setting("model_type", str),
            self.checkpoint.layers if self.checkpoint.is_whole else (),
            bool(self.bitsandbytes_bits),
            auto_classes=tuple(auto_map) if auto_map else None,
            marker_ids=tuple(marker_ids(self.config).values()) if code.model_code else None,
            pre_seq_len=self.setting("pre_seq_len", int),
            members=code.model_members,
            tokenizer_members=code.tokenizer_members,
            pads_only_left=code.pads_only_left,
        )


def existing_path(name: str, *beside: Path) -> Path | None:
    """`name` from the working folder, or from one of the others. A script may name anything."""
    try:
        return next((path.absolute() for root in (Path(), *beside) if (path := root / user_path(name)).exists()), None)
    except (OSError, ValueError):
        return None


def last_part(name: str) -> str:
    """Of a path from any system, or of a Hub id."""
    return re.split(r"[/\\]", name.rstrip("/\\"))[-1].lower()
