"""Take apart the words and the small floats that quantized files hold. torch 2.0 has no dtype for any of them."""

from __future__ import annotations

import math
from functools import lru_cache

import torch
from torch import Tensor

from ..weight import Weight

STRIP_BYTES = 4 << 20


def _small_floats(exponent_bits: int, fraction_bits: int) -> Tensor:
    """The value of each bit pattern, before any is set aside for NaN or infinity."""
    patterns = torch.arange(1 << exponent_bits + fraction_bits)
    exponents, fractions = patterns >> fraction_bits, patterns % (1 << fraction_bits) / (1 << fraction_bits)
    bias = (1 << exponent_bits - 1) - 1
    values = (fractions + (exponents > 0)).float() * 2.0 ** (exponents.clamp(min=1) - bias).float()
    return torch.cat([values, -values])


FLOAT4 = _small_floats(2, 1)
POWERS_OF_TWO = torch.tensor([*(2.0**exponent for exponent in range(-127, 128)), math.nan], dtype=torch.float32)
FLOAT8 = {"float8_e4m3fn": _small_floats(4, 3), "float8_e5m2": _small_floats(5, 2), "float8_e8m0fnu": POWERS_OF_TWO}
FLOAT8["float8_e4m3fn"].view(2, -1)[:, -1:] = math.nan
FLOAT8["float8_e5m2"].view(2, -1)[:, -4:] = math.nan


def look_up(table: Tensor, codes: Tensor) -> Tensor:
    return table.index_select(0, codes.flatten().int()).view(codes.shape)


def fields(words: Tensor, bits: int) -> Tensor:
    """Cut each row, as one long little-endian number, into fields of `bits`, the lowest first. They come as uint8."""
    data = words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)
    if 8 % bits == 0:
        return torch.stack([data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], dim=-1).flatten(1)
    # A field may straddle two bytes.
    starts = torch.arange(data.shape[1] * 8 // bits) * bits
    data = torch.nn.functional.pad(data.int(), (0, 1))
    pairs = data[:, starts // 8] | data[:, starts // 8 + 1] << 8
    return (pairs >> (starts % 8).int() & (1 << bits) - 1).to(torch.uint8)


def fields_down(words: Weight, bits: int, rows: slice, order: tuple[int, ...] = (0,)) -> Tensor:
    """These rows of a matrix whose columns are packed into int32. `order` is the field of each row in a word."""
    first = rows.start // 32  # 32 fields always fill whole words
    covering = slice(first * bits, min(math.ceil(rows.stop / 32) * bits, words.rows))
    wanted = torch.arange(rows.start, rows.stop) - first * 32
    places = wanted - wanted % len(order) + torch.tensor(order)[wanted % len(order)]
    return fields(words.read(covering).T, bits).T[places].contiguous()


def by_columns(matrix: Weight) -> Weight:
    """The transpose of a stored matrix, of which only a strip is in memory."""
    step = max(1, STRIP_BYTES * matrix.shape[1] // max(1, matrix.bytes))

    def read(rows: slice) -> Tensor:
        starts = range(rows.start // step * step, rows.stop, step)
        return torch.cat([_strip(matrix, at, step)[max(rows.start - at, 0) : rows.stop - at] for at in starts])

    return Weight(matrix.dtype, matrix.shape[::-1], read)


@lru_cache(maxsize=24)  # codes, scales and zero points, for each thread
def _strip(matrix: Weight, start: int, count: int) -> Tensor:
    return torch.cat([matrix.read(rows)[:, start : start + count].clone() for rows in matrix.tiles()]).T.contiguous()
