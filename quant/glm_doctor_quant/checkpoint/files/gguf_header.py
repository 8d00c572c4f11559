"""Read the header of a GGUF file. The makers' reader needs NumPy, and an array of its own for each token."""

from __future__ import annotations

import mmap
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

from .headers import LFS_POINTER, POINTER
from .tensors import DamagedError

NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING = 8
# By ggml's number for each.
TENSOR_TYPES = (  # noqa: SIM905
    "F32 F16 Q4_0 Q4_1 ? ? Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S "
    "IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 ? ? ? TQ1_0 TQ2_0 ? ? ? MXFP4 NVFP4 Q1_0"
).split()
GGUF_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.I)
CUT_OFF = ("it is cut off, or its header is damaged", "文件不完整，或文件头已损坏")
LONGEST_NAME, LONGEST_TEXT = 256, 1 << 20  # a damaged length must not fill the memory


class GgufTensor(NamedTuple):
    offset: int  # from the start of the file
    name: str
    kind: str
    shape: tuple[int, ...]  # in torch's order


class GgufHeader(NamedTuple):
    settings: dict[str, Any]
    tensors: list[GgufTensor]  # in their order in the file
    file_bytes: int


def gguf_parts(path: Path) -> list[Path]:
    """A large model comes in several files, and any of them stands for all."""
    if not (part := GGUF_PART.search(path.name)):
        return [path]
    return [
        path.with_name(GGUF_PART.sub(f"-{number + 1:05}-of-{part[2]}", path.name)) for number in range(int(part[2]))
    ]


def read_gguf_header(path: Path, with_lists: bool = False) -> GgufHeader:
    """Unless `with_lists`, a setting that is a list is passed over, and is None."""
    with path.open("rb") as file:
        start = file.read(len(LFS_POINTER))
        if start == LFS_POINTER:
            raise DamagedError(POINTER.en, POINTER.zh)
        if not start.startswith((b"GGUF\2", b"GGUF\3")):
            raise DamagedError("it is not a GGUF file of version 2 or 3", "它不是版本 2 或 3 的 GGUF 文件")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                _, _, tensor_count, setting_count = _take(data, "IIQQ")
                settings = {_text(data): _value(data, _take(data, "I")[0], with_lists) for _ in range(setting_count)}
                tensors = sorted(_tensor(data) for _ in range(tensor_count))
                first = data.tell() + -data.tell() % settings.get("general.alignment", 32)
            except (struct.error, ArithmeticError, ValueError, KeyError, TypeError, RecursionError):
                raise DamagedError(*CUT_OFF) from None
            return GgufHeader(settings, [one._replace(offset=first + one.offset) for one in tensors], len(data))


def _take(data: mmap.mmap, layout: str) -> tuple[Any, ...]:
    return struct.unpack(f"<{layout}", data.read(struct.calcsize(f"<{layout}")))


def _text(data: mmap.mmap, longest: int = LONGEST_NAME) -> str:
    start = data.tell() + 8
    data.seek(_take(data, "Q")[0], 1)  # which refuses to pass the end
    return data[start : min(data.tell(), start + longest)].decode(errors="replace")


def _value(data: mmap.mmap, kind: int, with_lists: bool) -> Any:
    if kind in NUMBERS:
        return _take(data, NUMBERS[kind])[0]
    if kind == STRING:
        return _text(data, LONGEST_TEXT if with_lists else LONGEST_NAME)
    kind, count = _take(data, "IQ")
    start = data.tell()
    if kind in NUMBERS:
        data.seek(count * struct.calcsize(NUMBERS[kind]), 1)
    elif kind == STRING:  # a vocabulary: this loop is most of the time
        end, length = start, struct.Struct("<Q").unpack_from
        for _ in range(count):
            end += 8 + length(data, end)[0]
        data.seek(end)
    else:
        for _ in range(count):
            _value(data, kind, with_lists=False)
    if not with_lists:
        return None
    data.seek(start)  # the list is now known to lie inside the file
    return [_value(data, kind, with_lists) for _ in range(count)]


def _tensor(data: mmap.mmap) -> GgufTensor:
    name = _text(data)
    *shape, kind, offset = _take(data, f"{min(_take(data, 'I')[0], 8)}QIQ")
    return GgufTensor(offset, name, TENSOR_TYPES[kind] if kind < len(TENSOR_TYPES) else "?", tuple(shape[::-1]))
