"""List the tensors in a weights file from its header alone, and read small ones. Nothing here needs torch."""

from __future__ import annotations

import itertools
import json
import math
import operator
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from ...common.text import DoctorError, Text
from .tensors import ITEM_BYTES, STORED_DTYPES, DamagedError, TensorInfo, counts, span

LFS_POINTER = b"version https://git-lfs"
POINTER = Text("a Git LFS pointer, not the file itself", "只是 Git LFS 指针，不是文件本身")
LARGEST_SAFETENSORS_HEADER = 100_000_000  # the format's own limit
JSON_STARTS = (b"{", b" ", b"\t", b"\r", b"\n")
SAFETENSORS_NAMES = {name: alias for name, _, alias, _ in STORED_DTYPES if alias}
TORCH_NAMES = {alias: name for name, alias in SAFETENSORS_NAMES.items()}


def read_header(path: Path) -> dict[str, TensorInfo]:
    """Each tensor that the file holds. All of them lie inside it, or this raises DamagedError."""
    with path.open("rb") as file:
        try:
            return _tensors(file, path.stat().st_size, path.suffix == ".safetensors")
        except DamagedError:
            raise
        except Exception:  # a damaged header can fail its parser in any way
            raise DamagedError("cut off, or not a weights file", "文件不完整，或不是权重文件") from None


def _tensors(file: IO[bytes], size: int, named_safetensors: bool) -> dict[str, TensorInfo]:
    start = file.read(len(LFS_POINTER))
    if start == LFS_POINTER:
        raise DamagedError(POINTER.en, POINTER.zh)
    file.seek(0)
    is_safetensors = start[4:8] == b"\0\0\0\0" and start[8:9] in JSON_STARTS
    if named_safetensors and is_safetensors:
        return _safetensors(file, size)
    from .pickled import LEGACY, ZIP, pickled_tensors  # zipfile is slow to import

    if is_safetensors:
        raise DamagedError("a safetensors file under a pickle's name", "内容是 safetensors，却用了 pickle 的文件名")
    if not named_safetensors:
        return pickled_tensors(file, size)
    if start.startswith((ZIP, LEGACY)):
        raise DamagedError(
            "a pickle (torch.save) under a .safetensors name", "内容是 pickle（torch.save），却用了 .safetensors 文件名"
        )
    raise ValueError("no header")


def _safetensors(file: IO[bytes], size: int) -> dict[str, TensorInfo]:
    length = int.from_bytes(file.read(8), "little")
    if length > LARGEST_SAFETENSORS_HEADER:
        raise ValueError("header too large")
    header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    tensors = {}
    extents = []
    for name, entry in header.items():
        start, end = counts(entry["data_offsets"])
        shape = counts(entry["shape"])
        dtype = TORCH_NAMES.get(entry["dtype"]) or entry["dtype"].lower()
        if entry["dtype"] == "F4" and shape:  # safetensors counts values, and torch their pairs
            shape = (*shape[:-1], shape[-1] // 2)
        if end < start or (dtype in ITEM_BYTES and end - start != ITEM_BYTES[dtype] * math.prod(shape)):
            raise ValueError("a tensor's shape and size disagree")
        tensors[name] = TensorInfo(dtype, shape, end - start, 8 + length + start)
        extents.append((start, end))
    reached = 0
    for start, end in sorted(extents):
        if start != reached:
            raise ValueError("tensors overlap or leave a gap")
        reached = end
    if size != (expected := 8 + length + reached):
        raise DamagedError(
            f"{size:,} bytes where its header says {expected:,}",
            f"大小为 {size:,} 字节，而文件头声明 {expected:,} 字节",
        )
    return tensors


def data_offset(path: Path, info: TensorInfo) -> int:
    if info.offset is None:
        raise DoctorError(
            f"{path} is compressed or big-endian; load it with torch.load and save it again",
            f"{path} 经过压缩或是大端格式；请用 torch.load 读取后重新保存",
        )
    return info.offset


def read_bytes(path: Path, info: TensorInfo) -> bytes:
    """A small tensor's elements, little-endian, row after row."""
    with path.open("rb") as file:
        file.seek(data_offset(path, info))
        if info.strides is None:
            return file.read(info.bytes)
        item = ITEM_BYTES[info.dtype]
        stored = file.read(span(info.shape, info.strides) * item)
    elements = memoryview(stored).cast({1: "B", 2: "H", 4: "I", 8: "Q"}[item])  # type: ignore[call-overload]
    *outer, columns = info.shape
    step = info.strides[-1]
    starts = (sum(map(operator.mul, row, info.strides)) for row in itertools.product(*map(range, outer)))
    return b"".join(
        elements[start::step][:columns].tobytes() if step else elements[start : start + 1].tobytes() * columns
        for start in starts
    )


def safetensors_header(tensors: Mapping[str, tuple[str, tuple[int, ...]]]) -> tuple[bytes, dict[str, int]]:
    """The start of a file of tensors with these dtypes and shapes, and where in the file each one's data belongs."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    # Wide dtypes come first, which aligns every tensor for loaders that map the file.
    for name, (dtype, shape) in sorted(tensors.items(), key=lambda item: -ITEM_BYTES[item[1][0]]):
        start, end = end, end + ITEM_BYTES[dtype] * math.prod(shape)
        entries[name] = {"dtype": SAFETENSORS_NAMES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    offsets = {name: 8 + len(text) + entry["data_offsets"][0] for name, entry in list(entries.items())[1:]}
    return len(text).to_bytes(8, "little") + text, offsets


def write_safetensors(file: IO[bytes], tensors: Mapping[str, tuple[TensorInfo, bytes]]) -> None:
    """Write tensors as `read_header` and `read_bytes` gave them, under any names."""
    header, offsets = safetensors_header({name: (info.dtype, info.shape) for name, (info, _) in tensors.items()})
    file.write(header)
    file.writelines(tensors[name][1] for name in offsets)
