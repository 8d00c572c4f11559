"""GPUs through NVML, which does not initialise CUDA; and memory."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from glm_doctor_fixes.libraries import read_if_possible

from ...facts.environment import UUID_LETTERS, Gpu, Memory, Nvidia

NO_DRIVER_INSTALLED = 12  # NVML_ERROR_LIBRARY_NOT_FOUND
STOP_CUDA_TOO = (9, 18)  # the driver is not loaded, or differs from its libraries. CUDA may outlive NVML's other faults
AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
JETSON_RELEASE = Path("/etc/nv_tegra_release")
WSL_GPU = Path("/dev/dxg")
CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
# By a line's controller in OWN_CGROUPS: the files of the limit and the usage, and the counts of page cache.
CGROUP_FILES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}


def probe_nvidia() -> Nvidia:
    try:
        import pynvml
    except ImportError:
        return Nvidia("unknown", error="nvidia-ml-py is not installed")

    def ask(question: Callable[[Any], Any], card: Any) -> Any:
        # Some cards do not answer every question, and driver 555 under WSL gives a name that is no text.
        with suppress(pynvml.NVMLError, UnicodeDecodeError):
            return question(card)

    def describe(index: int) -> Gpu:
        if (card := ask(pynvml.nvmlDeviceGetHandleByIndex, index)) is None:  # it has fallen off the bus
            return Gpu("?", None, None, None)
        memory = ask(pynvml.nvmlDeviceGetMemoryInfo, card)
        return Gpu(
            os.fsdecode(ask(pynvml.nvmlDeviceGetName, card) or "?"),  # bytes in old releases
            ask(pynvml.nvmlDeviceGetCudaComputeCapability, card),
            memory and memory.total,
            memory and memory.free,
            os.fsdecode(ask(pynvml.nvmlDeviceGetUUID, card) or "")[:UUID_LETTERS],
        )

    try:
        pynvml.nvmlInit()
        try:
            gpus = tuple(map(describe, range(pynvml.nvmlDeviceGetCount())))
            driver = os.fsdecode(pynvml.nvmlSystemGetDriverVersion())
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        if error.value != NO_DRIVER_INSTALLED:
            return Nvidia("broken" if error.value in STOP_CUDA_TOO else "unknown", error=str(error))
        return Nvidia("unknown", error="this Jetson has no NVML") if JETSON_RELEASE.exists() else Nvidia("absent")
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    return Nvidia(
        "ready",
        driver,
        gpus,
        visible=os.environ.get("CUDA_VISIBLE_DEVICES"),
        is_in_bus_order=os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID",
        has_compat_library=any("compat" in folder and Path(folder, "libcuda.so.1").exists() for folder in folders),
    )


def probe_amd_gpus() -> tuple[str, ...] | None:
    """The targets that ROCm's kernel driver lists. Only plain Linux has one."""
    if sys.platform != "linux" or WSL_GPU.exists():
        return None
    try:
        nodes = [path.read_text() for path in sorted(AMD_NODES.glob("*/properties"))]
    except OSError:
        return None
    targets = (int(number) for node in nodes for number in re.findall(r"gfx_target_version (\d+)", node))
    return tuple(f"gfx{target // 10000}{target // 100 % 100:x}{target % 100:x}" for target in targets if target)


def probe_memory() -> Memory | None:
    try:
        import psutil
    except ImportError:
        return None
    memory = psutil.virtual_memory()
    limits = [Memory(memory.total, memory.available), *_cgroup_limits()]
    return Memory(min(limit.total_bytes for limit in limits), min(limit.available_bytes for limit in limits))


def _cgroup_limits() -> Iterator[Memory]:
    """The limit of our cgroup and of each above it. Page cache counts as free, as the kernel drops it when needed."""
    for line in read_if_possible(OWN_CGROUPS).splitlines():
        _, controllers, own = line.split(":", 2)
        controller = "memory" if "memory" in controllers.split(",") else controllers
        if controller not in CGROUP_FILES:
            continue
        limit_file, usage_file, caches = CGROUP_FILES[controller]
        group = Path(own.lstrip("/"))
        for folder in (CGROUPS / controller / part for part in (group, *group.parents)):
            with suppress(OSError, ValueError):  # a container sees only its own group, and "max" is no limit
                limit, used = int((folder / limit_file).read_text()), 0
                with suppress(OSError):
                    used = int((folder / usage_file).read_text())
                    counts = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                    used -= sum(int(counts.get(cache, 0)) for cache in caches)
                yield Memory(limit, max(limit - max(used, 0), 0))
