"""Reach the weights that DeepSpeed's ZeRO-3 has split over the ranks. In the model, each is an empty tensor."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn


def is_partitioned(weight: Any) -> bool:
    return hasattr(weight, "ds_id")


def whole_shape(weight: Any) -> tuple[int, ...]:
    return tuple(getattr(weight, "ds_shape", weight.shape))


def gathered(weights: Iterable[Tensor], to_change: bool = False) -> AbstractContextManager[Any]:
    """Inside it the weights are whole. Every rank must enter it, and with `to_change` all get rank 0's values."""
    partitioned = [*filter(is_partitioned, weights)]
    if not partitioned:
        return nullcontext()
    return sys.modules["deepspeed"].zero.GatheredParameters(partitioned, modifier_rank=0 if to_change else None)


def partition_like(old: Any, new: Iterable[nn.Parameter]) -> None:
    """Split the weights that take the place of `old`, if that was split."""
    if is_partitioned(old):
        old.convert_to_zero_parameters([*new])


def gather_each_dtype_apart(partitioning: Any) -> None:
    """DeepSpeed 0.18 gathers a layer's weights in the first one's dtype, which fails on codes beside their scales."""
    splitter = partitioning.Init
    if vars(splitter).get("_gathers_each_dtype_apart") or not hasattr(splitter, "_all_gather"):
        return
    splitter._gathers_each_dtype_apart = True
    original = splitter._all_gather

    @functools.wraps(original)
    def all_gather(self: Any, param_list: Any, async_op: bool = False, **options: Any) -> Any:
        if async_op:  # which takes them one by one
            return original(self, param_list, async_op, **options)
        for dtype in dict.fromkeys(weight.dtype for weight in param_list):
            original(self, [weight for weight in param_list if weight.dtype == dtype], **options)
        return None

    splitter._all_gather = all_gather
