"""Tell the user what was bridged."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

listeners: list[Callable[[str, str | None], None]] = []


@cache
def note(old: str, new: str | None) -> None:
    """With no `new`, the old thing needs no successor."""
    for listener in listeners:
        listener(old, new)
