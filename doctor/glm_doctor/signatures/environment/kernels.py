"""Compiled extensions: bitsandbytes, flash-attn and DeepSpeed."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from glm_doctor_fixes.libraries import is_among
from glm_doctor_quant.common.text import Text, verbatim

from ...facts.environment import FIRST_WITH, Environment
from ...facts.target import Target
from .. import needs
from ..signature import Clue, Sighting, UnknownError, clues, listed, signature_list
from .evidence import by_rules, not_installed
from .gpu import torch_and_gpu_facts
from .packages import MASKS

SIGNATURES, define = signature_list(area="kernels")

NO_BINARY = Text(
    "bitsandbytes {version} has no libbitsandbytes_{wanted}", "bitsandbytes {version} 中没有 libbitsandbytes_{wanted}"
)
NO_RUNTIME = Text(
    "bitsandbytes {version} finds no libcudart.so, and will load its CPU library",
    "bitsandbytes {version} 找不到 libcudart.so，将加载它的 CPU 库",
)
ASKS_THE_SYSTEM = Text(
    "This release goes by the CUDA toolkit on the system. From 0.40.1 on, bitsandbytes goes by torch's own CUDA.",
    "该版本依据系统中的 CUDA 工具包选择二进制库。从 0.40.1 起，bitsandbytes 改为依据 torch 自带的 CUDA。",
)


def _wanted_binary(environment: Environment, cuda: str | None) -> str:
    return f"cuda{environment.kernels.bitsandbytes_override or (cuda or '').replace('.', '')}"


def has_binary(environment: Environment, version: str, binaries: Iterable[str], cuda: str | None) -> bool:
    """Whether this release of bitsandbytes would find one of these binaries right for a torch built for `cuda`."""
    wanted = _wanted_binary(environment, cuda)
    takes_a_neighbour = is_among(version, ">=0.50") and not environment.kernels.bitsandbytes_override
    return any(name == wanted or (takes_a_neighbour and name[:-1] == wanted[:-1]) for name in binaries)


def _missing_for_the_system(version: str, runtimes: Collection[str], binaries: Collection[str]) -> Iterator[Sighting]:
    if not runtimes:
        yield Sighting("warning", NO_RUNTIME.format(version=version), ASKS_THE_SYSTEM)
    for runtime in runtimes:
        if not runtime:
            raise UnknownError("the version of the system's libcudart is unknown", "无法确定系统中 libcudart 的版本")
        if (wanted := f"cuda{runtime.replace('.', '')}") not in binaries:
            yield Sighting("warning", NO_BINARY.format(version=version, wanted=wanted), ASKS_THE_SYSTEM)


def _missing_binary(environment: Environment) -> Iterator[Sighting]:
    torch = torch_and_gpu_facts(environment)
    kernels = environment.kernels
    if not (environment.can_use_cuda and torch.cuda and environment.has("bitsandbytes")):
        return
    if kernels.bitsandbytes_binaries is None:
        raise UnknownError("bitsandbytes' folder was not found", "找不到 bitsandbytes 的目录")
    version = environment.packages["bitsandbytes"]
    if kernels.system_runtimes is not None:
        yield from _missing_for_the_system(version, kernels.system_runtimes, kernels.bitsandbytes_binaries)
    elif not has_binary(environment, version, kernels.bitsandbytes_binaries, torch.cuda):
        yield Sighting("warning", NO_BINARY.format(version=version, wanted=_wanted_binary(environment, torch.cuda)))


define(
    "bnb-native-library-missing",
    Text(
        "bitsandbytes has no binary for the CUDA that it finds", "bitsandbytes 缺少与它找到的 CUDA 版本对应的二进制库"
    ),
    Text(
        "It picks a prebuilt library by CUDA version and system, and this release lacks that one.",
        "它按 CUDA 版本和操作系统选择预编译库，而当前版本没有对应的文件。",
    ),
    Text(
        "Install a release that covers torch's CUDA (0.43 or later on Windows), and unset BNB_CUDA_VERSION.",
        "安装覆盖 torch 所用 CUDA 版本的 bitsandbytes（Windows 需 0.43 及以上），并取消 BNB_CUDA_VERSION。",
    ),
    Text("Copying a CUDA library over the CPU one.", "用 CUDA 库覆盖 CPU 库。"),
    log=(
        *clues(
            "CUDA Setup failed despite GPU being available",
            "not available in CPU-only version of bitsandbytes",
            "Attempted to use bitsandbytes native library functionality but it's not available",
            "Native code method attempted to call",
            "CUDA SETUP: Setup Failed!",
            "libbitsandbytes_cpu.so: undefined symbol",
            "'NoneType' object has no attribute 'cquantize_blockwise",
            "'NoneType' object has no attribute 'cdequantize_blockwise",
            "'NoneType' object has no attribute 'cget_col_row_stats'",
            "'NoneType' object has no attribute 'cint8_vector_quant'",
            "name 'str2optimizer8bit_blockwise' is not defined",
            "name 'str2optimizer32bit' is not defined",
            unless=("undefined symbol: cadam32bit",),
        ),
        *clues(
            "CUDA Setup failed despite GPU being available",
            "Configured CUDA binary not found",
            "No compatible CUDA binary found at",
            wrapper=True,
        ),
        *clues(
            "bitsandbytes was compiled without GPU support",
            "CUDA Setup failed despite CUDA being available",
            "CUDA SETUP: Required library version not found",
            "Could not find the bitsandbytes CUDA binary",
            "Could not load bitsandbytes native library",
            "bitsandbytes library load error",
            "cadam32bit_grad_fp32",
            fatal=False,
        ),
    ),
    in_environment=_missing_binary,
    in_live_model=lambda model: listed(
        "error",
        model.packing.without_native_library,
        "on a GPU, with no CUDA library loaded",
        "位于 GPU 上，却没有加载 CUDA 库",
    ),
    environment_needs=(needs.BITSANDBYTES, needs.CUDA),
)


def _unavailable(environment: Environment, target: Target) -> Iterator[Sighting]:
    if target.bitsandbytes_bits and environment.has("transformers"):
        for name in ("bitsandbytes", "accelerate"):
            if not environment.has(name):
                yield Sighting("error", not_installed(environment, name))
        yield from (Sighting("error", found.evidence) for found in by_rules("bnb-reported-unavailable")(environment))


define(
    "bnb-reported-unavailable",
    Text("transformers finds bitsandbytes unavailable", "transformers 认为 bitsandbytes 不可用"),
    Text(
        "One message stands for several things: it is not installed, torch sees no GPU, or it was installed after transformers was imported. Only transformers 5 really wants a recent one, 0.46.1.",
        "同一条报错对应多种情况：没有安装、torch 看不到 GPU，或者是在导入 transformers 之后才安装的。只有 transformers 5 确实要求较新的版本（0.46.1）。",
    ),
    Text(
        "Run `glm-doctor check` with the same Python, which tells them apart. If that passes, restart the notebook's kernel.",
        "用同一个 Python 运行 `glm-doctor check` 即可区分。如果检查通过，请重启 notebook 的内核。",
    ),
    Text(
        "Repeating `pip install -U bitsandbytes`, or using the test index that old messages name.",
        "反复运行 `pip install -U bitsandbytes`，或使用旧报错中提到的测试源。",
    ),
    log=clues(
        "quantization requires the latest version of bitsandbytes",
        "bit quantization requires bitsandbytes",
        "bit quantization requires Accelerate",
        "requires Accelerate: `pip install accelerate` and the latest version of",
        "make sure that you have installed `bitsandbytes>=",
        "No package metadata was found for bitsandbytes",
        "CUDA is required but not available for bitsandbytes",
        "are supported by the bitsandbytes version you have installed",
    ),
    in_environment=by_rules("bnb-reported-unavailable"),
    in_target=_unavailable,
    environment_needs=(needs.BITSANDBYTES, needs.TRANSFORMERS),
    target_needs=(needs.USES_BITSANDBYTES, needs.TRANSFORMERS),
)

define(
    "bnb-int8-cublaslt",
    Text("bitsandbytes' 8-bit product fails on this GPU", "bitsandbytes 的 8 位矩阵乘法在这张 GPU 上失败"),
    Text(
        "The kernel from before 0.45 uses memory layouts that H100 and later cards lack. On other cards it fails when memory runs short.",
        "0.45 之前的内核使用了 H100 及更新的显卡不支持的内存布局。在其他显卡上，它会在显存不足时失败。",
    ),
    Text(
        'Install "bitsandbytes>=0.45.1" with peft 0.14 or later, or use 4 bits.',
        '安装 "bitsandbytes>=0.45.1" 并搭配 peft 0.14 及以上版本，或改用 4 位量化。',
    ),
    Text("Reinstalling CUDA.", "重装 CUDA。"),
    log=clues("cublasLt ran into an error", "cuBLAS API failed with status 15"),
    in_environment=by_rules("bnb-int8-cublaslt"),
    has_package_plan=True,
    environment_needs=(needs.BITSANDBYTES, needs.CUDA, needs.CAPABILITY),
)


def _unusable_flash_attn(environment: Environment) -> Iterator[Sighting]:
    if not environment.has("flash_attn", ">=2"):
        return
    built_for = environment.kernels.flash_attn_torch
    versions = environment.stated("flash_attn", "torch")
    if built_for and environment.has("torch") and not environment.has("torch", f"=={built_for}.*"):
        words = Text("{versions}: it was built for torch {built_for}", "{versions}：它是为 torch {built_for} 构建的")
        yield Sighting("warning", words.format(versions=versions, built_for=built_for))
    if (cards := environment.capabilities) and max(cards) < FIRST_WITH["flash-attn 2"]:
        yield Sighting(
            "warning", verbatim(f"{versions}; {environment.nvidia.gpus[0].name}: sm_{cards[0][0]}{cards[0][1]}")
        )


define(
    "flash-attn-unusable",
    Text("flash-attn cannot run here", "flash-attn 在这里无法运行"),
    Text(
        "It is absent or was compiled against another torch, or the card is older than Ampere. A broken build can stop the import of any model, because transformers imports it whenever it is installed.",
        "它没有安装、是针对另一个 torch 编译的，或者显卡早于 Ampere。只要装了它 transformers 就会导入，所以损坏的构建会让任何模型都无法导入。",
    ),
    Text(
        "Run `pip uninstall flash-attn` and load with `attn_implementation='sdpa'`, or install a build for exactly this torch. `glm-doctor check --deep` tries it.",
        "运行 `pip uninstall flash-attn` 并以 `attn_implementation='sdpa'` 加载，或安装与当前 torch 完全对应的构建。可用 `glm-doctor check --deep` 实际测试。",
    ),
    Text(
        "Switching it off by a flag, reinstalling from pip's cache, or rebuilding on a T4 or V100.",
        "用参数关闭它、从 pip 缓存重装，或在 T4、V100 上重新编译。",
    ),
    log=(
        Clue("flash_attn_2_cuda{file}: undefined symbol"),
        Clue("flash_attn_cuda{file}: undefined symbol"),
        Clue("GLIBC_{version}' not found (required by {file}flash_attn"),
        *clues(
            "No module named 'flash_attn_2_cuda'",
            "DLL load failed while importing flash_attn_2_cuda",
            "FlashAttention only supports Ampere GPUs or newer",
            "has been toggled on, but it cannot be used due to the following error",
        ),
        Clue(
            "ModuleNotFoundError: No module named 'flash_attn'", wrapper=True, unless=("This modeling file requires",)
        ),
    ),
    leads_to=MASKS,
    in_environment=_unusable_flash_attn,
    environment_needs=(needs.installed("flash_attn"), needs.CUDA, needs.CAPABILITY, needs.FLASH_ATTN_BUILD),
)


def _other_toolkit(environment: Environment) -> Iterator[Sighting]:
    toolkit = environment.kernels.toolkit
    cuda = environment.torch.cuda if environment.torch else None
    if environment.has("deepspeed") and toolkit and cuda and toolkit.split(".")[0] != cuda.split(".")[0]:
        words = Text(
            "the toolkit is CUDA {toolkit}, and torch has CUDA {cuda}",
            "Toolkit 是 CUDA {toolkit}，而 torch 使用 CUDA {cuda}",
        )
        yield Sighting("warning", words.format(toolkit=toolkit, cuda=cuda))


define(
    "deepspeed-toolkit-mismatch",
    Text(
        "DeepSpeed cannot compile its optimizer with this CUDA toolkit",
        "DeepSpeed 无法用当前的 CUDA Toolkit 编译优化器",
    ),
    Text(
        "It builds its fused and CPU optimizers with the system's nvcc, whose major version differs from torch's CUDA.",
        "它用系统的 nvcc 编译融合优化器和 CPU 优化器，而 nvcc 的主版本与 torch 的 CUDA 不同。",
    ),
    Text(
        "Point CUDA_HOME at a toolkit of torch's version, or drop `optimizer` and `offload_optimizer` from the DeepSpeed file to use torch's own.",
        "让 CUDA_HOME 指向与 torch 版本一致的 Toolkit，或从 DeepSpeed 配置中去掉 `optimizer` 和 `offload_optimizer`，改用 torch 自带的优化器。",
    ),
    Text("Commenting the check out, or DS_SKIP_CUDA_CHECK.", "注释掉这项检查，或设置 DS_SKIP_CUDA_CHECK。"),
    log=(
        Clue(
            "Installed CUDA version {toolkit} does not match the version torch was compiled with {cuda}, unable to compile",
            when=lambda values: len(values["cuda"]) < len("12.8.100"),
            detail=Text(
                "The toolkit is CUDA {toolkit}, and torch needs {cuda}.",
                "Toolkit 是 CUDA {toolkit}，而 torch 需要 {cuda}。",
            ),
        ),
        *clues("unable to compile cuda/cpp extensions without a matching cuda version", "CUDAMismatchException"),
        # This follows any failed build.
        Clue(
            "'DeepSpeedCPUAdam' object has no attribute 'ds_opt_adam'",
            unless=("accepting this combination", "Error building extension", "Ninja is required", "cpu_adam.so"),
            wrapper=True,
        ),
    ),
    in_environment=_other_toolkit,
    environment_needs=(needs.installed("deepspeed"), needs.TOOLKIT),
)
