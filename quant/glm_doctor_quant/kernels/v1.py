"""What a repaired folder calls: `multiply` and `quantize`. Folders outlive releases, so their meaning never changes.

Each returns None when it has no kernel for its input, and the folder's own plain torch code does the work.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from ..packing import group_size_of
from . import OLDEST_NUMBA, OLDEST_TRITON
from .checks import check_multiply, check_quantize, check_search

BACKENDS = {"cpu": ("cpu", "numba", OLDEST_NUMBA), "cuda": ("gpu", "triton", OLDEST_TRITON)}
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# Smaller layers gain nothing that would pay for compiling, and narrower rows do not fill a register.
FEWEST_WEIGHTS = 1 << 17
FEWEST_COLUMNS = 128
MOST_CHOSEN = 1024  # each number of tokens is a case of its own

logger = logging.getLogger("glm_doctor")
_checked: set[Hashable] = set()
_chosen: dict[Hashable, Any] = {}
_failed: set[tuple[torch.device, torch.dtype]] = set()


def multiply(x: Tensor, packed: Tensor, scales: Tensor, bits: int, backward: bool) -> Tensor | None:
    """`x @ W.T` for a matrix `x`, or `x @ W` if `backward`: contiguous, and in `x`'s dtype. Autocast is off.

    `scales` is `[rows]` or `[rows, groups]`. Releases that know no groups return None for the second.
    """
    # All that `multiplier` looks at. Its checks take several times as long as this.
    case = x.shape, x.dtype, x.device, packed.shape, packed.dtype, packed.device, packed.is_contiguous()
    key = case, scales.shape, scales.dtype, scales.device, bits, backward
    kernel = _chosen.get(key)
    if kernel is None:
        kernel = multiplier(x, packed, scales, bits, backward)
        if kernel is None:
            return None
        if len(_chosen) >= MOST_CHOSEN:
            _chosen.clear()
        _chosen[key] = kernel
    return kernel(x.contiguous(), packed, scales.contiguous())


def multiplier(x: Tensor, packed: Tensor, scales: Tensor, bits: int, backward: bool) -> Any:
    """The kernel for contiguous tensors like these, or None. `shortcuts` keeps it for a whole generation."""
    (rows, width), (tokens, features) = packed.shape, x.shape
    columns = width * 8 // bits
    # Kernels read raw memory, so anything odd is left to torch, which handles it or names it.
    group_size = group_size_of(packed, scales, bits)
    fits = tokens and features == (rows if backward else columns)
    fits = fits and scales.shape == ((rows, columns / group_size) if group_size else (rows,))
    plain_bytes = packed.dtype == torch.int8 and packed.is_contiguous() and scales.dtype in DTYPES
    if not (fits and plain_bytes and x.device == packed.device == scales.device and _is_worthwhile(x, rows, columns)):
        return None
    return _trusted(
        x,
        (rows, columns, group_size),
        lambda backend: backend.multiplier(x, scales.dtype, bits, group_size, backward),
        lambda kernel: check_multiply(kernel, x, packed, scales, bits, backward),
    )


def quantize(weight: Tensor, bits: int, signed: bool) -> tuple[Tensor, Tensor] | None:
    """Packed codes and scales, bit for bit those of `plain_quantize`."""
    if not (_is_memory(weight) and _is_worthwhile(weight, *weight.shape)):
        return None
    kernel = _trusted(
        weight,
        (),
        lambda backend: backend.quantizer(weight.dtype, bits, signed),
        lambda kernel: check_quantize(kernel, weight.dtype, bits, signed),
    )
    return kernel and kernel(weight)


def search(weight: Tensor, group_size: int, usage: Tensor) -> tuple[Tensor, Tensor] | None:
    """Those of `plain_search`, likewise. Only this release's own code calls it, so folders do not rely on it."""
    rows, columns = weight.shape
    fits = usage.shape == (columns,) and usage.dtype == torch.float32 and columns % group_size == 0
    if not (fits and _is_memory(weight) and _is_memory(usage) and _is_worthwhile(weight, rows, columns)):
        return None
    kernel = _trusted(
        weight,
        (),
        lambda backend: backend.searcher(weight.dtype, group_size, columns),
        lambda kernel: check_search(kernel, weight.dtype, group_size),
    )
    return kernel and kernel(weight, usage)


def _is_memory(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.stride(-1) == 1


def cpu_kernels(x: Tensor) -> Any:
    """The package `cpu`, if its kernels can run on this tensor, or None."""
    is_usable = x.is_cpu and x.dtype in DTYPES and (x.device, x.dtype) not in _failed
    return _backend("cpu") if is_usable else None


def _is_worthwhile(tensor: Tensor, rows: int, columns: int) -> bool:
    return tensor.dtype in DTYPES and columns >= FEWEST_COLUMNS and rows * columns >= FEWEST_WEIGHTS


def _trusted(tensor: Tensor, shape: Hashable, choose: Callable[[Any], Any], check: Callable[[Any], None]) -> Any:
    """The back end's kernel, once it has given the right answer for this shape on this device."""
    device = tensor.device
    if (device, tensor.dtype) in _failed:
        return None
    try:
        backend = _backend(device.type)
        kernel = backend and choose(backend)
        if kernel and (kernel, device, shape) not in _checked:
            if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
                return None  # a check waits for the GPU, which a CUDA graph cannot record
            check(kernel)
            _checked.add((kernel, device, shape))
    except torch.cuda.OutOfMemoryError:
        raise  # no fault of the kernel's
    except Exception as error:
        _failed.add((device, tensor.dtype))
        _chosen.clear()
        reason = f"{type(error).__name__}: {error}"
        logger.warning(
            "The fast kernels for %s on %s are off, and plain torch runs: %.300r", tensor.dtype, device, reason
        )
        return None
    return kernel


@cache
def _backend(device_type: str) -> Any:
    if device_type not in BACKENDS:
        return None
    name, library, oldest = BACKENDS[device_type]
    if not find_spec(library) or Version(import_module(library).__version__) < Version(oldest):
        return None
    return import_module(f"{__package__}.{name}")
