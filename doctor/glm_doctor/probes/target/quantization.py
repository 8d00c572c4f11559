"""Tell how another tool quantized a model."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from glm_doctor_quant.checkpoint.reading import is_ours, read_settings, setting

from ...facts.weights import Quantization


def probe_quantization(directory: Path, config: dict[str, Any]) -> Quantization | None:
    """None for a float model, and for ChatGLM's format, which is also ours."""
    if is_ours(config):
        return None
    if isinstance(settings := config.get("quantization"), dict) and "group_size" in settings:
        return Quantization("mlx", _bits(settings))
    if settings := setting(config, "quantization_config", dict, directory / "config.json"):
        is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
        method = "bitsandbytes" if is_bitsandbytes else str(settings.get("quant_method") or "?").lower()
        return Quantization(method, _bits(settings))
    # These tools once wrote a file of their own, and left config.json as it was.
    if isinstance(settings := read_settings(directory / "hf_quant_config.json").get("quantization"), dict):
        return Quantization("modelopt", _bits(settings))
    if settings := read_settings(directory / "quantize_config.json"):
        return Quantization("gptq", _bits(settings))
    return None


def _bits(settings: Mapping[str, Any]) -> int:
    """0 if the settings do not say."""
    stated = [settings.get("bits"), settings.get("w_bit")]
    with suppress(AttributeError, KeyError, TypeError):  # only compressed-tensors and ModelOpt have these
        stated += [group["weights"]["num_bits"] for group in settings["config_groups"].values()]
    if bits := [value for value in stated if type(value) is int and 0 < value <= 8]:
        return min(bits)
    words = f"{settings.get('quant_method')} {settings.get('quant_algo')}".lower()
    if settings.get("load_in_4bit") or "fp4" in words:
        return 4
    if settings.get("load_in_8bit") or "fp8" in words:
        return 8
    return 0
