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
FORMAT = 2  # format 2 added the lock of stored_config.py
KEYS = ("quantization_bit", "quantization_config", "float_layers")


def reads_quantization_bit(config: dict[str, Any]) -> bool:
    return any(family.reads_quantization_bit for family in families_by_code(config))


def is_ours(config: dict[str, Any]) -> bool:
    settings = config.get("quantization_config")
    return isinstance(settings, dict) and settings.get("quant_method") == METHOD


def layer_pattern(name: str) -> str:
    return LAYER.sub("*", name)


def quantized_bits(config: dict[str, Any], folder: Path) -> int:
    bits = config.get("quantization_bit") or 0
    settings = config.get("quantization_config")
    if settings:
        method = settings.get("quant_method", "bitsandbytes") if isinstance(settings, dict) else settings
        if method != METHOD:
            raise DoctorError(
                f"{folder} is quantized by {method}, which is not ChatGLM's format; use the float model",
                f"{folder} 由 {method} 量化，不是 ChatGLM 的格式；请使用浮点模型",
            )
        require_known_format(settings.get("format"))
        bits = settings.get("bits")
    if bits not in (0, 4, 8):
        raise DoctorError(
            f"{folder}: config.json gives {bits!r} bits, not 4 or 8",
            f"{folder}：config.json 中的位数是 {bits!r}，应为 4 或 8",
        )
    return int(bits)


def require_known_format(version: object) -> None:
    if version not in range(1, FORMAT + 1):
        raise DoctorError(
            f"this model was quantized by a later glm-doctor (format {version}); upgrade glm-doctor",
            f"该模型由更新版本的 glm-doctor 量化（格式 {version}），请升级 glm-doctor",
        )


def with_quantization(
    config: dict[str, Any], bits: int, layers: Collection[str], float_layers: Collection[str]
) -> dict[str, Any]:
    """`layers` are all the linear layers of the blocks, and `float_layers` those of them that are not quantized."""
    config = {key: value for key, value in config.items() if key not in KEYS}
    mixed = {"float_layers": list(float_layers)} if float_layers else {}
    if not bits:
        return config
    if reads_quantization_bit(config):
        return config | {"quantization_bit": bits} | mixed
    patterns = sorted(set(map(layer_pattern, layers)))
    settings = {"quant_method": METHOD, "format": FORMAT, "bits": bits, "layers": patterns}
    return config | {"quantization_config": settings | mixed}
