"""How config.json says that a checkpoint is quantized.

ChatGLM's and Baichuan's own code reads `quantization_bit`. Other models get a `quantization_config`, which makes
transformers call our quantizer.
"""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import Any

from ...common.families import families_by_code
from ...common.text import DoctorError
from .tensors import LAYER

METHOD = "glm_doctor"
FORMAT = 3  # format 2 added the lock of stored_config.py, and format 3 the groups
OWN_CODE_FORMAT = 2  # format 1 is ChatGLM's, and does not say so. Format 2 has groups
KEYS = ("quantization_bit", "quantization_group_size", "quantization_format", "quantization_config", "float_layers")


def reads_quantization_bit(config: dict[str, Any]) -> bool:
    return any(family.reads_quantization_bit for family in families_by_code(config))


def is_ours(config: dict[str, Any]) -> bool:
    settings = config.get("quantization_config")
    return isinstance(settings, dict) and settings.get("quant_method") == METHOD


def layer_pattern(name: str) -> str:
    return LAYER.sub("*", name)


def quantized_bits(config: dict[str, Any], folder: Path) -> int:
    require_known_format(config.get("quantization_format", 1), OWN_CODE_FORMAT)
    bits = config.get("quantization_bit") or 0
    if is_ours(config):
        settings = config["quantization_config"]
        require_known_format(settings.get("format"))
        bits = settings.get("bits")
    if bits not in (0, 4, 8):
        raise DoctorError(
            f"{folder}: config.json gives {bits!r} bits, not 4 or 8",
            f"{folder}：config.json 中的位数是 {bits!r}，应为 4 或 8",
        )
    return int(bits)


def require_known_format(version: object, latest: int = FORMAT) -> None:
    if version not in range(1, latest + 1):
        raise DoctorError(
            f"this model was quantized by a later glm-doctor (format {version}); upgrade glm-doctor",
            f"该模型由更新版本的 glm-doctor 量化（格式 {version}），请升级 glm-doctor",
        )


def without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in KEYS}


def with_quantization(
    config: dict[str, Any], bits: int, group_size: int, layers: Collection[str], float_layers: Collection[str]
) -> dict[str, Any]:
    """`layers` are all the linear layers of the blocks, and `float_layers` those of them that are not quantized."""
    config = without_quantization(config)
    if not bits:
        return config
    if not reads_quantization_bit(config):
        return config | {"quantization_config": native_settings(bits, group_size, layers, float_layers)}
    config["quantization_bit"] = bits
    if group_size:
        config |= {"quantization_group_size": group_size, "quantization_format": OWN_CODE_FORMAT}
    if float_layers:
        config["float_layers"] = list(float_layers)
    return config


def native_settings(
    bits: int, group_size: int, layers: Collection[str], float_layers: Collection[str]
) -> dict[str, Any]:
    patterns = sorted(set(map(layer_pattern, layers)))
    settings = {"quant_method": METHOD, "format": FORMAT, "bits": bits, "group_size": group_size, "layers": patterns}
    if float_layers:
        settings["float_layers"] = list(float_layers)
    return settings
