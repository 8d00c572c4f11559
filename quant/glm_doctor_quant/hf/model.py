"""Quantize a loaded model so that what `save_pretrained` writes can be loaded again."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from .. import model as layers
from ..checkpoint.files.quantized_config import native_settings, reads_quantization_bit
from ..model import Model


def quantize_model(
    model: Model,
    bits: int = 4,
    *,
    group_size: int = 0,
    empty_init: bool = False,
    device: Any = None,
    skip: Collection[str] = (),
) -> Model:
    """Quantize the linear layers of the model's blocks in place, each on its own device, and return the model.

    Offloaded weights are read one layer at a time, and the model ends with nothing offloaded.
    `group_size` is how many weights share a scale, and 0 is a whole row.
    `empty_init` only builds the layers, for a checkpoint to be loaded into. `device` moves each finished layer.
    `skip` names layers that stay as they are.
    """
    layers.quantize_model(model, bits, group_size=group_size, empty_init=empty_init, device=device, skip=skip)
    config: Any = getattr(model, "config", None)
    packed = [name for name, module in model.named_modules() if getattr(module, "is_packed_linear", False)]
    if packed and hasattr(config, "to_dict") and not reads_quantization_bit(config.to_dict()):
        # Without this, transformers 5 would load the saved codes as float weights.
        floats = layers.float_linears(model)
        config.quantization_config = native_settings(bits, group_size, packed + floats, floats)
    return model
