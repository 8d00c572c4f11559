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

NARROW_FLOATS = (torch.bfloat16, torch.float16)  # the coarsest first
ROW_MARGINS = 3, 8  # times what a right copy loses of a row. Between them, a row that is all lost is stray.
UNDERFLOW = 2e-4  # a group of smaller values may become zeros, because its scale is in fp16


class Grid(NamedTuple):
    """How finely a quantized weight is stored."""

    steps: float  # from zero to the largest value of a group
    group_size: int  # 0 for a whole row


class Storage(NamedTuple):
    dtype: torch.dtype
    grid: Grid | None  # if it is quantized


class Strays(NamedTuple):
    """The rows of a tensor that are far from the original's."""

    rows: int
    first: int
    last: int
    share: float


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
    strays: Strays | None


class Comparison(NamedTuple):
    differences: list[Difference]
    unmatched: list[str]  # the original's tensors that have no counterpart


def rounded_like(model: Version, original: Version) -> Version:
    """A right copy of the original that is stored as the model is. What it loses is what the model may lose."""
    own = model.floats.weights
    # One scale a row is the coarsest scheme in use, so it leaves room for GPTQ in groups too.
    grids = {name: Grid(2 ** (bits - 1) - 1, 0) for name, bits in model.bits.items()}
    kinds = {name: storage_of(weight, grids.get(name)) for name, weight in own.items() if weight.is_float}
    usual = Counter(kinds[name] for name in kinds if len(own[name].shape) > 1).most_common(1)[0][0]
    storage = {old: kinds[new] for old, new, _ in _counterparts(model, original)}
    weights = dict(original.floats.weights)
    for name, weight in weights.items():
        if weight.is_float:
            kind = storage.get(name, usual if len(weight.shape) == 2 else usual._replace(grid=None))
            if kind.grid and original.is_transposed(name):
                weights[name] = transposed(rounded(transposed(weight), kind))
            else:
                weights[name] = rounded(weight, kind)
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
        differences.append(difference(new, *weights, before))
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


def storage_of(weight: Weight, grid: Grid | None) -> Storage:
    """A float's dtype is the coarsest that holds its values: a model may have been in bf16 before it was saved."""
    if grid or not weight.rows:
        return Storage(weight.torch_dtype, grid)
    values = weight.read(next(weight.tiles(4096))).float()
    fitting = (dtype for dtype in NARROW_FLOATS if torch.equal(values.to(dtype).float(), values))
    return Storage(next(fitting, weight.torch_dtype) if values.any() else weight.torch_dtype, None)


def rounded(weight: Weight, storage: Storage) -> Weight:
    def read(rows: slice) -> Tensor:
        values = weight.read(rows)
        if not storage.grid:
            return values.to(storage.dtype)
        steps, group_size = storage.grid
        groups = values.float().reshape(-1, math.gcd(values.shape[-1], group_size))
        step = (groups.abs().amax(dim=-1, keepdim=True) / steps).clamp_(min=1e-30)
        return groups.div_(step).round_().mul_(step).view(values.shape)

    return replace(weight, read=read)


def difference(name: str, model: Weight, exact: Weight, copy: Weight, before: Weight | None) -> Difference:
    sums = torch.zeros(6, dtype=torch.float64)
    strays: list[int] = []
    common = min(model, exact, key=lambda weight: weight.rows)
    for rows in common.tiles():
        new, old, right = (weight.read(rows).float().flatten() for weight in (model, exact, copy))
        error, cost = new.sub_(old), right.sub_(old)
        sums[:4] += torch.stack([old @ old, error @ error, cost @ cost, error @ old])
        if before:
            change = old - before.read(rows).flatten()
            sums[4:] += torch.stack([change @ change, error @ change])
        if len(model.shape) > 1:
            strays += (_stray_rows(old, error, cost, rows.stop - rows.start) + rows.start).tolist()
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
        Strays(len(strays), strays[0], strays[-1], len(strays) / common.rows) if strays else None,
    )


def _stray_rows(old: Tensor, error: Tensor, cost: Tensor, rows: int) -> Tensor:
    """One wrong token or expert is lost in the rounding of its whole tensor, and not in that of its own row."""
    # Not squared, since an importance matrix may sacrifice a row's one large value.
    sizes, errors, costs = (values.view(rows, -1).abs().mean(dim=1) for values in (old, error, cost))
    allowed = (0.95 * sizes).clamp(ROW_MARGINS[0] * costs, ROW_MARGINS[1] * costs) + UNDERFLOW
    return torch.where(errors > allowed)[0]
