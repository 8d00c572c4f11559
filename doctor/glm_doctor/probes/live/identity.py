"""What the ranks of one job must have in common, as short strings by subject."""

from __future__ import annotations

import hashlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ...facts.environment import Environment
from ...knowledge.libraries import LIBRARIES

if TYPE_CHECKING:
    from .parts import Parts

COMPARED = (*LIBRARIES, "tokenizers", "deepspeed")
TEXT_FILES = ("config.json", "tokenizer_config.json", "tokenizer.json", "added_tokens.json", "*.index.json")
BINARY_FILES = ("*.model", "model*.safetensors", "pytorch_model*.bin")
WHOLE_BYTES = 16 << 20  # of a larger file, only pieces are read
PIECES, PIECE_BYTES = 16, 4096


def library_versions(environment: Environment) -> dict[str, str]:
    """Without the build tag, since machines with other cards may need other builds."""
    versions = {}
    for name in COMPARED:
        installed = environment.packages.get(name, "").partition("+")[0]
        imported = str(vars(sys.modules[name]).get("__version__", "")) if sys.modules.get(name) else ""
        if installed:
            versions[name] = installed
        if imported:  # which is another if a checkout shadows the installed one
            versions[f"{name}.__version__"] = imported.partition("+")[0]
    return versions


def model_files(parts: Parts) -> dict[str, str]:
    from .code import remote_files

    source = getattr(parts.config, "_name_or_path", None)
    files = {path.name: _text_digest(path) for path in remote_files(parts)}
    if source and (folder := Path(source)).is_dir():
        files |= {path.name: _text_digest(path) for pattern in TEXT_FILES for path in folder.glob(pattern)}
        files |= {path.name: _sampled_digest(path) for pattern in BINARY_FILES for path in folder.glob(pattern)}
    elif revision := getattr(parts.config, "_commit_hash", None):
        files["revision"] = revision[:12]
    return files


def _text_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:12]


def _sampled_digest(path: Path) -> str:
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        if size <= WHOLE_BYTES:
            digest.update(file.read())
        else:
            for piece in range(PIECES):
                file.seek((size - PIECE_BYTES) * piece // (PIECES - 1))
                digest.update(file.read(PIECE_BYTES))
    return digest.hexdigest()[:12]
