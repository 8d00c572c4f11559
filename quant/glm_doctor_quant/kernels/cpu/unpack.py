"""Turn a tile of packed bytes into float weights in one pass, for torch to multiply by."""

from __future__ import annotations

from torch import Tensor

from .dot import NIBBLES
from .jit import Kernel
from .layout import BLOCK, Layout
from .product import GRAIN_WEIGHTS
from .vectors import F32, I8, I16, I32, I64, STORAGE, Processor, Value, constant, cover, loop, size_of

ROWS_AHEAD = 4  # a narrow tile's rows are too short for the CPU's own prefetcher


class Unpack:
    def __init__(self, cpu: Processor, layout: Layout, dtype: str) -> None:
        self.kernel = Kernel(unpack, cpu=cpu, layout=layout, dtype=dtype)

    def __call__(self, packed: Tensor, scales: Tensor, weights: Tensor) -> None:
        addresses = packed.data_ptr(), scales.data_ptr(), weights.data_ptr()
        sizes = packed.shape[1], packed.stride(0), scales.stride(0)
        self.kernel(len(packed), GRAIN_WEIGHTS // weights.shape[1] + 1, *addresses, *sizes)


def unpack(
    row: Value,
    packed: Value,
    scales: Value,
    weights: Value,
    width: Value,
    stride: Value,
    scale_stride: Value,
    *,
    cpu: Processor,
    layout: Layout,
    dtype: str,
) -> None:
    bits, lanes = layout.bits, max(8, 4 * cpu.lanes // size_of(dtype))
    step = lanes * bits // 8

    def load_scale(group: Value | int) -> Value:
        address = scales + (row * scale_stride + group) * size_of(layout.scale_dtype)
        return address.load(STORAGE[layout.scale_dtype]).widen()

    def convert(offsets: list[Value], scale: Value) -> None:
        source = packed + row * stride
        (source + offsets[0] + stride * ROWS_AHEAD).prefetch()
        for offset in offsets:
            values = decode((source + offset).load(I8, step), scale, cpu, bits, dtype)
            (weights + (row * width + offset) * (size_of(dtype) * 8 // bits)).store(values)

    if layout.group_size:
        block_bytes = BLOCK * bits // 8
        with loop(0, width // block_bytes) as block:
            offsets = [block * block_bytes + part for part in range(0, block_bytes, step)]
            convert(offsets, load_scale(block // (layout.group_size // BLOCK)))
    else:
        scale = load_scale(0)
        with cover(width, step) as offset:
            convert([offset], scale)


def decode(codes: Value, scale: Value, cpu: Processor, bits: int, dtype: str) -> Value:
    """Packed bytes as the weights that they stand for."""
    if bits == 8:
        return (codes.convert("sitofp", F32) * scale).narrow(dtype)
    lanes = 2 * codes.count
    if cpu.lanes == 16:
        pair, single = (I64, I32) if dtype == "float32" else (I32, I16)
        codes = codes.convert("zext", pair)
        table = (constant(codes, F32, NIBBLES) * scale).narrow(dtype).pick(lane % 16 for lane in range(lanes))
        return table.look_up((codes >> 4 | codes << single.width).view(single))
    words = codes.view(I32).pick(lane // 8 for lane in range(lanes))
    shifts = constant(codes, I32, [28 - 4 * (lane % 8 ^ 1) for lane in range(lanes)])
    return (((words << shifts) >> 28).convert("sitofp", F32) * scale).narrow(dtype)
