"""Find a model id in the Hugging Face and ModelScope caches, with no network."""

from __future__ import annotations

import os
import re
from pathlib import Path

from glm_doctor_quant.common.families import FAMILIES, of_all

MODEL_ID = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)")


def find_cached(model_id: str) -> Path | None:
    match = MODEL_ID.fullmatch(model_id)
    if match is None:
        return None
    owner, name = match.groups()
    aliases = of_all(lambda family: family.owners, (family for family in FAMILIES if owner in family.owners))
    for candidate in dict.fromkeys((owner, *aliases)):
        repositories = [root / f"models--{candidate}--{name}" for root in _hub_roots()]
        for escaped in dict.fromkeys((name, name.replace(".", "___"))):
            repositories += [
                _modelscope_root() / parent / candidate / escaped for parent in ("hub/models", "hub", "models", "")
            ]
            repositories += [
                _modelscope_root() / parent / f"{candidate}--{escaped}" for parent in ("models", "hub/models")
            ]
        for repository in repositories:
            if repository.is_dir() and (snapshot := _snapshot(repository)):
                return snapshot
    return None


def is_in_a_cache(directory: Path) -> bool:
    directory = directory.resolve()
    folders = (directory, *directory.parents)
    is_of_hub = any(folder.name in ("snapshots", "blobs") and "--" in folder.parent.name for folder in folders)
    return is_of_hub or directory.is_relative_to(_modelscope_root().resolve())


def _snapshot(repository: Path) -> Path | None:
    snapshots = repository / "snapshots"
    if not snapshots.is_dir():
        return repository if (repository / "config.json").is_file() else None
    main = repository / "refs/main"
    if main.is_file() and (current := snapshots / main.read_text().strip()).is_dir():
        return current
    return max(snapshots.iterdir(), key=lambda path: path.stat().st_mtime, default=None)


def _hub_roots() -> list[Path]:
    home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    named = map(os.environ.get, ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE"))
    return [Path(root).expanduser() for root in (*filter(None, named), f"{home}/hub")]


def _modelscope_root() -> Path:
    return Path(os.environ.get("MODELSCOPE_CACHE") or "~/.cache/modelscope").expanduser()
