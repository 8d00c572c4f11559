"""Bars and curves for a terminal. They are ASCII, because a GBK console draws block characters twice as wide."""

from __future__ import annotations

import math
import shutil
from collections.abc import Callable, Iterator
from typing import Any

from glm_doctor_quant.common.text import Language

from ..findings import Bars, Curve, Picture
from .markup import padded, plain, width_of

CURVE_ROWS = 8


def drawn(picture: Picture, shown: Callable[[str], str] = str) -> list[str]:
    """The lines of a picture, without its title. `shown` gives a label as the reader may see it."""
    if not picture.values:
        return []
    return [*_bars(picture, shown)] if isinstance(picture, Bars) else [*_curve(picture)]


def picture_as_data(picture: Picture, language: Language) -> dict[str, Any]:
    values = {str(key): value if math.isfinite(value) else str(value) for key, value in picture.values.items()}
    return {"id": picture.id, "title": picture.title(language), "values": values}  # JSON has no NaN


def _bars(bars: Bars, shown: Callable[[str], str]) -> Iterator[str]:
    labels = {label: plain(shown(label)) for label in bars.values}
    label_width = max(map(width_of, labels.values()))
    room = _room(40, beside=label_width + 18)
    positive = [value for value in bars.values.values() if 0 < value < math.inf]
    full = bars.limit or max(positive, default=1.0)
    empty = min([*positive, full]) / 10  # where a logarithmic scale starts
    for label, value in bars.values.items():
        if not math.isfinite(value):
            bar = "!" * room
        elif value <= 0:
            bar = ""
        else:
            share = math.log(value / empty) / math.log(full / empty) if bars.is_logarithmic else value / full
            bar = "#" * round(room * min(share, 1))
        is_marked = label in bars.marked or value > full or not math.isfinite(value)
        yield f"{padded(labels[label], label_width)} |{bar:{room}}| {_number(value)}{' <--' if is_marked else ''}"


def _curve(curve: Curve) -> Iterator[str]:
    """A column shows the mean of its steps, or `!` if one of them is not finite."""
    first, last = min(curve.values), max(curve.values)
    room = _room(60, beside=14)
    columns: dict[int, list[float]] = {}
    for step, value in curve.values.items():
        columns.setdefault(round((step - first) / (last - first or 1) * (room - 1)), []).append(value)
    means = {column: sum(values) / len(values) for column, values in columns.items()}
    finite = [mean for mean in means.values() if math.isfinite(mean)]
    # The scale includes zero, so that a flat curve looks flat and its noise does not look like learning.
    low = min([0.0, *finite])
    high = max([0.0, *finite]) if any(finite) else 1.0
    rows = [[" "] * room for _ in range(CURVE_ROWS)]
    for column, mean in means.items():
        if math.isfinite(mean):
            rows[round((high - mean) / (high - low) * (CURVE_ROWS - 1))][column] = "*"
        else:
            rows[0][column] = "!"
    scale = {0: _number(high), CURVE_ROWS - 1: _number(low)}
    margin = max(map(len, scale.values()))
    for index, row in enumerate(rows):
        yield f"{scale.get(index, ''):>{margin}} |{''.join(row)}".rstrip()
    yield f"{'':{margin}} +{'-' * room}"
    yield f"{'':{margin}}  {first:<{room - len(str(last))}}{last if last > first else ''}".rstrip()


def _room(wanted: int, beside: int) -> int:
    return max(min(wanted, shutil.get_terminal_size().columns - beside), 16)


def _number(value: float) -> str:
    return f"{value:.0f}" if 1000 <= abs(value) < 1e6 else f"{value:.4g}"
