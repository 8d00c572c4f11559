"""The backward pass in fp32, a strip of columns at a time. The gradient is never rounded.

Unpacking for torch's matmul would send each weight through memory as a float. Here they stay in the first cache.
"""

from __future__ import annotations

from dataclasses import dataclass

from .layout import BLOCK, Layout
from .product import Product, Tiling
from .unpack import decode
from .vectors import (
    F32,
    I8,
    STORAGE,
    LoopVariable,
    Processor,
    Value,
    constant,
    loop,
    size_of,
    stack_memory,
    zeroed_memory,
)

STRIP_COLUMNS = 128
STEP_ROWS = 32
BATCH_TILES = 11


@dataclass(frozen=True)
class BackwardTiling(Tiling):
    @property
    def batch_tokens(self) -> int:
        return BATCH_TILES * self.tokens

    @property
    def panel_outputs(self) -> int:
        return STRIP_COLUMNS

    @property
    def step_inputs(self) -> int:
        return STEP_ROWS

    @property
    def step_activation_bytes(self) -> int:
        return self.tokens * STEP_ROWS * 4


def backward_product(cpu: Processor, layout: Layout, dtype: str) -> Product:
    return Product(BackwardTiling(cpu, layout, dtype, 6), arrange, multiply, backward=True)


def arrange(tile: Value, grad: Value, arranged: Value, tokens: Value, rows: Value, *, tiling: BackwardTiling) -> None:
    """Lay a tile of tokens out as [row, token] in fp32. Zeros fill the last step, and the last token a short tile."""
    length = tiling.steps(rows) * STEP_ROWS
    with loop(0, length) as row:
        for slot in range(tiling.tokens):
            token = (tile * tiling.tokens + slot).at_most(tokens - 1)
            source = grad + (token * rows + row.at_most(rows - 1)) * size_of(tiling.dtype)
            value = source.load(STORAGE[tiling.dtype]).widen().unless(row.compare(">=", rows), 0)
            (arranged + ((tile * length + row) * tiling.tokens + slot) * 4).store(value)


def multiply(
    item: Value,
    arranged: Value,
    packed: Value,
    scales: Value,
    y: Value,
    tokens: Value,
    columns: Value,
    rows: Value,
    *,
    tiling: BackwardTiling,
) -> None:
    """A batch of tokens by a strip of columns. The last strip overlaps the one before."""
    strips, steps, line = (columns + (STRIP_COLUMNS - 1)) // STRIP_COLUMNS, tiling.steps(rows), STRIP_COLUMNS * 4
    first_token = item // strips * tiling.batch_tokens
    first_column = (item % strips * STRIP_COLUMNS).at_most(columns - STRIP_COLUMNS)
    count = (tokens - first_token).at_most(tiling.batch_tokens)
    weights, sums = stack_memory(item, STEP_ROWS * line), zeroed_memory(item, tiling.batch_tokens * line)
    with loop(0, steps) as step:
        with loop(0, item.like(STEP_ROWS)) as index:
            row = (step * STEP_ROWS + index).at_most(rows - 1)
            for place, values in enumerate(_strip(packed, scales, row, columns, first_column, tiling)):
                (weights + index * line + place * tiling.register_bytes).store(values)
        with loop(0, count, tiling.tokens) as token, loop(0, item.like(line), 2 * tiling.register_bytes) as offset:
            grads = arranged + ((first_token + token) // tiling.tokens * steps + step) * tiling.step_activation_bytes
            _add_step(weights + offset, grads, sums + token * line + offset, tiling)
    with loop(0, count) as token, loop(0, item.like(STRIP_COLUMNS), BLOCK) as column:
        results = (sums + token * line + column * 4).load(F32, BLOCK).narrow(tiling.dtype)
        (y + ((first_token + token) * columns + first_column + column) * size_of(tiling.dtype)).store(results)


def _strip(packed: Value, scales: Value, row: Value, columns: Value, first: Value, tiling: Tiling) -> list[Value]:
    """A row's weights in the strip, a register at a time."""
    layout, lanes = tiling.layout, tiling.cpu.lanes
    width, size = columns * layout.bits >> 3, lanes * layout.bits // 8
    source = packed + row * width + (first * layout.bits >> 3)
    for offset in range(0, STRIP_COLUMNS * layout.bits // 8 + 1, 64):
        (source + width * STEP_ROWS + offset).prefetch(level=2)
    layout.scale_address(scales, row + STEP_ROWS, columns, first).prefetch(level=2)
    factors = layout.block_scales(scales, row, columns, first, STRIP_COLUMNS // BLOCK)
    codes = [(source + place * size).load(I8, size) for place in range(STRIP_COLUMNS // lanes)]
    return [
        decode(part, factors.lane(place * lanes // BLOCK), tiling.cpu, layout.bits, "float32")
        for place, part in enumerate(codes)
    ]


def _add_step(weights: Value, grads: Value, sums: Value, tiling: Tiling) -> None:
    """For a tile of tokens, and two registers of columns."""
    lanes, line, offsets = tiling.cpu.lanes, STRIP_COLUMNS * 4, (0, tiling.register_bytes)
    places = [(slot, offset) for slot in range(tiling.tokens) for offset in offsets]
    totals = [LoopVariable(constant(sums, F32, [0] * lanes)) for _ in places]
    with loop(0, sums.like(STEP_ROWS)) as row:
        for total, (slot, offset) in zip(totals, places):
            grad = (grads + (row * tiling.tokens + slot) * 4).load(F32)
            total.set((weights + row * line + offset).load(F32, lanes).multiply_add(grad, total.get()))
    for total, (slot, offset) in zip(totals, places):
        target = sums + slot * line + offset
        target.store(target.load(F32, lanes) + total.get())
