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
    """An item of work is a batch of tokens by a panel of outputs. It takes the inputs in steps."""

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
    def panel_outputs(self) -> int: ...

    @property
    @abstractmethod
    def step_inputs(self) -> int: ...

    @property
    @abstractmethod
    def step_activation_bytes(self) -> int:
        """What a step of a tile's tokens takes, once arranged."""

    def steps(self, inputs: Value) -> Value:
        return (inputs + (self.step_inputs - 1)) // self.step_inputs

    def first_input(self, step: Value, inputs: Value) -> Value:
        """The last step overlaps the one before, so as not to pass the end."""
        return (step * self.step_inputs).at_most(inputs - self.step_inputs)


class Product:
    def __init__(self, tiling: Tiling, arrange: Body, multiply: Body, backward: bool = False) -> None:
        self.arrange, self.multiply = Kernel(arrange, tiling=tiling), Kernel(multiply, tiling=tiling)
        self.sizes = tiling.tokens, tiling.batch_tokens, tiling.panel_outputs, tiling.step_inputs
        self.step_bytes, self.bits, self.backward = tiling.step_activation_bytes, tiling.layout.bits, backward

    def __call__(self, x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
        tile_tokens, batch_tokens, panel, step = self.sizes
        (tokens, inputs), (rows, width) = x.shape, packed.shape
        outputs, tiles = width * 8 // self.bits if self.backward else rows, -(-tokens // tile_tokens)
        arranged = x.new_empty(tiles * -(-inputs // step) * self.step_bytes, dtype=torch.int8)
        self.arrange(tiles, 1, x.data_ptr(), arranged.data_ptr(), tokens, inputs)
        y = x.new_empty(tokens, outputs)
        addresses = arranged.data_ptr(), packed.data_ptr(), scales.data_ptr(), y.data_ptr()
        items, grain = -(-tokens // batch_tokens) * -(-outputs // panel), GRAIN_WEIGHTS // (inputs * panel) + 1
        self.multiply(items, grain, *addresses, tokens, outputs, inputs)
        return y


def totals_of(vectors: list[Value]) -> list[Value]:
    """The sum of each vector's lanes, side by side in as few vectors as hold them."""
    lanes = vectors[0].count
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]])
        vectors = [a.pick(range(0, 2 * lanes, 2), b) + a.pick(range(1, 2 * lanes, 2), b) for a, b in pairs]
    return vectors
