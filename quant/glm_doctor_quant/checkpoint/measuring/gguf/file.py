"""A GGUF file's settings, and its tensors as floats that are decoded a few rows at a time."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor

from ....common.text import DoctorError
from ...files.gguf_header import CUT_OFF, GgufTensor, gguf_parts, read_gguf_header
from ...files.tensors import DamagedError
from ...files.weight import Weight
from ..differences import Grid

FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
USUAL_BLOCK = 32
FEWEST_STEPS = 1.5  # the types under two bits have codebooks, which lose no more than this
SCALE_FIRST = ("Q4_0", "Q8_0")  # each block is a scale in fp16 and its codes


class GgufFile(NamedTuple):
    settings: dict[str, Any]
    kinds: dict[str, str]  # ggml's type of each tensor
    weights: dict[str, Weight]  # those that the gguf package can decode
    grids: dict[str, Grid]  # of those that are quantized


def read_gguf(path: Path) -> GgufFile:
    file = GgufFile({}, {}, {}, {})
    for part in gguf_parts(path):
        settings, tensors, file_bytes = read_gguf_header(part, with_lists=True)
        file.settings.update(settings)
        for tensor, end in zip(tensors, [*(one.offset for one in tensors[1:]), file_bytes]):
            if tensor.name in file.kinds:
                raise DamagedError(f"it has {tensor.name} twice", f"{tensor.name} 出现了两次")
            file.kinds[tensor.name] = tensor.kind
            if tensor.kind in FLOATS or hasattr(gguf.quants, tensor.kind):
                stored = Stored(part, tensor, end)
                file.weights[tensor.name] = Weight(FLOATS.get(tensor.kind, "float32"), stored.shape, stored.read)
                if tensor.kind not in FLOATS:
                    file.grids[tensor.name] = stored.grid()
    return file


class Stored:
    """A tensor's bytes, which must stop by `end`. A line is its last axis, and is made of whole blocks."""

    def __init__(self, path: Path, tensor: GgufTensor, end: int) -> None:
        self.path, self.offset, self.shape = path, tensor.offset, tensor.shape or (1,)
        self.kind = gguf.GGMLQuantizationType[tensor.kind]
        self.block, self.block_bytes = gguf.GGML_QUANT_SIZES[self.kind]
        self.lines, self.line_bytes = math.prod(self.shape[:-1]), self.shape[-1] // self.block * self.block_bytes
        if self.shape[-1] % self.block or not 0 < self.lines * self.line_bytes <= end - self.offset:
            raise DamagedError(*CUT_OFF)

    def read(self, rows: slice) -> Tensor:
        if len(self.shape) == 1:
            return self._decoded(self._lines(0, 1))[rows]
        lines = self.lines // self.shape[0]
        return self._decoded(self._lines(rows.start * lines, rows.stop * lines)).view(-1, *self.shape[1:])

    def grid(self) -> Grid:
        """Each of ggml's types loses about what Q4_0 would with as many bits: 4.5 of them give 8 steps."""
        bits = 8 * self.block_bytes / self.block
        return Grid(max(2 ** (bits - 1.5), FEWEST_STEPS), self._values_with_one_scale())

    def _values_with_one_scale(self) -> int:
        """Codes that come unchanged from a coarser scheme repeat a scale over several blocks."""
        if self.kind.name not in SCALE_FIRST:
            return USUAL_BLOCK
        scales = self._lines(0, min(self.lines, 64)).view(np.uint16)[:, :: self.block_bytes // 2]
        changes = np.flatnonzero((scales[:, 1:] != scales[:, :-1]).any(axis=0)) + 1
        return self.block * math.gcd(scales.shape[1], *changes.tolist())

    def _lines(self, start: int, stop: int) -> np.ndarray:
        size = (stop - start) * self.line_bytes
        data = np.fromfile(self.path, np.uint8, size, offset=self.offset + start * self.line_bytes)
        if len(data) != size:
            raise DoctorError(f"{self.path} changed while it was being read", f"{self.path} 在读取过程中被修改")
        return data.reshape(-1, self.line_bytes)

    def _decoded(self, lines: np.ndarray) -> Tensor:
        if self.kind.name in FLOATS:
            return torch.from_numpy(lines.ravel()).view(getattr(torch, FLOATS[self.kind.name]))
        with np.errstate(all="ignore"):  # a scale may be infinite
            return torch.from_numpy(gguf.dequantize(lines.ravel(), self.kind))
