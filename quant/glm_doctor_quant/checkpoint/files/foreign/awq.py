"""AWQ, as AutoAWQ and GPTQModel write it."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ..tensors import FLOAT_DTYPES
from ..weight import Weight
from .layers import Layer, Rows, Stored, centred, is_size, scaled
from .numbers import by_columns, fields, fields_down

GEMM_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
LAYOUT_SETTINGS = ("version", "format", "checkpoint_format")


def awq_layers(stored: Stored) -> Iterator[tuple[str, Layer]]:
    for name in LAYOUT_SETTINGS:
        stored.require(name, "gemm", "gemv")
    for name in ("bits", "w_bit"):
        stored.require(name, 4)
    for name in ("rotation", "adapter"):
        stored.require(name)
    if stored.settings.get("backend") == "llm-awq":
        stored.require("backend")
    is_gemv = any(str(stored.settings.get(name)).lower() == "gemv" for name in LAYOUT_SETTINGS)
    for module in stored.modules_with("qweight"):
        yield f"{module}.weight", _gemv(stored, module) if is_gemv else _gemm(stored, module)


def _group_size(stored: Stored, inputs: int) -> int:
    size = stored.settings.get("group_size", stored.settings.get("q_group_size", 128))
    return size if is_size(size) else inputs


def _gemm(stored: Stored, module: str) -> Layer:
    """Stored as `[in, out]`, with eight outputs in a word."""
    words = stored.take(f"{module}.qweight", ("int32",), (None, None))
    inputs, outputs = words.rows, words.shape[1] * 8
    size = _group_size(stored, inputs)
    groups = math.ceil(inputs / size)
    scales = by_columns(stored.take(f"{module}.scales", FLOAT_DTYPES, (groups, outputs)))
    zeros = stored.take(f"{module}.qzeros", ("int32",), (groups, outputs // 8))

    def unpacked(matrix: Weight) -> Rows:
        by_output = by_columns(matrix)
        return lambda rows: centred(fields_down(by_output, 4, rows, GEMM_ORDER), 4)

    return scaled(
        stored, (outputs, inputs), (1, size), unpacked(words), scales, 4, zeros=unpacked(zeros), are_integers=True
    )


def _gemv(stored: Stored, module: str) -> Layer:
    """Stored as `[out, in]`, with padding after each row's scales and zero points."""
    words = stored.take(f"{module}.qweight", ("int32",), (None, None))
    outputs, inputs = words.rows, words.shape[1] * 8
    size = _group_size(stored, inputs)
    groups = math.ceil(inputs / size)
    multiple = max(1, 128 // size)
    width = math.ceil(groups / 8 / multiple) * multiple
    padded = stored.take(f"{module}.scales", FLOAT_DTYPES, (outputs, width * 8))
    zeros = stored.take(f"{module}.qzeros", ("int32",), (outputs, width))
    scales = Weight(padded.dtype, (outputs, groups), lambda rows: padded.read(rows)[:, :groups])

    def unpacked(matrix: Weight, count: int) -> Rows:
        return lambda rows: centred(fields(matrix.read(rows), 4)[:, :count], 4)

    codes = unpacked(words, inputs)
    return scaled(
        stored, (outputs, inputs), (1, size), codes, scales, 4, zeros=unpacked(zeros, groups), are_integers=True
    )
