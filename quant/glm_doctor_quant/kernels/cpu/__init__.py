"""Choose a CPU kernel."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from ...matmul import compute_dtype
from ..tiles import Tiled
from .dot import Dot
from .jit import features, is_arm, processor
from .quantize import Quantize
from .unpack import Unpack


def multiplier(x: Tensor, scale_dtype: torch.dtype, bits: int, group_size: int, backward: bool) -> Dot | Tiled | None:
    if group_size or not (_can_convert(x.dtype) and _can_convert(scale_dtype)):
        return None
    tokens = x.shape[0]
    if backward or tokens > _most_dot_tokens(x.dtype):
        return _tiled(bits, compute_dtype(x), scale_dtype, backward)
    groups = -(-tokens // (8 if processor().registers == 32 else 6))
    return _dot(bits, x.dtype, scale_dtype, -(-tokens // groups))


@cache
def quantizer(dtype: torch.dtype, bits: int, signed: bool) -> Quantize | None:
    return Quantize(processor(), bits, _name(dtype), signed) if _can_convert(dtype) else None


@cache
def _most_dot_tokens(dtype: torch.dtype) -> int:
    if dtype == torch.bfloat16 and "amx-bf16" in features():
        return 16  # torch's matmul then has a matrix unit
    if is_arm():
        return 24  # Apple's chips have one too
    return 64 if dtype == torch.bfloat16 and processor().has_bf16_dot else 128


@cache
def _dot(bits: int, dtype: torch.dtype, scale_dtype: torch.dtype, tokens: int) -> Dot:
    return Dot(processor(), bits, _name(dtype), _name(scale_dtype), tokens)


@cache
def _tiled(bits: int, dtype: torch.dtype, scale_dtype: torch.dtype, backward: bool) -> Tiled:
    return Tiled(Unpack(processor(), bits, _name(dtype), _name(scale_dtype)), dtype, bits, backward)


@cache
def _can_convert(dtype: torch.dtype) -> bool:
    """Without instructions for fp16, LLVM would call functions that Numba lacks."""
    return dtype != torch.float16 or "f16c" in features() or is_arm()


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
