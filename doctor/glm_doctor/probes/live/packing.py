"""A model's quantized layers, and whether anything can compute with them."""

from __future__ import annotations

import inspect
import sys
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ...facts.live import Packing
from .parts import BITSANDBYTES_WEIGHTS, Parts, is_packed
from .tuning import fused_experts


def probe_packing(parts: Parts) -> Packing:
    layers = {name: module for name, module in parts.modules.items() if _is_quantized(module._parameters.get("weight"))}
    of_bitsandbytes = [name for name, layer in layers.items() if type(layer.weight).__name__ in BITSANDBYTES_WEIGHTS]
    splits_weights = bool(layers) and _splits_weights(parts)
    wrappers = [name.removesuffix(".base_layer") for name in of_bitsandbytes if name.endswith(".base_layer")]
    return Packing(
        layers=len(layers),
        integer_storage=any(not layer.weight.is_floating_point() for layer in layers.values()),
        read_as_matrix=tuple(name for name, layer in layers.items() if _multiplies_plainly(layer) or splits_weights),
        merged_into=tuple(name for name in wrappers if getattr(parts.modules[name], "merged", False)),
        experts_unquantized=tuple(fused_experts(parts)) if of_bitsandbytes else (),
        without_cpm_kernels=tuple(name for name, layer in layers.items() if _lacks_cpm_kernels(layer)),
        without_native_library=tuple(
            name for name in of_bitsandbytes if layers[name].weight.is_cuda and _bitsandbytes_lacks_cuda()
        ),
    )


def _is_quantized(weight: Any) -> bool:
    return weight is not None and (is_packed(weight) or type(weight).__name__ in BITSANDBYTES_WEIGHTS)


def _multiplies_plainly(layer: nn.Module) -> bool:
    """torch's layer, or the LoRA layer that peft before 0.4 puts over any subclass of it."""
    # A library can unpack the weight in a hook, a `forward` of its own, or the weight's own class.
    has_own_forward = "forward" in vars(layer) and not hasattr(layer, "_hf_hook")
    is_plain_weight = type(layer.weight).__name__ in ("Parameter", *BITSANDBYTES_WEIGHTS)
    if has_own_forward or layer._forward_pre_hooks or not is_plain_weight:
        return False
    kind = type(layer)
    return kind is nn.Linear or (kind.__module__, kind.__name__) == ("peft.tuners.lora", "Linear")


def _splits_weights(parts: Parts) -> bool:
    """Whether the model's code acts on `pretraining_tp`, which many configs carry to no effect."""
    if getattr(parts.config, "pretraining_tp", None) in (1, None):
        return False
    forwards = {type(module).forward for module in parts.modules.values()}
    return any("pretraining_tp" in getattr(getattr(forward, "__code__", None), "co_names", ()) for forward in forwards)


def _lacks_cpm_kernels(layer: Any) -> bool:
    """ChatGLM's own quantization.py swallows a failed import, and leaves None where its kernels would be."""
    module = sys.modules.get(type(layer).__module__)
    if not (hasattr(layer, "weight_bit_width") and module and _imports_cpm_kernels(module)):
        return False
    code = vars(module)
    if code.get("kernels") is not None:
        return False
    on_cpu = layer.weight.device.type == "cpu" and torch.cuda.device_count() == 0
    if "cpu_kernels" not in code:
        return True
    return layer.weight.is_cuda or (on_cpu and getattr(code["cpu_kernels"], "int8WeightExtractionFloat", None) is None)


@cache
def _imports_cpm_kernels(module: ModuleType) -> bool:
    return "from cpm_kernels" in inspect.getsource(module)


def _bitsandbytes_lacks_cuda() -> bool:
    extension = vars(sys.modules["bitsandbytes.cextension"])
    if "COMPILED_WITH_CUDA" in extension:  # until 0.42
        return not extension["COMPILED_WITH_CUDA"]
    return getattr(extension.get("lib"), "compiled_with_cuda", False) is not True
