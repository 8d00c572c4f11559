"""What the probes found. Facts are frozen and JSON-able, and None means unknown, never healthy."""

from __future__ import annotations

from dataclasses import dataclass

from .environment import Environment
from .live import LiveModel
from .target import Target
from .unread import Unread


@dataclass(frozen=True)
class Workload:
    """The job that memory is estimated for."""

    length: int = 512
    batch: int = 1
    gpus: int = 0  # 0 for as many as there are


@dataclass(frozen=True)
class Facts:
    environment: Environment
    targets: tuple[Target, ...] = ()
    live: LiveModel | None = None
    unread: tuple[Unread, ...] = ()  # apart from what the targets list
    workload: Workload = Workload()
