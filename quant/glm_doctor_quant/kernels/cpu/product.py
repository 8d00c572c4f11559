"""Launch the two kernels of a product: one arranges the activations, and the other multiplies the packed bytes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from .jit import Body, Kernel
from .layout import Layout
from .vectors import Processor, Value

GRAIN_WEIGHTS = 1 << 17
PREFETCH_BYTES = 2048


@dataclass(frozen=True)
class Tiling(ABC):
    """An item of work is a batch of tokens by a panel of rows. It takes the columns in steps."""

    cpu: Processor
    layout: Layout
    dtype: str
    tokens: int  # in a tile, whose sums are in registers

    @property
    def register_bytes(self) -> int:
        return 4 * self.cpu.lanes

    @property
    def batch_tokens(self) -> int:
        return self.tokens

    @property
    @abstractmethod
    def panel_rows(self) -> int: ...

    @property
    @abstractmethod
    def step_columns(self) -> int: ...

    @property
    @abstractmethod
    def step_activation_bytes(self) -> int:
        """What a step of a tile's tokens takes, once arranged."""

    def steps(self, columns: Value) -> Value:
        return (columns + (self.step_columns - 1)) // self.step_columns

    def first_column(self, step: Value, columns: Value) -> Value:
        """The last step overlaps the one before, so as not to pass the end."""
        return (step * self.step_columns).at_most(columns - self.step_columns)


class Product:
    def __init__(self, tiling: Tiling, arrange: Body, multiply: Body) -> None:
        self.arrange, self.multiply = Kernel(arrange, tiling=tiling), Kernel(multiply, tiling=tiling)
        self.sizes = tiling.tokens, tiling.batch_tokens, tiling.panel_rows, tiling.step_columns
        self.step_bytes = tiling.step_activation_bytes

    def __call__(self, x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
        tile_tokens, batch_tokens, panel_rows, step_columns = self.sizes
        (tokens, columns), rows = x.shape, packed.shape[0]
        tiles = -(-tokens // tile_tokens)
        arranged = x.new_empty(tiles * -(-columns // step_columns) * self.step_bytes, dtype=torch.int8)
        self.arrange(tiles, 1, x.data_ptr(), arranged.data_ptr(), tokens, columns)
        y = x.new_empty((tokens, rows))
        addresses = arranged.data_ptr(), packed.data_ptr(), scales.data_ptr(), y.data_ptr()
        items, grain = -(-tokens // batch_tokens) * -(-rows // panel_rows), GRAIN_WEIGHTS // (columns * panel_rows) + 1
        self.multiply(items, grain, *addresses, tokens, rows, columns)
        return y


def totals_of(vectors: list[Value]) -> list[Value]:
    """The sum of each vector's lanes, side by side in as few vectors as hold them."""
    lanes = vectors[0].count
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]])
        vectors = [a.pick(range(0, 2 * lanes, 2), b) + a.pick(range(1, 2 * lanes, 2), b) for a, b in pairs]
    return vectors
