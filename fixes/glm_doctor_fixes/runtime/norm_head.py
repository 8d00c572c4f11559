"""Keep an output layer that normalises its rows right where its weight is only borrowed for each call."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from glm_doctor_quant.offload import offload_hook

from .patching import Function, wrap


def let_head_be_sharded(head_class: type) -> None:
    """In eval mode Baichuan2's head normalises its weight once, in place. ZeRO-3, FSDP and offloading drop that."""
    # accelerate takes a class with "Norm" in its name for the last norm too, and has FSDP 2 shard it twice.
    head_class.__name__ = "UnitRowsHead"

    @wrap(head_class, "forward")
    def _(original: Function, self: Any, hidden_states: Tensor) -> Tensor:
        # While FSDP lends a weight out, nothing marks it as a shard.
        if offload_hook(self) or (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return nn.functional.linear(hidden_states, nn.functional.normalize(self.weight))
        return original(self, hidden_states)
