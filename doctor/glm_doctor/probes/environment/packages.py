"""Read versions and builds from installed packages' files, without importing them."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

from glm_doctor_fixes.libraries.installed import Installed, canonical, version_of

from ...facts.environment import TorchBuild
from ...knowledge.libraries import LIBRARIES, OTHERS, SUPPORTING, TOKENIZER_LIBRARIES

ASSIGNED_TEXT = re.compile(r"""^(\w+)(?:: [^=\n]+)? = ['"]([^'"\n]*)['"]""", re.M)


def probe_versions(installed: Installed) -> dict[str, str]:
    """The first of each on the import path, as the user's Python would pick."""
    found = {name: _version(installed, name) for name in (*LIBRARIES, *TOKENIZER_LIBRARIES, *SUPPORTING, *OTHERS)}
    return {name: version for name, version in found.items() if version}


def _version(installed: Installed, name: str) -> str | None:
    """The metadata's version, unless it lies apart from the code or contradicts itself."""
    folders = installed.distributions.get(canonical(name), [])
    source = installed.source(name) if name in (*LIBRARIES, *SUPPORTING) else None
    beside = [folder for folder in folders if source and folder.parent == source.parent.parent]
    if len(beside) == 1:
        return version_of(beside[0])
    return (source and own_version(source)) or installed.version(name)


def own_version(source: Path) -> str | None:
    """The `__version__` that a package's code states."""
    files = (source, source.with_name("version.py")) if source.name == "__init__.py" else ()
    return next(filter(None, (assigned_texts(file).get("__version__") for file in files)), None)


def assigned_texts(file: Path) -> dict[str, str]:
    return dict(ASSIGNED_TEXT.findall(read_if_possible(file)))


def read_if_possible(file: Path) -> str:
    with suppress(OSError):
        return file.read_text(encoding="utf-8", errors="replace")
    return ""


def probe_torch(installed: Installed) -> TorchBuild | None:
    source = installed.source("torch.version")
    if source is None or "__version__" not in (values := assigned_texts(source)):
        return None
    header = read_if_possible(source.parent / "include/ATen/cuda/CUDAConfig.h")
    codes = tuple(re.findall(r"code=((?:sm|compute)_\d+)", header))
    return TorchBuild(values["__version__"], values.get("cuda"), values.get("hip"), codes or None, values.get("xpu"))


def model_types(installed: Installed) -> set[str]:
    """Those that `AutoConfig` knows without remote code."""
    files = (installed.source(f"transformers.models.auto.{name}") for name in ("configuration_auto", "auto_mappings"))
    text = "".join(read_if_possible(file) for file in files if file)
    return set(re.findall(r'"([\w.-]+)"[,:]\s+"\w+Config\w*"', text))
