"""Multiply int4 weights with x86's byte instructions, which take four times as many numbers as its fp32 ones.

Each block of activations becomes a term: int8 codes and a scale. What that rounds off becomes the next term, for as
many as the dtype's precision asks. A step takes one block of a row for each lane of a register, and transposes their
bytes so that a lane adds up its own block, exactly. The blocks are then scaled and added in fp32.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

from .layout import BLOCK, Layout
from .product import PREFETCH_BYTES, Product, Tiling, totals_of
from .vectors import (
    F32,
    I8,
    I16,
    I32,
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

PLANES = BLOCK // 4  # registers of codes in a step: each has four codes of every lane's block
OFFSET = 8  # the instructions take the weights unsigned, so each is this much too large
PANEL_TILES = 8
RUN_COLUMNS = 4096  # so many of a tile's rows fit the first cache, and so many of a batch's terms the second
BATCH_TERMS = 48
# For a register's lanes, the instructions that multiply bytes or 16-bit numbers, and add neighbours.
PAIRWISE = {
    8: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
    16: ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
}

# A step of a row, or of a token's term: its planes, then its scales. A term then has what undoes `OFFSET`.
Registers = Callable[[int], Value]


@dataclass(frozen=True)
class IntegerTiling(Tiling):
    terms: int
    streamed: bool  # there is only one tile of tokens, so the weights are decoded as they are used

    @property
    def rows(self) -> int:
        return 4

    @property
    def panel_outputs(self) -> int:
        return self.rows * (1 if self.streamed else PANEL_TILES)

    @property
    def batch_tokens(self) -> int:
        return self.tokens if self.streamed else BATCH_TERMS // self.terms // self.tokens * self.tokens

    @property
    def step_inputs(self) -> int:
        return BLOCK * self.cpu.lanes

    @property
    def term_bytes(self) -> int:
        return (PLANES + 2) * self.register_bytes

    @property
    def step_activation_bytes(self) -> int:
        return self.terms * self.tokens * self.term_bytes

    def block_of(self, lane: Any) -> Any:
        """Where the transposition leaves the blocks."""
        return lane % 4 * (self.cpu.lanes // 4) + lane // 4


def integer_product(cpu: Processor, layout: Layout, dtype: str, terms: int, few_tokens: int | None) -> Product:
    """For exactly `few_tokens` tokens, or for any number."""
    if few_tokens:
        return Product(IntegerTiling(cpu, layout, dtype, few_tokens, terms, True), split, multiply_few)
    return Product(IntegerTiling(cpu, layout, dtype, cpu.registers // 8, terms, False), split, multiply_many)


def split(tile: Value, x: Value, arranged: Value, tokens: Value, columns: Value, *, tiling: IntegerTiling) -> None:
    """Lay a tile of tokens out as [step, term, token, register, lane]. The last token fills a short tile."""
    steps, lanes, size = tiling.steps(columns), tiling.cpu.lanes, tiling.register_bytes
    order = [plane // 2 * 8 + byte * 2 + plane % 2 for plane in range(PLANES) for byte in range(4)]
    with loop(0, tile.like(tiling.tokens)) as slot, loop(0, steps) as step, loop(0, tile.like(lanes)) as lane:
        token = (tile * tiling.tokens + slot).at_most(tokens - 1)
        column = tiling.first_input(step, columns) + tiling.block_of(lane) * BLOCK
        values = (x + (token * columns + column) * size_of(tiling.dtype)).load(STORAGE[tiling.dtype], BLOCK).widen()
        values = values.unless(column.compare("<", step * tiling.step_inputs), 0)  # the step before had these
        for term in range(tiling.terms):
            codes, scale = _round_block(values)
            values = codes.convert("sitofp", F32).multiply_add(scale * -1, values)
            target = arranged + (tile * steps + step) * tiling.step_activation_bytes + lane * 4
            target += (slot + term * tiling.tokens) * tiling.term_bytes
            words = codes.convert("trunc", I8).pick(order).view(I32)
            for place, word in enumerate([*map(words.lane, range(PLANES)), scale, codes.fold(Value.__add__) * -OFFSET]):
                (target + place * size).store(word)


def _round_block(values: Value) -> tuple[Value, Value]:
    """Codes from -127 to 127, and their scale. If a value is not finite, neither is the scale."""
    # As integers, magnitudes keep their order, and NaN is the largest.
    largest = (values.view(I32) & 0x7FFFFFFF).fold(Value.at_least).view(F32)
    inverse = largest.like(127) / largest.at_least(1e-36)
    return (values * inverse).rounded(), largest * (1 / 127)


def multiply_few(
    panel: Value,
    arranged: Value,
    packed: Value,
    scales: Value,
    y: Value,
    tokens: Value,
    rows: Value,
    columns: Value,
    *,
    tiling: IntegerTiling,
) -> None:
    """One tile. Its rows are far apart, so that each is a stream of its own."""
    panels = (rows + (tiling.rows - 1)) // tiling.rows
    streams = [(panel + panels * index).at_most(rows - 1) for index in range(tiling.rows)]
    zero = constant(panel, F32, [0] * tiling.cpu.lanes)
    totals = [[LoopVariable(zero) for _ in range(tiling.tokens)] for _ in streams]
    with loop(0, tiling.steps(columns)) as step:
        for row, row_totals in zip(streams, totals):
            registers = _decode(packed, scales, row, columns, step, tiling)
            _step([registers.__getitem__], arranged + step * tiling.step_activation_bytes, row_totals, tiling)
    for token, token_totals in enumerate(zip(*totals)):
        results = totals_of([total.get() for total in token_totals])[0].narrow(tiling.dtype)
        for index, row in enumerate(streams):
            (y + (rows * token + row) * size_of(tiling.dtype)).store(results.lane(index))


def multiply_many(
    item: Value,
    arranged: Value,
    packed: Value,
    scales: Value,
    y: Value,
    tokens: Value,
    rows: Value,
    columns: Value,
    *,
    tiling: IntegerTiling,
) -> None:
    """A batch of tokens by a panel of rows. A run of a tile's rows is decoded once, and the batch streams past it."""
    size, steps, panel_outputs = tiling.register_bytes, tiling.steps(columns), tiling.panel_outputs
    panels = (rows + (panel_outputs - 1)) // panel_outputs
    first_token, first_row = item // panels * tiling.batch_tokens, item % panels * panel_outputs
    count = (tokens - first_token).at_most(tiling.batch_tokens)
    run_steps, row_bytes = RUN_COLUMNS // tiling.step_inputs, (PLANES + 1) * size
    decoded = stack_memory(item, run_steps * tiling.rows * row_bytes)
    sums = zeroed_memory(item, tiling.batch_tokens * panel_outputs * 4)
    with loop(0, steps, run_steps) as start, loop(0, item.like(panel_outputs), tiling.rows) as tile:
        stop = (start + run_steps).at_most(steps)
        with loop(start, stop) as step, loop(0, item.like(tiling.rows)) as index:
            row = (first_row + tile + index).at_most(rows - 1)
            target = decoded + ((step - start) * tiling.rows + index) * row_bytes
            for place, register in enumerate(_decode(packed, scales, row, columns, step, tiling)):
                (target + place * size).store(register)
        with loop(0, count, tiling.tokens) as token:
            activations = arranged + (first_token + token) // tiling.tokens * steps * tiling.step_activation_bytes
            zero = constant(item, F32, [0] * tiling.cpu.lanes)
            totals = [LoopVariable(zero) for _ in range(tiling.tokens * tiling.rows)]
            with loop(start, stop) as step:
                source = decoded + (step - start) * (tiling.rows * row_bytes)
                weights = [_in_memory(source + index * row_bytes, tiling) for index in range(tiling.rows)]
                _step(weights, activations + step * tiling.step_activation_bytes, totals, tiling)
            for slot in range(tiling.tokens):
                results = totals_of([total.get() for total in totals[slot :: tiling.tokens]])[0]
                target = sums + ((token + slot) * panel_outputs + tile) * 4
                target.store(target.load(F32, tiling.rows) + results.pick(range(tiling.rows)))
    with loop(0, count) as token:
        source = sums + token * (panel_outputs * 4)
        source.store(source.load(F32, panel_outputs).narrow(tiling.dtype))
        target = y + ((first_token + token) * rows + first_row) * size_of(tiling.dtype)
        target.copy_from(source, (rows - first_row).at_most(panel_outputs) * size_of(tiling.dtype))


def _in_memory(address: Value, tiling: Tiling) -> Registers:
    return lambda place: (address + place * tiling.register_bytes).load(I32, tiling.cpu.lanes)


def _decode(
    packed: Value, scales: Value, row: Value, columns: Value, step: Value, tiling: IntegerTiling
) -> list[Value]:
    lanes, size, first = tiling.cpu.lanes, tiling.register_bytes, tiling.first_input(step, columns)
    source = packed + row * (columns >> 1) + (first >> 1)
    # Ask for what comes next: more of this stream, or the same step of the next tile.
    ahead, level = (row.like(2 * PREFETCH_BYTES), 1) if tiling.streamed else (columns * tiling.rows, 2)
    for line in range(0, 4 * size, 64):
        (source + (ahead >> 1) + line).prefetch(level)
    if tiling.layout.group_size:
        tiling.layout.scale_address(scales, row, columns, first + ahead).prefetch(level)
    words = [(source + index * size).load(I32, lanes) for index in range(4)]
    # Twice the even and the odd words of two registers: that transposes each 4 by 4, as vshufps can.
    evens = [lane // 4 * 4 + lane % 2 * 2 + lane % 4 // 2 * lanes for lane in range(lanes)]
    for _ in range(2):
        words = [words[left].pick((lane + odd for lane in evens), words[left + 1]) for odd in (0, 1) for left in (0, 2)]
    planes = []
    for word in words:
        unsigned = word ^ 0x88888888
        planes += [unsigned.shift_in_zeros(4) & 0x0F0F0F0F, unsigned & 0x0F0F0F0F]
    block_scales = tiling.layout.block_scales(scales, row, columns, first, lanes)
    return [*planes, block_scales.pick(map(tiling.block_of, range(lanes))).view(I32)]


def _step(weights: list[Registers], activations: Value, totals: list[LoopVariable], tiling: IntegerTiling) -> None:
    """Add a step's products to the totals, which are listed by row and then by token."""
    for term in range(tiling.terms):
        places = range(term * tiling.tokens, (term + 1) * tiling.tokens)
        tokens = [_in_memory(activations + place * tiling.term_bytes, tiling) for place in places]
        sums = (_sums_by_dot if tiling.cpu.has_byte_dot else _sums_by_pairs)(weights, tokens, tiling.cpu.lanes)
        for total, block_sums, (row, token) in zip(totals, sums, product(weights, tokens)):
            scaled = block_sums.convert("sitofp", F32) * token(PLANES).view(F32)
            total.set(scaled.multiply_add(row(PLANES).view(F32), total.get()))


def _sums_by_dot(rows: list[Registers], tokens: list[Registers], lanes: int) -> list[Value]:
    """For each row and token, the sum of the codes' products in each block."""
    pairs, dot = list(product(rows, tokens)), f"llvm.x86.avx512.vpdpbusd.{32 * lanes}"
    sums = [token(PLANES + 1) for _, token in pairs]
    for plane in range(PLANES):
        sums = [total.call(dot, row(plane), token(plane)) for total, (row, token) in zip(sums, pairs)]
    return sums


def _sums_by_pairs(rows: list[Registers], tokens: list[Registers], lanes: int) -> list[Value]:
    """The same without VNNI. It adds up each half of a block in 16 bits, which hold 16 * 15 * 127."""
    add_bytes, add_shorts = PAIRWISE[lanes]
    halves: list[list[Value]] = [[] for _ in rows]
    for plane in range(PLANES):
        activations = [token(plane).view(I8) for token in tokens]
        for row, row_halves in zip(rows, halves):
            codes = row(plane).view(I8)
            products = [codes.call(add_bytes, x, result=I16).pinned() for x in activations]
            row_halves[:] = [(a + b).pinned() for a, b in zip(row_halves, products)] if plane else products
    return [
        half.call(add_shorts, half.like(1), result=I32) + token(PLANES + 1)
        for row_halves in halves
        for half, token in zip(row_halves, tokens)
    ]
