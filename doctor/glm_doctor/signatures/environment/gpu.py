"""torch, the driver and the GPU."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from glm_doctor_quant.common.text import Text, verbatim

from ...facts.environment import DRIVER_FLOORS, JETSONS, Environment, TorchBuild
from ...facts.target import Target
from ...shell import shell_command
from .. import needs
from ..signature import Clue, Sighting, UnknownError, clues, error_if, signature_list

SIGNATURES, define = signature_list(area="gpu")

NO_CPU_BACKEND = Text(
    "{versions}: 4-bit and 8-bit loading needs a GPU, and torch has none here",
    "{versions}：4 位和 8 位加载需要 GPU，而这里的 torch 没有可用的 GPU",
)
ON_A_CPU = Text(
    "On a CPU, use `glm-doctor quantize` on the unquantized weights; bitsandbytes runs there only from 0.46.",
    "在 CPU 上请对未量化的权重使用 `glm-doctor quantize`；bitsandbytes 从 0.46 起才能在 CPU 上运行。",
)
INSTALL_TORCH = Text("Run `{uv}`, then `{torch}`.", "运行 `{uv}`，再运行 `{torch}`。")
# torch's builds, each with its CUDA and the first and last compute capability that it runs on.
TORCH_BUILDS = {
    "cu130": (13, (7, 5), (12, 1)),
    "cu126": (12, (5, 0), (9, 0)),
    "cu128": (12, (7, 5), (12, 1)),
    "cu118": (11, (5, 0), (9, 0)),
}


def torch_and_gpu_facts(environment: Environment) -> TorchBuild:
    if environment.torch is None:
        raise UnknownError("torch's build is unknown", "无法确定 torch 的构建类型")
    if environment.nvidia.state == "unknown":
        raise UnknownError("the GPUs could not be listed", "无法列出 GPU")
    return environment.torch


def install_torch(environment: Environment) -> Text | None:
    """The command for the newest build that has code for every card, and runs on the driver."""
    capabilities = [gpu.capability for gpu in environment.nvidia.visible_gpus if gpu.capability]
    driver = int((environment.nvidia.driver or "0").split(".")[0])
    for build, (major, first, last) in TORCH_BUILDS.items():
        if (
            capabilities
            and driver >= DRIVER_FLOORS[major]
            and all(first <= it <= last and it not in JETSONS for it in capabilities)
        ):
            python = environment.python.executable
            packages = ["torch", *filter(environment.has, ("torchvision", "torchaudio"))]
            again = [f"--reinstall-package={name}" for name in filter(environment.has, packages)]
            return INSTALL_TORCH.format(
                uv=shell_command([python, "-m", "pip", "install", "uv"]),
                torch=shell_command(
                    [python, "-m", "uv", "pip", "install", f"--torch-backend={build}", *again, *packages]
                ),
            )
    return None


def _unusable_gpu(environment: Environment) -> Iterator[Sighting]:
    torch = torch_and_gpu_facts(environment)
    nvidia = environment.nvidia
    if nvidia.state == "broken":
        words = Text("the NVIDIA driver does not answer: {error}", "NVIDIA 驱动没有响应：{error}")
        yield Sighting("warning", words.format(error=nvidia.error))
    elif nvidia.gpus and not torch.cuda:
        words = Text(
            "torch {torch} is built without CUDA, on a machine with {card}",
            "机器上有 {card}，但 torch {torch} 不含 CUDA",
        )
        yield Sighting(
            "warning", words.format(torch=torch.version, card=nvidia.gpus[0].name), install_torch(environment)
        )
    elif nvidia.gpus and torch.cuda and environment.driver_is_too_old:
        words = Text(
            "CUDA {cuda} needs driver {floor} or later, not {driver}",
            "CUDA {cuda} 需要 {floor} 或更新的驱动，当前是 {driver}",
        )
        floor = DRIVER_FLOORS[int(torch.cuda.split(".")[0])]
        yield Sighting(
            "warning", words.format(cuda=torch.cuda, floor=floor, driver=nvidia.driver), install_torch(environment)
        )
    elif nvidia.gpus and not nvidia.visible_gpus:
        yield Sighting("info", verbatim(f"CUDA_VISIBLE_DEVICES={nvidia.visible}"))
    elif torch.hip and environment.amd_gpus == ():
        words = Text(
            "torch {torch} is built for ROCm, which lists no GPU",
            "torch {torch} 是 ROCm 版本，但 ROCm 没有列出任何 GPU",
        )
        yield Sighting("warning", words.format(torch=torch.version))


def _bitsandbytes_without_gpu(environment: Environment, target: Target) -> Iterator[Sighting]:
    if target.bitsandbytes_bits and environment.is_cpu_only and environment.has("bitsandbytes", "<0.46"):
        yield Sighting("error", NO_CPU_BACKEND.format(versions=environment.stated("bitsandbytes")), ON_A_CPU)


def _driver_in_the_log(values: Mapping[str, str]) -> Text | None:
    if not re.fullmatch(r"\d{1,9}", values["number"]):
        return None
    cuda = f"{int(values['number']) // 1000}.{int(values['number']) % 1000 // 10}"
    return Text(f"This driver goes up to CUDA {cuda}.", f"当前驱动最高支持 CUDA {cuda}。")


define(
    "torch-cannot-use-gpu",
    Text("torch cannot use the GPU", "torch 无法使用 GPU"),
    Text(
        "torch is a CPU build, or the driver is not working or is older than torch's CUDA.",
        "torch 是 CPU 版本，或者驱动没有正常工作，或者驱动比 torch 所用的 CUDA 更旧。",
    ),
    Text(
        "Make `nvidia-smi` work, then install a CUDA build of torch that its driver supports. With no NVIDIA card, use the CPU.",
        "先让 `nvidia-smi` 正常运行，再安装该驱动支持的 CUDA 版 torch。没有 NVIDIA 显卡时请改用 CPU。",
    ),
    Text("Installing the CUDA toolkit: torch brings its own.", "安装 CUDA Toolkit：torch 自带所需的 CUDA 库。"),
    log=(
        *clues(
            "Torch not compiled with CUDA enabled",
            "RuntimeError: Found no NVIDIA driver",
            "No CUDA GPUs are available",
            "No HIP GPUs are available",
            "Attempting to deserialize object on a CUDA device but torch.cuda.is_available() is False",
            "module 'torch._C' has no attribute '_cuda_setDevice'",
            "PyTorch is not linked with support for cuda devices",
            "No GPU found. A GPU is needed for quantization",
            "Device type not supported for FP4 quantization: cpu",
            "Tried to use `fp16` but it is not supported on cpu",
            "RuntimeError: Unexpected error from cudaGetDeviceCount()",
        ),
        Clue("CUDA driver version is insufficient for CUDA runtime version", unless=("cpm_kernels", "bitsandbytes")),
        Clue("The NVIDIA driver on your system is too old", unless=("CUDA initialization",)),
        Clue("Found no NVIDIA driver on your system", unless=("CUDA initialization",)),
        Clue("driver on your system is too old (found version {number})", fatal=False, detail=_driver_in_the_log),
        *clues(
            "CUDA initialization: The NVIDIA driver on your system is too old",
            "CUDA initialization: Found no NVIDIA driver",
            "CUDA initialization: Unexpected error from cudaGetDeviceCount",
            "CUDA initialization: CUDA unknown error",
            "Failed to initialize NVML: Driver/library version mismatch",
            fatal=False,
        ),
    ),
    leads_to=("bf16-unsupported", "half-on-cpu", "bnb-reported-unavailable", "quantize-weights-not-on-cuda"),
    in_environment=_unusable_gpu,
    in_target=_bitsandbytes_without_gpu,
    environment_needs=(needs.TORCH, needs.ANY_GPU),
    target_needs=(needs.USES_BITSANDBYTES, needs.BITSANDBYTES, needs.ANY_GPU),
)


def _unsupported_cards(environment: Environment) -> Iterator[Sighting]:
    torch = torch_and_gpu_facts(environment)
    if not environment.can_use_cuda:
        return
    cards = environment.nvidia.visible_gpus
    unusable = [gpu for gpu in cards if torch.lacks_code_for(gpu.capability)]
    for gpu in unusable:
        card = "{}: sm_{}{}".format(gpu.name, *gpu.capability or ())
        evidence = verbatim(f"{card}; torch {torch.version}: {', '.join(torch.architectures or ())}")
        yield Sighting(error_if(len(unusable) == len(cards)), evidence, install_torch(environment))
    if not unusable and (torch.architectures is None or any(gpu.capability is None for gpu in cards)):
        raise UnknownError("torch's or the card's architecture is unknown", "无法确定 torch 或显卡的架构")


define(
    "gpu-arch-not-in-torch-build",
    Text("This torch has no kernels for the GPU", "当前 torch 不包含适用于该 GPU 的内核"),
    Text(
        "Each torch build covers a range of GPU generations, and this card is outside it.",
        "每个 torch 构建只支持若干代 GPU，这张显卡不在其中。",
    ),
    Text(
        "Install a torch build that lists the card. RTX 50 cards need CUDA 12.8 or later.",
        "安装支持该显卡的 torch。RTX 50 系列需要 CUDA 12.8 或更新的构建。",
    ),
    Text("A new driver or toolkit, or CUDA_LAUNCH_BLOCKING.", "更新驱动或 Toolkit，或设置 CUDA_LAUNCH_BLOCKING。"),
    log=(
        Clue("no kernel image is available for execution on the device", unless=("cpm_kernels",)),
        Clue("is not compatible with the current PyTorch installation", fatal=False),
        Clue("PyTorch no longer supports this GPU because it is too old", fatal=False),
    ),
    in_environment=_unsupported_cards,
    environment_needs=(needs.CUDA,),
)


def _half_on_old_mps(environment: Environment, target: Target) -> Iterator[Sighting]:
    if environment.can_use_mps and environment.has("torch", "<2.1") and target.dtype == "float16":
        yield Sighting("warning", verbatim(f"float16; MPS; {environment.stated('torch')}"))


define(
    "mps-half-precision-abort",
    Text("Half precision aborts the process on Apple's GPU", "半精度计算导致进程在 Apple GPU 上中止"),
    Text(
        "The MPS back end of 2023 cannot mix fp16 and fp32 in one operation, and aborts where it should raise.",
        "2023 年的 MPS 后端不能在同一个运算中混用 fp16 和 fp32，而且会直接中止进程，而不是抛出异常。",
    ),
    Text(
        "Upgrade torch and macOS, or call `.float()` before `.to('mps')`.",
        "升级 torch 和 macOS，或在 `.to('mps')` 之前调用 `.float()`。",
    ),
    Text("Catching the error: there is no exception to catch.", "捕获异常：这里没有异常可以捕获。"),
    log=(
        Clue("f16>' and 'tensor<{shape}f32>' are not broadcast compatible"),
        Clue("f32>' and 'tensor<{shape}f16>' are not broadcast compatible"),
        Clue("op requires the same element type for all operands and results", also=("MPSGraph", "mps.")),
        Clue("LLVM ERROR: Failed to infer result type"),
        Clue("'anec.matmul' op Invalid configuration", fatal=False),
    ),
    in_target=_half_on_old_mps,
    target_needs=(needs.MODEL, needs.MPS, needs.DTYPE),
)
