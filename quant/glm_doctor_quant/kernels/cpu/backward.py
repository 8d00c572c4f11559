"""The backward pass, a strip of columns at a time. The gradient is never rounded, and the sums are fp32.

Unpacking for torch's matmul would send each weight through memory as a float. Here they stay in the first cache.
A word of four bytes holds a number in fp32, or two rows' numbers in bf16 where the CPU can multiply such pairs.
"""

from __future__ import annotations

from dataclasses import dataclass

from .dot import add_products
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
STEP_WORDS = 32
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
    def tile_bytes(self) -> int:
        return self.cpu.registers // 8 * self.register_bytes

    @property
    def word_rows(self) -> int:
        return 2 if self.cpu.has_bf16_dot and self.dtype == "bfloat16" else 1

    @property
    def step_inputs(self) -> int:
        return STEP_WORDS * self.word_rows

    @property
    def step_activation_bytes(self) -> int:
        return self.tokens * STEP_WORDS * 4


def backward_product(cpu: Processor, layout: Layout, dtype: str) -> Product:
    return Product(BackwardTiling(cpu, layout, dtype, 6), arrange, multiply, backward=True)


def arrange(tile: Value, grad: Value, arranged: Value, tokens: Value, rows: Value, *, tiling: BackwardTiling) -> None:
    """Lay a tile of tokens out as [word, token]. Zeros fill the last step, and the last token a short tile."""
    length, word_rows = tiling.steps(rows) * tiling.step_inputs, tiling.word_rows
    with loop(0, length) as row:
        for slot in range(tiling.tokens):
            token = (tile * tiling.tokens + slot).at_most(tokens - 1)
            source = grad + (token * rows + row.at_most(rows - 1)) * size_of(tiling.dtype)
            value = source.load(STORAGE[tiling.dtype])
            value = value if word_rows == 2 else value.widen()
            word = arranged + ((tile * length + row) // word_rows * tiling.tokens + slot) * 4
            (word + row % word_rows * 2).store(value.unless(row.compare(">=", rows), 0))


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
    weights, sums = stack_memory(item, STEP_WORDS * line), zeroed_memory(item, tiling.batch_tokens * line)
    with loop(0, steps) as step:
        with loop(0, item.like(STEP_WORDS)) as index:
            row = (step * STEP_WORDS + index) * tiling.word_rows
            each = [(row + place).at_most(rows - 1) for place in range(tiling.word_rows)]
            strips_of_rows = [_strip(packed, scales, one, columns, first_column, tiling) for one in each]
            for place, values in enumerate(_in_words(*strips_of_rows)):
                (weights + index * line + place * tiling.register_bytes).store(values)
        with loop(0, count, tiling.tokens) as token, loop(0, item.like(line), tiling.tile_bytes) as offset:
            grads = arranged + ((first_token + token) // tiling.tokens * steps + step) * tiling.step_activation_bytes
            _add_step(weights + offset, grads, sums + token * line + offset, tiling)
    with loop(0, count) as token, loop(0, item.like(STRIP_COLUMNS), BLOCK) as column:
        results = (sums + token * line + column * 4).load(F32, BLOCK).narrow(tiling.dtype)
        (y + ((first_token + token) * columns + first_column + column) * size_of(tiling.dtype)).store(results)


def _strip(
    packed: Value, scales: Value, row: Value, columns: Value, first: Value, tiling: BackwardTiling
) -> list[Value]:
    """A row's weights in the strip, a register at a time."""
    layout, lanes = tiling.layout, tiling.cpu.lanes * tiling.word_rows
    dtype = "bfloat16" if tiling.word_rows == 2 else "float32"
    width, size = columns * layout.bits >> 3, lanes * layout.bits // 8
    source = packed + row * width + (first * layout.bits >> 3)
    for offset in range(0, STRIP_COLUMNS * layout.bits // 8 + 1, 64):
        (source + width * tiling.step_inputs + offset).prefetch(level=2)
    layout.scale_address(scales, row + tiling.step_inputs, columns, first).prefetch(level=2)
    factors = layout.block_scales(scales, row, columns, first, STRIP_COLUMNS // BLOCK)
    codes = [(source + place * size).load(I8, size) for place in range(STRIP_COLUMNS // lanes)]
    return [
        decode(part, factors.lane(place * lanes // BLOCK), tiling.cpu, layout.bits, dtype)
        for place, part in enumerate(codes)
    ]


def _in_words(first: list[Value], second: list[Value] | None = None) -> list[Value]:
    if second is None:
        return first
    lanes = first[0].count
    in_turn = [column + row * lanes for column in range(lanes) for row in (0, 1)]
    return [a.pick(half, b) for a, b in zip(first, second) for half in (in_turn[:lanes], in_turn[lanes:])]


def _add_step(weights: Value, grads: Value, sums: Value, tiling: BackwardTiling) -> None:
    """For a tile of tokens, and a few registers of columns."""
    lanes, line, offsets = tiling.cpu.lanes, STRIP_COLUMNS * 4, range(0, tiling.tile_bytes, tiling.register_bytes)
    places = [(slot, offset) for slot in range(tiling.tokens) for offset in offsets]
    totals = [LoopVariable(constant(sums, F32, [0] * lanes)) for _ in places]
    with loop(0, sums.like(STEP_WORDS)) as word:
        for total, (slot, offset) in zip(totals, places):
            grad = (grads + (word * tiling.tokens + slot) * 4).load(F32)
            values = (weights + word * line + offset).load(F32, lanes)
            total.set(add_products(total.get(), values, values.like(grad), tiling.word_rows == 2))
    for total, (slot, offset) in zip(totals, places):
        target = sums + slot * line + offset
        target.store(target.load(F32, lanes) + total.get())
