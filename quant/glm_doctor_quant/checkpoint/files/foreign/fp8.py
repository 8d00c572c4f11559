"""FP8, as GLM-4.5 and its successors are published, and as transformers, FBGEMM and vLLM write it."""

from __future__ import annotations

import math
from collections.abc import Iterator

from .layers import FLOAT8_PRECISION, Layer, Stored, grid_of, is_size, scaled


def fp8_layers(stored: Stored) -> Iterator[tuple[str, Layer]]:
    stated = stored.settings.get("weight_block_size")
    if not (isinstance(stated, list) and len(stated) == 2 and all(map(is_size, stated))):
        stored.require("weight_block_size")
    for module in stored.modules_with("weight"):
        name = f"{module}.weight"
        if stored.tensors[name].dtype not in FLOAT8_PRECISION:
            continue
        codes = stored.take(name, FLOAT8_PRECISION, (None, None))
        # Whatever its name says, `weight_scale_inv` multiplies too.
        scale = f"{name}_scale" if f"{name}_scale" in stored.tensors else f"{name}_scale_inv"
        if stated:
            block = tuple(stated)
        elif scale in stored.tensors and math.prod(stored.tensors[scale].shape) == 1:
            block = codes.shape
        else:
            block = (1, codes.shape[1])
        scales = stored.scales(scale, grid_of(codes.shape, block))
        yield name, scaled(stored, codes.shape, block, codes.read, scales, FLOAT8_PRECISION[codes.dtype])
