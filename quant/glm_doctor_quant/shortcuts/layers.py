"""Shortcuts for the small steps, whose time goes to Python and to torch's dispatcher, and not to arithmetic."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ..kernels.v1 import multiplier
from .checking import BetweenLayers, Checked, agree, is_plain, noise, own_forward


class DirectLinear:
    """Choose a quantized layer's kernel once, and call it with nothing in between."""

    def __init__(self, module: Any) -> None:
        self.parameters, self.bits = module._parameters, module.bits
        self.kernels: dict[Hashable, Any] = {}

    def __call__(self, x: Any = None, **named: Any) -> Tensor | None:
        if not is_plain(x):
            return None
        packed, scales, bias = self.parameters["weight"], self.parameters["weight_scale"], self.parameters["bias"]
        shape = x.shape
        x = x.view(-1, shape[-1])
        # Between two tokens of a stream, the model can be cast or moved.
        case = shape, x.dtype, packed.data_ptr(), scales.data_ptr(), scales.dtype
        if case not in self.kernels:
            self.kernels[case] = scales.is_contiguous() and multiplier(x, packed, scales, self.bits, False)
        if not (kernel := self.kernels[case]):
            return None
        y = kernel(x, packed, scales).view(*shape[:-1], -1)
        return y if bias is None else y.add_(bias.to(y.dtype))


class FusedNorm(Checked):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.parameters = module._parameters
        self.epsilon = next((value for name, value in vars(module).items() if "eps" in name), None) or 0.0

    def __call__(self, x: Any = None, **named: Any) -> Tensor | None:
        weight = self.parameters["weight"]
        if weight is None or not is_plain(x):
            return None
        kernel = self.kernel_for((x.shape[-1], x.dtype, weight.data_ptr(), weight.dtype), self._check, x, weight)
        return kernel and kernel(x, weight, self.epsilon)

    def _check(self, cpu: Any, x: Tensor, weight: Tensor) -> Any:
        if not (weight.shape == x.shape[-1:] and weight.is_cpu and weight.is_contiguous()):
            return None
        kernel = cpu.normalizer(x.dtype, weight.dtype, len(weight))
        # The second token is so small that epsilon counts.
        sample = (noise(1, 2, len(weight)) * torch.tensor([[1], [1e-3]], device="cpu")).to(x.dtype)
        own = own_forward(self.module, sample)
        return kernel if kernel and own.dtype == x.dtype and agree(kernel(sample, weight, self.epsilon), own) else None


class FusedGate(BetweenLayers):
    """An MLP whose first layer gives both the gates and the values of SwiGLU."""

    def __call__(self, x: Any = None, **named: Any) -> Tensor | None:
        kernel = type(x) is Tensor and self.kernel_for(x.dtype, self._check, x)
        if not kernel or (mixed := self.widened(x)) is None:
            return None
        return self.parts[self.last](kernel(mixed))

    def _check(self, cpu: Any, x: Tensor) -> Any:
        if self.width != 2 * self.parts[self.last].in_features:
            return None
        kernel, sample = cpu.gater(x.dtype, self.width // 2), (noise(1, 1, self.width) ** 3).to(x.dtype)
        return kernel if kernel and agree(kernel(sample), self.own_middle(sample.float())) else None


class SameTable:
    """ChatGLM2 and later compute the rotary angles of every position up to their limit, again for each token."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.case: object = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        case = args, kwargs, [(buffer.data_ptr(), buffer.dtype) for buffer in self.module._buffers.values()]
        if case != self.case:
            self.case, self.table = case, own_forward(self.module, *args, **kwargs)
        return self.table
