"""Lay out a model's own code, tokenizer and config, with the config shrunk. The child draws the weights."""

from __future__ import annotations

import json
import re
import shutil
from itertools import product
from pathlib import Path
from typing import Any

from glm_doctor_quant.checkpoint.reading import read_settings
from glm_doctor_quant.common.families import (
    ALL_SIZES,
    TOWER_CONFIGS,
    TOWER_SIZES,
    TWIN_SIZES,
    VOCABULARY_FILES,
    family_of,
)
from glm_doctor_quant.common.text import DoctorError
from glm_doctor_quant.common.towers import tower_config, tower_of

COPIED = (".py", ".json", ".model", ".txt", ".tiktoken", ".jinja", ".c")
LARGEST_FILE = 64 << 20
PATCHES_A_SIDE = 4


def lay_out_twin(model: Path, twin: Path, trust_remote_code: bool) -> None:
    if not (model / "config.json").is_file():
        raise DoctorError(
            f"{model} has no config.json to build a twin from", f"{model} 中没有 config.json，无法构建副本"
        )
    config = read_settings(model / "config.json")
    tokenizer = read_settings(model / "tokenizer_config.json")
    if not trust_remote_code and ("auto_map" in config or "auto_map" in tokenizer):
        raise DoctorError(
            f"{model} has its own code, and a rehearsal runs it; add --trust-remote-code if you trust it",
            f"{model} 带有自己的代码，演练会运行这些代码；如果信任它，请加上 --trust-remote-code",
        )
    if config.get("is_encoder_decoder") and "auto_map" not in config:
        raise DoctorError(f"{model} is not a causal language model", f"{model} 不是因果语言模型")
    twin.mkdir()
    for path in model.iterdir():
        if path.name.endswith(".index.json") or path.name == "adapter_config.json":
            continue
        is_wanted = path.suffix in COPIED or path.name in VOCABULARY_FILES
        if is_wanted and path.is_file() and path.stat().st_size <= LARGEST_FILE:
            shutil.copyfile(path, twin / path.name)
    small = shrunk(config)
    (twin / "config.json").write_text(json.dumps(small, indent=2))
    if tower_config(config):
        _shrink_literals(twin, dict(zip(_tower_links(config), _tower_links(small))))


def shrunk(config: dict[str, Any]) -> dict[str, Any]:
    """The config of a model that has the same code paths, and two narrow layers."""
    most = {**TWIN_SIZES, **family_of(config).twin}
    layers = next((config[name] for name in ALL_SIZES.layers if name in config), None)
    twin = {name: value for name, value in config.items() if name != "quantization_config"}
    for name, value in twin.items():
        if name in most and type(value) is int:
            twin[name] = min(value, most[name])
        elif "layer" in name and isinstance(value, list) and len(value) == layers:
            twin[name] = value[:1] + value[1:][-1:]
        elif name in ("text_config", "attn_config", "ffn_config") and isinstance(value, dict):
            twin[name] = shrunk(value)
        elif name in TOWER_CONFIGS and isinstance(value, dict):
            twin[name] = _shrunk_tower(value)
    # Where each head has its own keys, the model's code may know no other way.
    for keys, heads in product(ALL_SIZES.key_heads, ALL_SIZES.heads):
        if keys in config and heads in config and config[keys] == config[heads]:
            twin[keys] = twin[heads]
    for name in ("rope_scaling", "rope_parameters"):
        if isinstance(config.get(name), dict) and _head_size(config):
            twin[name] = _shrunk_rope(config[name], _head_size(twin), _head_size(config))
    return twin


def _shrunk_tower(tower: dict[str, Any]) -> dict[str, Any]:
    twin = dict(tower)
    for names, most in zip(TOWER_SIZES, ALL_SIZES):
        for name in names:
            if type(tower.get(name)) is int and most[0] in TWIN_SIZES:
                twin[name] = min(tower[name], TWIN_SIZES[most[0]])
    if type(tower.get("image_size")) is int and type(tower.get("patch_size")) is int:
        twin["image_size"] = PATCHES_A_SIDE * tower["patch_size"]
        if "num_positions" in tower:
            twin["num_positions"] = PATCHES_A_SIDE**2 + 1
    return twin


def _head_size(config: dict[str, Any]) -> int:
    """Or its rotated part, if the config gives that."""

    def first(names: tuple[str, ...]) -> int:
        return next((config[name] for name in names if type(config.get(name)) is int), 0)

    given = first(("qk_rope_head_dim", *ALL_SIZES.head_size))
    return given or first(ALL_SIZES.hidden) // (first(ALL_SIZES.heads) or 1)


def _shrunk_rope(rope: dict[str, Any], head_size: int, real_head_size: int) -> dict[str, Any]:
    """These lists count the frequencies of one head."""
    twin = dict(rope)
    for name in ("short_factor", "long_factor"):
        if name in rope:
            twin[name] = rope[name][: len(rope[name]) * head_size // real_head_size]
    if sections := rope.get("mrope_section"):
        later = [count * head_size // real_head_size for count in sections[1:]]
        twin["mrope_section"] = [sum(sections) * head_size // real_head_size - sum(later), *later]
    return twin


def _tower_links(config: dict[str, Any]) -> list[Any]:
    """The sizes at which the tower meets the language model."""
    tower = tower_of(config)
    widths = [part.get("hidden_size") for part in (config, config.get("qformer_config", {}))]
    return [tower and tower.tokens, *widths]


def _shrink_literals(twin: Path, sizes: dict[Any, Any]) -> None:
    """Vision models have those sizes in their code too: GLM-4V its 1600 tokens, and VisualGLM both widths."""
    literals = {str(real).encode(): str(small).encode() for real, small in sizes.items()}
    for path in (*twin.glob("modeling*.py"), *twin.glob("visual*.py")):
        path.write_bytes(
            re.sub(rb"(?<![\w.])\d{3,}(?![\w.])", lambda size: literals.get(size[0], size[0]), path.read_bytes())
        )
