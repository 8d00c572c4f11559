"""Find NaN, infinity and stretches of zeros in a model's weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...common.text import DoctorError
from ..adapter.base_model import leaf_of
from ..files.weight import Weight, require_finite

SHORTEST_STRETCH = 1024  # values; a page of a file has at least as many
EDGE = 32  # the values beside a stretch that show whether it cuts into a live row
SHARE_OF_ROWS = 1 / 16  # trained models have a few dead rows


class Damage(NamedTuple):
    tensor: str
    kind: Literal["not_finite", "cut", "empty_rows"]  # zeros that start or end inside a row are a cut
    first_row: int
    last_row: int


class Inspection:
    """Looks at each tile as the running model reads it, so that a large model is read from the disk only once."""

    def __init__(self, weights: Mapping[str, Weight]) -> None:
        self._plain = {name: weight for name, weight in weights.items() if weight.is_float}
        self._seen = dict.fromkeys(self._plain, 0)  # rows, from the first
        self._suspects: set[str] = set()
        watched = {name: replace(weight, read=partial(self._read, name)) for name, weight in self._plain.items()}
        self.weights = {**weights, **watched}

    def damage(self, progress: Callable[[int, int], object]) -> list[Damage]:
        """This reads what the model has not: idle experts, the embeddings, a vision tower."""
        found: list[Damage] = []
        for done, (name, weight) in enumerate(self._plain.items(), 1):
            for rows in weight.tiles():
                if rows.stop > self._seen[name]:
                    self._read(name, rows)
            if name in self._suspects:
                found += _not_finite(name, weight) or _zeroed(name, weight)
            progress(done, len(self._plain))
        return found

    def _read(self, name: str, rows: slice) -> Tensor:
        values = self._plain[name].read(rows)
        if rows.start <= self._seen[name] < rows.stop:
            self._seen[name] = rows.stop
            if not _is_finite(name, values) or _may_have_a_stretch(values):
                self._suspects.add(name)
        return values


def _is_finite(name: str, values: Tensor) -> bool:
    try:
        require_finite(name, values)
    except DoctorError:
        return False
    return True


def _may_have_a_stretch(values: Tensor) -> bool:
    zeros = (values.flatten()[:: SHORTEST_STRETCH // 32].float() == 0).numpy()
    return bool(zeros[: len(zeros) // 16 * 16].reshape(-1, 16).all(axis=1).any())


def _not_finite(name: str, weight: Weight) -> list[Damage]:
    bad: list[int] = []
    for rows in weight.tiles():
        if not _is_finite(name, values := weight.read(rows)):
            is_whole = values.float().isfinite().reshape(rows.stop - rows.start, -1).all(dim=1)
            bad += (torch.where(~is_whole)[0][[0, -1]] + rows.start).tolist()
    return [Damage(name, "not_finite", bad[0], bad[-1])] if bad else []


def _zeroed(name: str, weight: Weight) -> list[Damage]:
    if len(weight.shape) < 2 or not leaf_of(name):  # a bias or a mask may be zeros
        return []
    width = math.prod(weight.shape[1:])
    found = []
    for start, stop in _stretches(weight):
        rows = start // width, (stop - 1) // width
        first, last = (weight.read(slice(row, row + 1)).flatten() != 0 for row in rows)
        before, after = first[: start % width], last[(stop - 1) % width + 1 :]
        # A quantized row beside an empty one may well end in a few zeros of its own.
        edges = (
            edge for edge, part in ((before[-EDGE:], before), (after[:EDGE], after)) if len(part) <= width - EDGE // 4
        )
        if any(len(edge) >= EDGE // 4 and edge.float().mean() > 0.5 for edge in edges):
            found.append(Damage(name, "cut", *rows))
        elif stop - start >= max(2, SHARE_OF_ROWS * weight.rows) * width:
            found.append(Damage(name, "empty_rows", *rows))
    return found


def _stretches(weight: Weight) -> Iterator[tuple[int, int]]:
    """Where each long run of zeros starts and stops, with the weight as one line of values."""
    width = math.prod(weight.shape[1:])
    last = -1  # the place of the latest value that is not zero
    for rows in weight.tiles():
        places = np.append(last, np.flatnonzero((weight.read(rows).float() != 0).numpy()) + rows.start * width)
        if rows.stop == weight.rows:
            places = np.append(places, weight.rows * width)
        for gap in np.flatnonzero(np.diff(places) > SHORTEST_STRETCH):
            yield int(places[gap]) + 1, int(places[gap + 1])
        last = places[-1]
