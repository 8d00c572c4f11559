"""How a layer's weights are stored, and where a kernel finds their scales."""

from __future__ import annotations

from dataclasses import dataclass

from .vectors import STORAGE, Value, size_of

BLOCK = 32  # columns that always share a scale: the kernels take only groups that are multiples of this


@dataclass(frozen=True)
class Layout:
    bits: int
    scale_dtype: str
    group_size: int  # 0 for one scale a row

    def scale_address(self, scales: Value, row: Value, columns: Value, column: Value | int = 0) -> Value:
        index = row * (columns // self.group_size) + row.like(column) // self.group_size if self.group_size else row
        return scales + index * size_of(self.scale_dtype)

    def block_scales(self, scales: Value, row: Value, columns: Value, first: Value, count: int) -> Value:
        """In fp32, the scales of so many blocks from column `first`, which is a step from either end of the row."""

        def load(column: Value, length: int) -> Value:
            return self.scale_address(scales, row, columns, column).load(STORAGE[self.scale_dtype], length)

        span, size = count * BLOCK, self.group_size
        if size % span == 0:
            return load(first, 1).widen().pick([0] * count)
        if span % size == 0:
            return load(first, span // size).widen().pick(block * BLOCK // size for block in range(count))
        gathered = load(first, 1).pick([0] * count)
        for block in range(1, count):
            single = load(first + block * BLOCK, 1).pick([0] * count)
            gathered = gathered.pick([*range(block), *range(count + block, 2 * count)], single)
        return gathered.widen()
