"""The arithmetic of merging: a base weight and an adapter's tensors give a new weight."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from ..files.weight import Weight, small

Factors = Callable[[], tuple[Tensor, Tensor]]  # `left @ right` is the change, laid out as the weight is


def plus_product(base: Weight, factors: Factors, scale: float) -> Weight:
    def read(rows: slice) -> Tensor:
        left, right = factors()
        values = base.read(rows).float()
        if left.dim() == 3:  # a stack of experts
            return values.baddbmm_(left[rows], right[rows], alpha=scale)
        values.view(len(values), -1).addmm_(left[rows].contiguous(), right.contiguous(), alpha=scale)
        return values

    return Weight(base.dtype, base.shape, read)


def with_magnitudes(merged: Weight, magnitudes: Weight, by_column: bool) -> Weight:
    """DoRA: each output's weights get the length that was learnt for it."""

    @cache
    def column_factors() -> Tensor:
        squares = torch.zeros(merged.shape[1])
        for rows in merged.tiles():
            squares += merged.read(rows).square_().sum(dim=0)
        return _ratio(small(magnitudes).flatten(), squares.sqrt_())

    def read(rows: slice) -> Tensor:
        values = merged.read(rows)
        if by_column:
            return values.mul_(column_factors())
        flat = values.view(len(values), -1)
        flat.mul_(_ratio(small(magnitudes).flatten()[rows], flat.norm(dim=1))[:, None])
        return values

    return Weight(merged.dtype, merged.shape, read)


def _ratio(wanted: Tensor, lengths: Tensor) -> Tensor:
    return wanted / lengths.masked_fill(lengths == 0, math.inf)


def plus_vector(base: Weight, vector: Weight, scale: float) -> Weight:
    return Weight(base.dtype, base.shape, lambda rows: base.read(rows).float().add_(small(vector)[rows], alpha=scale))


def with_rows(base: Weight, indices: list[int], new_rows: Weight) -> Weight:
    def read(rows: slice) -> Tensor:
        values = base.read(rows).float()
        places = torch.tensor(indices)
        inside = (places >= rows.start) & (places < rows.stop)
        values[places[inside] - rows.start] = small(new_rows)[inside]
        return values

    return Weight(base.dtype, base.shape, read)


def spread_over_parts(up: Weight, enabled: list[bool]) -> Weight:
    """peft 0.2 adapted some parts of a fused layer, each with its own rank. This is the plain `lora_B` for that."""
    part_rows, rank, count = up.rows // sum(enabled), up.shape[1], sum(enabled)

    def read(rows: slice) -> Tensor:
        values = torch.zeros(len(enabled), part_rows, count * rank)
        blocks = torch.block_diag(*small(up).view(count, part_rows, rank))
        values[torch.tensor(enabled)] = blocks.view(count, part_rows, -1)
        return values.flatten(0, 1)[rows]

    return Weight("float32", (part_rows * len(enabled), count * rank), read)
