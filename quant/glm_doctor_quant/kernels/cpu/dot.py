"""Multiply a few tokens by the packed bytes, decoding them in registers.

A register of bytes holds several planes of codes: plane `p` is the p-th nibble of every lane. The activations are
arranged to match, so that no weight is ever moved. Products are exact or fp32, and so are the sums.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .jit import Kernel
from .vectors import F32, I8, I16, I32, STORAGE, LoopVariable, Processor, Value, constant, loop, size_of, zeroed_memory

PREFETCH_BYTES = 2048
RUN_BYTES = 16 << 10
RUN_ADDITIONS = 128  # more in a row would round worse than a dense matmul
GRAIN_WEIGHTS = 1 << 17
NIBBLES = [*range(8), *range(-8, 0)]


@dataclass(frozen=True)
class Tiling:
    """What one item of work holds in registers."""

    cpu: Processor
    bits: int
    dtype: str
    tokens: int

    @cached_property
    def rows(self) -> int:
        return min(4, (self.cpu.registers - 1) // (self.tokens + 1))

    @cached_property
    def chains(self) -> int:
        """Sums for each row and token. An addition takes several cycles, so a core needs many under way."""
        return min(self.planes, max(1, self.cpu.registers // 2 // (self.rows * self.tokens)))

    @cached_property
    def depth(self) -> int:
        """Tiles that use a run of activations while it is in the first cache."""
        return 1 if self.tokens * (2 if self.in_bf16 else 4) <= 8 else 12

    @cached_property
    def panel_rows(self) -> int:
        return self.rows * self.depth

    @cached_property
    def run_steps(self) -> int:
        return min(RUN_BYTES // self.step_activation_bytes, RUN_ADDITIONS * self.chains // self.planes)

    @cached_property
    def in_bf16(self) -> bool:
        return self.cpu.has_bf16_dot and self.dtype == "bfloat16"

    @cached_property
    def register_bytes(self) -> int:
        """Also the bytes of a row that one step takes."""
        return 4 * self.cpu.lanes

    @cached_property
    def lanes(self) -> int:
        return self.cpu.lanes * (2 if self.in_bf16 else 1)

    @cached_property
    def step_columns(self) -> int:
        return self.register_bytes * 8 // self.bits

    @cached_property
    def planes(self) -> int:
        return self.step_columns // self.lanes

    @cached_property
    def step_activation_bytes(self) -> int:
        return self.planes * self.tokens * self.register_bytes

    @cached_property
    def code_unit(self) -> int:
        """What `_decode` gives for the code 1. Masking a nibble is quicker than shifting it, but takes a register."""
        return 1 << 28 if self.bits == 4 and self.cpu.lanes < 16 and self.tokens <= 2 else 1

    def columns_of(self, plane: int) -> range:
        if self.bits == 8:
            return range(plane * self.lanes, (plane + 1) * self.lanes)
        return range(plane ^ 1, self.step_columns, self.planes)  # a byte's low nibble is its odd column


class Dot:
    def __init__(self, cpu: Processor, bits: int, dtype: str, scale_dtype: str, tokens: int) -> None:
        self.tiling = Tiling(cpu, bits, dtype, tokens)
        self.arrange = Kernel(arrange, tiling=self.tiling)
        self.multiply = Kernel(multiply, tiling=self.tiling, scale_dtype=scale_dtype)

    def __call__(self, x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
        tiling, (tokens, columns), (rows, width) = self.tiling, x.shape, packed.shape
        groups, steps = -(-tokens // tiling.tokens), -(-width // tiling.register_bytes)
        arranged = x.new_empty(groups * steps * tiling.step_activation_bytes, dtype=torch.int8)
        self.arrange(groups, 1, x.data_ptr(), arranged.data_ptr(), tokens, columns)
        y = x.new_empty((tokens, rows))
        addresses = arranged.data_ptr(), packed.data_ptr(), scales.data_ptr(), y.data_ptr()
        grain = GRAIN_WEIGHTS // (columns * tiling.panel_rows) + 1
        self.multiply(groups * -(-rows // tiling.panel_rows), grain, *addresses, tokens, rows, width)
        return y


def arrange(group: Value, x: Value, arranged: Value, tokens: Value, columns: Value, *, tiling: Tiling) -> None:
    """Lay a group of tokens out as [step, plane, token, lane]. The last token fills a short group."""
    steps = (columns + (tiling.step_columns - 1)) // tiling.step_columns
    with loop(0, group.like(tiling.tokens)) as slot, loop(0, steps) as step:
        token = (group * tiling.tokens + slot).at_most(tokens - 1)
        first = (step * tiling.step_columns).at_most(columns - tiling.step_columns)
        source = x + (token * columns + first) * size_of(tiling.dtype)
        values = source.load(STORAGE[tiling.dtype], tiling.step_columns)
        values = values if tiling.in_bf16 else values.widen()
        # The last step overlaps the one before, whose columns must not count twice.
        overlap = (step * tiling.step_columns - first).convert("trunc", I32)
        target = arranged + (group * steps + step) * tiling.step_activation_bytes + slot * tiling.register_bytes
        for plane in range(tiling.planes):
            counted = constant(group, I32, list(tiling.columns_of(plane))).compare("<", overlap)
            lanes = values.pick(tiling.columns_of(plane)).unless(counted, 0)
            (target + plane * tiling.tokens * tiling.register_bytes).store(lanes)


def multiply(
    item: Value,
    arranged: Value,
    packed: Value,
    scales: Value,
    y: Value,
    tokens: Value,
    rows: Value,
    width: Value,
    *,
    tiling: Tiling,
    scale_dtype: str,
) -> None:
    """A group of tokens by `depth` tiles. A tile's rows are far apart, so that each is a stream of its own."""
    size, sums_bytes = tiling.register_bytes, tiling.rows * tiling.tokens * tiling.register_bytes
    panels, steps = (rows + (tiling.panel_rows - 1)) // tiling.panel_rows, (width + (size - 1)) // size
    groups = (tokens + (tiling.tokens - 1)) // tiling.tokens
    panel, group = item // groups, item % groups  # so a panel is read from memory once for all the tokens
    streams = [(panel + panels * index) * tiling.depth for index in range(tiling.rows)]
    sums, zero = zeroed_memory(item, tiling.depth * sums_bytes), constant(item, F32, [0] * tiling.cpu.lanes)
    ahead = LoopVariable(packed + (width * tiling.depth if tiling.depth > 1 else PREFETCH_BYTES))
    with loop(0, steps, tiling.run_steps) as first, loop(0, item.like(tiling.depth)) as tile:
        starts = [packed + (stream + tile).at_most(rows - 1) * width for stream in streams]
        chains = [[LoopVariable(zero) for _ in range(tiling.rows * tiling.tokens)] for _ in range(tiling.chains)]
        with loop(first, (first + tiling.run_steps).at_most(steps)) as step:
            for stream in streams:
                (ahead.get() + stream * width).prefetch(level=2 if tiling.depth > 1 else 1)
            ahead.set(ahead.get() + size)
            sources = [start + (step * size).at_most(width - size) for start in starts]
            if tiling.depth > 1:
                for source in sources:
                    (source + width).prefetch()  # the next tile's
            _step(sources, arranged + (group * steps + step) * tiling.step_activation_bytes, chains, tiling)
        for index, parts in enumerate(zip(*chains)):
            total = sums + tile * sums_bytes + index * size
            total.store(sum((part.get() for part in parts), total.load(F32, tiling.cpu.lanes)))
    with loop(0, item.like(tiling.panel_rows)) as place:
        row = (streams[0] + place % tiling.rows * panels * tiling.depth + place // tiling.rows).at_most(rows - 1)
        vectors = [(sums + (place * tiling.tokens + slot) * size).load(F32, size // 4) for slot in range(tiling.tokens)]
        scale = (scales + row * size_of(scale_dtype)).load(STORAGE[scale_dtype]).widen()
        results = [(totals * (1 / tiling.code_unit) * scale).narrow(tiling.dtype) for totals in _totals(vectors)]
        for slot in range(tiling.tokens):
            token = (group * tiling.tokens + slot).at_most(tokens - 1)
            result = results[slot // tiling.cpu.lanes].lane(slot % tiling.cpu.lanes)
            (y + (token * rows + row) * size_of(tiling.dtype)).store(result)


def _step(sources: list[Value], activations: Value, chains: list[list[LoopVariable]], tiling: Tiling) -> None:
    """Add a register of each row's bytes to that row's sums, for each token."""
    for plane in range(tiling.planes):
        codes = [_decode(source, plane, tiling) for source in sources]
        for slot in range(tiling.tokens):
            x = (activations + (plane * tiling.tokens + slot) * tiling.register_bytes).load(F32, tiling.cpu.lanes)
            for row_codes, total in zip(codes, chains[plane % tiling.chains][slot :: tiling.tokens]):
                total.set(_multiply_add(row_codes, x, total.get(), tiling))


def _decode(source: Value, plane: int, tiling: Tiling) -> Value:
    """One plane of codes, as the floats that are multiplied."""
    if tiling.bits == 8:
        codes = (source + plane * tiling.lanes).load(I8, tiling.lanes).convert("sitofp", F32)
        return codes.view(I16).pick(range(1, 2 * tiling.lanes, 2)) if tiling.in_bf16 else codes
    words = source.load(I16 if tiling.in_bf16 else I32, tiling.lanes)
    if tiling.cpu.lanes < 16:
        on_top = words << (28 - 4 * plane)
        return (on_top >> 28 if tiling.code_unit == 1 else on_top & -tiling.code_unit).convert("sitofp", F32)
    table = constant(source, F32, NIBBLES * (tiling.lanes // 16))
    return (table.narrow("bfloat16") if tiling.in_bf16 else table).look_up(words.shift_in_zeros(4 * plane))


def _multiply_add(codes: Value, x: Value, total: Value, tiling: Tiling) -> Value:
    if tiling.in_bf16:
        return total.call("llvm.x86.avx512bf16.dpbf16ps.512", codes.view(I32), x.view(I32))
    return codes.call(f"llvm.fmuladd.v{tiling.lanes}f32", x, total)


def _totals(vectors: list[Value]) -> list[Value]:
    """The sum of each vector's lanes, side by side in as few vectors as hold them."""
    lanes = vectors[0].count
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]])
        vectors = [a.pick(range(0, 2 * lanes, 2), b) + a.pick(range(1, 2 * lanes, 2), b) for a, b in pairs]
    return vectors
