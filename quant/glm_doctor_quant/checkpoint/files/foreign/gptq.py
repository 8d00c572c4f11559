"""GPTQ, as AutoGPTQ, GPTQModel and optimum write it. Its matrices are stored as `[in, out]`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from ..tensors import FLOAT_DTYPES
from .layers import Layer, Stored, centred, is_size, scaled
from .numbers import by_columns, fields, fields_down

ONE_IN_EACH_FIELD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


def gptq_layers(stored: Stored) -> Iterator[tuple[str, Layer]]:
    for name in ("checkpoint_format", "format"):
        stored.require(name, "gptq", "gptq_v2")
    stored.require("bits", 2, 3, 4, 8)
    for name in ("is_marlin_format", "rotation", "adapter"):
        stored.require(name)
    modules = stored.modules_with("qweight")
    for module in modules:
        yield f"{module}.weight", _layer(stored, module)
    # AutoGPTQ once gave every layer a bias. Where the model has none, that is all zeros.
    biases = [f"{module}.bias" for module in modules]
    if all(name in stored.tensors for name in biases):
        for name in biases:
            if not stored.tensors[name].whole().any():
                del stored.tensors[name]


def _layer(stored: Stored, module: str) -> Layer:
    words = stored.take(f"{module}.qweight", ("int32",), (None, None))
    outputs = words.shape[1]
    scales = stored.take(f"{module}.scales", FLOAT_DTYPES, (None, outputs))
    # The shapes tell the bits, since GPTQModel's `dynamic` can give each layer its own.
    choices = (2, 3, 4, 8) if stored.settings.get("dynamic") else (stored.settings.get("bits") or 4,)
    widths = {(scales.rows, math.ceil(outputs * bits / 32)): bits for bits in choices}
    packed_zeros = stored.take(f"{module}.qzeros", ("int32",), *widths)
    bits = widths[packed_zeros.rows, packed_zeros.shape[1]]
    inputs = words.rows * 32 // bits
    groups = None
    if f"{module}.g_idx" in stored.tensors or (stored.settings.get("desc_act") and scales.rows > 1):
        groups = stored.take(f"{module}.g_idx", ("int32", "int64"), (inputs,))
    size = stored.settings.get("group_size", 128)
    if groups and stored.settings.get("dynamic"):
        size = math.ceil(inputs / scales.rows)
    size = min(size, inputs) if is_size(size) else inputs
    if math.ceil(inputs / size) != scales.rows:
        raise stored.misfit(f"{module}.scales", scales)

    # The first format stores each zero point less one. GPTQModel subtracts from whole words, with a borrow.
    forms = (str(stored.settings.get(name)).lower() for name in ("checkpoint_format", "format"))
    is_less_one = "gptq_v2" not in forms
    zero_words = stored_words = by_columns(packed_zeros)
    if is_less_one and bits != 3:
        zero_words = replace(stored_words, read=lambda rows: stored_words.read(rows) + ONE_IN_EACH_FIELD[bits])

    def zeros(rows: slice) -> Tensor:
        values = fields_down(zero_words, bits, rows)
        return centred((values + 1) % 8 if is_less_one and bits == 3 else values, bits)

    by_output = by_columns(words)

    def codes(rows: slice) -> Tensor:
        return centred(fields(by_output.read(rows), bits), bits)

    shape = (outputs, inputs)
    return scaled(
        stored, shape, (1, size), codes, by_columns(scales), bits, zeros=zeros, groups=groups, are_integers=True
    )
