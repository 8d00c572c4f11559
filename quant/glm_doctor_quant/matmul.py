"""Multiply by packed weights: with an installed kernel, or else in plain torch, which defines the answer."""

from __future__ import annotations

import platform
import zlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .fast import installed_kernels
from .packing import row_tiles

FEW_TOKENS = 16


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """The dtype that autocast now computes in on this kind of device, or None if it is off."""
    if hasattr(torch.amp, "is_autocast_available"):
        # The first test is the quicker, and every torch.compile can trace it.
        available = device_type in ("cpu", "cuda") or torch.amp.is_autocast_available(device_type)
        return torch.get_autocast_dtype(device_type) if available and torch.is_autocast_enabled(device_type) else None
    if device_type == "cpu" and torch.is_autocast_cpu_enabled():
        return torch.get_autocast_cpu_dtype()
    plug_in: Any = getattr(torch, device_type, None)  # such as Ascend's, which keeps the switch itself
    if hasattr(plug_in, "is_autocast_enabled") and plug_in.is_autocast_enabled():
        return plug_in.get_autocast_dtype()
    return torch.get_autocast_gpu_dtype() if device_type == "cuda" and torch.is_autocast_enabled() else None


def quantized_linear(x: Tensor, packed: Tensor, scales: Tensor, bias: Tensor | None, bits: int) -> Tensor:
    """`F.linear` for packed weights. The result has the input's dtype, or autocast's."""
    if packed.dtype != torch.int8:
        raise TypeError(f"packed weights were cast to {packed.dtype}, which destroys them; load the model again")
    if packed.is_meta and not x.is_meta:
        raise RuntimeError("this quantized layer is on the meta device: its weights were never loaded")
    if not x.is_floating_point():
        raise TypeError(f"a quantized layer takes floats, not {x.dtype}")
    rows, features = packed.shape[0], packed.shape[1] * 8 // bits
    if x.shape[-1] != features:
        raise ValueError(f"this quantized layer takes {features} input features, not {x.shape[-1]}")
    if dtype := autocast_dtype(x.device.type):
        x = x.to(dtype)
    multiply = _PackedMatmul.apply if x.requires_grad or scales.requires_grad else _operator
    y = multiply(x.reshape(-1, features), packed, scales, bits, False).view(*x.shape[:-1], rows)
    return y if bias is None else y + bias.to(y.dtype)


class _PackedMatmul(torch.autograd.Function):
    """Keeps only the packed bytes for the backward pass: the weight is frozen, so the input is not needed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor, scales: Tensor, bits: int, backward: bool) -> Tensor:
        ctx.save_for_backward(packed, scales)
        ctx.bits, ctx.is_backward = bits, backward
        return _operator(x, packed, scales, bits, backward)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        packed, scales = ctx.saved_tensors
        multiply = _PackedMatmul.apply if torch.is_grad_enabled() else _operator
        return multiply(grad, packed, scales, ctx.bits, not ctx.is_backward), None, None, None, None


def _multiply(x: Tensor, packed: Tensor, scales: Tensor, bits: int, backward: bool) -> Tensor:
    """`x @ W.T`, or `x @ W` for the backward pass."""
    with torch.autocast(x.device.type, enabled=False) if autocast_dtype(x.device.type) else nullcontext():
        kernels = installed_kernels()
        y = kernels.multiply(x, packed, scales, bits, backward) if kernels else None
        return plain_multiply(x, packed, scales, bits, backward) if y is None else y


def empty_result(x: Tensor, packed: Tensor, scales: Tensor, bits: int, backward: bool) -> Tensor:
    return x.new_empty((x.shape[0], packed.shape[1] * 8 // bits if backward else packed.shape[0]))


def plain_multiply(x: Tensor, packed: Tensor, scales: Tensor, bits: int, backward: bool) -> Tensor:
    """A tile of rows at a time. Reordering the activations once is cheaper than interleaving each byte's codes."""
    planes, dtype = 8 // bits, compute_dtype(x)
    wide = torch.promote_types(dtype, torch.float32)
    # Codes are exact in every dtype, so a CPU saves a pass by applying a row's scale to the activations or the result.
    # A GPU scales as it converts, which also keeps fp16 sums in range.
    if x.is_cpu and scales.dim() == 1:
        inside, outside = None, scales.to(wide) / (16 if bits == 4 else 1)
    else:
        inside, outside = scales, None
    if backward:
        grad = (x if outside is None else x * outside).to(dtype)
        total = x.new_zeros((len(x), packed.shape[1] * planes), dtype=wide)  # or each tile would add a 16-bit rounding
        for tile, weights in _float_tiles(packed, inside, bits, dtype):
            total += dense_multiplier(grad[:, tile], backward)(weights)
        return total.unflatten(1, (planes, -1)).transpose(1, 2).flatten(1).to(x.dtype).contiguous()
    by_plane = x.unflatten(1, (-1, planes)).transpose(1, 2).flatten(1).contiguous()
    y = empty_result(x, packed, scales, bits, backward)
    if outside is not None and _suits_int8_kernel(by_plane, packed):
        for tile, codes in _code_tiles(packed, bits):
            y[:, tile] = torch._weight_int8pack_mm(by_plane, codes, outside[tile].to(x.dtype))
        return y
    multiply = dense_multiplier(by_plane.to(dtype), backward)
    for tile, weights in _float_tiles(packed, inside, bits, dtype):
        product = multiply(weights)
        y[:, tile] = product if outside is None else product * outside[tile]
    return y


def _code_tiles(packed: Tensor, bits: int) -> Iterator[tuple[slice, Tensor]]:
    """Each tile's codes, even columns first. On a CPU, int4 codes stay in the high nibble: 16 times too large."""
    buffer = None
    for tile in row_tiles(len(packed), packed.shape[1] * 8 // bits, packed.device):
        codes = packed[tile]
        if bits == 4:
            buffer = codes.new_empty((len(codes), 2, codes.shape[1])) if buffer is None else buffer[: len(codes)]
            torch.bitwise_and(codes, -16, out=buffer[:, 0])
            torch.mul(codes, 16, out=buffer[:, 1])
            codes = buffer.flatten(1) if packed.is_cpu else buffer.flatten(1).bitwise_right_shift_(4)
        yield tile, codes


def _float_tiles(
    packed: Tensor, scales: Tensor | None, bits: int, dtype: torch.dtype
) -> Iterator[tuple[slice, Tensor]]:
    buffer = None
    for tile, codes in _code_tiles(packed, bits):
        buffer = codes.new_empty(codes.shape, dtype=dtype) if buffer is None else buffer[: len(codes)]
        if scales is None:
            yield tile, buffer.copy_(codes)
            continue
        by_group = scales[tile].reshape(len(codes), 1, -1, 1)
        shape = len(codes), 8 // bits, by_group.shape[2], -1
        if packed.is_cpu:  # where an operation on mixed dtypes makes copies
            buffer.copy_(codes).view(shape).mul_(by_group.to(dtype) / (16 if bits == 4 else 1))
        else:
            torch.mul(codes.reshape(shape), by_group.float(), out=buffer.view(shape))
        yield tile, buffer


def _suits_int8_kernel(x: Tensor, packed: Tensor) -> bool:
    """torch 2.3's kernel for int8 weights is fast only for a few bf16 tokens, and crashes on unaligned rows."""
    aligned = packed.is_contiguous() and not (x.shape[1] % 32 or x.data_ptr() % 32 or packed.data_ptr() % 16)
    return x.dtype == torch.bfloat16 and 0 < len(x) <= FEW_TOKENS and aligned and hasattr(torch, "_weight_int8pack_mm")


def dense_multiplier(x: Tensor, backward: bool) -> Callable[[Tensor], Tensor]:
    """From weights to `x @ weights.T`, or `x @ weights`. On AMD's CPUs, oneDNN's fp32 is twice torch's default."""
    if not (x.is_cpu and x.dtype == torch.float32 and len(x) > 4 and _has_onednn_for_x86()):
        return lambda weights: x @ (weights if backward else weights.T)
    x, aten = x.to_mkldnn(), torch.ops.aten
    if backward:
        return lambda weights: aten.mkldnn_linear_backward_input((len(x), weights.shape[1]), x, weights).to_dense()
    return lambda weights: aten.mkldnn_linear(x, weights).to_dense()


def compute_dtype(x: Tensor) -> torch.dtype:
    """A CPU's fp16 matmul is missing before torch 2.2 and slow after it. So is bf16's, without instructions for it."""
    slow = x.is_cpu and (x.dtype == torch.float16 or (x.dtype == torch.bfloat16 and not _cpu_has_bf16()))
    return torch.float32 if slow else x.dtype


@cache
def _cpu_has_bf16() -> bool:
    # torch 2.0 cannot tell. Needless fp32 costs half the speed, and bf16 without instructions nearly all of it.
    return getattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: False)()


def _has_onednn_for_x86() -> bool:
    usable = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return bool(usable) and platform.machine().lower() in ("x86_64", "amd64")


def _register_operator() -> Any:
    """As an operator, the multiplication is one opaque step to torch.compile, and only ever sees real tensors."""
    namespace = f"glm_doctor_{zlib.crc32(__name__.encode()):08x}"  # each repaired folder has its own copy of this file
    operators = getattr(torch.ops, namespace)
    if not hasattr(operators, "packed_matmul"):  # transformers may run a file twice
        library = operators._library = torch.library.Library(namespace, "DEF")  # the operator ends with this object
        library.define("packed_matmul(Tensor x, Tensor packed, Tensor scales, int bits, bool backward) -> Tensor")
        library.impl("packed_matmul", _multiply, "CompositeExplicitAutograd")
        library.impl("packed_matmul", empty_result, "Meta")
    return operators.packed_matmul.default


_operator = _register_operator()
