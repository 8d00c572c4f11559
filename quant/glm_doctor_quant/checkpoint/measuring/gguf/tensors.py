"""Pair a file's tensors with those that it should have, however each side has fused them, and compare each pair."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import gguf
import numpy as np

from ....common.families import ARCHITECTURES
from ...files.weight import Weight, are_equal, some_rows
from ...to_gguf.shapes import EMBEDDINGS, HEAD
from ..differences import NARROW_FLOATS, Difference, difference, rounded, storage_of
from .file import GgufFile
from .settings import ARCHITECTURE, settings_in_use

Weights = Mapping[str, Weight]

ROTATED = (".attn_q.weight", ".attn_k.weight", ".attn_q.bias", ".attn_k.bias", "[attn_q]", "[attn_k]")
PLAINLY_ROUNDED = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")  # the gguf package rounds these as llama.cpp does
BLOCK = re.compile(r"blk\.(\d+)\.")


class Part(NamedTuple):
    tensor: str  # in the file
    shown: str
    weight: Weight


class TensorComparison(NamedTuple):
    differences: list[Difference]
    absent: list[str]
    misshapen: dict[str, tuple[tuple[int, ...], tuple[int, ...]]]  # the file's shape, and the right one
    extra: list[str]
    is_quantized: bool
    # For some matrices, the share of their values that llama.cpp's plain rounding of the original gives too.
    plain_shares: dict[str, float]


def absent_by_its_own_settings(file: GgufFile) -> list[str]:
    """Of the tensors that every model of its architecture has."""
    rows = (row for row in ARCHITECTURES.values() if row.name == file.settings.get(ARCHITECTURE))
    roles = next(((*row.norms, "attn_output") for row in rows), ())
    blocks = range(min(settings_in_use(file.settings)["block_count"], len(file.kinds)))
    names = (EMBEDDINGS, *(f"blk.{block}.{role}.weight" for block in blocks for role in roles))
    return [name for name in names if name not in file.kinds]


def has_the_wrong_mlp(file: GgufFile) -> bool:
    """Each architecture takes the gate either by itself or fused, and llama.cpp refuses the other form."""
    rows = (row for row in ARCHITECTURES.values() if row.name == file.settings.get(ARCHITECTURE))
    is_fused = "blk.0.ffn_gate.weight" not in file.kinds
    return "blk.0.ffn_up.weight" in file.kinds and any(row.fused_mlp != is_fused for row in rows)


def compare_tensors(
    file: GgufFile,
    wanted: Weights,
    base: Weights,
    settings: Mapping[str, Any],
    progress: Callable[[int, int], object],
) -> TensorComparison:
    """`base` is `wanted` before its adapter, or empty. `settings` are the original's."""
    found, exact, before = (_parts(weights, settings) for weights in (file.weights, wanted, base))
    # Without an output layer, llama.cpp uses the embeddings.
    if HEAD in found:
        exact.setdefault(HEAD, exact[EMBEDDINGS])
    elif HEAD in exact and are_equal(exact[HEAD].weight, exact[EMBEDDINGS].weight):
        del exact[HEAD]
    has_imatrix = any(key.startswith("quantize.imatrix.") for key in file.settings)
    blocks = settings["block_count"]
    unread = {_slot(name) for name in file.kinds if name not in file.weights}
    result = TensorComparison([], [], {}, [], bool(file.grids), {})
    for done, (name, (_, _, right)) in enumerate(exact.items(), 1):
        if name not in found:
            if _slot(name) not in unread and _has_an_effect(name, right, blocks):
                result.absent.append(exact[name].tensor)
            continue
        tensor, shown, weight = found[name]
        first = 1 if name in (EMBEDDINGS, HEAD) else 0  # a converter may pad the vocabulary, or drop its padding
        if weight.shape[first:] != right.shape[first:]:
            result.misshapen[shown] = weight.shape, right.shape
            continue
        copy = rounded(right, storage_of(weight, file.grids.get(tensor)))
        plain = before[name].weight if name in before and before[name].weight.shape == right.shape else None
        result.differences.append(difference(shown, weight, right, copy, plain))
        if file.kinds[tensor] in PLAINLY_ROUNDED and not has_imatrix and len(right.shape) == 2 and BLOCK.match(name):
            result.plain_shares[shown] = _plain_share(weight, right, file.kinds[tensor])
        progress(done, len(exact))
    for name, part in found.items():
        if name not in exact and _has_an_effect(name, part.weight, blocks):
            result.extra.append(part.tensor)
    return result._replace(absent=[*dict.fromkeys(result.absent)], extra=[*dict.fromkeys(result.extra)])


def _plain_share(weight: Weight, right: Weight, kind: str) -> float:
    """`llama-quantize` starts from a file in floats, which may have rounded the original to 16 bits."""
    rows, ggml_type = next(weight.tiles(1 << 16)), gguf.GGMLQuantizationType[kind]
    found, exact = weight.read(rows).numpy(), right.read(rows).float()
    starts = (exact.to(dtype).float().numpy() for dtype in (exact.dtype, *NARROW_FLOATS))
    with np.errstate(all="ignore"):
        results = [gguf.dequantize(gguf.quantize(start, ggml_type), ggml_type) for start in starts]
    return max(float((again == found).mean()) for again in results)


def _parts(weights: Weights, settings: Mapping[str, Any]) -> dict[str, Part]:
    """By the names that they have where nothing is fused."""
    parts = {}
    for name, weight in weights.items():
        pieces = dict(_unfused(name, weight, settings)) or {name: weight}
        for own, piece in pieces.items():
            parts[own] = Part(name, f"{name}[{own.split('.')[-2]}]" if len(pieces) > 1 else name, piece)
    return parts


def _unfused(name: str, weight: Weight, settings: Mapping[str, Any]) -> Iterator[tuple[str, Weight]]:
    if ".attn_qkv." in name:
        size = settings["attention.key_length"]
        query, key = size * settings["attention.head_count"], size * settings["attention.head_count_kv"]
        if weight.rows == query + 2 * key:
            for letter, start, count in zip("qkv", (0, query, query + key), (query, key, key)):
                yield name.replace("qkv", letter), some_rows(weight, start, count)
    elif ".ffn_up." in name and weight.rows == 2 * settings["feed_forward_length"]:
        for half, role in enumerate(("gate", "up")):
            yield name.replace("up", role), some_rows(weight, half * weight.rows // 2, weight.rows // 2)
    elif ".ffn_gate_up_exps." in name and len(weight.shape) == 3:
        for half, role in enumerate(("gate", "up")):
            yield name.replace("gate_up", role), _half_of_each(weight, half)


def _half_of_each(stack: Weight, half: int) -> Weight:
    count, rows, columns = stack.shape
    part = slice(half * (rows // 2), (half + 1) * (rows // 2))
    return replace(stack, shape=(count, rows // 2, columns), read=lambda experts: stack.read(experts)[:, part])


def _slot(name: str) -> str:
    """The same for a fused tensor and its parts."""
    return re.sub(r"(?<=attn_)(qkv|q|k|v)(?=\.)|(?<=ffn_)(gate_up|gate|up)", "", name)


def _has_an_effect(name: str, weight: Weight, blocks: int) -> bool:
    """Blocks after the last only guess further tokens. Latent attention runs on the two halves of `attn_kv_b`."""
    if (block := BLOCK.match(name)) and int(block[1]) >= blocks:
        return False
    if name.endswith(".bias"):
        return bool(weight.whole().any())
    return ".attn_kv_b." not in name
