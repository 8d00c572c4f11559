"""A tensor that is read, or worked out, a few rows at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor

from ...common.text import DoctorError
from ...packing import dequantize_weight, fitting_group_size, packed_width, quantize_weight, scale_shape, unpack
from ...search import search_codes
from .tensors import FLOAT_DTYPES, ITEM_BYTES

TILE_WEIGHTS = 1 << 19  # stays in a core's cache from its reading to its writing
MOST_THREADS = 8
INFINITY = {torch.float16: 0x7C00, torch.bfloat16: 0x7F80}


@dataclass(frozen=True, eq=False)
class Weight:
    dtype: str  # as it is stored; of the scales, if it is quantized
    shape: tuple[int, ...]
    read: Callable[[slice], Tensor]  # new memory each time. Rows that are worked out come in fp32, not yet rounded
    bits: int = 0
    read_packed: Callable[[slice], tuple[Tensor, Tensor]] | None = None  # codes and scales
    group_size: int = 0  # the weights that share a scale; 0 for a whole row

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    @property
    def is_float(self) -> bool:
        return self.dtype in (*FLOAT_DTYPES, "float64")

    def layout(self, name: str) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The dtype and shape of each tensor that a file holds for this weight."""
        if not self.bits:
            return {name: (self.dtype, self.shape)}
        width = packed_width(self.shape[1], self.bits)
        scales = scale_shape(self.rows, self.shape[1], self.group_size)
        return {name: ("int8", (self.rows, width)), f"{name}_scale": (self.dtype, scales)}

    @property
    def bytes(self) -> int:
        return sum(ITEM_BYTES[dtype] * math.prod(shape) for dtype, shape in self.layout("").values())

    def tiles(self, weights: int = TILE_WEIGHTS) -> Iterator[slice]:
        step = max(1, weights // max(1, math.prod(self.shape[1:])))
        return (slice(start, min(start + step, self.rows)) for start in range(0, self.rows, step))

    def whole(self) -> Tensor:
        return self.read(slice(0, self.rows)).reshape(self.shape)

    def stored(self, rows: slice) -> Tensor:
        """These rows in fp32, as a model that loads them will have them."""
        return (self.read(rows) if self.bits else self.read(rows).to(self.torch_dtype)).float()


def from_packed(
    dtype: str,
    shape: tuple[int, ...],
    bits: int,
    read_packed: Callable[[slice], tuple[Tensor, Tensor]],
    group_size: int = 0,
) -> Weight:
    def read(rows: slice) -> Tensor:
        codes, scales = read_packed(rows)
        return dequantize_weight(codes, scales.float(), bits)

    return Weight(dtype, shape, read, bits, read_packed, group_size)


def in_floats(weight: Weight) -> Weight:
    return replace(weight, bits=0, read_packed=None, group_size=0)


def quantized(name: str, weight: Weight, bits: int, group_size: int, usage: Tensor | None = None) -> Weight:
    """Straight from the unrounded rows. Codes that the new form can hold are kept.

    int4 in groups has its scales searched, with each column weighed by its `usage`. The rest have signed scales.
    """
    columns = weight.shape[1]
    group_size = fitting_group_size(columns, group_size)
    if (weight.bits, weight.group_size) == (bits, group_size):
        return weight
    repeats, rest = divmod(weight.group_size or columns, group_size or columns)

    def read_packed(rows: slice) -> tuple[Tensor, Tensor]:
        if weight.read_packed and weight.bits <= bits and not rest:
            codes, scales = weight.read_packed(rows)
            scales = scales.reshape(len(codes), -1).repeat_interleave(repeats, dim=1)
            codes = codes if weight.bits == bits else unpack(codes, weight.bits)
            return codes, scales if group_size else scales[:, 0]
        try:
            if bits == 4 and group_size:
                codes, scales = search_codes(weight.read(rows), group_size, usage)
            else:
                codes, scales = quantize_weight(weight.read(rows), bits, signed=True, group_size=group_size)
        except ValueError:
            raise not_finite(name) from None
        return codes, scales.to(weight.torch_dtype)

    return from_packed(weight.dtype, weight.shape, bits, read_packed, group_size)


def some_rows(weight: Weight, start: int, count: int) -> Weight:
    def moved(rows: slice) -> slice:
        return slice(start + rows.start, start + rows.stop)

    part = replace(weight, shape=(count, *weight.shape[1:]), read=lambda rows: weight.read(moved(rows)))
    if read_packed := weight.read_packed:
        return replace(part, read_packed=lambda rows: read_packed(moved(rows)))
    return part


def transposed(weight: Weight) -> Weight:
    return Weight(weight.dtype, weight.shape[::-1], lambda rows: held(weight).T[rows].clone().contiguous())


@lru_cache(maxsize=2)
def held(weight: Weight) -> Tensor:
    """The whole of a weight whose rows do not lie together. It is shared, so do not change it."""
    return weight.whole()


@lru_cache(maxsize=32)  # a few for each thread, so that an adapter of any size takes the same memory
def small(weight: Weight) -> Tensor:
    """The whole of an adapter's tensor, in fp32. It is shared too."""
    return weight.whole().float()


@contextmanager
def in_tiles() -> Iterator[int]:
    """Tiles are too small for torch to share out. Yields how many threads it would have used."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.empty(8 * TILE_WEIGHTS)  # once it has freed a block this large, glibc stops handing each tile's pages back
    try:
        yield threads
    finally:
        torch.set_num_threads(threads)
        held.cache_clear()
        small.cache_clear()


@contextmanager
def tile_threads() -> Iterator[Executor]:
    """Threads for a tile each. On the way out, work that has not begun is dropped."""
    with in_tiles() as threads:
        pool = ThreadPoolExecutor(min(threads, MOST_THREADS), initializer=torch.set_num_threads, initargs=(1,))
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)


def are_equal(one: Weight, other: Weight) -> bool:
    return one is other or (
        one.shape == other.shape and all(torch.equal(one.stored(rows), other.stored(rows)) for rows in one.tiles())
    )


def require_finite(name: str, values: Tensor) -> None:
    if values.dtype in INFINITY and values.numel():
        # Comparing the bit patterns is many times faster than arithmetic in these dtypes.
        patterns = values.contiguous().view(torch.int16).numpy()
        limit = INFINITY[values.dtype]
        finite = patterns.max() < limit and patterns.view("uint16").max() < limit + 0x8000
    else:
        finite = values.dtype not in (torch.float32, torch.float64) or bool(values.sum().isfinite())
    # A buffer, such as an attention mask, may hold infinity on purpose.
    is_buffer = "lora_" not in name and name.rpartition(".")[2] not in ("weight", "bias", "weight_scale")
    if not finite and (values.float().isnan() if is_buffer else ~values.float().isfinite()).any():
        raise not_finite(name)


def not_finite(name: str) -> DoctorError:
    return DoctorError(
        f"{name} holds NaN or infinity, or values too large for its dtype",
        f"{name} 含有 NaN、无穷大，或超出其数据类型范围的值",
    )
