"""What a repaired folder calls. Folders outlive releases, so `Shortcuts` keeps its arguments and meaning.

A shortcut stands in for the `forward` of one module, so that module's hooks still run. It returns None for an input
that it does not know, and the module's own code then does the work. Nothing of it stays on the model afterwards.
"""

from __future__ import annotations

import inspect
import threading
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from ..common.families import FAMILIES, of_all
from ..kernels.v1 import FEWEST_WEIGHTS
from ..matmul import autocast_dtype
from .attention import ARGUMENTS, NextToken
from .checking import lies_between_layers
from .head import ScreenedHead
from .layers import DirectLinear, FusedGate, FusedNorm, SameTable

Shortcut = Callable[..., Any]
HEADS = of_all(lambda family: [family.layers.head], FAMILIES)

_active: ContextVar[dict[nn.Module, Shortcut]] = ContextVar("shortcuts", default={})  # noqa: B039 - never changed
_users: Counter[nn.Module] = Counter()  # a server generates on one model in several threads
_lock = threading.Lock()


class Shortcuts:
    """For one generation. They apply to this thread inside `with`, which a stream enters anew for each token."""

    def __init__(self, model: nn.Module, exact_scores: bool) -> None:
        self.chosen = _choose(model, exact_scores)

    def __enter__(self) -> None:
        self.token = _active.set({} if autocast_dtype("cpu") else self.chosen)
        with _lock:
            _users.update(self.chosen.keys())
            for module in self.chosen:
                vars(module).setdefault("forward", partial(_forward, module))

    def __exit__(self, *_: object) -> None:
        _active.reset(self.token)
        with _lock:
            _users.subtract(self.chosen.keys())
            for module in self.chosen:
                if not _users[module]:
                    del _users[module]
                    if not _is_patched(module):
                        vars(module).pop("forward", None)


def _forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    shortcut = _active.get().get(module)
    result = shortcut(*args, **kwargs) if shortcut and not torch.is_grad_enabled() else None
    return type(module).forward(module, *args, **kwargs) if result is None else result


def _choose(model: nn.Module, exact_scores: bool) -> dict[nn.Module, Shortcut]:
    modules = dict(model.named_modules())
    packed = [module for module in modules.values() if getattr(module, "is_packed_linear", False)]
    is_large = any(module.in_features * module.out_features >= FEWEST_WEIGHTS for module in packed)
    if not (is_large and all(module.weight.is_cpu for module in packed)):
        return {}
    # accelerate's hooks and torch.compile replace `forward` themselves.
    if any(_is_patched(module) or getattr(module, "_compiled_call_impl", None) for module in modules.values()):
        return {}
    chosen: dict[nn.Module, Shortcut] = {}
    for name, module in modules.items():
        kind, arguments = type(module).__name__, _arguments(type(module).forward)
        is_simple = len(arguments) == 1 and not module._modules and "weight" in module._parameters
        if module.training:
            continue
        if is_simple and kind == "QuantizedLinear":
            chosen[module] = DirectLinear(module)
        elif is_simple and kind.endswith("RMSNorm"):
            chosen[module] = FusedNorm(module)
        elif is_simple and name.rpartition(".")[2] in HEADS and not exact_scores:
            chosen[module] = ScreenedHead(module, packed[0].bits)
        elif kind == "RotaryEmbedding" and arguments == ("max_seq_len", "offset"):
            chosen[module] = SameTable(module)
        elif arguments == ARGUMENTS and lies_between_layers(module):
            chosen[module] = NextToken(module)
        elif kind.endswith("MLP") and len(arguments) == 1 and lies_between_layers(module):
            chosen[module] = FusedGate(module)
    return chosen


def _is_patched(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    return forward is not None and getattr(forward, "func", None) is not _forward


@cache
def _arguments(forward: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(forward).parameters)[1:]
