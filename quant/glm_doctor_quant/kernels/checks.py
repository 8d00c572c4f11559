"""Try a kernel against plain torch, on numbers of our own. The user's random state is left alone."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..matmul import plain_multiply
from ..packing import plain_quantize
from ..search import plain_search


def check_multiply(kernel: Any, x: Tensor, packed: Tensor, scales: Tensor, bits: int, backward: bool) -> None:
    # Triton compiles apart for sizes that divide by 16, so fewer rows must keep the remainder.
    # With very few rows, the largest result could be near 0 by chance.
    rows, tokens = min(len(packed) + 16, 256 + len(packed) % 16), min(len(x), 144 + len(x) % 16)
    x = _random(tokens, rows if backward else x.shape[1]).to(x)
    packed = (_random(rows, packed.shape[1]) * 128).floor().to(packed)
    scales = (_random(rows, *scales.shape[1:]) / 64).to(scales)
    expected = plain_multiply(x.cpu().double(), packed.cpu(), scales.cpu(), bits, backward)
    error = (kernel(x, packed, scales).cpu() - expected).abs().max() / expected.abs().max()
    # fp32 may be TF32, if the user allows that.
    eps = torch.finfo(torch.float16 if x.dtype == torch.float32 else x.dtype).eps
    if not error <= 2 * eps:
        raise ArithmeticError(f"the result differs from plain torch's by {error:.1e}")


def check_quantize(kernel: Any, dtype: torch.dtype, bits: int, signed: bool) -> None:
    weight = _random(32, 330).to(dtype)
    _require_equal(kernel(weight), plain_quantize(weight, bits, signed))


def check_search(kernel: Any, dtype: torch.dtype, group_size: int) -> None:
    weight, usage = _random(32, 11 * group_size).to(dtype), _random(11 * group_size).exp()
    _require_equal(kernel(weight, usage), plain_search(weight, group_size, usage))


def _require_equal(found: tuple[Tensor, Tensor], right: tuple[Tensor, Tensor]) -> None:
    for actual, expected in zip(found, right):
        if not torch.equal(actual.double(), expected.double()):
            raise ArithmeticError("the quantized bytes differ from plain torch's")


def _random(*shape: int) -> Tensor:
    """From -1 to 1."""
    return torch.rand(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu") * 2 - 1
