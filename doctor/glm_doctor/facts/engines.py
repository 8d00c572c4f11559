"""An installed serving engine."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Engine:
    name: str
    version: str | None
    models: tuple[str, ...]  # those of the targets' architectures and model types that it lists
    parsers: tuple[str, ...] = ()  # of tool calls and reasoning: those that are named after a model's release
    can_fall_back: bool = False  # on transformers' code, for a model that it does not list
