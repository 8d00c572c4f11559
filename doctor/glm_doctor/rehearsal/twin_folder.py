"""Lay out a model's own code, tokenizer and config, with the config shrunk. The child draws the weights."""

from __future__ import annotations

import json
import shutil
from itertools import product
from pathlib import Path
from typing import Any

from glm_doctor_quant.checkpoint.reading import read_settings
from glm_doctor_quant.common.families import ALL_SIZES, TWIN_SIZES, VOCABULARY_FILES, family_of
from glm_doctor_quant.common.text import DoctorError

COPIED = (".py", ".json", ".model", ".txt", ".tiktoken", ".jinja", ".c")
LARGEST_FILE = 64 << 20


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
    if "vision_config" in config or (config.get("is_encoder_decoder") and "auto_map" not in config):
        raise DoctorError(f"{model} is not a text-only causal language model", f"{model} 不是纯文本的因果语言模型")
    twin.mkdir()
    for path in model.iterdir():
        if path.name.endswith(".index.json") or path.name == "adapter_config.json":
            continue
        is_wanted = path.suffix in COPIED or path.name in VOCABULARY_FILES
        if is_wanted and path.is_file() and path.stat().st_size <= LARGEST_FILE:
            shutil.copyfile(path, twin / path.name)
    (twin / "config.json").write_text(json.dumps(shrunk(config), indent=2))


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
    # Where each head has its own keys, the model's code may know no other way.
    for keys, heads in product(ALL_SIZES.key_heads, ALL_SIZES.heads):
        if keys in config and heads in config and config[keys] == config[heads]:
            twin[keys] = twin[heads]
    return twin
