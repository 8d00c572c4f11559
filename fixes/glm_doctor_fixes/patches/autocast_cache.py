"""Keep training alive inside an autocast block that spans the whole loop."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from glm_doctor_quant.devices import accelerator
from glm_doctor_quant.matmul import autocast_dtype

_is_installed = False


class Canary:
    """A weight that changes after its cast. Only a block around several steps keeps that cast."""

    def __init__(self) -> None:
        self.weight: torch.Tensor | None = None

    def is_stale(self) -> bool:
        return self.weight is not None and self.weight.device.type == _autocast_device() and _seen(self.weight) == 0

    def renew(self) -> None:
        self.weight = None
        if device := _autocast_device():
            self.weight = torch.zeros((1, 1), dtype=torch.float32, device=device, requires_grad=True)
            _seen(self.weight)
            self.weight.data.fill_(1)


def drop_casts_after_each_step(on_repair: Callable[[], None]) -> None:
    """Autocast keeps its cast of each weight until its outermost block ends, so it never sees an update."""
    global _is_installed
    canary = Canary()

    def after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
        if canary.is_stale():
            on_repair()
        if _autocast_device():
            torch.clear_autocast_cache()
        canary.renew()

    sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(after_step)
    _is_installed = True


def drops_casts() -> bool:
    return _is_installed


def _autocast_device() -> str | None:
    return next((device for device in (accelerator() or "cpu", "cpu") if autocast_dtype(device)), None)


def _seen(weight: torch.Tensor) -> float:
    with torch.enable_grad():
        return torch.mm(weight, torch.ones_like(weight)).item()
