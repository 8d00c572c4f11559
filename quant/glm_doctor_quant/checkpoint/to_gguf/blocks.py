"""Lay our codes and scales out as ggml's blocks: an fp16 scale, then the codes of 32 weights."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from .storage import BLOCK

FOUR = np.uint64(4)
LOW, HIGH = (np.uint64(nibbles * 0x0101010101010101) for nibbles in (0x0F, 0xF0))


def in_blocks(packed: Tensor, scales: Tensor, bits: int) -> NDArray[Any]:
    """`scales` are fp16, one for each block or for several that follow each other."""
    width = BLOCK * bits // 8
    codes = packed.contiguous().numpy().reshape(-1, width)
    blocks = np.empty(len(codes), [("scale", "<f2"), ("codes", f"V{width}")])
    blocks["scale"].reshape(scales.numel(), -1)[:] = scales.numpy().reshape(-1, 1)
    blocks["codes"] = (codes if bits == 8 else _nibbles(codes)).view(f"V{width}").reshape(-1)
    return blocks


def _nibbles(codes: NDArray[Any]) -> NDArray[Any]:
    """Our byte `i` has the signed codes `2i` (high) and `2i + 1`. Q4_0's has `i + 16` (high) and `i`, each plus 8."""
    first, second = np.ascontiguousarray(codes.view(np.uint64).T)  # codes 0 to 15 of each block, and 16 to 31
    even = ((first >> FOUR) & LOW) | (second & HIGH)
    odd = (first & LOW) | ((second << FOUR) & HIGH)
    pairs = odd.view(np.uint8).astype("<u2")
    pairs <<= 8
    pairs |= even.view(np.uint8)
    pairs ^= 0x8888
    return pairs
