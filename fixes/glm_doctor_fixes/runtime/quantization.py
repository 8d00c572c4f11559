"""A model's `quantize()`, on layers that need no cpm_kernels, no compiler and no GPU."""

from __future__ import annotations

import inspect
import logging
from pathlib import Path
from typing import Any

import torch

from glm_doctor_quant.linear import QuantizedEmbedding, QuantizedLinear
from glm_doctor_quant.model import float_linears, quantize_model

from .patching import after_init
from .saving import after_saving

logger = logging.getLogger("glm_doctor")


def quantize(
    model: Any, weight_bit_width: int, empty_init: bool = False, device: Any = None, **kernel_options: Any
) -> Any:
    """What the model's own quantization.py offered under this name."""
    return quantize_model(model, weight_bit_width, empty_init=empty_init, device=device)


def load_cpu_kernel(**kernel_options: Any) -> None:
    """ChatGLM-6B's instructions call this to compile a kernel. These layers need none."""


def use_own_layers(model_class: Any, int4_group_size: int = 0) -> None:
    """Replace or add the method `quantize`, and build the layers of a checkpoint that it wrote.

    `int4_group_size` is for Baichuan2. Its own method gave NF4, and one scale a row is much coarser than that.
    """
    original = getattr(model_class, "quantize", None)
    # The order of the arguments differs between models, and each one's constructor passes some by position.
    names = list(inspect.signature(original).parameters)[2:] if original else ["empty_init", "device"]

    def method(self: Any, bits: int, *args: Any, **kwargs: Any) -> Any:
        return _quantize(self, bits, int4_group_size if bits == 4 else 0, **dict(zip(names, args)), **kwargs)

    def build_layers(model: Any) -> None:
        if not getattr(model, "quantized", False):
            _quantize(model, getattr(model.config, "quantization_bit", 0), 0, empty_init=True)

    model_class.quantize = method
    after_init(model_class, build_layers)
    after_saving(model_class, "config.json", _record_float_layers)


def _quantize(
    model: Any,
    bits: int,
    group_size: int,
    empty_init: bool = False,
    device: Any = None,
    quantize_embeddings: bool = False,
    **_: Any,
) -> Any:
    if not bits:
        return model
    if getattr(model, "quantized", False):
        # As the models' own method does. Any float layers hold a merged adapter, which quantizing would round away.
        logger.warning(
            "The model is already quantized to %s bits, and is left as it is.", model.config.quantization_bit
        )
        return model
    skip = getattr(model.config, "float_layers", ()) if empty_init else ()
    if empty_init and getattr(model.config, "quantization_bit", None):  # the layers are for a checkpoint
        group_size = getattr(model.config, "quantization_group_size", 0)
    quantize_model(model, bits, group_size=group_size, empty_init=empty_init, device=device, skip=skip)
    if quantize_embeddings and isinstance(model.get_input_embeddings(), torch.nn.Embedding):
        embedding = QuantizedEmbedding(model.get_input_embeddings(), bits, empty_init=empty_init)
        model.set_input_embeddings(embedding)
        model.lm_head = QuantizedLinear.from_linear(model.lm_head, bits, empty_init=empty_init)
        model.lm_head.weight = embedding.weight
        model.config.quantization_embeddings = True
    model.quantized = True
    return model


def _record_float_layers(model: Any, folder: Path, config: dict[str, Any]) -> None:
    """Merging an adapter leaves its layers in floats, and the next load must build them so."""
    config.pop("float_layers", None)
    if config.get("quantization_bit") and (names := float_linears(model)):
        config["float_layers"] = names
