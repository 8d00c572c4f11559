"""A shortcut is taken only after it has given the module's own result, in this generation."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.v1 import cpu_kernels

logger = logging.getLogger("glm_doctor")


class Checked:
    def __init__(self, module: Any) -> None:
        self.module = module
        self.kernels: dict[Hashable, Any] = {}

    def kernel_for(self, case: Hashable, check: Callable[..., Any], x: Tensor, *others: Any) -> Any:
        """What `check(cpu, x, *others)` gave for the first input of this case: a kernel, or None."""
        if case not in self.kernels:
            try:
                cpu = cpu_kernels(x)
                self.kernels[case] = cpu and check(cpu, x, *others)
            except Exception:  # other code than we know, which now runs as it is
                logger.debug("No shortcut for %s", type(self.module).__name__, exc_info=True)
                self.kernels[case] = None
        return self.kernels[case]


class BetweenLayers(Checked):
    """For a module that runs one linear layer, then something that a kernel can do, then another linear layer."""

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.parts = module._modules
        self.first, self.last = linear_parts(module)
        self.width = self.parts[self.first].out_features

    def own_middle(self, *args: Any) -> Any:
        """The module's own code without its two layers, whose hooks must not see a check."""
        twin = copy.copy(self.module)
        twin._modules = {**self.parts, self.first: nn.Identity(), self.last: nn.Identity()}
        return own_forward(twin, *args)

    def widened(self, x: Tensor) -> Tensor | None:
        """The first layer's result, unless a hook made something of it that a kernel cannot read."""
        mixed = self.parts[self.first](x)
        fits = mixed.shape == (*x.shape[:-1], self.width) and mixed.dtype == x.dtype and is_plain(mixed)
        return mixed if fits else None


def linear_parts(module: nn.Module) -> list[str]:
    return [name for name, part in module._modules.items() if hasattr(part, "out_features")]


def lies_between_layers(module: nn.Module) -> bool:
    """Whether it has two linear layers, and nothing could notice that its other parts do not run."""
    layers, hooks = linear_parts(module), nn.modules.module
    if len(layers) != 2 or hooks._global_forward_hooks or hooks._global_forward_pre_hooks:
        return False
    others = [inner for name, part in module.named_children() if name not in layers for inner in part.modules()]
    return not any(part._forward_hooks or part._forward_pre_hooks or part.training for part in others)


def own_forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def is_plain(x: Any) -> bool:
    return type(x) is Tensor and x.is_cpu and x.is_contiguous()


def agree(ours: Tensor, own: Tensor, *, is_sum: bool = False) -> bool:
    """To a few roundings of each value. Terms of a sum cancel, so it is measured by the largest value instead."""
    share = max(4 * torch.finfo(ours.dtype).eps, 1e-4)
    floor = share * float(own.abs().max()) if is_sum else 1e-6
    return ours.shape == own.shape and torch.allclose(ours.float(), own.float(), rtol=share, atol=floor)


def noise(*shape: int) -> Tensor:
    """The same at each call. The user's random state is left alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
