"""bitsandbytes: NF4 and FP4, which index a table and have a scale for each run of values, and its int8."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ....common.families import family_of
from ..tensors import FLOAT_DTYPES
from ..weight import Weight
from .layers import Layer, Rows, Shape, Stored, is_size, scaled
from .numbers import look_up

STATE = ".quant_state.bitsandbytes__"
LARGEST_BLOCK = 4096
# Before 0.41 the state was a list, which only a pickle can hold. pickled.py names its tensors by their places.
LISTED = {
    "absmax": "0",
    "nested_offset": "4.0",
    "nested_absmax": "4.1.0",
    "nested_quant_map": "4.1.1",
    "quant_map": "6",
}


def bitsandbytes_layers(stored: Stored) -> Iterator[tuple[str, Layer]]:
    for key in [key for key in stored.tensors if STATE in key]:
        name = key.partition(STATE)[0]
        yield name, _four_bits(stored, name, _state(stored, key))
    for name in stored.modules_with("quant_state.0"):
        yield name, _four_bits(stored, name, _from_a_list(stored, name))
    for module in stored.modules_with("SCB"):
        yield f"{module}.weight", _eight_bits(stored, module)


def _state(stored: Stored, key: str) -> dict[str, Any]:
    text = stored.take(key, ("uint8",), (None,))
    try:
        state = json.loads(text.whole().numpy().tobytes())
        shape, blocks = state["shape"], [state["blocksize"], state.get("nested_blocksize", 1)]
        is_sound = bool(shape) and all(map(is_size, [*shape, *blocks])) and max(blocks) <= LARGEST_BLOCK
        if "nested_blocksize" in state:
            float(state["nested_offset"])
    except (ValueError, TypeError, KeyError):
        is_sound = False
    if not is_sound:
        raise stored.refusal(f"{key} is damaged", f"{key} 已损坏")
    return state


def _from_a_list(stored: Stored, name: str) -> dict[str, Any]:
    """Give the tensors today's names. Its shape is not a tensor, but one side of every layer is the hidden size."""
    words = stored.tensors[name] = stored.take(f"{name}.data", ("uint8",), (None, 1))
    for part, place in LISTED.items():
        if f"{name}.quant_state.{place}" in stored.tensors:
            stored.tensors[f"{name}.{part}"] = stored.tensors.pop(f"{name}.quant_state.{place}")
    family = family_of(stored.config)
    hidden = stored.config.get(family.sizes.hidden[0])
    if not isinstance(hidden, int) or hidden < 1 or words.rows * 2 % hidden:
        raise stored.misfit(f"{name}.data", words)
    shape = (words.rows * 2 // hidden, hidden)
    is_output = name.removesuffix(".weight").rpartition(".")[2] in (
        *family.layers.attention_out,
        *family.layers.mlp_out,
    )
    state = {"shape": shape[::-1] if is_output else shape, "blocksize": 64}
    if f"{name}.nested_absmax" not in stored.tensors:
        return state
    offset = stored.take(f"{name}.nested_offset", FLOAT_DTYPES, ())
    return state | {"nested_blocksize": 256, "nested_offset": float(offset.whole())}


def _four_bits(stored: Stored, name: str, state: dict[str, Any]) -> Layer:
    shape: Shape = tuple(state["shape"])
    count, width, size = math.prod(shape), math.prod(shape[1:]), state["blocksize"]
    words = stored.take(name, ("uint8", "int8", *FLOAT_DTYPES), (None, 1), (None,))  # `quant_storage` is only a label
    if words.bytes != math.ceil(count / 2):
        raise stored.misfit(name, words)
    item = words.bytes // words.rows
    table = stored.take(f"{name}.quant_map", FLOAT_DTYPES, (16,))
    scales = _scales(stored, name, state, math.ceil(count / size))

    def read(rows: slice) -> Tensor:
        start, stop = rows.start * width, rows.stop * width
        covering = _covering(slice(start, stop), 2 * item)
        data = words.read(covering).view(-1).view(torch.uint8)
        codes = torch.stack([data >> 4, data & 15], dim=-1).view(-1)[start % (2 * item) :][: stop - start]
        values = look_up(table.whole().float(), codes).mul_(_repeated(scales, size, slice(start, stop)))
        return values.view(-1, *shape[1:])

    return Layer(shape, read, 4)


def _scales(stored: Stored, name: str, state: dict[str, Any], count: int) -> Rows:
    if "nested_blocksize" not in state:
        return stored.take(f"{name}.absmax", FLOAT_DTYPES, (count,)).read
    size = state["nested_blocksize"]  # double quantization: the scales are codes too
    codes = stored.take(f"{name}.absmax", ("uint8",), (count,))
    table = stored.take(f"{name}.nested_quant_map", FLOAT_DTYPES, (256,))
    scales = stored.take(f"{name}.nested_absmax", FLOAT_DTYPES, (math.ceil(count / size),))

    def read(places: slice) -> Tensor:
        values = look_up(table.whole().float(), codes.read(places))
        return values * _repeated(scales.read, size, places) + float(state["nested_offset"])

    return read


def _covering(places: slice, size: int) -> slice:
    return slice(places.start // size, math.ceil(places.stop / size))


def _repeated(scales: Rows, size: int, places: slice) -> Tensor:
    """The scale of each of these places, where one serves `size` of them."""
    values = scales(_covering(places, size)).float()[:, None].expand(-1, size).flatten()
    return values[places.start % size :][: places.stop - places.start]


def _eight_bits(stored: Stored, module: str) -> Layer:
    codes = stored.take(f"{module}.weight", ("int8",), (None, None))
    largest = stored.scales(f"{module}.SCB", (codes.rows, 1))
    stored.tensors.pop(f"{module}.weight_format", None)
    # Old releases could save the codes in a card's own order, and did not always say so. In order, a row reaches 127.
    first = slice(0, min(codes.rows, 64))
    reaches = codes.read(first).int().abs().amax(dim=1) >= 126
    if not (reaches | (largest.read(first)[:, 0] == 0)).all():
        raise stored.refusal(
            f"{module}.weight is stored in a GPU's own order", f"{module}.weight 是按 GPU 专用的顺序保存的"
        )
    scales = Weight("float32", largest.shape, lambda rows: largest.read(rows).float() / 127)
    return scaled(stored, codes.shape, (1, codes.shape[1]), codes.read, scales, 8, are_integers=True)
