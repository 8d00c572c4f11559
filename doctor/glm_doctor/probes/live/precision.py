"""A model's dtypes, and what the machine can compute in."""

from __future__ import annotations

import inspect
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from glm_doctor_fixes.patches import accelerator, autocast_dtype, is_partitioned, whole_shape

from ...facts.environment import FIRST_WITH, Environment
from ...facts.live import Precision
from .parts import FLOATS, Parts, is_packed


def probe_precision(parts: Parts, environment: Environment, optimizer: Any) -> Precision:
    dtype = _activation_dtype(parts)
    other_dtype = list(_other_dtype(parts, dtype))
    in_fp16, in_bf16 = (_trained_in(half, parts, optimizer) for half in (torch.float16, torch.bfloat16))
    return Precision(
        activation_dtype=str(dtype).removeprefix("torch.") if dtype else None,
        mismatched_norms=tuple(name for name, module in other_dtype if _is_unguarded_norm(module, dtype)),
        mismatched_linears=tuple(name for name, module in other_dtype if type(module) is nn.Linear),
        trainable_in_fp16=in_fp16,
        trainable_in_bf16=in_bf16,
        those_may_be_idle=parts.spare_a_trained_model(in_fp16 + in_bf16),
        lacks_half_matmul=dtype == torch.float16 and _lacks_half_matmul(parts),
        in_autocast=any(map(autocast_dtype, ("cpu", accelerator() or "cpu"))) and torch.is_autocast_cache_enabled(),
        card_without_bf16=_card_without_bf16(environment),
        emulates_bf16="including_emulation" in inspect.signature(torch.cuda.is_bf16_supported).parameters,
    )


def _trained_in(dtype: torch.dtype, parts: Parts, optimizer: Any) -> tuple[str, ...]:
    """A weight that was left trainable does no harm if the optimizer lacks it."""
    names = [name for name, weight in parts.trainable.items() if weight.dtype == dtype]
    if optimizer is not None:
        held = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        names = [name for name in names if id(parts.trainable[name]) in held]
    return tuple(names)


def _card_without_bf16(environment: Environment) -> str | None:
    if torch.version.hip:
        return None
    if torch.cuda.is_initialized():
        return torch.cuda.get_device_name() if torch.cuda.get_device_capability() < FIRST_WITH["bf16"] else None
    cards = environment.nvidia.gpus if environment.can_use_cuda else ()
    all_old = all(card.capability and card.capability < FIRST_WITH["bf16"] for card in cards)
    return cards[0].name if cards and all_old else None


def _activation_dtype(parts: Parts) -> torch.dtype | None:
    """The dtype of most layers. Where those are packed, a head's few layers must not outvote the embeddings."""
    by_size = any(is_packed(weight) for weight in parts.parameters.values())
    sizes: Counter[torch.dtype] = Counter()
    for name, module in parts.modules.items():
        if isinstance(module, (nn.Linear, nn.Embedding)) and not is_packed(module.weight) and not parts.is_added(name):
            sizes[module.weight.dtype] += math.prod(whole_shape(module.weight)) if by_size else 1
    return next((dtype for dtype, _ in sizes.most_common() if dtype in FLOATS), None)


def _other_dtype(parts: Parts, dtype: torch.dtype | None) -> Iterator[tuple[str, nn.Module]]:
    kept = set(getattr(parts.model, "_keep_in_fp32_modules", None) or ())
    kept.update(getattr(parts.model, "_keep_in_fp32_modules_strict", None) or ())
    for name, module in parts.modules.items():
        weight = module._parameters.get("weight")
        differs = dtype is not None and weight is not None and weight.dtype in FLOATS and weight.dtype != dtype
        if differs and not parts.is_added(name) and kept.isdisjoint(name.split(".")):
            yield name, module


def _is_unguarded_norm(module: Any, dtype: torch.dtype | None) -> bool:
    """torch's norms reject the mix on a GPU, whatever a CPU does. Others are asked what they would return."""
    if getattr(module, "casts_at_boundary", False) or "norm" not in type(module).__name__.lower():
        return False
    if type(module).forward is nn.LayerNorm.forward:
        return True
    if is_partitioned(module.weight) or module.weight.dim() != 1 or next(module.buffers(), None) is not None:
        return False
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            ones = module.weight.new_ones((1, 1, len(module.weight)), dtype=dtype)
            return type(module).forward(module, ones).dtype != dtype
    except (TypeError, AttributeError, RuntimeError):  # it takes more than one tensor
        return False


def _lacks_half_matmul(parts: Parts) -> bool:
    if parts.devices != ("cpu",) or accelerator():
        return False
    one = torch.ones((1, 1), dtype=torch.float16, device="cpu")
    try:
        with torch.autocast("cpu", enabled=False):
            torch.mm(one, one)
    except RuntimeError:
        return True
    return False
