"""Move a weight's rows about. A quantized row keeps its codes and scales."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..files.weight import Weight, in_floats

Pair = tuple[Tensor, Tensor]


def _taken(weight: Weight, shape: tuple[int, ...], find: Callable[[slice], tuple[slice, object]]) -> Weight:
    """For some rows of the result, `find` gives the rows to read, and an index into those."""

    def read(rows: slice) -> Tensor:
        span, index = find(rows)
        return weight.read(span)[index]  # type: ignore[index]

    def read_packed(rows: slice) -> Pair:
        assert weight.read_packed
        span, index = find(rows)
        codes, scales = weight.read_packed(span)
        return codes[index], scales[index]  # type: ignore[index]

    return replace(weight, shape=shape, read=read, read_packed=read_packed if weight.bits else None)


def picked(weight: Weight, order: Tensor) -> Weight:
    """The rows with these numbers, which should lie near their neighbours."""

    def find(rows: slice) -> tuple[slice, Tensor]:
        first, last = int(order[rows].min()), int(order[rows].max())
        return slice(first, last + 1), order[rows] - first

    return _taken(weight, (len(order), *weight.shape[1:]), find)


def in_pairs(weight: Weight, head_size: int) -> Weight:
    """In each head, rows `i` and `i + head_size / 2` become neighbours."""
    return picked(weight, torch.arange(weight.rows).view(-1, 2, head_size // 2).mT.flatten())


def matrix_of(stack: Weight, number: int) -> Weight:
    """Each read takes the whole matrix from the disk."""
    return _taken(stack, stack.shape[1:], lambda rows: (slice(number, number + 1), (0, rows)))


def stacked(matrices: Sequence[Weight]) -> Weight:
    """Matrices of one shape as one weight, each of whose rows is a matrix."""
    first = matrices[0]
    everything = slice(0, first.rows)

    def read(rows: slice) -> Tensor:
        return torch.stack([matrix.read(everything).float() for matrix in matrices[rows]])

    def read_packed(rows: slice) -> Pair:
        codes, scales = zip(*(matrix.read_packed(everything) for matrix in matrices[rows] if matrix.read_packed))
        return torch.stack(codes), torch.stack(scales)

    stack = replace(first, shape=(len(matrices), *first.shape), read=read, read_packed=read_packed)
    if len({(matrix.bits, matrix.group_size, matrix.dtype) for matrix in matrices}) > 1:
        return exactly_in_floats(stack)
    return stack if first.bits else in_floats(stack)


def exactly_in_floats(weight: Weight) -> Weight:
    """A code times a scale has more digits than fp16."""
    return replace(in_floats(weight), dtype="float32")
