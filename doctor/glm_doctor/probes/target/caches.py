"""Find a model id in the Hugging Face and ModelScope caches, with no network."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from glm_doctor_quant.common.families import FAMILIES, of_all

NAME = re.compile(r"\w[\w.-]{0,95}")
MODEL_ID = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)")
HUB_CACHE_VARIABLES = (
    *("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE"),
    *("PYTORCH_TRANSFORMERS_CACHE", "PYTORCH_PRETRAINED_BERT_CACHE"),
)


def find_cached(model_id: str) -> Path | None:
    for repository in _repositories(model_id):
        if repository.is_dir() and (snapshot := _snapshot(repository)):
            return snapshot
    return None


def _repositories(model_id: str) -> Iterator[Path]:
    if NAME.fullmatch(model_id):  # the Hub's oldest models, such as gpt2, have no owner
        yield from (root / f"models--{model_id}" for root in _hub_roots())
    match = MODEL_ID.fullmatch(model_id)
    if match is None:
        return
    owner, name = match.groups()
    aliases = of_all(lambda family: family.owners, (family for family in FAMILIES if owner in family.owners))
    for candidate in dict.fromkeys((owner, *aliases)):
        yield from (root / f"models--{candidate}--{name}" for root in _hub_roots())
        for root, escaped in product(_modelscope_roots(), dict.fromkeys((name, name.replace(".", "___")))):
            yield from (root / parent / candidate / escaped for parent in ("hub/models", "hub", "models", ""))
            yield from (root / parent / f"{candidate}--{escaped}" for parent in ("models", "hub/models"))


def is_in_a_cache(directory: Path) -> bool:
    directory = directory.resolve()
    folders = (directory, *directory.parents)
    is_of_hub = any(folder.name in ("snapshots", "blobs") and "--" in folder.parent.name for folder in folders)
    return is_of_hub or any(directory.is_relative_to(root.resolve()) for root in _modelscope_roots())


def _snapshot(repository: Path) -> Path | None:
    snapshots = repository / "snapshots"
    if not snapshots.is_dir():
        return repository if (repository / "config.json").is_file() else None
    main = repository / "refs/main"
    if main.is_file() and (current := snapshots / main.read_text().strip()).is_dir():
        return current
    if (snapshots / "master").is_dir():  # ModelScope names a snapshot after its branch
        return snapshots / "master"
    return max(snapshots.iterdir(), key=lambda path: path.stat().st_mtime, default=None)


def _hub_roots() -> list[Path]:
    home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    named = filter(None, map(os.environ.get, HUB_CACHE_VARIABLES))
    return [Path(os.path.expandvars(root)).expanduser() for root in (*named, f"{home}/hub")]


def _modelscope_roots() -> list[Path]:
    if named := os.environ.get("MODELSCOPE_CACHE"):
        return [Path(named).expanduser()]
    # Only some of ModelScope's releases read this variable.
    return [Path(root).expanduser() for root in (os.environ.get("MS_CACHE_HOME"), "~/.cache/modelscope") if root]
