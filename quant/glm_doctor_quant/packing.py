"""The weight format: symmetric codes, and two int4 codes a byte with the even column on top.

The scales are `[rows]`, as ChatGLM has them, or `[rows, groups]`. A group size of 0 means one scale a row.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from .fast import installed_kernels

# A CPU tile stays in the cache between its passes; a GPU wants few, large launches.
CPU_TILE_WEIGHTS = 1 << 21
GPU_TILE_WEIGHTS = 1 << 25


def packed_width(columns: int, bits: int) -> int:
    """The bytes that a row of `columns` weights takes."""
    if bits not in (4, 8):
        raise ValueError(f"bits must be 4 or 8, not {bits!r}")
    if columns * bits % 8:
        raise ValueError(f"int4 holds two weights a byte, so it needs an even number of input features, not {columns}")
    return columns * bits // 8


def fitting_group_size(columns: int, wanted: int) -> int:
    """A row that `wanted` does not divide gets smaller groups, so that all of its groups are whole."""
    if type(wanted) is not int or wanted < 0 or wanted % 2:
        raise ValueError(f"the group size must be an even number, or 0 for one scale a row, not {wanted!r}")
    return math.gcd(columns, wanted) if wanted else 0


def scale_shape(rows: int, columns: int, group_size: int) -> tuple[int, ...]:
    size = fitting_group_size(columns, group_size)
    return (rows, columns // size) if size else (rows,)


def group_size_of(packed: Tensor, scales: Tensor, bits: int) -> int:
    if scales.dim() < packed.dim():
        return 0
    return packed.shape[-1] * 8 // bits // scales.shape[-1]


def row_tiles(rows: int, columns: int, device: torch.device) -> Iterator[slice]:
    """Split a matrix by rows, so that no float copy of the whole of it is ever made."""
    weights = CPU_TILE_WEIGHTS if device.type == "cpu" else GPU_TILE_WEIGHTS
    step = max(256, weights // max(columns, 1))
    return (slice(start, start + step) for start in range(0, rows, step))


def pack(codes: Tensor, bits: int) -> Tensor:
    """int8 codes `[..., columns]` to checkpoint bytes."""
    packed_width(codes.shape[-1], bits)
    return codes if bits == 8 else (codes[..., 0::2] << 4) | (codes[..., 1::2] & 15)


def code_planes(packed: Tensor, bits: int) -> tuple[Tensor, ...]:
    """The codes without interleaving: of `n` planes, plane `i` holds columns `i::n`."""
    return (packed,) if bits == 8 else (packed >> 4, (packed << 4) >> 4)


def unpack(packed: Tensor, bits: int) -> Tensor:
    """Checkpoint bytes to int8 codes."""
    return torch.stack(code_planes(packed, bits), dim=-1).flatten(-2)


@torch.no_grad()
def quantize_weight(weight: Tensor, bits: int, *, signed: bool = False, group_size: int = 0) -> tuple[Tensor, Tensor]:
    """A float matrix to its packed codes and scales, on the matrix's own device.

    `signed` gives each row's largest weight the most negative code, which ChatGLM's own formula never uses.
    Groups are always signed.
    """
    packed_width(weight.shape[1], bits)
    if size := fitting_group_size(weight.shape[1], group_size):
        packed, scales = plain_quantize_groups(weight, bits, size)
    else:
        kernels = installed_kernels()
        packed, scales = (kernels and kernels.quantize(weight, bits, signed)) or plain_quantize(weight, bits, signed)
    if not (scales.is_meta or scales.isfinite().all()):
        raise ValueError("the weight holds NaN or infinity, so it cannot be quantized")
    return packed, scales


def plain_quantize(weight: Tensor, bits: int, signed: bool) -> tuple[Tensor, Tensor]:
    """This defines the right bytes. A row with NaN or infinity gets a scale that is not finite."""
    rows, columns = weight.shape
    packed = weight.new_empty((rows, packed_width(columns, bits)), dtype=torch.int8)
    scales = weight.new_empty(rows)
    if weight.is_meta:
        return packed, scales
    largest_code = 2 ** (bits - 1) - 1
    for tile in row_tiles(rows, columns, weight.device):
        # The format rounds each quotient to the weight's dtype. Old torch has little fp16 on a CPU, so divide in fp32.
        values = weight[tile].float()
        low, high = values.amin(dim=-1), values.amax(dim=-1)
        largest = torch.where(high >= -low, high, low) + 0.0  # never -0.0, whichever zero came first
        scales[tile] = largest / (-largest_code - 1) if signed else largest.abs() / largest_code
        divisor = scales[tile, None].float()
        quotient = (values / divisor.masked_fill(divisor == 0, 1)).to(weight.dtype).float()
        # In bf16 the largest weight can round to 128, which int8 would wrap to -128.
        packed[tile] = pack(quotient.round_().clamp_(-largest_code - 1, largest_code).to(torch.int8), bits)
    return packed, scales


def plain_quantize_groups(weight: Tensor, bits: int, group_size: int) -> tuple[Tensor, Tensor]:
    rows, columns = weight.shape
    packed = weight.new_empty((rows, packed_width(columns, bits)), dtype=torch.int8)
    scales = weight.new_empty(scale_shape(rows, columns, group_size))
    if weight.is_meta:
        return packed, scales
    lowest_code = -(2 ** (bits - 1))
    for tile in row_tiles(rows, columns, weight.device):
        values = weight[tile].float().unflatten(1, (-1, group_size))
        low, high = values.amin(dim=-1), values.amax(dim=-1)
        scale = exact_in_any_dtype(torch.where(high >= -low, high, low) / lowest_code)
        scales[tile] = scale
        codes = (values / scale.masked_fill(scale == 0, 1)[..., None]).round_().clamp_(lowest_code, -lowest_code - 1)
        packed[tile] = pack(codes.flatten(1).to(torch.int8), bits)
    return packed, scales


def exact_in_any_dtype(scales: Tensor) -> Tensor:
    """Rounded so that a model keeps its weights in bf16, in fp16 and in a GGUF file, whose scales are fp16."""
    return scales.bfloat16().half().float()


def dequantize_weight(packed: Tensor, scales: Tensor, bits: int) -> Tensor:
    """The float weights that packed rows stand for, in the scales' dtype."""
    if scales.dim() < packed.dim():
        scales = scales[..., None]
    groups = unpack(packed, bits).to(scales.dtype).unflatten(-1, (scales.shape[-1], -1))
    return (groups * scales[..., None]).flatten(-2)
