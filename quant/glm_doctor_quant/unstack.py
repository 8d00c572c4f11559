"""transformers 5 holds a layer's experts in two stacked tensors. Quantizing needs a linear layer for each matrix."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

STACKS = ("gate_up_proj", "down_proj")


class Expert(nn.Module):
    def __init__(self, size: int, inner: int, gate: Callable[[Tensor], Tensor], dtype: torch.dtype) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (
            nn.Linear(*sides, bias=False, device="meta", dtype=dtype)
            for sides in ((size, inner), (size, inner), (inner, size))
        )
        self.gate = gate

    def forward(self, states: Tensor) -> Tensor:
        return self.down_proj(self.gate(torch.cat([self.gate_proj(states), self.up_proj(states)], -1)))


class Experts(nn.ModuleList):
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        result = torch.zeros_like(hidden_states)
        for index in top_k_index.unique().tolist():
            tokens, places = torch.where(top_k_index == index)
            share = self[index](hidden_states[tokens]) * top_k_weights[tokens, places, None]
            result.index_add_(0, tokens, share.to(result.dtype))
        return result


def unstack_experts(model: nn.Module) -> None:
    """Replace each stack of gated experts by empty layers, named as checkpoints name them."""
    for name, module in list(model.named_modules()):
        stacks = {own: stack for own, stack in module.named_parameters(recurse=False) if stack.dim() == 3}
        # transformers gives each kind of experts this method, with any limits that it puts on the activations.
        gate = getattr(module, "_apply_gate", None)
        if gate and stacks.keys() == set(STACKS):
            count, size, inner = stacks["down_proj"].shape
            experts = Experts(Expert(size, inner, gate, stacks["down_proj"].dtype) for _ in range(count))
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, experts)


def keep_adapters_unstacked(peft_conversion: Any) -> None:
    """peft stacks an adapter's experts as it loads them. They would then match no layer here, and be dropped."""
    build = peft_conversion.build_peft_weight_mapping

    @wraps(build)
    def build_for_layers(weight_conversions: Any, adapter_name: str, peft_config: Any = None) -> Any:
        parameters = getattr(peft_config, "target_parameters", None) or ()
        if weight_conversions and not any(name.endswith(STACKS) for name in parameters):
            weight_conversions = [step for step in weight_conversions if "experts" not in str(step.source_patterns)]
        return build(weight_conversions, adapter_name, peft_config)

    if not hasattr(build, "__wrapped__"):
        peft_conversion.build_peft_weight_mapping = build_for_layers
