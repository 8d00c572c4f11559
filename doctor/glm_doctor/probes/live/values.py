"""The numbers in a model's weights: NaN, unfilled memory, and adapters of zeros."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from glm_doctor_fixes.patches import lost_adapters, zero_adapters
from glm_doctor_quant.common.families import PREFIX_ENCODER

from ...facts.live import Job, Values, unknown
from .parts import FLOATS, Parts, is_packed, local_values

SCANNED_BYTES = 256 << 20  # of tensors in RAM; a GPU reads a whole model in less time than this takes
SAMPLED_VALUES = 1 << 13  # at each end of the tensors that are left
LARGEST_PREFIX_VALUE = 1e4  # a new prefix is drawn from N(0, 1)
WEIGHTS_COME_LATER = unknown(
    "this process gets its weights later, from rank 0 or from a checkpoint", "该进程稍后才会从 rank 0 或检查点获得权重"
)
WEIGHTS_ELSEWHERE = unknown("the weights are not loaded", "权重尚未加载")


def probe_values(parts: Parts, job: Job) -> Values:
    if job.weights_come_later:
        return WEIGHTS_COME_LATER
    if not parts.devices:
        return WEIGHTS_ELSEWHERE
    prefixes = {
        name: local_values(weight).float().abs()
        for name, weight in parts.parameters.items()
        if name.endswith(f"{PREFIX_ENCODER}.embedding.weight") and not weight.is_meta and local_values(weight).numel()
    }
    garbage = tuple(name for name, sizes in prefixes.items() if _is_garbage(sizes))
    blank = (name for name, sizes in prefixes.items() if sizes.median() < torch.finfo(torch.float16).tiny)
    zero = zero_adapters(parts.model)
    lost = lost_adapters(parts.model, zero)
    in_buffers = spoiled(parts.buffers)
    return Values(
        non_finite=(*spoiled(parts.parameters), *filter(_is_weight, in_buffers)),
        buffers_with_nan=tuple(name for name in in_buffers if not _is_weight(name)),
        garbage_prefix=garbage,
        blank_prefix=tuple(name for name in blank if name not in garbage),
        lost_adapters=tuple(lost),
        zero_adapters=tuple(name for name in zero if name not in lost),
    )


def spoiled(tensors: Mapping[str, Tensor]) -> tuple[str, ...]:
    """Those with NaN, and weights with infinity. A mask or a bias holds infinities on purpose."""
    return tuple(name for name in non_finite(tensors) if _is_weight(name) or local_values(tensors[name]).isnan().any())


def non_finite(weights: Mapping[str, Tensor]) -> tuple[str, ...]:
    """Trainable and small tensors are read whole. Once the budget is spent, the rest are sampled."""
    found = set()
    budget = SCANNED_BYTES
    for name, weight in sorted(weights.items(), key=lambda item: (not item[1].requires_grad, item[1].numel())):
        if weight.is_meta or weight.dtype not in FLOATS or is_packed(weight):
            continue
        values = local_values(weight)
        if values.device.type == "cpu" and (budget := budget - values.numel() * values.element_size()) < 0:
            flat = values.view(-1) if values.is_contiguous() else values[0].flatten()
            values = torch.cat((flat[:SAMPLED_VALUES], flat[-SAMPLED_VALUES:]))
        if not is_finite(values):
            found.add(name)
    return tuple(name for name in weights if name in found)


def is_finite(values: Tensor) -> bool:
    # The sum needs no copy, but in fp16 it can overflow by itself.
    return bool(values.sum().isfinite() or values.isfinite().all())


def _is_weight(name: str) -> bool:
    """Something that activations are multiplied by, unlike a mask, a cache or a statistic."""
    return name.rpartition(".")[2] in ("weight", "weight_scale", "inv_freq")


def _is_garbage(sizes: Tensor) -> bool:
    """Unfilled memory holds NaN, huge numbers, or old integers, which read as subnormal numbers."""
    subnormal = (sizes > 0) & (sizes < torch.finfo(torch.float32).tiny)
    return not sizes.max() < LARGEST_PREFIX_VALUE or bool(subnormal.any())
