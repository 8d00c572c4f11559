"""The compiled code that libraries bring along, and the CUDA libraries and compilers that they look for."""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path

from glm_doctor_fixes.libraries import Installed, assigned_texts, is_among, read_if_possible

from ...facts.environment import BITSANDBYTES_ASKS_THE_SYSTEM, Interpreter, Kernels

CPM_LIBRARIES = ("nvrtc", "cudart", "cublasLt")  # in the order of its search
CPM_NEEDS = ("cudart", "cublasLt")
USUAL_TOOLKIT = Path("/usr/local/cuda")
LOADER_CACHE = Path("/etc/ld.so.cache")
RUNTIME_NAMES = ("libcudart.so", "libcudart.so.11.0", "libcudart.so.12.0")
NOT_SEARCHED = ("PATH", "HOME", "PWD", "OLDPWD")
USABLE_DLL = re.compile(r"\w+64_1\d")  # PhysX puts cudart64_65.dll on PATH


def probe_kernels(python: Interpreter, installed: Installed) -> Kernels:
    bitsandbytes, torchvision = installed.source("bitsandbytes"), installed.source("torchvision.version")
    suffix = {"win32": "dll", "darwin": "dylib"}.get(python.platform, "so")
    files = sorted(bitsandbytes.parent.glob(f"libbitsandbytes_*.{suffix}")) if bitsandbytes else []
    is_early = is_among(installed.version("bitsandbytes"), BITSANDBYTES_ASKS_THE_SYSTEM)
    lacks, trips_on = _cpm_search(python) if installed.version("cpm_kernels") else ((), None)
    return Kernels(
        bitsandbytes_binaries=tuple(path.stem.partition("_")[2] for path in files) if bitsandbytes else None,
        bitsandbytes_override=os.environ.get("BNB_CUDA_VERSION") or None,
        has_pkg_resources=installed.source("pkg_resources") is not None,
        has_gcc=shutil.which("gcc") is not None,
        toolkit=_toolkit() if installed.version("deepspeed") else None,
        cpm_lacks=lacks,
        cpm_trips_on=trips_on,
        flash_attn_torch=_flash_attn_torch(installed),
        torchvision_build=assigned_texts(torchvision).get("__version__") if torchvision else None,
        system_runtimes=_system_runtimes() if is_early and python.platform == "linux" else None,
    )


def _system_runtimes() -> tuple[str, ...]:
    """Repeat the search of an early bitsandbytes. It takes any one of those in the first place that has some."""
    conda = os.environ.get("CONDA_PREFIX")
    others = [value for name, value in os.environ.items() if "CONDA" not in name and name not in NOT_SEARCHED]
    places = [f"{conda}/lib" if conda else "", os.environ.get("LD_LIBRARY_PATH", ""), ":".join(others)]
    for place in (*places, f"{USUAL_TOOLKIT}/lib64"):
        files = (f"{folder}/{name}" for folder in place.split(":") if "/" in folder for name in RUNTIME_NAMES)
        if found := [Path(file) for file in files if os.path.isfile(file)]:  # noqa: PTH113 - any text is safe there
            return tuple(sorted({_runtime_version(file) for file in found}))
    return ()


def _runtime_version(file: Path) -> str:
    """A link leads to a file with the whole version in its name."""
    match = re.fullmatch(r"libcudart\.so\.(\d+\.\d+)\.\d+", file.resolve().name)
    return match[1] if match else _header_version(file.parents[1]) or ""


def _header_version(toolkit: Path) -> str | None:
    match = re.search(r"#define CUDA_VERSION (\d+)", read_if_possible(toolkit / "include/cuda.h"))
    return f"{int(match[1]) // 1000}.{int(match[1]) % 1000 // 10}" if match else None


def _toolkit() -> str | None:
    """Found as `torch.utils.cpp_extension` finds it."""
    nvcc = shutil.which("nvcc")
    home = (
        os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or (Path(nvcc).parents[1] if nvcc else USUAL_TOOLKIT)
    )
    return _header_version(Path(home))


def _flash_attn_torch(installed: Installed) -> str | None:
    if not (folder := installed.metadata("flash_attn")):
        return None
    match = re.search(r"torch(\d+\.\d+)", folder.name + read_if_possible(folder / "direct_url.json"))
    return match[1] if match else None


def _cpm_search(python: Interpreter) -> tuple[tuple[str, ...], str | None]:
    """Repeat cpm_kernels' search: the libraries that it would not find, and the PATH entry that would stop it."""
    if python.platform != "win32":
        folders = [Path(os.environ.get("CUDA_PATH", USUAL_TOOLKIT), "lib64"), USUAL_TOOLKIT / "lib64"]
        folders += [Path(python.prefix, "lib"), *map(Path, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))]
        known = read_if_possible(LOADER_CACHE)
        files = {name: f"lib{name}.so" for name in CPM_NEEDS}
        return tuple(n for n, f in files.items() if f not in known and not any((d / f).exists() for d in folders)), None
    first: dict[str, str] = {}
    for entry in filter(None, os.environ.get("PATH", "").split(os.pathsep)):
        if len(first) < len(CPM_LIBRARIES) and Path(entry).is_file():
            return (), entry
        for name in CPM_LIBRARIES:
            for dll in sorted(Path(entry).glob(f"{name}64_*.dll")):
                first.setdefault(name, dll.name)
    return tuple(name for name in CPM_NEEDS if not USABLE_DLL.match(first.get(name, ""))), None
