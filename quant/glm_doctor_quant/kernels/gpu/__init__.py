"""Choose a GPU kernel, and launch it. The block sizes and token limits are reasoned, and not tuned."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from ...matmul import empty_result
from .. import OLDEST_GPU
from ..tiles import Tiled
from . import programs

GROUP_SIZES = (0, 16, 32, 64, 128)  # each divides a block of columns, or is made of whole ones
MOST_FUSED_TOKENS = 256  # beyond this, unpacking once for cuBLAS beats unpacking for each block of tokens


def multiplier(x: Tensor, scale_dtype: torch.dtype, bits: int, group_size: int, backward: bool) -> Any:
    capability, tokens = _capability(x.device), x.shape[0]
    if capability < OLDEST_GPU or group_size not in GROUP_SIZES:
        return None
    # Triton does not use sm_75's tensor cores, and would round fp32 to TF32.
    can_fuse = capability >= (8, 0) and x.dtype != torch.float32
    if not backward and tokens <= (2 if can_fuse else 8):
        return Decode(bits, group_size, x.dtype, scale_dtype)
    if can_fuse and tokens <= MOST_FUSED_TOKENS:
        return Fused(bits, group_size, x.dtype, scale_dtype, backward, 16 if tokens <= 16 else 64)
    return _tiled(bits, group_size, x.dtype, scale_dtype, backward)


@dataclass(frozen=True)
class Decode:
    bits: int
    group_size: int
    dtype: torch.dtype  # Triton compiles for each pair of dtypes, so each pair is checked as a kernel of its own
    scale_dtype: torch.dtype

    def __call__(self, x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
        y = empty_result(x, packed, scales, self.bits, False)
        grid, arguments = (
            (x.shape[0], cdiv(packed.shape[0], 8)),
            (x, packed, scales, y, *packed.shape, scales.stride(0)),
        )
        launch(programs.decode, grid, arguments, BITS=self.bits, GROUP=self.group_size, ROWS=8, COLUMNS=1024)
        return y


@dataclass(frozen=True)
class Fused:
    bits: int
    group_size: int
    dtype: torch.dtype
    scale_dtype: torch.dtype
    backward: bool
    tokens: int  # in a block

    def __call__(self, x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
        y = empty_result(x, packed, scales, self.bits, self.backward)
        outputs, inputs = (32, 128) if self.tokens == 16 and not self.backward else (64, 64)
        grid = cdiv(x.shape[0], self.tokens), cdiv(y.shape[1], outputs)
        arguments = x, packed, scales, y, x.shape[0], *packed.shape, scales.stride(0)
        blocks = {"TOKENS": self.tokens, "OUTPUTS": outputs, "INPUTS": inputs}
        launch(
            programs.matmul, grid, arguments, BITS=self.bits, GROUP=self.group_size, BACKWARD=self.backward, **blocks
        )
        return y


def launch(program: Any, grid: tuple[int, int], arguments: tuple[Any, ...], **constants: int) -> None:
    with torch.cuda.device_of(arguments[0]):  # Triton launches on the current device
        program[grid](*arguments, **constants)


@cache
def _tiled(bits: int, group_size: int, dtype: torch.dtype, scale_dtype: torch.dtype, backward: bool) -> Tiled:
    return Tiled(partial(_unpack, bits, group_size), dtype, bits, backward, group_size)


def _unpack(bits: int, group_size: int, packed: Tensor, scales: Tensor, weights: Tensor) -> None:
    grid = cdiv(weights.shape[0], 16), cdiv(weights.shape[1], 256)
    arguments = packed, scales, weights, *packed.shape, packed.stride(0), scales.shape[-1], scales.stride(0)
    launch(programs.unpack, grid, arguments, BITS=bits, GROUP=group_size, ROWS=16, COLUMNS=256)


@cache
def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)
