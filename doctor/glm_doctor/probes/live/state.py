"""Put back whatever a trial changes, so that the real run is the same to the last bit."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from glm_doctor_fixes.patches import accelerator

from .parts import Parts, is_packed


@contextmanager
def random_state_kept() -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if numpy := sys.modules.get("numpy"):
            undo.callback(numpy.random.set_state, numpy.random.get_state())
        cards = getattr(torch, accelerator() or "cpu", None)
        if cards and hasattr(cards, "get_rng_state_all") and cards.is_initialized():
            undo.callback(cards.set_rng_state_all, cards.get_rng_state_all())
        yield


@contextmanager
def model_state_kept(parts: Parts) -> Iterator[None]:
    """Gradients start empty inside. Weights are not copied, except those that a forward pass rewrites."""
    with ExitStack() as undo:
        undo.enter_context(random_state_kept())
        if any(device.startswith("mps") for device in parts.devices):
            undo.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        undo.callback(torch.clear_autocast_cache)
        # Modules keep their mode and their caches in attributes, and can replace a buffer or a parameter.
        for module in parts.modules.values():
            for table in (vars(module), module._parameters, module._buffers):
                undo.callback(_refill, table, dict(table))
        for weight in parts.parameters.values():
            # bitsandbytes lays its weights out anew on first use, and keeps track of that itself.
            if type(weight) is nn.Parameter and not is_packed(weight):
                undo.callback(_rebind, weight, weight.data, weight.grad)
                weight.grad = None
        renormalised = (module.weight for module in parts.modules.values() if getattr(module, "max_norm", None))
        for tensor in (*parts.buffers.values(), *renormalised):
            if not tensor.is_meta and not tensor.is_inference() and not (tensor.dim() > 1 and is_packed(tensor)):
                undo.callback(tensor.data.copy_, tensor.detach().clone())
        yield


def _refill(table: dict[str, Any], items: dict[str, Any]) -> None:
    table.clear()
    table.update(items)


def _rebind(weight: nn.Parameter, data: torch.Tensor, gradient: torch.Tensor | None) -> None:
    weight.grad = None
    weight.data = data
    weight.grad = gradient
