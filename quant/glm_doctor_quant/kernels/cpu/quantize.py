"""Quantize a row while it is in the cache, with `plain_quantize`'s arithmetic step for step."""

from __future__ import annotations

import torch
from torch import Tensor

from .jit import Kernel
from .product import GRAIN_WEIGHTS
from .vectors import F32, I8, I16, I32, STORAGE, LoopVariable, Processor, Value, constant, cover, size_of

ROUNDER = 1.5 * 2**23  # adding this rounds half to even, and leaves the integer in the low bits


class Quantize:
    def __init__(self, cpu: Processor, bits: int, dtype: str, signed: bool) -> None:
        self.bits = bits
        self.kernel = Kernel(quantize, lanes=2 * cpu.lanes, bits=bits, dtype=dtype, signed=signed)

    def __call__(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        rows, columns = weight.shape
        packed, scales = weight.new_empty((rows, columns * self.bits // 8), dtype=torch.int8), weight.new_empty(rows)
        addresses = weight.data_ptr(), packed.data_ptr(), scales.data_ptr()
        self.kernel(rows, GRAIN_WEIGHTS // columns + 1, *addresses, columns, weight.stride(0))
        return packed, scales


def quantize(
    row: Value,
    weight: Value,
    packed: Value,
    scales: Value,
    columns: Value,
    stride: Value,
    *,
    lanes: int,
    bits: int,
    dtype: str,
    signed: bool,
) -> None:
    def address(column: Value) -> Value:
        return weight + (row * stride + column) * size_of(dtype)

    low, high, poison = (LoopVariable(constant(row, F32, [0] * lanes)) for _ in range(3))
    with cover(columns, lanes) as column:
        values = address(column).load(STORAGE[dtype], lanes).widen()
        low.set(values.at_most(low.get()))
        high.set(values.at_least(high.get()))
        poison.set(poison.get() + (values - values))  # 0, or NaN after a value that is not finite
    lowest, highest = low.get().fold(Value.at_most), high.get().fold(Value.at_least)
    is_negative = (lowest * -1).compare(">", highest)
    largest = highest.unless(is_negative, lowest if signed else lowest * -1) + poison.get().fold(Value.__add__)
    top = 2 ** (bits - 1) - 1
    scale = (largest / (-top - 1 if signed else top)).narrow(dtype)
    (scales + row * size_of(dtype)).store(scale)
    divisor = scale.widen().unless(scale.widen().compare("==", 0), 1)
    with cover(columns, lanes) as column:
        address(column + stride).prefetch(level=2)
        quotient = (address(column).load(STORAGE[dtype], lanes).widen() / divisor).narrow(dtype).widen()
        codes = quotient.at_least(-top - 1).at_most(top) + ROUNDER
        (packed + (row * columns + column) // (8 // bits)).store(as_bytes(codes, bits))


def as_bytes(rounded: Value, bits: int) -> Value:
    """Pack codes that `ROUNDER` has been added to."""
    codes = rounded.view(I32).convert("trunc", I8)
    if bits == 8:
        return codes
    pairs = codes.view(I16)
    return (pairs << 4 | (pairs >> 8) & 15).convert("trunc", I8)
