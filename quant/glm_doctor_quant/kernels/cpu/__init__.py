"""Choose a CPU kernel."""

from __future__ import annotations

import math
from functools import cache

import torch
from torch import Tensor

from ...matmul import compute_dtype
from ..tiles import Tiled
from .attention import Attention, Heads
from .backward import backward_product
from .dot import float_product
from .integer import integer_product
from .jit import features, is_arm, processor
from .layout import BLOCK, Layout
from .product import Product
from .quantize import Quantize
from .rowwise import Gate, Norm
from .search import GROUPS, Search
from .unpack import Unpack

# How many int8 terms stand for a block of activations, where the weights have groups.
TERMS = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}
MOST_STREAMED_TERMS = 4


def multiplier(
    x: Tensor, scale_dtype: torch.dtype, bits: int, group_size: int, backward: bool
) -> Product | Tiled | None:
    if group_size % BLOCK or not (_can_convert(x.dtype) and _can_convert(scale_dtype)):
        return None
    (tokens, columns), layout = x.shape, Layout(bits, _name(scale_dtype), group_size)
    if backward and tokens <= _most_backward_tokens(x.dtype):
        return _backward_product(layout, x.dtype)
    terms = _terms(x.dtype, layout, columns)
    if backward or tokens > _most_product_tokens(x.dtype, terms):
        return _tiled(layout, compute_dtype(x), backward)
    if terms:
        return _integer_product(layout, x.dtype, terms, tokens if tokens * terms <= MOST_STREAMED_TERMS else None)
    tiles = -(-tokens // (8 if processor().registers == 32 else 6))
    return _float_product(layout, x.dtype, -(-tokens // tiles))


@cache
def quantizer(dtype: torch.dtype, bits: int, signed: bool) -> Quantize | None:
    return Quantize(processor(), bits, _name(dtype), signed) if _can_convert(dtype) else None


def searcher(dtype: torch.dtype, group_size: int, columns: int) -> Search | None:
    fits = group_size in (16, 32, 64, 128) and columns >= GROUPS * group_size
    return _search(dtype, group_size) if fits and _can_convert(torch.float16) else None  # scales are rounded to fp16


@cache
def _search(dtype: torch.dtype, group_size: int) -> Search:
    return Search(processor(), _name(dtype), group_size)


@cache
def normalizer(dtype: torch.dtype, weight_dtype: torch.dtype, columns: int) -> Norm | None:
    lanes = processor().lanes
    fits = _can_convert(dtype) and _can_convert(weight_dtype) and not columns % lanes
    return Norm(lanes, _name(dtype), _name(weight_dtype)) if fits else None


@cache
def gater(dtype: torch.dtype, columns: int) -> Gate | None:
    lanes = processor().lanes
    return Gate(lanes, _name(dtype)) if _can_convert(dtype) and not columns % lanes else None


@cache
def attender(
    dtype: torch.dtype, count: int, groups: int, size: int, turned: int, tokens_first: bool
) -> Attention | None:
    lanes = processor().lanes
    fits = _can_convert(dtype) and not (count % groups or size % (2 * lanes)) and 0 < turned <= size
    return Attention(Heads(lanes, _name(dtype), count, groups, size, turned, tokens_first)) if fits else None


def _terms(dtype: torch.dtype, layout: Layout, columns: int) -> int:
    """0 where the codes are multiplied as floats."""
    lanes = processor().lanes
    if layout.bits != 4 or lanes < 8 or columns % BLOCK or columns < lanes * BLOCK:
        return 0
    if layout.group_size:
        return TERMS[dtype]
    # ChatGLM's own format keeps its dtype's full precision. In floats, only AVX-512 keeps up with memory.
    return 2 if dtype == torch.bfloat16 and lanes == 8 else 0


def _most_product_tokens(dtype: torch.dtype, terms: int) -> float:
    """With more, it is quicker to unpack the weights for torch's matmul."""
    if _has_matrix_unit(dtype):
        return 16
    if is_arm():
        return 24  # Apple's chips have one too
    if terms in (1, 2):
        return math.inf
    return 64 if terms == 3 or (dtype == torch.bfloat16 and processor().has_bf16_dot) else 128


def _most_backward_tokens(dtype: torch.dtype) -> float:
    if processor().lanes < 8:
        return 0
    if _has_matrix_unit(dtype):
        return 16
    return 512 if dtype == torch.bfloat16 and processor().has_bf16_dot else math.inf


def _has_matrix_unit(dtype: torch.dtype) -> bool:
    """Intel's, which torch's matmul uses."""
    return dtype == torch.bfloat16 and "amx-bf16" in features()


@cache
def _float_product(layout: Layout, dtype: torch.dtype, tokens: int) -> Product:
    return float_product(processor(), layout, _name(dtype), tokens)


@cache
def _integer_product(layout: Layout, dtype: torch.dtype, terms: int, few_tokens: int | None) -> Product:
    return integer_product(processor(), layout, _name(dtype), terms, few_tokens)


@cache
def _backward_product(layout: Layout, dtype: torch.dtype) -> Product:
    return backward_product(processor(), layout, _name(dtype))


@cache
def _tiled(layout: Layout, dtype: torch.dtype, backward: bool) -> Tiled:
    return Tiled(Unpack(processor(), layout, _name(dtype)), dtype, layout.bits, backward, layout.group_size)


@cache
def _can_convert(dtype: torch.dtype) -> bool:
    """Without instructions for fp16, LLVM would call functions that Numba lacks."""
    return dtype != torch.float16 or "f16c" in features() or is_arm()


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
