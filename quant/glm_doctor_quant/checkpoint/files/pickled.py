"""Find the tensors in a file that `torch.save` wrote. Nothing that the pickle names is imported or run."""

from __future__ import annotations

import io
import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from .tensors import ITEM_BYTES, STORED_DTYPES, DamagedError, TensorInfo, counts, span

ZIP = b"PK\x03\x04"
LEGACY = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46"  # the start of the magic number, pickled
LARGEST_PICKLE = 100_000_000
STORAGE_DTYPES = {storage: name for name, _, _, storage in STORED_DTYPES if storage} | {"UntypedStorage": "uint8"}

Extents = dict[str, tuple["int | None", int]]  # each storage's offset in the file, and its size


class _Storage(NamedTuple):
    key: str
    dtype: str


class _View(NamedTuple):
    key: str
    dtype: str
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def pickled_tensors(file: IO[bytes], size: int) -> dict[str, TensorInfo]:
    is_zip = file.read(len(ZIP)) == ZIP
    file.seek(0)
    state, extents = _zipped(file) if is_zip else _legacy(file, size)
    if any(offset is not None and offset + length > size for offset, length in extents.values()):
        raise _cut_off()
    if isinstance(state, _Inert) and not state:
        raise ValueError("not a dictionary of tensors")
    views = (found for name, value in state.items() for found in _views(str(name), value))
    return {name: _located(view, extents) for name, view in views}


def _views(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, _View]]:
    """bitsandbytes once kept a layer's scales in nested lists. Each tensor there is named by its place."""
    if isinstance(value, _View):
        yield name, value
    elif isinstance(value, (list, tuple)) and ".quant_state" in name and depth < 3:
        for place, item in enumerate(value[:8]):
            yield from _views(f"{name}.{place}", item, depth + 1)


def _cut_off() -> DamagedError:
    return DamagedError("cut off before its end", "文件不完整，末尾缺失")


def _zipped(file: IO[bytes]) -> tuple[Any, Extents]:
    try:
        archive = zipfile.ZipFile(file)
    except zipfile.BadZipFile:  # a zip's directory is at its end
        raise _cut_off() from None
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    if members["data.pkl"].file_size > LARGEST_PICKLE:
        raise ValueError("pickle too large")
    state = _InertUnpickler(io.BytesIO(_member_bytes(archive, members["data.pkl"], LARGEST_PICKLE))).load()
    little_endian = "byteorder" not in members or _member_bytes(archive, members["byteorder"], 6) == b"little"
    extents: Extents = {}
    for name, member in members.items():
        if name.startswith("data/"):
            file.seek(member.header_offset + 26)
            start = member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))  # past its name and padding
            is_plain = little_endian and member.compress_type == zipfile.ZIP_STORED
            extents[name[5:]] = (start if is_plain else None, member.file_size)
    return state, extents


def _member_bytes(archive: zipfile.ZipFile, member: zipfile.ZipInfo, most: int) -> bytes:
    # torch does not compare checksums, and can be told to write none. zipfile compares only one that it has.
    del member.CRC
    return archive.open(member).read(most)


def _legacy(file: IO[bytes], size: int) -> tuple[Any, Extents]:
    """Before torch 1.6: a magic number, a version, facts about the machine, the state, its keys, then the storages."""
    readers = [_InertUnpickler(file) for _ in range(5)]
    *_, state, order = (each.load() for each in readers)
    extents: Extents = {}
    position = file.tell()
    for key in order:
        if position + 8 > size:
            raise _cut_off()
        file.seek(position)
        length = int.from_bytes(file.read(8), "little") * ITEM_BYTES[readers[3].dtypes[key]]
        extents[key] = (position + 8, length)
        position += 8 + length
    return state, extents


def _located(view: _View, extents: Extents) -> TensorInfo:
    offset, length = extents[view.key]
    item = ITEM_BYTES[view.dtype]
    elements = math.prod(view.shape)
    shape = view.shape
    if len(view.strides) != len(shape) or (elements and (view.start + span(shape, view.strides)) * item > length):
        raise ValueError("a tensor lies outside its storage")
    contiguous = not elements or all(
        shape[axis] == 1 or stride == math.prod(shape[axis + 1 :]) for axis, stride in enumerate(view.strides)
    )
    start = None if offset is None else offset + (view.start * item if elements else 0)
    return TensorInfo(view.dtype, shape, elements * item, start, None if contiguous else view.strides)


class _Inert(dict[Any, Any]):
    """Stands for any class or function that a pickle names, and for whatever calling it would return.

    It is a dictionary, because weights are saved in dictionaries of many classes.
    """

    name = ""
    __hash__, __eq__ = object.__hash__, object.__eq__  # type: ignore[assignment]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls.name in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_qtensor"):
            storage, start, shape, strides = args[:4]
            dtype = args[6].name if cls.name.endswith("3") else storage.dtype
            return _View(storage.key, dtype, counts([start])[0], counts(shape), counts(strides))
        if cls.name == "_rebuild_from_type_v2":  # a tensor with attributes of its own
            return args[0](*args[2])
        if cls.name.startswith(("_rebuild_parameter", "_rebuild_device_tensor_from_cpu_tensor")):
            return args[0]
        return super().__new__(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass

    def extend(self, items: Any) -> None:
        """A pickle fills a list of any class this way."""

    append = extend


# The C unpickler sizes its memo by a number in the file, so one damaged byte can make it fill gigabytes.
class _InertUnpickler(pickle._Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.dtypes: dict[str, str] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return lambda *items: OrderedDict(*items)
        return type("Inert", (_Inert,), {"name": name})

    def persistent_load(self, pid: Any) -> _Storage:
        self.dtypes[pid[2]] = STORAGE_DTYPES[pid[1].name]
        return _Storage(pid[2], self.dtypes[pid[2]])
