"""Will it fit? Estimates of peak memory. Training is with gradient checkpointing and AdamW."""

from __future__ import annotations

from dataclasses import dataclass, replace

from .facts import Workload
from .facts.environment import Environment
from .facts.target import Target
from .facts.weights import Quantization, Size
from .knowledge.quantizations import METHODS

RUNTIME = 2**30 * 3 // 4  # Python and the libraries; on a GPU, CUDA's context
PRECISIONS = {32: "fp32", 16: "fp16/bf16", 8: "int8", 4: "int4"}
# A weight, its gradient, AdamW's two moments, and the copy that AdamW works on unless it is fused.
FULL_TRAINING_COPIES = 5


@dataclass(frozen=True)
class MemoryNeed:
    """Bytes at one precision. Training at 8 bits or fewer is QLoRA. None is for what cannot be done."""

    precision: str
    bits: int
    inference: int
    training: int
    merging: int | None  # with peft, which needs float weights
    full_training: int | None


@dataclass(frozen=True)
class Fit:
    target: str
    stored_bits: int
    needs: tuple[MemoryNeed, ...]
    gpu_free: int | None  # on the freest card; None if none can be used
    ram_free: int | None
    workload: Workload
    image_tokens: int
    can_be_quantized: bool  # by `quantize`
    split_needs: tuple[MemoryNeed, ...]  # on each of several GPUs that share the weights
    split_free: int | None  # on the fullest of those

    @property
    def free(self) -> int | None:
        """Where the model would run."""
        return self.ram_free if self.gpu_free is None else self.gpu_free

    @property
    def as_stored(self) -> MemoryNeed:
        return min(self.needs, key=lambda need: abs(need.bits - self.stored_bits))


def estimate_fit(environment: Environment, target: Target, workload: Workload | None = None) -> Fit | None:
    size = target.weights.size if target.weights else None
    if size is None:
        return None
    cards = environment.nvidia.visible_gpus if environment.can_use_cuda else ()
    free = sorted((gpu.free_bytes for gpu in cards if gpu.free_bytes is not None), reverse=True)
    workload = workload or Workload()
    workload = replace(workload, gpus=workload.gpus or max(len(free), 1))
    needs = _needs(environment, target, size, replace(workload, gpus=1))
    return Fit(
        target.name,
        needs[0].bits if target.quantization else size.bits,
        needs,
        max(free, default=None),
        environment.memory.available_bytes if environment.memory else None,
        workload,
        size.tower.tokens if size.tower else 0,
        can_be_quantized=size.bits > 8 or _can_be_halved(target, size),
        split_needs=_needs(environment, target, size, workload) if workload.gpus > 1 else (),
        split_free=min(free[: workload.gpus], default=None),
    )


def is_widened(environment: Environment, quantization: Quantization) -> bool:
    """Whether no card here computes in this form, so that it can only be loaded as 16-bit floats."""
    first_card = METHODS[quantization.method].first_card if quantization.method in METHODS else None
    if first_card is None:
        return False
    return environment.is_cpu_only or any(capability < first_card for capability in environment.capabilities)


def _can_be_halved(target: Target, size: Size) -> bool:
    """Whether it is another tool's 8-bit form, from which `quantize` makes int4."""
    method = METHODS.get(target.quantization.method) if target.quantization else None
    return method is not None and method.is_read and size.bits == 8


def _needs(environment: Environment, target: Target, size: Size, workload: Workload) -> tuple[MemoryNeed, ...]:
    if quantization := target.quantization:
        if is_widened(environment, quantization):
            loaded = replace(estimate_need(size, 16, workload), merging=None, full_training=None)
        else:
            loaded = replace(estimate_need(size, size.bits, workload), precision=quantization.short_name, merging=None)
        if _can_be_halved(target, size):
            return loaded, replace(estimate_need(size, 4, workload), merging=None)
        return (loaded,)
    if size.bits <= 8:  # quantizing cannot be undone
        return (estimate_need(size, size.bits, workload),)
    needs = [estimate_need(size, bits, workload) for bits in PRECISIONS]
    if size.expert_weights and not target.has_own_code and not environment.has("transformers", "<5"):
        # transformers 5 stacks the experts in tensors that bitsandbytes passes over.
        experts = size.expert_weights
        partly = replace(size, block_weights=size.block_weights - experts, other_weights=size.other_weights + experts)
        needs.insert(2, replace(estimate_need(partly, 4, workload), precision="bitsandbytes"))
    return tuple(needs)


def estimate_need(size: Size, bits: int, workload: Workload) -> MemoryNeed:
    """On each of `workload.gpus` cards."""
    is_quantized = bits <= 8
    gpus = workload.gpus or 1
    length = workload.length + (size.tower.tokens if size.tower else 0)
    tokens = workload.batch * length
    weights = size.block_weights + size.other_weights
    # A card that holds a share of the weights also needs whole tables and blocks, one or two at a time.
    gathered = max(size.vocabulary * size.hidden, 2 * size.block_weights // size.layers) if gpus > 1 else 0

    # Quantizing to 4 bits adds a scale to each few weights. A model that is stored so has them in its size.
    scales = size.block_weights // 16 if bits == 4 and size.bits != 4 else 0

    def loaded(item: int) -> int:
        return RUNTIME + (size.block_weights * bits // 8 + scales + size.other_weights * item) // gpus + gathered * item

    def one_block(item: int) -> int:
        scores = size.heads * length * 2 * 4 if size.holds_scores else 0  # in fp32, before and after the softmax
        unpacked = size.largest_matrix * item if is_quantized else 0
        text = tokens * ((2 * size.widest + 6 * size.hidden) * item + scores) + unpacked
        if tower := size.tower:
            return max(text, workload.batch * tower.patches * (2 * tower.mlp + 6 * tower.hidden) * item)
        return text

    def backward(item: int) -> int:
        # The loss holds three fp32 copies of the logits.
        return size.layers * tokens * size.hidden * item + 3 * one_block(item) + tokens * size.vocabulary * (item + 12)

    item = 4 if bits == 32 else 2
    cache = size.layers * tokens * size.cache_width * item // gpus
    logits = (tokens if size.holds_all_logits else workload.batch) * size.vocabulary * item
    kept = 4 if is_quantized else item  # prepare_model_for_kbit_training turns the rest into fp32
    updated = 4 if gpus > 1 else item  # ZeRO-3 and FSDP keep what they update in fp32
    full_training = RUNTIME + FULL_TRAINING_COPIES * weights * updated // gpus + gathered * item + backward(item)
    return MemoryNeed(
        PRECISIONS.get(bits, f"int{bits}"),
        bits,
        inference=loaded(item) + cache + one_block(item) + logits,
        training=loaded(kept) + backward(kept),
        merging=RUNTIME + weights * item + size.largest_matrix * 8,
        full_training=None if is_quantized else full_training,
    )
