"""compressed-tensors, which llm-compressor writes: integers of any width, FP8, NVFP4 and MXFP4."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..tensors import FLOAT_DTYPES
from ..weight import Weight
from .layers import FLOAT8_PRECISION, Layer, Rows, Shape, Stored, centred, grid_of, is_size, scaled, spellings
from .numbers import FLOAT4, fields, fields_down, look_up

FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
Scheme = dict[str, Any]  # the settings of a group of layers' weights


def compressed_layers(stored: Stored) -> Iterator[tuple[str, Layer]]:
    sparsity = stored.settings.get("sparsity_config")
    if not (isinstance(sparsity, dict) and sparsity.get("format") == "dense"):  # which stores its zeros as any value
        stored.require("sparsity_config")
    stored.require("moe_sparsity_config")
    stored.require("transform_config")
    stored.require("format", *FORMATS)
    groups = stored.settings.get("config_groups")
    found = (
        (group.get("weights") for group in groups.values() if isinstance(group, dict))
        if isinstance(groups, dict)
        else ()
    )
    schemes = [scheme for scheme in found if isinstance(scheme, dict) and scheme.get("num_bits") in range(1, 9)]
    for module in stored.modules_with("weight_packed"):
        yield f"{module}.weight", _packed(stored, f"{module}.weight", schemes)
    for module in stored.modules_with("weight"):
        if stored.tensors[f"{module}.weight"].dtype in ("int8", *FLOAT8_PRECISION):
            yield f"{module}.weight", _plain(stored, f"{module}.weight", schemes)


def _plain(stored: Stored, name: str, schemes: list[Scheme]) -> Layer:
    codes = stored.take(name, ("int8", *FLOAT8_PRECISION), (None, None))
    kind = "int" if codes.dtype == "int8" else "float"
    scheme = _scheme(stored, name, codes.shape, [each for each in schemes if each.get("type", "int") == kind])
    precision = scheme["num_bits"] if kind == "int" else FLOAT8_PRECISION[codes.dtype]
    return _layer(stored, name, codes.shape, codes.read, scheme, precision)


def _packed(stored: Stored, name: str, schemes: list[Scheme]) -> Layer:
    words = stored.take(f"{name}_packed", ("int32", "uint8"), (None, None))
    if words.dtype == "uint8":
        shape: Shape = (words.rows, words.shape[1] * 2)
        fitting = [each for each in schemes if each.get("type") == "float" and each["num_bits"] == 4]
        scheme = _scheme(stored, name, shape, fitting)
        return _layer(stored, name, shape, lambda rows: look_up(FLOAT4, fields(words.read(rows), 4)), scheme, 4)
    shape = tuple(stored.take(f"{name}_shape", ("int64", "int32"), (2,)).whole().tolist())
    integers = (each for each in schemes if each.get("type", "int") == "int")
    fitting = [each for each in integers if words.shape == (shape[0], math.ceil(shape[1] * each["num_bits"] / 32))]
    if not fitting:
        raise stored.misfit(f"{name}_packed", words)
    scheme = _scheme(stored, name, shape, fitting)
    bits = scheme["num_bits"]
    return _layer(
        stored, name, shape, lambda rows: centred(fields(words.read(rows), bits)[:, : shape[1]], bits), scheme, bits
    )


def _scheme(stored: Stored, name: str, shape: Shape, schemes: list[Scheme]) -> Scheme:
    """The one that the layer's scales fit. Its `targets` would need the loaded model's classes and names."""
    scales = stored.tensors.get(f"{name}_scale")
    if scales is None:
        raise stored.refusal(f"{name}_scale is missing", f"缺少 {name}_scale")
    blocks = ((scheme, _block(scheme, shape)) for scheme in schemes)
    fitting = [scheme for scheme, block in blocks if block and scales.shape in spellings(grid_of(shape, block))]
    if not fitting:
        raise stored.misfit(f"{name}_scale", scales)
    is_symmetric = f"{name}_zero_point" not in stored.tensors
    return next((scheme for scheme in fitting if scheme.get("symmetric", True) == is_symmetric), fitting[0])


def _block(scheme: Scheme, shape: Shape) -> Shape:
    """Empty if the strategy is not known."""
    structure = scheme.get("block_structure")
    group = (1, scheme.get("group_size"))
    blocks: dict[str, tuple[Any, ...]] = {
        "tensor": shape,
        "channel": (1, shape[1]),
        "group": group,
        "tensor_group": group,
        "block": tuple(structure) if isinstance(structure, list) else (),
    }
    block = blocks.get(str(scheme.get("strategy")), ())
    return block if len(block) == 2 and all(map(is_size, block)) else ()


def _layer(stored: Stored, name: str, shape: Shape, codes: Rows, scheme: Scheme, precision: int) -> Layer:
    block = _block(scheme, shape)
    scales = stored.scales(f"{name}_scale", grid_of(shape, block))
    if scheme["strategy"] == "tensor_group":
        scales = _divided(scales, stored.take(f"{name}_global_scale", FLOAT_DTYPES, (1,), ()))
    zeros = groups = None
    if f"{name}_zero_point" in stored.tensors or not scheme.get("symmetric", True):
        zeros = _zero_points(stored, f"{name}_zero_point", grid_of(shape, block), scheme["num_bits"])
    if f"{name}_g_idx" in stored.tensors or scheme.get("actorder") in (True, "group", "dynamic"):
        groups = stored.take(f"{name}_g_idx", ("int32", "int64"), shape[1:])
    are_integers = scheme.get("type", "int") == "int"
    return scaled(stored, shape, block, codes, scales, precision, zeros=zeros, groups=groups, are_integers=are_integers)


def _divided(scales: Weight, divisor: Weight) -> Weight:
    return replace(scales, dtype="float32", read=lambda rows: scales.read(rows).float() / divisor.whole().float())


def _zero_points(stored: Stored, name: str, grid: tuple[int, int], bits: int) -> Rows:
    if name in stored.tensors and stored.tensors[name].dtype == "int32":
        words = stored.take(name, ("int32",), (math.ceil(grid[0] * bits / 32), grid[1]))
        return lambda rows: centred(fields_down(words, bits, rows), bits)
    zeros = stored.take(name, ("int8", *FLOAT8_PRECISION), *spellings(grid))
    return lambda rows: zeros.read(rows).view(-1, grid[1])
