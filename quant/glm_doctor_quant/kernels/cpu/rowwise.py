"""The steps of a block that take one token's row at a time: RMSNorm and SwiGLU. Each is one call, with fp32 inside."""

from __future__ import annotations

import struct

from torch import Tensor

from .jit import Kernel
from .vectors import F32, I32, STORAGE, LoopVariable, Value, constant, loop, size_of

GRAIN_TOKENS = 8


class Norm:
    """For rows that fill whole registers."""

    def __init__(self, lanes: int, dtype: str, weight_dtype: str) -> None:
        self.kernel = Kernel(normalize, lanes=lanes, dtype=dtype, weight_dtype=weight_dtype)

    def __call__(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        shape = x.shape
        y, epsilon_bits = x.new_empty(shape), int.from_bytes(struct.pack("<f", epsilon), "little")
        addresses = x.data_ptr(), weight.data_ptr(), y.data_ptr()
        self.kernel(shape.numel() // shape[-1], GRAIN_TOKENS, *addresses, shape[-1], epsilon_bits)
        return y


class Gate:
    """`silu(first half) * second half`, for halves that fill whole registers."""

    def __init__(self, lanes: int, dtype: str) -> None:
        self.kernel = Kernel(gate, lanes=lanes, dtype=dtype)

    def __call__(self, x: Tensor) -> Tensor:
        shape = x.shape
        y = x.new_empty((*shape[:-1], shape[-1] // 2))
        self.kernel(shape.numel() // shape[-1], GRAIN_TOKENS, x.data_ptr(), y.data_ptr(), shape[-1] // 2)
        return y


def normalize(
    token: Value,
    x: Value,
    weight: Value,
    y: Value,
    columns: Value,
    epsilon_bits: Value,
    *,
    lanes: int,
    dtype: str,
    weight_dtype: str,
) -> None:
    start, squares = token * columns, LoopVariable(constant(token, F32, [0] * lanes))
    with loop(0, columns, lanes) as column:
        values = read(x, start + column, dtype, lanes)
        squares.set(values.multiply_add(values, squares.get()))
    epsilon = epsilon_bits.convert("trunc", I32).view(F32)
    root = (squares.get().fold(Value.__add__) / columns.convert("sitofp", F32) + epsilon).call("llvm.sqrt.f32")
    factor = root.like(1.0) / root
    with loop(0, columns, lanes) as column:
        values = read(x, start + column, dtype, lanes) * factor * read(weight, column, weight_dtype, lanes)
        write(y, start + column, dtype, values)


def gate(token: Value, x: Value, y: Value, columns: Value, *, lanes: int, dtype: str) -> None:
    with loop(0, columns, lanes) as column:
        gates, values = (read(x, (token * 2 + half) * columns + column, dtype, lanes) for half in (0, 1))
        write(y, token * columns + column, dtype, gates / (exp(gates * -1.0) + 1.0) * values)


def read(address: Value, index: Value, dtype: str, count: int) -> Value:
    return (address + index * size_of(dtype)).load(STORAGE[dtype], count).widen()


def write(address: Value, index: Value, dtype: str, values: Value) -> None:
    (address + index * size_of(dtype)).store(values.narrow(dtype))


def exp(x: Value) -> Value:
    """Of a vector, to 2e-7 near 0. The result stays between 1e-38 and 1e38, and NaN stays NaN."""
    power = x.unless(x.compare("<", -87.0), -87.0).unless(x.compare(">", 87.0), 87.0) * 1.4426950408889634
    whole = power.rounded()
    rest, series = (power - whole.convert("sitofp", F32)) * 0.6931471805599453, x.like(1 / 720)
    for coefficient in 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0:
        series = series.multiply_add(rest, x.like(coefficient))
    return series * ((whole + 127) << 23).view(F32)
