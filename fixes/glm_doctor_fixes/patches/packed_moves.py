"""Let bitsandbytes layers move to the meta device, keeping their parameter's class and `quant_state`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..runtime.patching import Function, wrap

LAYERS = ("Linear4bit", "Linear8bitLt", "Embedding4bit", "Embedding8bit")


def keep_class_across_devices(bitsandbytes: Any, on_repair: Callable[[], None]) -> None:
    """Where torch cannot swap a parameter's data, it wraps the moved tensor in a new Parameter, and that fails.

    Overriding `detach`, as the error suggests, would put these classes into every state dict too.
    """
    for layer_class in filter(None, (getattr(bitsandbytes.nn, name, None) for name in LAYERS)):

        @wrap(layer_class, "_apply")
        def _(original: Function, self: Any, convert: Function, *args: Any, **kwargs: Any) -> Any:
            weight = self._parameters.get("weight")
            kept = []

            def convert_and_keep(tensor: torch.Tensor) -> torch.Tensor:
                moved = convert(tensor)
                is_packed = tensor is weight and type(moved) is type(weight) is not torch.nn.Parameter
                if not is_packed or torch._has_compatible_shallow_copy_type(tensor, moved):
                    return moved
                kept.append(moved)
                return moved.data.as_subclass(torch.Tensor)

            result = original(self, convert_and_keep, *args, **kwargs)
            if kept:
                self._parameters["weight"] = kept[0]
                on_repair()
            return result
