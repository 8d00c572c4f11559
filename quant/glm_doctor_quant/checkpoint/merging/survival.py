"""Measure how much of an adapter's change is left once the weights are rounded or quantized."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from ..files.weight import Weight

SAMPLE_TILE_WEIGHTS = 1 << 16
SAMPLE_EVERY = 64


class Survival(NamedTuple):
    share: float  # of the change, found in what is stored with the adapter less what would be stored without it
    noise: float  # the rounding error of the changed weights, as a multiple of the change


class Pair(NamedTuple):
    exact: Weight
    kept: Weight  # as it would be written


def measure_survival(changes: Iterable[tuple[Pair, Pair]]) -> Survival | None:
    """From a sample of the rows of each weight, before and after. None if those rows do not change."""
    wanted = kept = error = 0.0
    for before, after in changes:
        tiles = list(after.exact.tiles(SAMPLE_TILE_WEIGHTS))
        sample = tiles[::SAMPLE_EVERY]
        stands_for = len(tiles) / len(sample)
        for rows in sample:
            exact, stored = after.exact.read(rows), after.kept.stored(rows)
            change = (exact - before.exact.read(rows)).flatten().float()
            wanted += stands_for * float(change.dot(change))
            kept += stands_for * float(change.dot((stored - before.kept.stored(rows)).flatten()))
            error += stands_for * float((stored - exact).norm()) ** 2
    return Survival(min(max(kept / wanted, 0.0), 1.0), math.sqrt(error / wanted)) if wanted > 0 else None
