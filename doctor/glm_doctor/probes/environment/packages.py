"""Read versions and builds from installed packages' files, without importing them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from glm_doctor_fixes.libraries import Installed, assigned_texts, canonical, read_if_possible, source_text, version_of

from ...facts.environment import TorchBuild
from ...knowledge.libraries import LIBRARIES, OTHERS, SUPPORTING, TOKENIZER_LIBRARIES
from ...knowledge.quantizations import PACKAGES

TAKES_LABEL_COUNT = re.compile(r"\*\*loss_kwargs|Unpack\[KwargsForCausalLM\]")


def probe_versions(installed: Installed) -> dict[str, str]:
    """The first of each on the import path, as the user's Python would pick."""
    found = {
        name: _version(installed, name) for name in (*LIBRARIES, *TOKENIZER_LIBRARIES, *SUPPORTING, *OTHERS, *PACKAGES)
    }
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
    if source.name != "__init__.py":
        return None
    return assigned_texts(source).get("__version__") or assigned_texts(source.with_name("version.py")).get(
        "__version__"
    )


def is_from_a_url(installed: Installed, name: str) -> bool:
    """Whether it was installed from a URL or a folder, and so not from an index."""
    metadata = installed.metadata(name)
    return bool(metadata and (metadata / "direct_url.json").exists())


def probe_torch(installed: Installed) -> TorchBuild | None:
    source = installed.source("torch.version")
    if source is None or "__version__" not in (values := assigned_texts(source)):
        return None
    # conda-forge's build keeps its headers in the environment's own folders.
    places = [source.parent]
    if prefix := next((folder for folder in source.parents if (folder / "conda-meta").is_dir()), None):
        places += [prefix, prefix / "Library"]
    header = next(filter(None, (read_if_possible(place / "include/ATen/cuda/CUDAConfig.h") for place in places)), "")
    codes = tuple(re.findall(r"code=((?:sm|compute)_\d+)", header))
    return TorchBuild(values["__version__"], values.get("cuda"), values.get("hip"), codes or None, values.get("xpu"))


def model_types(installed: Installed) -> set[str]:
    """Those that `AutoConfig` knows without remote code."""
    text = source_text(
        installed, "transformers.models.auto.configuration_auto", "transformers.models.auto.auto_mappings"
    )
    # A pattern, because every `check` of a model comes here, and `ast` takes six times as long over these tables.
    return set(re.findall(r'"([\w.-]+)"[,:]\s+"\w+Config\w*"', text))


def takes_label_count(installed: Installed, types: Iterable[str]) -> dict[str, bool]:
    """Whether each built-in model's `forward` takes Trainer's count of labels."""
    folders = {name: name.replace("-", "_") for name in types}
    texts = {name: source_text(installed, f"transformers.models.{it}.modeling_{it}") for name, it in folders.items()}
    return {name: bool(TAKES_LABEL_COUNT.search(text)) for name, text in texts.items() if text}
