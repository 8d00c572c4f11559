"""Will it fit? Estimates of peak memory, for one sequence of `TOKENS` tokens and LoRA with gradient checkpointing."""

from __future__ import annotations

from dataclasses import dataclass

from .facts.environment import Environment
from .facts.target import Target
from .facts.weights import Size

TOKENS = 512
RUNTIME = 2**30 * 6 // 10  # Python and the libraries; on a GPU, CUDA's context
PRECISIONS = {32: "fp32", 16: "fp16/bf16", 8: "int8", 4: "int4"}


@dataclass(frozen=True)
class MemoryNeed:
    """Bytes at one precision. Training at 8 bits or fewer is QLoRA."""

    precision: str
    bits: int
    inference: int
    training: int
    merging: int  # with peft, which needs float weights


@dataclass(frozen=True)
class Fit:
    target: str
    stored_bits: int
    needs: tuple[MemoryNeed, ...]
    gpu_free: int | None  # on the freest card; None if none can be used
    ram_free: int | None

    @property
    def free(self) -> int | None:
        """Where the model would run."""
        return self.ram_free if self.gpu_free is None else self.gpu_free

    @property
    def as_stored(self) -> MemoryNeed:
        return min(self.needs, key=lambda need: abs(need.bits - self.stored_bits))


def estimate_fit(environment: Environment, target: Target) -> Fit | None:
    size = target.weights.size if target.weights else None
    if size is None:
        return None
    choices = PRECISIONS if size.bits > 8 else [size.bits]  # quantizing cannot be undone
    cards = [gpu.free_bytes for gpu in environment.nvidia.visible_gpus if gpu.free_bytes is not None]
    return Fit(
        target.name,
        size.bits,
        tuple(estimate_need(size, bits) for bits in choices),
        max(cards) if cards and environment.can_use_cuda else None,
        environment.memory.available_bytes if environment.memory else None,
    )


def estimate_need(size: Size, bits: int) -> MemoryNeed:
    is_quantized = bits <= 8
    blocks = size.block_weights * bits // 8
    logits = TOKENS * size.vocabulary

    def one_block(item: int) -> int:
        unpacked = size.largest_matrix * item if is_quantized else 0
        return TOKENS * ((2 * size.widest + 6 * size.hidden) * item + size.heads * TOKENS * 4) + unpacked

    item = 4 if bits == 32 else 2
    loaded = RUNTIME + blocks + size.other_weights * item
    states = size.layers * TOKENS * size.hidden
    inference = loaded + states * item + one_block(item) + logits * item
    merging = RUNTIME + (size.block_weights + size.other_weights) * item + size.largest_matrix * 8
    item = 4 if is_quantized else item  # prepare_model_for_kbit_training turns the rest into fp32
    training = RUNTIME + blocks + (size.other_weights + states) * item + 3 * one_block(item) + logits * (item + 12)
    return MemoryNeed(PRECISIONS.get(bits, f"int{bits}"), bits, inference, training, merging)
