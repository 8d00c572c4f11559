"""Adapters on a stack of experts, `[experts, rows, columns]`, which peft reaches through `target_parameters`.

transformers 5 stacks the experts as it loads, so the checkpoint may hold a matrix for each instead.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from packaging.version import InvalidVersion, Version
from torch import Tensor

from ..adapter.base_model import Stack
from ..adapter.reader import Adapter, Layer
from ..files.weight import Weight, small
from .changes import Factors, plus_product


def merged_experts(
    stacks: list[tuple[Layer, Stack]], adapter: Adapter, weights: Mapping[str, Weight]
) -> Iterator[tuple[str, Weight]]:
    if not stacks:
        return
    up_gives_rows = _up_gives_rows(stacks, adapter)
    for layer, stack in stacks:
        experts = stack.shape[0]
        scale = adapter.scale(f"{layer.module}.{stack.parameter}")
        down, up = layer.parts["lora_A"], layer.parts["lora_B"]
        if len(layer.parts) != 2:
            raise adapter.refusal(
                f"{layer.module} is not a plain LoRA of experts", f"{layer.module} 不是普通的专家层 LoRA"
            )
        factors = _stacked_factors(down, up, experts, up_gives_rows)
        if stack.name:
            yield stack.name, plus_product(weights[stack.name], factors, scale)
        for expert, matrices in enumerate(stack.matrices):
            start = 0
            for name in matrices:
                yield name, plus_product(weights[name], _of_expert(factors, expert, start), scale)
                start += weights[name].rows


def _up_gives_rows(stacks: list[tuple[Layer, Stack]], adapter: Adapter) -> bool:
    """peft has had it both ways round. Any stack that is not square tells which."""
    for layer, stack in stacks:
        if stack.shape[1] != stack.shape[2]:
            return layer.parts["lora_B"].rows == stack.shape[1]
    try:
        is_later = Version(str(adapter.config.get("peft_version", "0"))).release >= (0, 19)
    except InvalidVersion:
        is_later = True
    if is_later and stacks[0][1].name:
        raise adapter.refusal(
            "its experts are square, and the files do not say which way round they are; merge it with peft",
            "其专家矩阵是方阵，无法从文件判断方向；请用 peft 合并",
        )
    return is_later


def _stacked_factors(down: Weight, up: Weight, experts: int, up_gives_rows: bool) -> Factors:
    def factors() -> tuple[Tensor, Tensor]:
        left = small(up).view(up.rows, -1, experts).permute(2, 0, 1)
        right = small(down).view(experts, -1, down.shape[-1])
        return (left, right) if up_gives_rows else (right.mT, left.mT)

    return factors


def _of_expert(stacked: Factors, expert: int, start: int) -> Factors:
    def factors() -> tuple[Tensor, Tensor]:
        left, right = stacked()
        return left[expert, start:], right[expert]

    return factors
