"""Read the header of a GGUF file. The makers' package needs NumPy, and takes seconds over a vocabulary."""

from __future__ import annotations

import math
import mmap
import re
import struct
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from glm_doctor_quant.checkpoint.reading import LFS_POINTER, POINTER, DamagedError, weight_files

from ...facts.target import Target
from ...facts.weights import Quantization, Weights

NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING = 8
# By ggml's number for each.
TENSOR_TYPES = (  # noqa: SIM905
    "F32 F16 Q4_0 Q4_1 ? ? Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S "
    "IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 ? ? ? TQ1_0 TQ2_0 ? ? ? MXFP4 NVFP4 Q1_0"
).split()
PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.I)
CUT_OFF = ("it is cut off, or its header is damaged", "文件不完整，或文件头已损坏")


class Stored(NamedTuple):
    offset: int
    kind: str
    elements: int


def is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf" and path.is_file()


def gguf_models(path: Path) -> list[Path]:
    """One file for each model, if this is a folder of GGUF files, and neither a project nor another kind of model."""
    files = sorted(filter(is_gguf, path.glob("*")), reverse=True)
    if not files or weight_files(path) or any(path.glob("*.py")):
        return []
    return sorted({PART.sub("", file.name): file for file in files}.values())


def probe_gguf(name: str, path: Path) -> Target:
    """A large model comes in several files, and any of them stands for all."""
    names = [path.name]
    if part := PART.search(path.name):
        names = [PART.sub(f"-{number + 1:05}-of-{part[2]}", path.name) for number in range(int(part[2]))]
    absent = tuple(file for file in names if not path.with_name(file).is_file())
    settings: dict[str, Any] = {}
    sizes: Counter[str] = Counter()
    count, damaged = 0, {}
    for file in sorted({*names} - {*absent}):
        try:
            own, tensors, data_bytes = _header(path.with_name(file))
            sizes += _bytes_by_kind(tensors, data_bytes)
        except DamagedError as error:
            damaged[file] = error.text
        else:
            settings |= own
            count += len(tensors)
    usual = max(sizes, key=sizes.__getitem__, default="")
    return Target(
        name,
        "gguf",
        str(path.parent),
        model_type=str(settings.get("general.architecture") or "") or None,
        quantization=Quantization("gguf", 0, usual),
        weights=Weights(tuple(names), count, dict(sizes.most_common()), absent, damaged),
    )


def _header(path: Path) -> tuple[dict[str, Any], list[Stored], int]:
    """The settings, the tensors in their order in the file, and the bytes that the file has for them."""
    with path.open("rb") as file:
        start = file.read(len(LFS_POINTER))
        if start == LFS_POINTER:
            raise DamagedError(POINTER.en, POINTER.zh)
        if not start.startswith((b"GGUF\2", b"GGUF\3")):
            raise DamagedError("it is not a GGUF file of version 2 or 3", "它不是版本 2 或 3 的 GGUF 文件")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                _, _, tensor_count, setting_count = _take(data, "IIQQ")
                settings = {_text(data): _value(data, *_take(data, "I")) for _ in range(setting_count)}
                tensors = sorted(_tensor(data) for _ in range(tensor_count))
                return settings, tensors, len(data) - data.tell() - -data.tell() % settings.get("general.alignment", 32)
            except (struct.error, ArithmeticError, ValueError, KeyError, TypeError, RecursionError):
                raise DamagedError(*CUT_OFF) from None


def _bytes_by_kind(tensors: list[Stored], data_bytes: int) -> Counter[str]:
    sizes: Counter[str] = Counter()
    elements: Counter[str] = Counter()
    for tensor, following in zip(tensors, tensors[1:]):
        sizes[tensor.kind] += following.offset - tensor.offset
        elements[tensor.kind] += tensor.elements
    if tensors:
        # The others of its kind tell how long the last one is, but for a little padding.
        last = tensors[-1]
        usual = last.elements * sizes[last.kind] // (elements[last.kind] or 1)
        if data_bytes - last.offset <= max(usual * 0.99 - 64, 0):
            raise DamagedError(*CUT_OFF)
        sizes[last.kind] += data_bytes - last.offset
    return sizes


def _take(data: mmap.mmap, layout: str) -> tuple[Any, ...]:
    return struct.unpack(f"<{layout}", data.read(struct.calcsize(f"<{layout}")))


def _text(data: mmap.mmap) -> str:
    start = data.tell() + 8
    data.seek(_take(data, "Q")[0], 1)  # which refuses to pass the end
    return data[start : min(data.tell(), start + 256)].decode(errors="replace")


def _value(data: mmap.mmap, kind: int) -> Any:
    """None for a list, which is passed over."""
    if kind in NUMBERS:
        return _take(data, NUMBERS[kind])[0]
    if kind == STRING:
        return _text(data)
    kind, count = _take(data, "IQ")
    if kind in NUMBERS:
        data.seek(count * struct.calcsize(NUMBERS[kind]), 1)
    elif kind == STRING:  # a vocabulary: this loop is most of the time
        end, length = data.tell(), struct.Struct("<Q").unpack_from
        for _ in range(count):
            end += 8 + length(data, end)[0]
        data.seek(end)
    else:
        for _ in range(count):
            _value(data, kind)
    return None


def _tensor(data: mmap.mmap) -> Stored:
    _text(data)
    *shape, kind, offset = _take(data, f"{min(_take(data, 'I')[0], 8)}QIQ")
    return Stored(offset, TENSOR_TYPES[kind] if kind < len(TENSOR_TYPES) else "?", math.prod(shape))
