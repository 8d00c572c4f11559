"""Catch an id where it is looked up. A model may hash, clamp or replace its inputs, so a batch alone proves nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ...facts.live import Lookup
from .samples import IGNORED_LABEL


class OutOfRangeError(IndexError):
    def __init__(self, lookup: Lookup) -> None:
        super().__init__(lookup)
        self.lookup = lookup


class CheckedLookups(TorchFunctionMode):
    """Raises before the kernel runs, since a GPU would answer with an assert that ends the process."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        lookup = None
        if function is functional.embedding:
            lookup = failed_lookup(args[0], len(args[1]))
        elif function in (functional.cross_entropy, functional.nll_loss) and args[0].dim() > 1:
            labels = args[1]
            lookup = failed_lookup(labels[labels != kwargs.get("ignore_index", IGNORED_LABEL)], args[0].shape[1])
        if lookup:
            raise OutOfRangeError(lookup)
        return function(*args, **kwargs)


def failed_lookup(ids: Tensor, rows: int) -> Lookup | None:
    if ids.is_floating_point():
        return None
    outside = ids[(ids < 0) | (ids >= rows)].unique().tolist()
    return Lookup(rows, tuple(outside)) if outside else None
