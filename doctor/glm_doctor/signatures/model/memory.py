"""Running out of memory."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from glm_doctor_quant.common.text import Text

from ...facts.environment import Environment
from ...facts.target import Target
from ...fit import Fit, estimate_fit
from .. import needs
from ..signature import Clue, Sighting, UnknownError, clues, gibibytes, signature_list

SIGNATURES, define = signature_list(area="memory")

# Twice the peak in docs/benchmarks.md.
STREAMING_NEEDS = Text("less than 1 GiB of RAM for a 6B model", "处理 6B 模型所需的内存不到 1 GiB")
UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
NEEDS = Text(
    "inference in {precision} needs about {need}, and {free} is free",
    "以 {precision} 推理约需 {need}，而可用的只有 {free}",
)
ALREADY_QUANTIZED = Text(
    "This model is quantized already. Free some memory, share it among several GPUs, or take a smaller model.",
    "这个模型已经量化过了。请释放一些内存、把它分到多张显卡上，或改用更小的模型。",
)
WOULD_FIT = Text("In {precision} it needs about {need}.", "改用 {precision} 约需 {need}。")


def _fit(environment: Environment, target: Target) -> Fit:
    fit = estimate_fit(environment, target)
    if fit is None or fit.free is None:
        raise UnknownError("the size of the model or of free memory is unknown", "无法确定模型或可用内存的大小")
    return fit


def _shortage(fit: Fit, free: int | None) -> Iterator[Sighting]:
    need = fit.as_stored
    if free is not None and need.inference > free:
        smaller = next((other for other in fit.needs if other.inference <= free), None)
        yield Sighting(
            "warning",
            NEEDS.format(precision=need.precision, need=gibibytes(need.inference), free=gibibytes(free)),
            WOULD_FIT.format(precision=smaller.precision, need=gibibytes(smaller.inference)) if smaller else None,
            remedy=None if fit.can_be_quantized else ALREADY_QUANTIZED,
        )


def _too_big_for_ram(environment: Environment, target: Target) -> Iterator[Sighting]:
    fit = _fit(environment, target)
    if fit.ram_free is None:
        raise UnknownError("the size of free RAM is unknown", "无法确定可用内存的大小")
    yield from _shortage(fit, fit.ram_free)


define(
    "host-ram-exhausted",
    Text("RAM runs out", "内存不足"),
    Text(
        "A plain load takes the whole model through RAM, once for each process, and in fp32 on transformers 4 unless told otherwise. The limits of a container or of WSL count. The system then kills the process, with no traceback.",
        "普通加载会先把整个模型读入内存，每个进程各一份；transformers 4 默认还会用 fp32。容器或 WSL 的内存上限同样算数。内存耗尽时系统会直接杀死进程，不留任何报错。",
    ),
    Text(
        "Pass `torch_dtype` as you load, and `device_map={{'': 0}}` to go straight to the GPU. `glm-doctor quantize` and `glm-doctor merge` work on the files, and need {memory}. On Windows, enlarge the page file.",
        "加载时传入 `torch_dtype`，并用 `device_map={{'': 0}}` 直接加载到 GPU。`glm-doctor quantize` 和 `glm-doctor merge` 直接处理文件，{memory}。Windows 上还可以调大虚拟内存。",
    ).format(memory=STREAMING_NEEDS),
    Text(
        "A larger GPU, a smaller batch, or `.quantize(4)`, which runs after the full load.",
        "换更大的 GPU、调小批次，或使用 `.quantize(4)`（它在完整加载之后才执行）。",
    ),
    log=(
        *clues(
            "DefaultCPUAllocator: can't allocate memory",
            "DefaultCPUAllocator: not enough memory",
            "The paging file is too small",
            "(os error 1455)",
            "[WinError 1455]",
        ),
        Clue("Cannot allocate memory", also=("unable to mmap", "from_pretrained", "safetensors", "torch")),
        Clue(
            "MemoryError", also=("from_pretrained", "load_state_dict", "save_pretrained"), unless=("OutOfMemoryError",)
        ),
        Clue("Killed", also=("Loading checkpoint shards", "Loading weights"), wrapper=True),
        Clue(
            "Loading checkpoint shards: {progress} Segmentation fault",
            when=lambda values: "100%" not in values["progress"],
            wrapper=True,
            detail=Text(
                "A crash while loading is often this. If RAM is ample, check the files with `glm-doctor check MODEL`.",
                "加载途中崩溃常常是这个原因。如果内存充足，请用 `glm-doctor check MODEL` 检查文件。",
            ),
        ),
        *clues(
            "exitcode: -9",
            "died with <Signals.SIGKILL: 9>",
            "Signal 9 (SIGKILL) received",
            "exits with return code = -9",
            "terminated with signal SIGKILL",
            "Out of memory: Killed process",
            "OOMKilled",
            "oom-kill event",
            "exit code 137",
            wrapper=True,
        ),
    ),
    in_target=_too_big_for_ram,
)


def _fit_on_gpu(environment: Environment, target: Target) -> Fit:
    fit = _fit(environment, target)
    if fit.gpu_free is None:
        raise UnknownError("the size of free GPU memory is unknown", "无法确定可用显存的大小")
    return fit


def _too_big_for_gpu(environment: Environment, target: Target) -> Iterator[Sighting]:
    fit = _fit_on_gpu(environment, target)
    yield from _shortage(fit, fit.gpu_free)


def _read_the_numbers(values: Mapping[str, str]) -> Text | None:
    def amount(pattern: str) -> float:
        found = re.findall(pattern.replace("N", r"(\d{1,15}(?:\.\d{1,9})?) ?(bytes|[KMG]iB)"), values["numbers"])
        return sum(float(number) * UNITS[unit] for number, unit in found)

    asked = amount("^N")
    capacity = amount("N total capacity") or amount("capaci?ty of N")
    allocated = amount("N already allocated") or amount("N is allocated by")
    reserved = amount("N reserved in total") or allocated + amount("N is reserved by")
    free = amount("N (?:is )?free")
    if not (asked and capacity):
        return None
    if free > 2 * asked + 2**30:
        words = Text(
            "{free} was free for a request of {asked}, so size is not the trouble; under WSL or Windows, look at RAM and the page file.",
            "申请 {asked} 时还有 {free} 空闲，说明问题不在显存大小；在 WSL 或 Windows 上请检查内存和虚拟内存。",
        )
    elif reserved and capacity - reserved - free > max(asked, capacity / 4, 2**31):
        words = Text(
            "Other processes hold about {others} of the card's {capacity}: see `nvidia-smi`.",
            "显卡的 {capacity} 中约有 {others} 被其他进程占用：请查看 `nvidia-smi`。",
        )
    elif reserved - allocated > max(asked, capacity / 8):
        words = Text(
            "{idle} is reserved but unused, so memory is fragmented: set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True (max_split_size_mb:128 before torch 2.1).",
            "有 {idle} 已预留却未使用，说明显存碎片化：请设置 PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True（torch 2.1 之前用 max_split_size_mb:128）。",
        )
    elif asked > capacity / 4:
        words = Text(
            "One tensor asked for {asked} of {capacity}: shorten the sequences, or lower the batch size, for evaluation too.",
            "单个张量就申请了 {asked}（显存共 {capacity}）：请缩短序列，或调小批次（包括评估时的批次）。",
        )
    else:
        words = Text("The job itself has filled the card's {capacity}.", "任务本身已占满显卡的 {capacity}。")
    sizes = {
        "asked": asked,
        "capacity": capacity,
        "free": free,
        "others": capacity - reserved - free,
        "idle": reserved - allocated,
    }
    return words.format(**{name: gibibytes(int(size)) for name, size in sizes.items()})


define(
    "cuda-oom",
    Text("GPU memory runs out", "显存不足"),
    Text(
        "The weights, the activations or an evaluation batch need more than is free, or another process holds the card.",
        "权重、激活值或评估批次所需的显存超过了空闲显存，或者显卡被其他进程占用。",
    ),
    Text(
        "If it fails while loading, use int8 or int4 (`glm-doctor quantize`); `glm-doctor check MODEL` shows what fits. If in a step, use batch size 1 with accumulation, shorter sequences and gradient checkpointing.",
        "如果在加载时失败，请改用 int8 或 int4（`glm-doctor quantize`）；`glm-doctor check MODEL` 会列出放得下的方案。如果在训练中失败，请用批次 1 加梯度累积、更短的序列和梯度检查点。",
    ),
    Text(
        "`empty_cache()`, or more cards under DDP, each of which holds a whole copy.",
        "`empty_cache()`，或在 DDP 下增加显卡：每张卡都要放一份完整的模型。",
    ),
    log=(
        *clues(
            "out of memory. Tried to allocate {numbers} reserved memory is",
            "out of memory. Tried to allocate {numbers} but unallocated",
            detail=_read_the_numbers,
        ),
        *clues(
            "CUDA out of memory",
            "HIP out of memory",
            "CUDA error: out of memory",
            "MPS backend out of memory",
            "torch.cuda.OutOfMemoryError",
            "torch.OutOfMemoryError",
            "CUBLAS_STATUS_ALLOC_FAILED",
            "Allocation on device",
        ),
    ),
    in_target=_too_big_for_gpu,
    target_needs=(needs.MODEL, needs.CUDA),
)


def _too_big_even_quantized(environment: Environment, target: Target) -> Iterator[Sighting]:
    fit = _fit_on_gpu(environment, target)
    smallest = fit.needs[-1]
    free = sum(gpu.free_bytes or 0 for gpu in environment.nvidia.visible_gpus)
    if smallest.inference > free and (fit.can_be_quantized or target.is_bitsandbytes):
        yield Sighting(
            "warning",
            NEEDS.format(precision=smallest.precision, need=gibibytes(smallest.inference), free=gibibytes(free)),
        )


define(
    "quantized-model-does-not-fit",
    Text("The quantized model does not fit the GPUs", "量化后的模型仍然放不进 GPU"),
    Text(
        "An automatic `device_map` ran out of free GPU memory, and bitsandbytes refuses to spill.",
        "自动 `device_map` 用完了空闲显存，而 bitsandbytes 不允许把剩余部分放到别处。",
    ),
    Text(
        "Free the card: in a notebook an earlier copy is often still loaded. Use 4 bits, and `device_map={'': 0}` if it only just fits.",
        "释放显存：在 notebook 中往往还留着之前加载的模型。改用 4 bit；如果刚好放得下，用 `device_map={'': 0}`。",
    ),
    Text(
        "The offload flag that the message names, for training: offloaded layers do not train.",
        "为了训练而打开报错中提到的卸载选项：被卸载的层无法训练。",
    ),
    log=clues("Some modules are dispatched on the CPU or the disk", "precision with CPU or disk offload"),
    in_target=_too_big_even_quantized,
    target_needs=(needs.MODEL, needs.CUDA),
)
