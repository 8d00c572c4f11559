"""Swap a model's linear layers for quantized ones."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, TypeVar

from torch import nn

from .fast import take_shortcuts
from .linear import QuantizedLinear
from .offload import load_offloaded, offload_owners, pass_hook_on
from .packing import fitting_group_size, group_size_of, packed_width

Model = TypeVar("Model", bound=nn.Module)
GROUPED_FORMAT = 2  # in the config of a model with its own code. ChatGLM's form is format 1, and does not say so


def float_linears(model: nn.Module) -> list[str]:
    """The names of the `nn.Linear` layers in a transformer's blocks, or in the whole of any other module."""
    block_classes = getattr(model, "_no_split_modules", None) or ()
    blocks = [(name, module) for name, module in model.named_modules() if type(module).__name__ in block_classes]
    return [
        name
        for prefix, block in blocks or [("", model)]
        for name, module in block.named_modules(prefix=prefix)
        if name and isinstance(module, nn.Linear)
    ]


def quantize_model(
    model: Model,
    bits: int = 4,
    *,
    group_size: int = 0,
    empty_init: bool = False,
    device: Any = None,
    skip: Collection[str] = (),
) -> Model:
    """Replace the linear layers of the blocks, in place. See docs/quantization.md for the options."""
    names = [name for name in float_linears(model) if name not in skip]
    owners = {} if empty_init else offload_owners(model)
    empty_init = empty_init or (not owners and all(parameter.is_meta for parameter in model.parameters()))
    _check(
        model, names, bits, group_size, readable=names if empty_init else [name.rpartition(".")[0] for name in owners]
    )
    for name in names:
        if f"{name}.weight" in owners:
            load_offloaded(owners.pop(f"{name}.weight"))
            owners.pop(f"{name}.bias", None)  # the last reference to the float layer
        linear: Any = model.get_submodule(name)
        try:
            layer = QuantizedLinear.from_linear(linear, bits, group_size=group_size, empty_init=empty_init)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        pass_hook_on(linear, layer)
        # accelerate's hook ties the float layer into a reference cycle, which would keep its weight in memory.
        vars(linear).pop("forward", None), vars(linear).pop("_old_forward", None)
        parent, _, child = name.rpartition(".")
        setattr(
            model.get_submodule(parent), child, layer if device is None or layer.weight.is_meta else layer.to(device)
        )
    if not empty_init:
        _end_offloading(model)
    config: Any = getattr(model, "config", None)
    if names and hasattr(config, "to_dict"):
        config.quantization_bit = bits
        take_shortcuts(model)
        if group_size:
            config.quantization_group_size, config.quantization_format = group_size, GROUPED_FORMAT
    return model


def _check(model: nn.Module, names: list[str], bits: int, group_size: int, readable: Collection[str]) -> None:
    """Refuse before the first layer changes."""
    packed_width(0, bits)
    fitting_group_size(0, group_size)
    if any(hasattr(module, "lora_A") for module in model.modules()):
        raise ValueError("the model has LoRA layers; call merge_and_unload() first, or quantize before adding LoRA")
    module: Any
    for module in model.modules():
        if not getattr(module, "is_packed_linear", False):
            continue
        if module.bits != bits:
            raise ValueError(f"the model is already quantized to {module.bits} bits; start from its float checkpoint")
        theirs = group_size_of(module.weight, module.weight_scale, bits)
        if theirs != fitting_group_size(module.in_features, group_size):
            raise ValueError(f"the model is already quantized with group_size={theirs}; give the same group_size")
    for name in names:
        linear: Any = model.get_submodule(name)
        if type(linear.weight).__name__ in ("Params4bit", "Int8Params"):
            raise ValueError(f"{name} is already quantized by bitsandbytes; load the model without quantization_config")
        packed_width(linear.in_features, bits)
        if linear.weight.is_meta and name not in readable:
            raise ValueError(
                f"{name}.weight is on the meta device and accelerate holds no copy of it, so there is nothing to "
                "quantize. peft loses offloaded weights when it merges: load both the model and the adapter with "
                "device_map={'': 'cpu'}"
            )


def _end_offloading(model: nn.Module) -> None:
    for module in model.modules():
        load_offloaded(module)
    device_map = getattr(model, "hf_device_map", {})
    device_map.update({name: "cpu" for name, place in device_map.items() if place == "disk"})
