"""Which code will multiply a quantized model's weights, and how to get faster code."""

from __future__ import annotations

from collections.abc import Iterator

from glm_doctor_quant.common.text import Text
from glm_doctor_quant.kernels import OLDEST_GPU, OLDEST_NUMBA, OLDEST_TRITON

from ...facts.environment import FIRST_WITH, Environment, Gpu
from ...facts.target import Target
from .. import needs
from ..signature import Sighting, signature_list

SIGNATURES, define = signature_list()

UNREPAIRED = ("target-module-unsupported", "quantize-method-unusable")  # open until our layers are wired in
PLAIN = Text("{device}: plain torch", "{device}：纯 torch")
FAST = Text("{device}: glm-doctor's {library} kernels", "{device}：glm-doctor 的 {library} 内核")
INSTALL_HERE = Text(
    'For the fast kernels, install glm-doctor in this environment: `pip install ".[fast]"` in its source folder.',
    '要使用快速内核，请在此环境中安装 glm-doctor：在其源码目录运行 `pip install ".[fast]"`。',
)
INSTALL_NUMBA = Text(
    f'For the fast CPU kernels, run `pip install "numba>={OLDEST_NUMBA}"`, which is the extra `[fast]`.',
    f'要使用快速 CPU 内核，请运行 `pip install "numba>={OLDEST_NUMBA}"`（即可选依赖 `[fast]`）。',
)
INSTALL_TRITON = Text(
    f"The GPU kernels need Triton {OLDEST_TRITON} or later, which comes with torch from 2.4 on Linux; on Windows it is the package triton-windows.",
    f"GPU 内核需要 Triton {OLDEST_TRITON} 及以上：Linux 上随 torch 2.4 及以上安装，Windows 上是 triton-windows 包。",
)
INSTALL_COMPILER = Text(
    "Triton needs a C compiler when it first runs: install gcc.", "Triton 首次运行时需要 C 编译器：请安装 gcc。"
)
OLD_GPU = Text(
    "The GPU kernels need compute capability {}.{} or later.".format(*OLDEST_GPU),
    "GPU 内核需要计算能力 {}.{} 及以上。".format(*OLDEST_GPU),
)
NO_BF16 = Text(
    "This card has no bf16, for which Triton may fail to build the kernels. Load the model in float16.",
    "这张显卡不支持 bf16，Triton 可能无法为它编译内核。请以 float16 加载模型。",
)
REPAIR_FIRST = Text(
    "Only a model whose quantized layers are repaired and up to date can use glm-doctor's kernels.",
    "只有量化层已修复且为最新版本的模型，才能使用 glm-doctor 的内核。",
)


def _paths(environment: Environment, target: Target) -> Iterator[Sighting]:
    if not (target.quantization_bit and target.code_files and environment.has("torch")) or target.is_bitsandbytes:
        return
    if target.unrecognised or target.code_elsewhere:
        return
    if any(defect.id in UNREPAIRED for defect in target.defects):
        yield Sighting("info", Text("the model's own code", "模型自带的代码"), REPAIR_FIRST)
        return
    absent = None if environment.has("glm-doctor") else INSTALL_HERE
    if environment.can_use_cuda:
        for gpu in environment.nvidia.visible_gpus:
            yield _path(gpu.name, "Triton", _card_lacks(gpu, target) or absent or _triton_lacks(environment))
    yield _path("CPU", "Numba", absent or (None if environment.has("numba", f">={OLDEST_NUMBA}") else INSTALL_NUMBA))


def _card_lacks(gpu: Gpu, target: Target) -> Text | None:
    if gpu.capability and gpu.capability < OLDEST_GPU:
        return OLD_GPU
    if gpu.capability and gpu.capability < FIRST_WITH["bf16"] and target.dtype == "bfloat16":
        return NO_BF16
    return None


def _triton_lacks(environment: Environment) -> Text | None:
    if environment.has("triton-windows", f">={OLDEST_TRITON}"):
        return None  # it brings a compiler
    if not environment.has("triton", f">={OLDEST_TRITON}"):
        return INSTALL_TRITON
    return None if environment.kernels.has_gcc else INSTALL_COMPILER


def _path(device: str, library: str, obstacle: Text | None) -> Sighting:
    return Sighting("info", (PLAIN if obstacle else FAST).format(device=device, library=library), obstacle)


QUANTIZED_KERNEL_PATH = define(
    "quantized-kernel-path",
    Text("The code that will run the quantized layers", "量化层将使用的计算路径"),
    Text(
        "A repaired model uses glm-doctor's kernels where they are installed, and otherwise plain torch, which generates several times slower.",
        "修复后的模型在装有 glm-doctor 内核时使用它们，否则使用纯 torch，生成速度会慢数倍。",
    ),
    Text(
        "There is nothing to configure: each layer takes the fastest path that is installed.",
        "无需任何配置：每一层都会自动选用已安装的最快路径。",
    ),
    area="kernels",
    in_target=_paths,
    target_needs=(needs.QUANTIZED, needs.TORCH, *needs.MODEL_CODE),
)
