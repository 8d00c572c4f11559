"""Find the files that hold a folder's weights."""

from __future__ import annotations

import re
from pathlib import Path

from ...common.text import DoctorError
from .settings import read_settings, setting

# In the order in which transformers and peft prefer them.
MODEL_FILES = ("model.safetensors", "pytorch_model.bin")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
CHECKPOINTS = (*MODEL_FILES, *ADAPTER_FILES)
ADAPTER_CONFIG = "adapter_config.json"


def weight_files(directory: Path, checkpoints: tuple[str, ...] = CHECKPOINTS) -> tuple[str, ...]:
    """The files that a loader would read, whether or not they are there."""
    for checkpoint in checkpoints:
        if (directory / checkpoint).is_file():
            return (checkpoint,)
        if shards := weight_map(directory, checkpoint):
            return tuple(sorted(set(shards.values())))
    return ()


def weight_map(directory: Path, checkpoint: str) -> dict[str, str]:
    """The shard of each tensor, as the index has it."""
    index = directory / f"{checkpoint}.index.json"
    shards = {key: str(name) for key, name in (setting(read_settings(index), "weight_map", dict, index) or {}).items()}
    home = directory.resolve()
    for name in set(shards.values()):
        if not _stays_inside(home, name):
            raise DoctorError(
                f"{index} names a shard outside its folder: {name}", f"{index} 指向目录之外的分片：{name}"
            )
    return shards


def _stays_inside(home: Path, name: str) -> bool:
    """The file itself may be a link, as in the Hub's cache; a folder on the way to it may not lead out."""
    if re.search(r"^[/\\]|[:\0]|(^|[/\\])\.\.([/\\]|$)", name):
        return False
    return (home / name).parent.resolve().is_relative_to(home)
