"""What is known of a stored tensor before it is read."""

from __future__ import annotations

import re
from typing import NamedTuple

from ...common.families import BLOCK_LINEARS, FAMILIES, of_all
from ...common.text import DoctorError

STORED_DTYPES = (  # torch's name, bytes, in safetensors, in a pickle
    ("float64", 8, "F64", "DoubleStorage"),
    ("float32", 4, "F32", "FloatStorage"),
    ("float16", 2, "F16", "HalfStorage"),
    ("bfloat16", 2, "BF16", "BFloat16Storage"),
    ("float8_e4m3fn", 1, "F8_E4M3", None),
    ("float8_e5m2", 1, "F8_E5M2", None),
    ("float8_e4m3fnuz", 1, "F8_E4M3FNUZ", None),
    ("float8_e5m2fnuz", 1, "F8_E5M2FNUZ", None),
    ("float8_e8m0fnu", 1, "F8_E8M0", None),
    ("float4_e2m1fn_x2", 1, "F4", None),  # an element is a pair of values
    ("complex128", 16, None, "ComplexDoubleStorage"),
    ("complex32", 4, None, None),
    ("complex64", 8, "C64", "ComplexFloatStorage"),
    ("int64", 8, "I64", "LongStorage"),
    ("int32", 4, "I32", "IntStorage"),
    ("int16", 2, "I16", "ShortStorage"),
    ("int8", 1, "I8", "CharStorage"),
    ("uint64", 8, "U64", None),
    ("uint32", 4, "U32", None),
    ("uint16", 2, "U16", None),
    ("uint8", 1, "U8", "ByteStorage"),
    ("bool", 1, "BOOL", "BoolStorage"),
    ("bits16", 2, None, None),
    *((f"bits{form}", 1, None, None) for form in ("8", "4x2", "2x4", "1x8")),
    ("qint32", 4, None, "QInt32Storage"),
    ("qint8", 1, None, "QInt8Storage"),
    *((f"quint{form}", 1, None, f"QUInt{form}Storage") for form in ("8", "4x2", "2x4")),
)
LAYER = re.compile(r"(?<=\.)\d+(?=\.)")  # the number of a block, or of an expert, in a tensor's name
ANY_BLOCKS = "|".join(of_all(lambda family: [family.layers.blocks], FAMILIES))
# Only the path to the block tells: CogVLM's text blocks have layers for image tokens, named `vision_*`.
IN_A_TEXT_BLOCK = re.compile(rf"(?:(?:(?!vision|visual|image|audio).)*\.)?(?:{ANY_BLOCKS})\.\d+\.")
FLOAT_DTYPES = ("float32", "float16", "bfloat16")
ITEM_BYTES = {name: size for name, size, _, _ in STORED_DTYPES}


class TensorInfo(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    bytes: int
    offset: int | None  # of the first element in the file; None where the file does not hold the plain bytes
    strides: tuple[int, ...] | None = None  # in elements, for a pickled view that is not contiguous


class DamagedError(DoctorError):
    """A weights file cannot be read. The message gives the cause, and leaves naming the file to the caller."""


def is_block_linear(name: str) -> bool:
    """Whether a matrix of this name is one that we quantize."""
    module, _, part = name.rpartition(".")
    return part == "weight" and module.rpartition(".")[2] in BLOCK_LINEARS and bool(IN_A_TEXT_BLOCK.match(name))


def span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """How many elements lie from a view's first to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))


def counts(values: object) -> tuple[int, ...]:
    """A shape or the like, from a header that may hold anything."""
    if not isinstance(values, (list, tuple)):
        raise ValueError("not a list")
    for value in values:
        if type(value) is not int or not 0 <= value < 1 << 63:
            raise ValueError("not a count")
    return tuple(values)
