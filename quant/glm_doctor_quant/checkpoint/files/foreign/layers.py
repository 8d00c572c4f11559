"""What the tools have in common: a layer is `(codes - zero points) * scales`, and each scale serves a block."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....common.text import DoctorError
from ....packing import pack
from ..tensors import FLOAT_DTYPES
from ..weight import Weight, from_packed
from .numbers import POWERS_OF_TWO, look_up

Rows = Callable[[slice], Tensor]
Shape = tuple[int, ...]
SCALE_DTYPES = (*FLOAT_DTYPES, "float8_e4m3fn", "float8_e8m0fnu", "uint8")
# Integer codes of so many bits, with one scale a row, lose as much as these do.
FLOAT8_PRECISION = {"float8_e4m3fn": 6, "float8_e5m2": 5}


class Layer(NamedTuple):
    shape: Shape
    read: Rows  # in fp32
    precision: int  # its bits, if its codes are integers
    as_ours: Callable[[], Weight | None] = lambda: None  # with the same codes, if our format can hold them


class Stored:
    """A quantized model's settings and tensors. A decoder takes out the tensors that it understands."""

    def __init__(
        self, folder: Path, tool: str, config: dict[str, Any], settings: dict[str, Any], tensors: dict[str, Weight]
    ) -> None:
        self.folder, self.tool, self.config, self.settings = folder, tool, config, settings
        self.tensors = dict(tensors)

    def modules_with(self, part: str) -> list[str]:
        return [name.removesuffix(f".{part}") for name in self.tensors if name.endswith(f".{part}")]

    def take(self, name: str, dtypes: Iterable[str], *shapes: tuple[int | None, ...]) -> Weight:
        """A tensor that must have one of these dtypes and shapes. None stands for any size."""
        if name not in self.tensors:
            raise self.refusal(f"{name} is missing", f"缺少 {name}")
        tensor = self.tensors.pop(name)
        fitting = (shape for shape in shapes if len(shape) == len(tensor.shape))
        fits = any(all(size in (None, found) for size, found in zip(shape, tensor.shape)) for shape in fitting)
        if tensor.dtype not in dtypes or not fits or 0 in tensor.shape:
            raise self.misfit(name, tensor)
        return tensor

    def scales(self, name: str, grid: tuple[int, int]) -> Weight:
        """One for each block, as a matrix."""
        tensor = self.take(name, SCALE_DTYPES, *spellings(grid))

        def read(rows: slice) -> Tensor:
            values = tensor.read(rows).view(-1, grid[1])
            return look_up(POWERS_OF_TWO, values) if tensor.dtype == "uint8" else values

        return Weight(tensor.dtype if tensor.is_float else "float32", grid, read)

    def require(self, name: str, *known: object) -> None:
        """That a setting is unset, or has one of these values."""
        value = self.settings.get(name)
        if value and (value.lower() if isinstance(value, str) else value) not in known:
            shown = f"{name}={value!r}" if len(repr(value)) < 40 else name
            raise self.refusal(f"glm-doctor cannot decode its {shown}", f"glm-doctor 无法解码其 {shown}")

    def misfit(self, name: str, tensor: Weight) -> DoctorError:
        form = f"{tensor.dtype} {list(tensor.shape)}"
        return self.refusal(
            f"{name} ({form}) does not fit its layer and its settings", f"{name}（{form}）与所在的层和量化设置不符"
        )

    def refusal(self, en: str, zh: str) -> DoctorError:
        return DoctorError(
            f"{self.folder} is quantized by {self.tool}, and {en}; use the float model",
            f"{self.folder} 由 {self.tool} 量化，但{zh}；请使用浮点模型",
        )


def is_size(value: object) -> bool:
    return type(value) is int and value > 0


def grid_of(shape: Shape, block: Shape) -> tuple[int, int]:
    """How many blocks cover a matrix, down and across. The last ones may be cut short."""
    return math.ceil(shape[0] / block[0]), math.ceil(shape[1] / block[1])


def spellings(grid: tuple[int, int]) -> list[Shape]:
    """The shapes in which tools store that many scales."""
    if grid == (1, 1):
        return [grid, (1,), ()]
    return [grid, grid[:1]] if grid[1] == 1 else [grid]


def scaled(
    stored: Stored,
    shape: Shape,
    block: Shape,
    codes: Rows,
    scales: Weight,
    precision: int,
    *,
    zeros: Rows | None = None,
    groups: Weight | None = None,
    are_integers: bool = False,
) -> Layer:
    """`zeros` are laid out as the scales are. `groups` has each column's block, if they may be out of order."""
    columns = shape[1]

    def for_rows(read: Rows, rows: slice) -> Tensor:
        places = torch.arange(rows.start, rows.stop) // block[0]
        first, last = int(places[0]), int(places[-1])
        return read(slice(first, last + 1))[places - first]

    def other_order() -> Tensor | None:
        if groups is None:
            return None
        order = groups.whole().long()
        if torch.equal(order, torch.arange(columns) // block[1]) or (order == -1).all():  # -1: it was never set
            return None
        if order.min() < 0 or order.max() >= scales.shape[1]:
            raise stored.refusal("a g_idx names a group that has no scale", "g_idx 指向了没有缩放系数的分组")
        return order

    def read(rows: slice) -> Tensor:
        values, order = codes(rows).float(), other_order()
        if order is None and columns % block[1]:
            order = torch.arange(columns) // block[1]
        blocks = values.view(len(values), -1, block[1]) if order is None else values

        def spread(part: Rows) -> Tensor:
            numbers = for_rows(part, rows).float()
            return numbers[..., None] if order is None else numbers[:, order]

        if zeros:
            blocks.sub_(spread(zeros))
        blocks.mul_(spread(scales.read))
        return values

    def as_ours() -> Weight | None:
        if not are_integers or precision not in (4, 8) or columns % block[1] or block[1] % 2:
            return None
        if other_order() is not None or (zeros and any(zeros(rows).any() for rows in scales.tiles())):
            return None
        group_size = 0 if block[1] == columns else block[1]

        def read_packed(rows: slice) -> tuple[Tensor, Tensor]:
            factors = for_rows(scales.read, rows)
            return pack(codes(rows), precision), factors if group_size else factors[:, 0]

        return from_packed(scales.dtype, shape, precision, read_packed, group_size)

    return Layer(shape, read, precision, as_ours)


def centred(unsigned: Tensor, bits: int) -> Tensor:
    """Files add half of the range to each code, so that none is negative. This takes it off again."""
    return (unsigned - (1 << bits - 1)).view(torch.int8)
