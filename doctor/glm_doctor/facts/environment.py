"""The machine, and the Python that the user works in."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Literal

from glm_doctor_fixes.libraries import is_among

from .packages import Installation

BITSANDBYTES_ASKS_THE_SYSTEM = "<0.40.1"  # these choose their binary by the system's CUDA runtime, and not by torch's
DRIVER_FLOORS = {11: 450, 12: 525, 13: 580}  # the oldest driver series for each major version of CUDA
UUID_LETTERS = 12
UTF8_CODE_PAGE = 65001
JETSONS = ((5, 3), (6, 2), (7, 2), (8, 7))  # which run only code that was built for them
# The first compute capability that each runs on.
FIRST_WITH = {"bf16": (8, 0), "flash-attn 2": (8, 0), "bitsandbytes": (6, 0)}


@dataclass(frozen=True)
class Interpreter:
    executable: str
    version: str
    platform: str
    path: tuple[str, ...]
    prefix: str = ""
    machine: str = ""
    is_running: bool = False  # the user's program is this very process
    given: str | None = None  # what the user passed as --python


@dataclass(frozen=True)
class TorchBuild:
    version: str
    cuda: str | None
    hip: str | None
    architectures: tuple[str, ...] | None
    xpu: str | None = None

    def lacks_code_for(self, capability: tuple[int, int] | None) -> bool:
        """False if that is not known."""
        if not (capability and self.architectures):
            return False
        return not any(_runs_on(architecture, capability) for architecture in self.architectures)


def _runs_on(architecture: str, capability: tuple[int, int]) -> bool:
    kind, _, number = architecture.partition("_")
    built = divmod(int(number), 10)
    if kind == "compute":  # the driver compiles it
        return built <= capability
    return built == capability or (built < capability and built[0] == capability[0] and capability not in JETSONS)


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int] | None
    total_bytes: int | None
    free_bytes: int | None
    uuid_start: str = ""  # enough to tell it from the machine's others


@dataclass(frozen=True)
class Nvidia:
    state: Literal["ready", "absent", "broken", "unknown"]
    driver: str | None = None
    gpus: tuple[Gpu, ...] = ()
    error: str | None = None
    visible: str | None = None  # CUDA_VISIBLE_DEVICES, which NVML ignores
    is_in_bus_order: bool = False  # CUDA then numbers the cards as NVML does
    has_compat_library: bool = False  # it lets a data-centre card run a CUDA that is too new for the driver

    @property
    def visible_gpus(self) -> tuple[Gpu, ...]:
        """Where it is not known which cards are meant, they all count."""
        if self.visible is None or self.visible.startswith("MIG-"):
            return self.gpus
        words = [word.strip() for word in self.visible.split(",")]
        if self.visible.startswith("GPU-"):
            starts = tuple(word[:UUID_LETTERS] for word in words if word)
            return tuple(gpu for gpu in self.gpus if gpu.uuid_start.startswith(starts)) or self.gpus
        indices = [*map(int, takewhile(lambda word: word.isdecimal() and int(word) < len(self.gpus), words))]
        is_certain = self.is_in_bus_order or len({gpu.name for gpu in self.gpus}) == 1
        return tuple(self.gpus[index] for index in indices) if is_certain or not indices else self.gpus


@dataclass(frozen=True)
class Memory:
    total_bytes: int
    available_bytes: int


@dataclass(frozen=True)
class Kernels:
    bitsandbytes_binaries: tuple[str, ...] | None  # "cuda118", "cpu", ...
    bitsandbytes_override: str | None
    has_pkg_resources: bool
    has_gcc: bool
    toolkit: str | None = None  # the version of the CUDA toolkit that DeepSpeed would compile with
    cpm_lacks: tuple[str, ...] = ()  # CUDA libraries that cpm_kernels' own search does not find
    cpm_trips_on: str | None = None  # an entry of Windows' PATH that is a file
    flash_attn_torch: str | None = None  # the torch that its wheel's name says it was built for
    torchvision_build: str | None = None
    # The version of each CUDA runtime that an early bitsandbytes may pick, or "" where the name does not say.
    system_runtimes: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Environment:
    python: Interpreter
    packages: Mapping[str, str]
    torch: TorchBuild | None
    nvidia: Nvidia
    memory: Memory | None
    kernels: Kernels
    installation: Installation = field(default_factory=Installation)
    amd_gpus: tuple[str, ...] | None = None  # "gfx1100", ...
    # In a pre-flight, the optional features that the running script names. None: any may be used.
    features_used: tuple[str, ...] | None = None
    code_page: int | None = None  # Windows' own, such as 936 for GBK

    def has(self, package: str, releases: str = "") -> bool:
        """Whether `package` is installed at one of these releases: specifiers joined by "|"."""
        return package in self.packages and is_among(self.packages[package], releases)

    def stated(self, *names: str) -> str:
        """Those of the packages that are installed, each with its version."""
        return ", ".join(f"{name} {self.packages[name]}" for name in names if name in self.packages)

    def garbles(self, path: str) -> bool:
        """Whether Windows misreads `path` when a library hands it over as UTF-8."""
        return self.code_page not in (None, UTF8_CODE_PAGE) and not path.isascii()

    @property
    def driver_is_too_old(self) -> bool:
        if not (self.torch and self.torch.cuda and self.nvidia.driver) or self.nvidia.has_compat_library:
            return False
        return int(self.nvidia.driver.split(".")[0]) < DRIVER_FLOORS.get(int(self.torch.cuda.split(".")[0]), 0)

    @property
    def can_use_cuda(self) -> bool:
        return bool(self.nvidia.visible_gpus and self.torch and self.torch.cuda) and not self.driver_is_too_old

    @property
    def can_use_mps(self) -> bool:
        return self.python.platform == "darwin" and self.python.machine == "arm64" and self.torch is not None

    @property
    def is_cpu_only(self) -> bool:
        """True only where that is certain: Intel's and Huawei's cards, and an Intel Mac's, are not probed."""
        rocm = bool(self.torch and self.torch.hip) and self.amd_gpus != ()
        other = self.python.platform == "darwin" or bool(self.torch and self.torch.xpu) or self.has("torch_npu")
        return self.nvidia.state != "unknown" and not (self.can_use_cuda or rocm or other)

    @property
    def capabilities(self) -> list[tuple[int, int]]:
        """Of the cards that torch would use."""
        return [gpu.capability for gpu in self.nvidia.visible_gpus if gpu.capability] if self.can_use_cuda else []
