"""Everything about the machine and the user's Python."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from glm_doctor_fixes.libraries import Installed, as_of, is_among, read_if_possible

from ...facts.environment import Environment, Interpreter
from ...facts.packages import Installation
from ...facts.target import Target
from ...knowledge.rules import FEATURES, FLOORS, SUMS_GRADIENTS
from .engines import probe_engines
from .frameworks import probe_framework_ranges
from .hardware import probe_amd_gpus, probe_memory, probe_nvidia
from .imports import follow_imports
from .integrity import probe_damage
from .kernels import probe_kernels
from .packages import model_types, probe_torch, probe_versions, takes_label_count
from .requirements import probe_unmet
from .shadows import probe_duplicates, probe_shadows


def probe_environment(python: Interpreter, targets: Sequence[Target] = ()) -> Environment:
    installed = Installed(python.path)
    packages, torch = probe_versions(installed), probe_torch(installed)
    walk = follow_imports(installed, partial(_is_available, packages))
    installation = Installation(
        imports=walk.imports,
        unmet=probe_unmet(python, installed, walk) + probe_framework_ranges(python, installed),
        damaged=probe_damage(python, installed, torch),
        duplicates=probe_duplicates(python, installed),
        pure_python_protobuf=os.environ.get("PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION") == "python",
    )
    return Environment(
        python,
        packages,
        torch,
        probe_nvidia(),
        probe_memory(),
        probe_kernels(python, installed),
        _in_this_process(python, installation, installed)
        if python.is_running
        else _for_targets(python, targets, installation, installed),
        probe_amd_gpus(),
        _features_used() if python.is_running else None,
        _code_page(),
    )


def _code_page() -> int | None:
    if sys.platform == "win32":
        from ctypes import windll

        return windll.kernel32.GetACP()
    return None


def _is_available(packages: Mapping[str, str], importer: str, library: str) -> bool:
    if importer != "transformers":
        return library in packages and library in ("bitsandbytes", "transformers")
    floor = as_of(FLOORS.get(library, {}), packages.get(importer))
    is_tested_by_version = library in ("torch", "accelerate", "peft", "safetensors", "tokenizers")
    return is_tested_by_version and is_among(packages.get(library), f">={floor}" if floor else "")


def _for_targets(
    python: Interpreter, targets: Sequence[Target], installation: Installation, installed: Installed
) -> Installation:
    folders = [target.directory for target in targets if target.kind in ("script", "scripts")] or [str(Path.cwd())]
    wholes = (target.directory for target in targets if target.kind == "scripts")
    packages = [folder for folder in wholes if "__init__.py" in installed.listing(folder)]
    asked = {target.model_type for target in targets if target.model_type}
    known = model_types(installed) if asked else set()
    may_sum = is_among(installed.version("transformers"), SUMS_GRADIENTS)
    imported = sorted({name for target in targets for name in target.imports})
    return replace(
        installation,
        shadows=probe_shadows(python, installed, folders, packages),
        model_types={name: name in known for name in sorted(asked)} if known else {},
        takes_label_count=takes_label_count(installed, sorted(asked)) if may_sum else {},
        engines=probe_engines(installed, targets),
        absent_modules=tuple(name for name in imported if installed.has_module(name) is False),
    )


def _in_this_process(python: Interpreter, installation: Installation, installed: Installed) -> Installation:
    """What is already imported has not failed, whatever its files look like."""
    loaded = {*sys.modules, *(name for name in installed.distributions if "nvidia_" in name and "torch" in sys.modules)}
    broken = tuple(found for found in installation.imports.broken if found.importer not in loaded)
    return replace(
        installation,
        imports=replace(installation.imports, broken=broken),
        damaged=tuple(found for found in installation.damaged if found.distribution not in loaded),
        shadows=probe_shadows(python, installed, [str(Path.cwd())] if "" in sys.path else []),
    )


def _features_used() -> tuple[str, ...] | None:
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    if script is None and "IPython" not in sys.modules:
        return None
    text = read_if_possible(Path(script)) if script else ""
    return tuple(feature for feature, words in FEATURES.items() if any(word in text for word in words))
