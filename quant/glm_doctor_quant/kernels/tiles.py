"""For many tokens, where arithmetic outweighs reading: a kernel unpacks a tile, and torch multiplies by it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..matmul import dense_multiplier, empty_result
from ..packing import CPU_TILE_WEIGHTS, GPU_TILE_WEIGHTS

TILE_STEP = 128  # a tile's rows or columns are a multiple of this, and never fewer


@dataclass(frozen=True, eq=False)
class Tiled:
    """The backward pass takes tiles of columns, so that neither pass adds up partial results."""

    unpack: Callable[[Tensor, Tensor, Tensor], None]  # (packed, scales, weights to fill)
    dtype: torch.dtype
    bits: int
    backward: bool
    group_size: int = 0

    def __call__(self, x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
        y = empty_result(x, packed, scales, self.bits, self.backward)
        x, inputs, outputs = x.to(self.dtype), x.shape[1], y.shape[1]
        budget = 2 * CPU_TILE_WEIGHTS if x.is_cpu else GPU_TILE_WEIGHTS
        step = math.lcm(TILE_STEP, self.group_size) if self.backward and self.group_size else TILE_STEP
        size = min(outputs, max(1, budget // inputs // step) * step)
        buffer, multiply = x.new_empty(size * inputs), dense_multiplier(x, self.backward)
        for start in range(0, outputs, size):
            stop = min(start + size, outputs)
            start = max(0, min(start, stop - step))
            weights = buffer[: (stop - start) * inputs]
            if self.backward:
                weights = weights.view(inputs, -1)
                own = scales[:, start // self.group_size : stop // self.group_size] if self.group_size else scales
                self.unpack(packed[:, start * self.bits // 8 : stop * self.bits // 8], own, weights)
            else:
                weights = weights.view(-1, inputs)
                self.unpack(packed[start:stop], scales[start:stop], weights)
            if x.is_cpu:
                y[:, start:stop] = multiply(weights)
            else:
                torch.mm(x, weights if self.backward else weights.T, out=y[:, start:stop])
        return y
