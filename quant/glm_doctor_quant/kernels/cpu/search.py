"""Search a group's scale in registers, with `plain_search`'s arithmetic step for step."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ...search import HIGHEST_TARGET, TARGETS, TINY
from .jit import Kernel
from .quantize import ROUNDER, as_bytes
from .vectors import F32, STORAGE, Processor, Value, cover, size_of

GRAIN_WEIGHTS = 1 << 14
GROUPS = 8  # at a time: one alone would wait for its own divisions

Combine = Callable[[Value, Value], Value]


class Search:
    def __init__(self, cpu: Processor, dtype: str, group_size: int) -> None:
        self.group_size = group_size
        # The targets are settings, so that the compiled code's name changes with them.
        self.kernel = Kernel(
            search, lanes=cpu.lanes, dtype=dtype, size=group_size, targets=TARGETS, highest=HIGHEST_TARGET
        )

    def __call__(self, weight: Tensor, usage: Tensor) -> tuple[Tensor, Tensor]:
        rows, columns = weight.shape
        packed = weight.new_empty((rows, columns // 2), dtype=torch.int8)
        scales = weight.new_empty((rows, columns // self.group_size), dtype=torch.float32)
        addresses = (tensor.data_ptr() for tensor in (weight, usage, packed, scales))
        self.kernel(rows, GRAIN_WEIGHTS // columns + 1, *addresses, columns, weight.stride(0))
        return packed, scales


def search(
    row: Value,
    weight: Value,
    usages: Value,
    packed: Value,
    scales: Value,
    columns: Value,
    stride: Value,
    *,
    lanes: int,
    dtype: str,
    size: int,
    targets: tuple[float, ...],
    highest: float,
) -> None:
    with cover(columns, GROUPS * size) as column:
        starts = [column + index * size for index in range(GROUPS)]
        start_of_row = weight + row * stride * size_of(dtype)
        groups = [(start_of_row + start * size_of(dtype)).load(STORAGE[dtype], size).widen() for start in starts]
        usage = [(usages + start * 4).load(F32, size) for start in starts]
        used = [values * costs for values, costs in zip(groups, usage)]
        # What a group has one of lies in a vector with a lane for each group.
        low, high = _reduced(groups, lanes, Value.at_most), _reduced(groups, lanes, Value.at_least)
        largest = high.unless((low * -1).compare(">", high), low)
        largest = largest.unless(largest.at_least(largest * -1).compare("<", TINY), 1)
        unit = largest.like(1) / largest
        tries = [_try(target, unit * target, groups, usage, used, lanes) for target in targets]
        best, least = tries[0]
        for scale, error in tries[1:]:
            is_less = error.compare("<", least)
            best, least = best.unless(is_less, scale), least.unless(is_less, error)
        inverse = (largest / best.unless(best.compare("==", 0), 1)).at_most(highest) * unit
        (scales + (row * columns + column) // size * 4).store(best)
        for index, values in enumerate(groups):
            codes = (values * inverse.lane(index)).at_least(-8).at_most(7) + ROUNDER
            (packed + (row * columns + starts[index]) // 2).store(as_bytes(codes, 4))


def _try(
    target: float, inverse: Value, groups: list[Value], usage: list[Value], used: list[Value], lanes: int
) -> tuple[Value, Value]:
    """The scales, and their errors."""
    overlaps, squares = [], []
    for index, values in enumerate(groups):
        quotients = values * inverse.lane(index)
        # No quotient is larger than the target, so most tries can do without a limit or both.
        if target < -8.45:
            quotients = quotients.at_least(-8)
        if target < -7.45:
            quotients = quotients.at_most(7)
        codes = quotients.call(f"llvm.rint.v{quotients.count}f32")
        overlaps.append(_halved(codes * used[index], lanes, Value.__add__))
        squares.append(_halved(codes * codes * usage[index], lanes, Value.__add__))
    overlap, square = _reduced(overlaps, lanes, Value.__add__), _reduced(squares, lanes, Value.__add__)
    scale = (overlap / square.at_least(TINY)).narrow("bfloat16").widen().narrow("float16").widen() + 0.0
    return scale, scale * (scale * square - (overlap + overlap))


def _halved(vector: Value, lanes: int, combine: Combine) -> Value:
    while vector.count > lanes:
        half = vector.count // 2
        vector = combine(vector.pick(range(half)), vector.pick(range(half, 2 * half)))
    return vector


def _reduced(vectors: list[Value], lanes: int, combine: Combine) -> Value:
    """A lane for each vector. As their lanes are combined by halves, two vectors move into one."""
    vectors = [_halved(vector, lanes, combine) for vector in vectors]
    width = lanes  # of what is left of each
    while width > 1:
        pairs = [(vectors[0], None)] if len(vectors) == 1 else list(zip(vectors[::2], vectors[1::2]))
        count = vectors[0].count * min(len(vectors), 2)
        first = [lane for lane in range(count) if lane % width < width // 2]
        width //= 2
        second = [lane + width for lane in first]
        vectors = [combine(one.pick(first, other), one.pick(second, other)) for one, other in pairs]
    while len(vectors) > 1:  # registers of fewer lanes than there are vectors
        vectors = [one.pick(range(2 * one.count), other) for one, other in zip(vectors[::2], vectors[1::2])]
    return vectors[0]
