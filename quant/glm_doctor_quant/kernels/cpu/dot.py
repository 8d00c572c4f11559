"""Multiply a few tokens by the packed bytes, decoding them in registers.

A register of bytes holds several planes of codes: plane `p` is the p-th nibble of every lane. The activations are
arranged to match, so that no weight is ever moved. Products are exact or fp32, and so are the sums.
"""

from __future__ import annotations

from dataclasses import dataclass

from .layout import BLOCK, Layout
from .product import PREFETCH_BYTES, Product, Tiling, totals_of
from .vectors import F32, I8, I16, I32, STORAGE, LoopVariable, Processor, Value, constant, loop, size_of, zeroed_memory

RUN_BYTES = 16 << 10
RUN_ADDITIONS = 128  # more in a row would round worse than a dense matmul
NIBBLES = [*range(8), *range(-8, 0)]


@dataclass(frozen=True)
class FloatTiling(Tiling):
    @property
    def rows(self) -> int:
        return min(4, (self.cpu.registers - 1) // (self.tokens + 1))

    @property
    def chains(self) -> int:
        """Sums for each row and token. An addition takes several cycles, so a core needs many under way."""
        return min(self.planes, max(1, self.cpu.registers // 2 // (self.rows * self.tokens)))

    @property
    def depth(self) -> int:
        """Tiles that use a run of activations while it is in the first cache."""
        return 1 if self.tokens * (2 if self.in_bf16 else 4) <= 8 else 12

    @property
    def panel_outputs(self) -> int:
        return self.rows * self.depth

    @property
    def run_steps(self) -> int:
        return min(RUN_BYTES // self.step_activation_bytes, RUN_ADDITIONS * self.chains // self.planes)

    @property
    def in_bf16(self) -> bool:
        """A code is exact in bf16, but its product with a group's scale is not."""
        return self.cpu.has_bf16_dot and self.dtype == "bfloat16" and not self.layout.group_size

    @property
    def lanes(self) -> int:
        return self.cpu.lanes * (2 if self.in_bf16 else 1)

    @property
    def step_inputs(self) -> int:
        """A register of each row's bytes."""
        return self.register_bytes * 8 // self.layout.bits

    @property
    def planes(self) -> int:
        return self.step_inputs // self.lanes

    @property
    def step_activation_bytes(self) -> int:
        return self.planes * self.tokens * self.register_bytes

    @property
    def code_unit(self) -> int:
        """What `_decode` gives for the code 1. Masking a nibble is quicker than shifting it, but takes a register."""
        return 1 << 28 if self.layout.bits == 4 and self.cpu.lanes < 16 and self.tokens <= 2 else 1

    def columns_of(self, plane: int) -> range:
        if self.layout.bits == 8:
            return range(plane * self.lanes, (plane + 1) * self.lanes)
        return range(plane ^ 1, self.step_inputs, self.planes)  # a byte's low nibble is its odd column


def float_product(cpu: Processor, layout: Layout, dtype: str, tokens: int) -> Product:
    return Product(FloatTiling(cpu, layout, dtype, tokens), arrange, multiply)


def arrange(group: Value, x: Value, arranged: Value, tokens: Value, columns: Value, *, tiling: FloatTiling) -> None:
    """Lay a group of tokens out as [step, plane, token, lane]. The last token fills a short group."""
    steps = tiling.steps(columns)
    with loop(0, group.like(tiling.tokens)) as slot, loop(0, steps) as step:
        token = (group * tiling.tokens + slot).at_most(tokens - 1)
        first = tiling.first_input(step, columns)
        source = x + (token * columns + first) * size_of(tiling.dtype)
        values = source.load(STORAGE[tiling.dtype], tiling.step_inputs)
        values = values if tiling.in_bf16 else values.widen()
        # The last step overlaps the one before, whose columns must not count twice.
        overlap = (step * tiling.step_inputs - first).convert("trunc", I32)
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
    columns: Value,
    *,
    tiling: FloatTiling,
) -> None:
    """A group of tokens by `depth` tiles. A tile's rows are far apart, so that each is a stream of its own."""
    size, sums_bytes = tiling.register_bytes, tiling.rows * tiling.tokens * tiling.register_bytes
    layout, width = tiling.layout, columns // (8 // tiling.layout.bits)
    panels, steps = (rows + (tiling.panel_outputs - 1)) // tiling.panel_outputs, tiling.steps(columns)
    blocks = max(1, tiling.step_inputs // BLOCK)
    groups = (tokens + (tiling.tokens - 1)) // tiling.tokens
    panel, group = item // groups, item % groups  # so a panel is read from memory once for all the tokens
    streams = [(panel + panels * index) * tiling.depth for index in range(tiling.rows)]
    sums, zero = zeroed_memory(item, tiling.depth * sums_bytes), constant(item, F32, [0] * tiling.cpu.lanes)
    ahead = LoopVariable(packed + (width * tiling.depth if tiling.depth > 1 else PREFETCH_BYTES))
    with loop(0, steps, tiling.run_steps) as first, loop(0, item.like(tiling.depth)) as tile:
        tile_rows = [(stream + tile).at_most(rows - 1) for stream in streams]
        chains = [[LoopVariable(zero) for _ in range(tiling.rows * tiling.tokens)] for _ in range(tiling.chains)]
        with loop(first, (first + tiling.run_steps).at_most(steps)) as step:
            for stream in streams:
                (ahead.get() + stream * width).prefetch(level=2 if tiling.depth > 1 else 1)
            ahead.set(ahead.get() + size)
            column = tiling.first_input(step, columns)
            sources = [packed + row * width + (column >> (8 // layout.bits - 1)) for row in tile_rows]
            if tiling.depth > 1:
                for source in sources:
                    (source + width).prefetch()  # the next tile's
            factors = [
                layout.block_scales(scales, row, columns, column, blocks) for row in tile_rows if layout.group_size
            ]
            _step(sources, factors, arranged + (group * steps + step) * tiling.step_activation_bytes, chains, tiling)
        for index, parts in enumerate(zip(*chains)):
            total = sums + tile * sums_bytes + index * size
            total.store(sum((part.get() for part in parts), total.load(F32, tiling.cpu.lanes)))
    with loop(0, item.like(tiling.panel_outputs)) as place:
        row = (streams[0] + place % tiling.rows * panels * tiling.depth + place // tiling.rows).at_most(rows - 1)
        vectors = [(sums + (place * tiling.tokens + slot) * size).load(F32, size // 4) for slot in range(tiling.tokens)]
        totals = [total * (1 / tiling.code_unit) for total in totals_of(vectors)]
        if not layout.group_size:
            scale = layout.scale_address(scales, row, columns).load(STORAGE[layout.scale_dtype]).widen()
            totals = [total * scale for total in totals]
        results = [total.narrow(tiling.dtype) for total in totals]
        for slot in range(tiling.tokens):
            token = (group * tiling.tokens + slot).at_most(tokens - 1)
            result = results[slot // tiling.cpu.lanes].lane(slot % tiling.cpu.lanes)
            (y + (token * rows + row) * size_of(tiling.dtype)).store(result)


def _step(
    sources: list[Value], scales: list[Value], activations: Value, chains: list[list[LoopVariable]], tiling: FloatTiling
) -> None:
    """Add a register of each row's bytes to that row's sums, for each token."""
    for plane in range(tiling.planes):
        codes = [_decode(source, plane, tiling) for source in sources]
        for index, row_scales in enumerate(scales):
            codes[index] *= row_scales.pick(column // BLOCK for column in tiling.columns_of(plane))
        for slot in range(tiling.tokens):
            x = (activations + (plane * tiling.tokens + slot) * tiling.register_bytes).load(F32, tiling.cpu.lanes)
            for row_codes, total in zip(codes, chains[plane % tiling.chains][slot :: tiling.tokens]):
                total.set(add_products(total.get(), row_codes, x, tiling.in_bf16))


def _decode(source: Value, plane: int, tiling: FloatTiling) -> Value:
    """One plane of codes, as the floats that are multiplied."""
    if tiling.layout.bits == 8:
        codes = (source + plane * tiling.lanes).load(I8, tiling.lanes).convert("sitofp", F32)
        return codes.view(I16).pick(range(1, 2 * tiling.lanes, 2)) if tiling.in_bf16 else codes
    words = source.load(I16 if tiling.in_bf16 else I32, tiling.lanes)
    if tiling.cpu.lanes < 16:
        on_top = words << (28 - 4 * plane)
        return (on_top >> 28 if tiling.code_unit == 1 else on_top & -tiling.code_unit).convert("sitofp", F32)
    table = constant(source, F32, NIBBLES * (tiling.lanes // 16))
    return (table.narrow("bfloat16") if tiling.in_bf16 else table).look_up(words.shift_in_zeros(4 * plane))


def add_products(total: Value, codes: Value, x: Value, in_bf16: bool) -> Value:
    if in_bf16:
        return total.call("llvm.x86.avx512bf16.dpbf16ps.512", codes.view(I32), x.view(I32))
    return codes.multiply_add(x, total)
