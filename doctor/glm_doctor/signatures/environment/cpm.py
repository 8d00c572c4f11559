"""cpm_kernels, which unrepaired ChatGLM code needs for its quantized layers on a GPU."""

from __future__ import annotations

from collections.abc import Iterator

from glm_doctor_quant.common.text import Text, verbatim

from ...facts.environment import Environment, TorchBuild
from ...facts.target import Target
from ...findings import Severity
from .. import needs
from ..signature import Clue, Sighting, clues, signature_list

SIGNATURES, define = signature_list(area="kernels", leads_to=("cpm-kernels-not-loaded", "remote-code-import-masked"))

# What the `quantization_code` of the published models holds.
OWN_KERNELS = TorchBuild("", None, None, ("sm_61", "sm_62", "sm_70", "sm_72", "sm_75", "sm_80", "sm_86"))
NEEDS_NONE = Text(
    "A repaired model needs no cpm_kernels: `glm-doctor check FOLDER` tells whether a repair exists for yours.",
    "修复后的模型不再需要 cpm_kernels：运行 `glm-doctor check 目录` 可以知道你的模型是否有自动修复。",
)


def _by_hand(en: str, zh: str) -> Text:
    return Text(f"{en} {NEEDS_NONE.en}", f"{zh}{NEEDS_NONE.zh}")


def _if_it_is_used(
    environment: Environment, target: Target, evidence: Text, severity: Severity = "warning"
) -> Iterator[Sighting]:
    defect = next((defect for defect in target.defects if defect.id == "cpm-kernels-not-loaded"), None)
    if environment.has("cpm_kernels") and defect and target.quantization_bit:
        yield Sighting(severity, evidence, repair=defect.repair)


def cpm_kernels_cannot_load(environment: Environment) -> Iterator[Sighting]:
    """Only a note, as a repaired model does not import it."""
    if not environment.has("cpm_kernels"):
        return
    version = environment.stated("cpm_kernels")
    if environment.nvidia.state == "absent":
        yield Sighting("info", Text(f"{version}, and no NVIDIA driver", f"{version}，但没有 NVIDIA 驱动"))
    if not environment.kernels.has_pkg_resources:
        yield Sighting("info", Text(f"{version}, and no pkg_resources", f"{version}，但没有 pkg_resources"))


def _libraries_not_found(environment: Environment, target: Target) -> Iterator[Sighting]:
    if environment.can_use_cuda and environment.kernels.cpm_lacks:
        words = Text("its search finds no usable {names}", "它找不到可用的 {names}")
        yield from _if_it_is_used(environment, target, words.format(names=", ".join(environment.kernels.cpm_lacks)))


define(
    "cpm-kernels-cuda-library-not-found",
    Text("cpm_kernels cannot find CUDA's libraries", "cpm_kernels 找不到 CUDA 的库"),
    Text(
        "It looks in CUDA_PATH, /usr/local/cuda and the system's library path, or on Windows along PATH, where PhysX's old DLL can win. It never looks where torch keeps its own.",
        "它只查找 CUDA_PATH、/usr/local/cuda 和系统库路径；在 Windows 上则沿 PATH 查找，可能先找到 PhysX 的旧 DLL。它不会使用 torch 自带的那一份。",
    ),
    _by_hand(
        "Install a CUDA toolkit and set CUDA_PATH; on Windows, put torch's `lib` folder first on PATH.",
        "安装 CUDA Toolkit 并设置 CUDA_PATH；在 Windows 上则把 torch 的 `lib` 目录放到 PATH 最前面。",
    ),
    Text(
        "Reinstalling cpm_kernels, `empty_cache()`, or shorter prompts.",
        "重装 cpm_kernels、调用 `empty_cache()` 或缩短输入。",
    ),
    log=(
        *(Clue(f"Library {name} is not initialized") for name in ("cudart", "cuda", "cublasLt", "nvrtc")),
        Clue("cudart64_65.dll: undefined symbol"),
        Clue(
            "Symbol cudaLaunchKernel not found in",
            fatal=False,
            detail=Text("If you run on a CPU, this message does no harm.", "如果是在 CPU 上运行，这条消息没有影响。"),
        ),
    ),
    in_target=_libraries_not_found,
    target_needs=(*needs.CPM_KERNELS, needs.CUDA),
)


def _on_macos(environment: Environment, target: Target) -> Iterator[Sighting]:
    if environment.python.platform == "darwin":
        yield from _if_it_is_used(environment, target, verbatim(f"{environment.stated('cpm_kernels')}; macOS"))


define(
    "cpm-kernels-on-macos",
    Text("cpm_kernels does not run on macOS", "cpm_kernels 不能在 macOS 上运行"),
    Text(
        "It knows only Linux and Windows with an NVIDIA card, and raises at import elsewhere.",
        "它只支持带 NVIDIA 显卡的 Linux 和 Windows，在其他系统上导入就会报错。",
    ),
    _by_hand("Use the unquantized weights.", "改用未量化的权重。"),
    Text(
        "Reinstalling torch, or moving the unrepaired int4 model to MPS.",
        "重装 torch，或把未修复的 int4 模型移到 MPS。",
    ),
    log=(
        Clue("Unknown platform: darwin", unless=("Failed to load cpm_kernels",)),
        Clue(
            'raise RuntimeError("Unknown platform: %s"',
            also=("cpm_kernels/library",),
            unless=("Failed to load cpm_kernels",),
        ),
        Clue("Failed to load cpm_kernels:Unknown platform: darwin", fatal=False),
    ),
    in_target=_on_macos,
    target_needs=needs.CPM_KERNELS,
)


def _file_on_path(environment: Environment, target: Target) -> Iterator[Sighting]:
    if environment.kernels.cpm_trips_on:
        yield from _if_it_is_used(environment, target, verbatim(f"PATH: {environment.kernels.cpm_trips_on}"))


define(
    "cpm-kernels-windows-path-entry",
    Text("A file on PATH stops cpm_kernels from loading", "PATH 中的一个文件使 cpm_kernels 无法加载"),
    Text(
        "It lists each entry of PATH as a folder, and one entry is a file.",
        "它把 PATH 的每一项都当作目录来列出，而其中一项是文件。",
    ),
    _by_hand("Take that entry off PATH and open a new terminal.", "把这一项从 PATH 中删掉，再打开新的终端。"),
    Text("Reinstalling cpm_kernels or CUDA.", "重装 cpm_kernels 或 CUDA。"),
    log=(
        Clue("NotADirectoryError: [WinError 267]", also=("cpm_kernels", "lookup_dll")),
        *clues("Failed to load cpm_kernels:[WinError 267]", fatal=False),
    ),
    in_target=_file_on_path,
    target_needs=needs.CPM_KERNELS,
)


def _card_without_code(environment: Environment, target: Target) -> Iterator[Sighting]:
    for gpu in environment.nvidia.visible_gpus:
        if environment.can_use_cuda and OWN_KERNELS.lacks_code_for(gpu.capability):
            yield from _if_it_is_used(environment, target, verbatim(gpu.name), "error")


define(
    "int4-kernels-lack-the-gpu",
    Text(
        "ChatGLM's own int4 and int8 kernels have no code for this GPU",
        "ChatGLM 自带的 int4 和 int8 内核不支持这张显卡",
    ),
    Text(
        "They were compiled in 2023, for the cards from the GTX 10 to the RTX 40. The P100, the H100 and the RTX 50 are outside that.",
        "它们编译于 2023 年，只支持 GTX 10 到 RTX 40 系列的显卡。P100、H100 和 RTX 50 系列不在其中。",
    ),
    _by_hand("Use the unquantized weights.", "改用未量化的权重。"),
    Text(
        "Another torch or driver: these kernels are in the model's quantization.py.",
        "更换 torch 或驱动：这些内核位于模型的 quantization.py 中。",
    ),
    log=(Clue("no kernel image is available for execution on the device", also=("cpm_kernels",)),),
    in_target=_card_without_code,
    target_needs=(*needs.CPM_KERNELS, needs.CUDA, needs.CAPABILITY),
)
