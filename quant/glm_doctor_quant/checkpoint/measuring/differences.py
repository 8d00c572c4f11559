"""Compare a model's weights with its original's, and with what storing them in the model's way must cost."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...common.families import EMBEDDINGS, HEADS, family_of
from ..adapter.base_model import leaf_of
from ..adapter.names import Names
from ..converting.model import native_modules, split_rows
from ..files.quantized_config import layer_pattern
from ..files.weight import Weight, transposed
from .versions import Version

Storage = tuple[torch.dtype, int]  # a float's dtype, and the bits if it is quantized
NARROW_FLOATS = (torch.bfloat16, torch.float16)  # the coarsest first


class Difference(NamedTuple):
    """The lengths are those of whole tensors."""

    tensor: str
    role: str  # its name without the layer's number
    is_matrix: bool
    length: float  # of the original
    error: float  # the length of the model's less the original's
    cost: float  # the same for a right copy
    slope: float  # how many times the model's holds the original's: 1 for a fine-tune, 0 for unrelated values
    adapted: float  # the length of the adapter's change
    adapter_slope: float  # how many times the model's holds that change
    values: int  # how many it has


class Comparison(NamedTuple):
    differences: list[Difference]
    unmatched: list[str]  # the original's tensors that have no counterpart


def rounded_like(model: Version, original: Version) -> Version:
    """A right copy of the original that is stored as the model is. What it loses is what the model may lose."""
    kinds = {name: _storage(model, name) for name, weight in model.floats.weights.items() if weight.is_float}
    usual = Counter(kinds[name] for name in kinds if len(model.floats.weights[name].shape) > 1).most_common(1)[0][0]
    storage = {old: kinds[new] for old, new, _ in _counterparts(model, original)}
    weights = dict(original.floats.weights)
    for name, weight in weights.items():
        if weight.is_float:
            dtype, bits = storage.get(name, usual if len(weight.shape) == 2 else (usual[0], 0))
            if bits and original.is_transposed(name):
                weights[name] = transposed(_rounded(transposed(weight), dtype, bits))
            else:
                weights[name] = _rounded(weight, dtype, bits)
    return original.with_weights(weights)


def compare_weights(
    model: Version, original: Version, copy: Version, base: Version, progress: Callable[[int, int], object]
) -> Comparison:
    """`copy` is from `rounded_like`. `base` is the original without its adapter, or else the original."""
    pairs = [*_counterparts(model, original)]
    differences = []
    for done, (old, new, part) in enumerate(pairs, 1):
        exact, plain = original.floats.weights[old], base.floats.weights.get(old)
        before = part(plain) if plain and plain is not exact and plain.shape == exact.shape else None
        weights = model.floats.weights[new], part(exact), part(copy.floats.weights[old])
        differences.append(_difference(new, *weights, before))
        progress(done, len(pairs))
    matched = {old for old, _, _ in pairs}
    parameters = (name for name in original.floats.weights if name.endswith(".weight"))
    return Comparison(differences, [name for name in parameters if name not in matched])


def _counterparts(model: Version, original: Version) -> Iterator[tuple[str, str, Callable[[Weight], Weight]]]:
    """A tensor's name in the original and in the model, and how to take the model's part from the original's."""
    own = model.floats.weights
    names = Names(name for name, weight in own.items() if weight.is_float)
    for old, weight in original.floats.weights.items():
        module, _, kind = old.rpartition(".")
        if not weight.is_float or kind == "inv_freq":  # the code works it out again, in any dtype
            continue
        if new := names.find(old):
            if own[new].shape[1:] == weight.shape[1:]:  # a table may have gained rows
                yield old, new, lambda whole: whole
            continue
        natives = [f"{native}.{kind}" for native in native_modules(module)]
        if natives and all(new in own and own[new].shape[1:] == weight.shape[1:] for new in natives):
            for new in natives:
                yield old, new, partial(_part, new, natives, own[natives[0]].rows)
    # The original's head may be its embeddings, where the model has a copy.
    head = names.find(f"{family_of(model.floats.config).layers.head}.weight")
    if head and not any(leaf_of(old) in (*HEADS, leaf_of(head)) for old in original.floats.weights):
        for old in original.floats.weights:
            if leaf_of(old) in EMBEDDINGS and own[head].shape == original.floats.weights[old].shape:
                yield old, head, lambda whole: whole


def _part(name: str, names: list[str], query_rows: int, whole: Weight) -> Weight:
    return split_rows(whole, names, query_rows)[name]


def _storage(model: Version, name: str) -> Storage:
    """A float's dtype is the coarsest that holds its values: a model may have been in bf16 before it was saved."""
    weight = model.floats.weights[name]
    if name in model.bits or not weight.rows:
        return weight.torch_dtype, model.bits.get(name, 0)
    values = weight.read(next(weight.tiles(4096))).float()
    fitting = (dtype for dtype in NARROW_FLOATS if torch.equal(values.to(dtype).float(), values))
    return next(fitting, weight.torch_dtype) if values.any() else weight.torch_dtype, 0


def _rounded(weight: Weight, dtype: torch.dtype, bits: int) -> Weight:
    def read(rows: slice) -> Tensor:
        values = weight.read(rows)
        if not bits:
            return values.to(dtype)
        # One symmetric scale a row is the coarsest scheme in use, so no right copy of these bits loses more.
        values = values.float()
        step = (values.abs().amax(dim=-1, keepdim=True) / (2 ** (bits - 1) - 1)).clamp_(min=1e-30)
        return values.div_(step).round_().mul_(step)

    return replace(weight, read=read)


def _difference(name: str, model: Weight, exact: Weight, copy: Weight, before: Weight | None) -> Difference:
    sums = torch.zeros(6, dtype=torch.float64)
    common = min(model, exact, key=lambda weight: weight.rows)
    for rows in common.tiles():
        new, old, rounded = (weight.read(rows).float().flatten() for weight in (model, exact, copy))
        error, cost = new.sub_(old), rounded.sub_(old)
        sums[:4] += torch.stack([old @ old, error @ error, cost @ cost, error @ old])
        if before:
            change = old - before.read(rows).flatten()
            sums[4:] += torch.stack([change @ change, error @ change])
    length, errors, costs, along, adapted, along_change = sums.tolist()
    return Difference(
        name,
        layer_pattern(name),
        len(model.shape) > 1,
        math.sqrt(length),
        math.sqrt(errors),
        math.sqrt(costs),
        1 + along / length if length else 1.0,
        math.sqrt(adapted),
        1 + along_change / adapted if adapted else 1.0,
        math.prod(common.shape),
    )
