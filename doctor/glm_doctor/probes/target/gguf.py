"""What the header of a GGUF file says."""

from __future__ import annotations

import math
from collections import Counter
from pathlib import Path
from typing import Any

from glm_doctor_quant.checkpoint.reading import (
    CUT_OFF,
    GGUF_PART,
    DamagedError,
    GgufHeader,
    gguf_parts,
    read_gguf_header,
    weight_files,
)

from ...facts.target import Target
from ...facts.weights import Quantization, Weights


def is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf" and path.is_file()


def gguf_models(path: Path) -> list[Path]:
    """One file for each model, if this is a folder of GGUF files, and neither a project nor another kind of model."""
    files = sorted(filter(is_gguf, path.glob("*")), reverse=True)
    if not files or weight_files(path) or any(path.glob("*.py")):
        return []
    return sorted({GGUF_PART.sub("", file.name): file for file in files}.values())


def probe_gguf(name: str, path: Path) -> Target:
    names = [part.name for part in gguf_parts(path)]
    absent = tuple(file for file in names if not path.with_name(file).is_file())
    settings: dict[str, Any] = {}
    sizes: Counter[str] = Counter()
    count, damaged = 0, {}
    for file in sorted({*names} - {*absent}):
        try:
            header = read_gguf_header(path.with_name(file))
            sizes += _bytes_by_kind(header)
        except DamagedError as error:
            damaged[file] = error.text
        else:
            settings |= header.settings
            count += len(header.tensors)
    usual = max(sizes, key=sizes.__getitem__, default="")
    return Target(
        name,
        "gguf",
        str(path.parent),
        model_type=str(settings.get("general.architecture") or "") or None,
        quantization=Quantization("gguf", 0, usual),
        weights=Weights(tuple(names), count, dict(sizes.most_common()), absent, damaged),
    )


def _bytes_by_kind(header: GgufHeader) -> Counter[str]:
    tensors = header.tensors
    sizes: Counter[str] = Counter()
    elements: Counter[str] = Counter()
    for tensor, following in zip(tensors, tensors[1:]):
        sizes[tensor.kind] += following.offset - tensor.offset
        elements[tensor.kind] += math.prod(tensor.shape)
    if tensors:
        # The others of its kind tell how long the last one is, but for a little padding.
        last = tensors[-1]
        usual = math.prod(last.shape) * sizes[last.kind] // (elements[last.kind] or 1)
        if header.file_bytes - last.offset <= max(usual * 0.99 - 64, 0):
            raise DamagedError(*CUT_OFF)
        sizes[last.kind] += header.file_bytes - last.offset
    return sizes
