"""A parameter that a model's own code can use as any other, and that is read a tile at a time whenever it is used."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map

from ...matmul import dense_multiplier
from ...packing import row_tiles
from ..files.weight import Weight

# What can be asked of a tensor without its values.
FORM = ("shape", "size", "dim", "ndim", "numel", "dtype", "is_floating_point", "device", "requires_grad", "__hash__")


class OnDisk(Tensor):
    """It is fp32 to the code that uses it. An operation that is not named here gets the whole of it."""

    weight: Weight

    @classmethod
    def of(cls, weight: Weight, device: torch.device) -> OnDisk:
        tensor = torch.full((), torch.nan, device=device).expand(weight.shape).as_subclass(cls)
        tensor.weight = weight
        return tensor

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__self__").__name__ if func.__name__ == "__get__" else func.__name__  # noqa: B009
        places = [place for place, value in enumerate(args) if isinstance(value, cls)]
        if name in FORM:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if func is functional.linear and places == [1]:
            return _linear(*args, **kwargs)
        if func is functional.embedding and places == [1]:
            return _look_up(args[1], args[0])
        if name == "__getitem__" and _is_one_index(args[1]):  # an expert, from a stack of them
            return _look_up(args[0], torch.as_tensor(args[1]))
        # Baichuan2's head gives each of its rows the length 1, and stores the result.
        if func is functional.normalize and kwargs.get("dim") == 1:
            weight = args[0].weight
            unit_rows = replace(weight, read=lambda rows: func(weight.read(rows).float(), **kwargs))
            return cls.of(unit_rows, args[0].device)
        if name == "__set__" and places == [0, 1]:
            args[0].weight = args[1].weight
            return None
        args, kwargs = tree_map(_loaded, (args, kwargs))
        return func(*args, **kwargs)


def in_fp32(weight: Weight, device: torch.device) -> Tensor:
    values = torch.empty(weight.rows, *weight.shape[1:], device=device)
    for rows in weight.tiles():
        values[rows] = weight.read(rows)
    return values.view(weight.shape)


def _loaded(value: Any) -> Any:
    return in_fp32(value.weight, value.device) if isinstance(value, OnDisk) else value


def _is_one_index(index: object) -> bool:
    return type(index) is int or (isinstance(index, Tensor) and index.dim() == 0)


def _linear(x: Tensor, matrix: OnDisk, bias: Tensor | None = None) -> Tensor:
    weight = matrix.weight
    multiply = dense_multiplier(x.flatten(0, -2).contiguous(), backward=False)
    y = x.new_empty(*x.shape[:-1], weight.rows)
    for tile in row_tiles(weight.rows, weight.shape[1], x.device):
        rows = slice(tile.start, min(tile.stop, weight.rows))
        y.view(-1, weight.rows)[:, rows] = multiply(weight.read(rows).to(x.device).float())
    return y if bias is None else y.add_(bias)


def _look_up(table: OnDisk, ids: Tensor) -> Tensor:
    wanted, places = ids.unique(return_inverse=True)
    rows = torch.cat([table.weight.read(slice(id, id + 1)) for id in wanted.tolist()])
    return rows.to(table.device).float()[places]
