"""Choose each tensor's type in the file."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from ...common.text import DoctorError, Text
from ..files.reader import Checkpoint
from ..files.weight import Weight, in_floats, quantized
from ..quantizing.model import block_linears, quantize_checkpoint, require_a_dtype, require_bits
from .description import Description
from .rows import exactly_in_floats, matrix_of, stacked

BLOCK = 32  # the weights that share a scale in Q4_0 and Q8_0
ROUTERS = re.compile(r"ffn_gate_inp|indexer\.proj")  # llama.cpp wants these in F32, like every vector
# int4 costs most in the tables. The others are small, and calibration does not reach them.
IN_INT8 = re.compile(r"^(token_embd|output)\.|attn_k_b|indexer\.")
NOT_IN_BLOCKS = Text(
    "{count} tensors, such as {name}, are stored in floats: their rows or groups are not whole blocks of 32 weights.",
    "{count} 个张量（如 {name}）以浮点保存：它们的行或分组不是 32 个权重的整数倍。",
)
TOO_LARGE = Text(
    "{count} tensors, such as {name}, keep their own dtype: they hold values too large for float16.",
    "{count} 个张量（如 {name}）保留原数据类型：其中的数值超出了 float16 的范围。",
)


@dataclass(frozen=True)
class Storage:
    """What the user asked for. Making one raises DoctorError if a GGUF file cannot have it."""

    bits: int | None  # without them, nothing is quantized anew
    group_size: int | None
    dtype: str | None
    keeps_floats: bool = False  # `merge` leaves a layer in floats where rounding would take the fine-tune away

    def __post_init__(self) -> None:
        if self.bits is not None:
            require_bits(self.bits)
        if self.dtype is not None:
            require_a_dtype(self.dtype)
        size = self.group_size
        if size is not None and (type(size) is not int or size < 0 or size % BLOCK):
            raise DoctorError(
                f"GGUF has a scale for every {BLOCK} weights, so --group-size must be a multiple of that or 0, "
                f"not {size!r}",
                f"GGUF 每 {BLOCK} 个权重有一个缩放系数，因此 --group-size 必须是它的倍数或 0，不能是 {size!r}",
            )

    def may_round(self, weight: Weight) -> bool:
        return bool(weight.bits) or not self.keeps_floats


def with_codes(model: Checkpoint, storage: Storage) -> Checkpoint:
    """With the codes that `quantize` would choose for the layers that it knows. This reads the weights."""
    bits, group_size = storage.bits, storage.group_size
    assert bits
    linears = {name: model.weights[name] for name in block_linears(model.weights)}
    finer = [name for name, weight in linears.items() if storage.may_round(weight) and not 0 < weight.bits <= bits]
    fitting = [name for name in finer if linears[name].shape[1] % BLOCK == 0]
    if not fitting:
        return model
    target = quantize_checkpoint(model, bits, BLOCK if group_size is None else group_size)
    return replace(model, weights=model.weights | {name: target.weights[name] for name in fitting})


def stored_as(description: Description, storage: Storage) -> Description:
    """Each tensor gets the dtype, or the bits, that the file is to have."""
    tensors, dtype = {}, storage.dtype
    misfits: dict[Text, list[str]] = {NOT_IN_BLOCKS: [], TOO_LARGE: []}
    for name, weight in description.tensors.items():
        if len(weight.shape) == 1 or ROUTERS.search(name):
            tensors[name] = exactly_in_floats(weight)
            continue
        bits = storage.bits if storage.may_round(weight) or IN_INT8.search(name) else None
        if bits and weight.shape[-1] % BLOCK == 0:
            weight = _in_codes(name, weight, bits, storage.group_size)
        if weight.bits and (weight.group_size or weight.shape[-1]) % BLOCK == 0:
            tensors[name] = weight
            continue
        if bits or weight.bits:
            misfits[NOT_IN_BLOCKS].append(name)
        own = "float32" if weight.bits or weight.dtype == "float64" else weight.dtype
        if dtype == "float16" and own != dtype and _overflows_fp16(weight):
            misfits[TOO_LARGE].append(name)
            tensors[name] = replace(in_floats(weight), dtype=own)
        else:
            tensors[name] = replace(in_floats(weight), dtype=dtype or own)
    notes = (note.format(count=len(names), name=names[0]) for note, names in misfits.items() if names)
    return replace(description, tensors=tensors, notes=(*description.notes, *notes))


def _in_codes(name: str, weight: Weight, bits: int, group_size: int | None) -> Weight:
    if IN_INT8.search(name):
        bits, group_size = weight.bits or 8, None
    if group_size is None:  # codes that are fine enough are not rounded again
        group_size = weight.group_size if 0 < weight.bits <= bits else BLOCK
    if len(weight.shape) == 2:
        return quantized(name, weight, bits, group_size)
    return stacked([quantized(name, matrix_of(weight, number), bits, group_size) for number in range(weight.rows)])


def _overflows_fp16(weight: Weight) -> bool:
    return any(weight.read(rows).abs().max().half().isinf() for rows in weight.tiles())
