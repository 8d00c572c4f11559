"""Layers whose weights are packed int4 or int8 codes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from .import_hook import when_imported
from .lora import teach_lora
from .matmul import quantized_linear
from .packing import dequantize_weight, group_size_of, packed_width, quantize_weight, scale_shape
from .partitions import gather_each_dtype_apart, gathered, partition_like


class PackedModule(nn.Module):
    """Holds `weight` and `weight_scale` as parameters that stay frozen, whichever loader fills them.

    Not buffers: accelerate does not offload those, and DDP broadcasts them at every step.
    """

    weight: nn.Parameter
    weight_scale: nn.Parameter

    def __init__(
        self, rows: int, columns: int, bits: int, device: Any, dtype: torch.dtype | None, group_size: int = 0
    ) -> None:
        super().__init__()
        self.bits = bits
        self.weight = _frozen(torch.empty((rows, packed_width(columns, bits)), dtype=torch.int8, device=device))
        self.weight_scale = _frozen(torch.empty(scale_shape(rows, columns, group_size), dtype=dtype, device=device))

    @property
    def group_size(self) -> int:
        """The weights that share a scale, or 0 if a whole row does."""
        return group_size_of(self.weight, self.weight_scale, self.bits)

    @property
    def weight_bit_width(self) -> int:
        """ChatGLM's name for `bits`, which scripts written for its layer read."""
        return self.bits

    def dequantize(self) -> Tensor:
        """The float weight, in the scales' dtype."""
        return dequantize_weight(self.weight, self.weight_scale, self.bits)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        # Not through super(): accelerate before 0.27 patches it to rebuild each parameter with gradients on.
        self._parameters[name] = param
        if param is not None:
            param.requires_grad_(False)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any) -> None:
        codes = state.get(prefix + "weight")
        if codes is not None and codes.is_floating_point():
            raise ValueError(f"{prefix}weight is quantized in the model, but {codes.dtype} in the checkpoint")
        if codes is not None and metadata.get("assign_to_params_buffers"):
            # torch 2.1 would wrap the codes in a Parameter with gradients on.
            state[prefix + "weight"] = _frozen(codes)
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class QuantizedLinear(PackedModule):
    """A frozen linear layer. It passes gradients to its input, and peft's LoRA trains on it."""

    is_packed_linear = True  # each repaired folder has its own copy of this class, so isinstance cannot tell
    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        bits: int = 4,
        group_size: int = 0,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """An empty layer, to load a checkpoint into."""
        super().__init__(out_features, in_features, bits, device, dtype, group_size)
        self.in_features, self.out_features = in_features, out_features
        self.register_parameter(
            "bias", _frozen(torch.empty(out_features, dtype=dtype, device=device)) if bias else None
        )

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, bits: int = 4, *, group_size: int = 0, empty_init: bool = False
    ) -> QuantizedLinear:
        """Quantize `linear` on its own device. With `empty_init`, take only its shape, device and dtype."""
        weight = linear.weight
        if not weight.is_floating_point():
            raise TypeError(f"the weight is already quantized ({weight.dtype})")
        shape = linear.in_features, linear.out_features
        has_bias = linear.bias is not None
        layer = cls(*shape, has_bias, bits=bits, group_size=group_size, device=weight.device, dtype=weight.dtype)
        if not empty_init:
            with gathered(linear.parameters()):
                layer.weight, layer.weight_scale = map(_frozen, quantize_weight(weight, bits, group_size=group_size))
                layer.bias = _frozen(linear.bias.detach().clone()) if has_bias else None
        partition_like(weight, layer.parameters())
        return layer.train(linear.training)

    def forward(self, input: Tensor) -> Tensor:
        return quantized_linear(input, self.weight, self.weight_scale, self.bias, self.bits)

    def extra_repr(self) -> str:
        shape = f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        groups = f", group_size={self.group_size}" if self.weight_scale.dim() == 2 else ""
        return f"{shape}, bits={self.bits}{groups}"


class QuantizedEmbedding(PackedModule):
    """A frozen embedding table, as ChatGLM-6B's `-qe` checkpoints have."""

    def __init__(self, embedding: nn.Embedding, bits: int, *, empty_init: bool = False) -> None:
        weight = embedding.weight
        super().__init__(embedding.num_embeddings, embedding.embedding_dim, bits, weight.device, weight.dtype)
        self.num_embeddings, self.embedding_dim = embedding.num_embeddings, embedding.embedding_dim
        if not empty_init:
            with gathered([weight]):
                self.weight, self.weight_scale = map(_frozen, quantize_weight(weight, bits))
        partition_like(weight, self.parameters())

    def forward(self, input: Tensor) -> Tensor:
        return dequantize_weight(self.weight[input], self.weight_scale[input], self.bits)


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


when_imported("peft", teach_lora)
when_imported("deepspeed.runtime.zero.partition_parameters", gather_each_dtype_apart)
