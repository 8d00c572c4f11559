"""Compare packages' files with the RECORD that their installer left."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from pathlib import Path

from glm_doctor_fixes.libraries import Installed, read_if_possible, version_of

from ...facts.environment import Interpreter, TorchBuild
from ...facts.packages import Damage
from ...knowledge.libraries import LIBRARIES, SUPPORTING

ESSENTIAL = (*LIBRARIES, *SUPPORTING, "sentencepiece", "tiktoken", "regex")
OPTIONAL = ("torchvision", "flash_attn")
PURE_PYTHON = ("transformers", "accelerate", "peft", "huggingface_hub")
NATIVE_ROW = re.compile(rb"\.(?:so(?:\.\d+)*|dll|pyd|dylib),[^,\n]*,(\d+)")
SOURCE_ROW = re.compile(rb"\.py,[^,\n]*,(\d+)")
PYTHON_TAG = re.compile(r"\.(?:cpython-|cp)3(\d+)t?-")
# What an import loads at once. Slim images delete much of the rest, and work.
LOADED_AT_IMPORT = re.compile(
    r"^torch/(_C\.|lib/(lib)?(c10|c10_cuda|torch|torch_cpu|torch_cuda|torch_python|torch_global_deps|shm)\.)"
    r"|^nvidia/.*/lib(cudnn|cublas|cublasLt|cudart|cusparse|cusparseLt|cufft|curand|cupti|nccl|nvJitLink)\.so"
    r"|^numpy/_?core/_multiarray_umath|^numpy\.libs/|^(sentencepiece|tokenizers|safetensors|tiktoken|regex)/"
)
MOST_A_PACKAGE = 3


def probe_damage(python: Interpreter, installed: Installed, torch: TorchBuild | None) -> tuple[Damage, ...]:
    """Compiled files only, which costs one `stat` each."""
    series = torch.cuda.partition(".")[0] if torch and torch.cuda else None
    cuda = [
        name
        for name in installed.distributions
        if series and name.startswith("nvidia_") and (name.endswith(f"_cu{series}") or not name[-1].isdigit())
    ]
    return tuple(
        damage for name in (*ESSENTIAL, *OPTIONAL, *cuda) for damage in _damage(python, installed, name, NATIVE_ROW)
    )


def damaged_sources(python: Interpreter, installed: Installed, name: str) -> list[Damage]:
    """People edit installed source and it works, so ask this only of a package that has failed to import."""
    return _damage(python, installed, name, SOURCE_ROW)


def _damage(python: Interpreter, installed: Installed, name: str, rows: re.Pattern[bytes]) -> list[Damage]:
    metadata = installed.metadata(name)
    if not metadata or installed.is_ambiguous(name):
        return []
    record, version, root = metadata / "RECORD", version_of(metadata), metadata.parent
    if not record.is_file():
        return []
    if name in ESSENTIAL and not installed.source(name) and f"{name}/__init__.py," in read_if_possible(record):
        return [Damage(name, version, str(root / name / "__init__.py"), "absent", essential=True)]
    if name in PURE_PYTHON and rows is NATIVE_ROW:
        return []
    files = dict(_recorded(record.read_bytes(), rows))
    tagged = {match[1]: file for file in files if (match := PYTHON_TAG.search(file))}
    if tagged and python.version.split(".")[1] not in tagged:
        return [Damage(name, version, str(root / min(tagged.values())), "foreign", name in ESSENTIAL)]
    found = []
    for file, size in files.items():
        essential = rows is SOURCE_ROW or bool(LOADED_AT_IMPORT.search(file))
        try:
            if (left := (root / file).stat().st_size) < size and _is_cut(root / file, left):
                found.append(Damage(name, version, str(root / file), "cut", essential))
        except FileNotFoundError:
            if essential:
                found.append(Damage(name, version, str(root / file), "absent", essential))
        except OSError:
            continue
    return sorted(found, key=lambda damage: not damage.essential)[:MOST_A_PACKAGE]


def _recorded(record: bytes, rows: re.Pattern[bytes]) -> Iterator[tuple[str, int]]:
    for match in rows.finditer(record):
        row = record[record.rfind(b"\n", 0, match.start()) + 1 : match.end()]
        file = row.rsplit(b",", 2)[0].decode(errors="replace")
        if not file.startswith("..") and "/tests/" not in file:
            yield file, int(match[1])


def _is_cut(path: Path, size: int) -> bool:
    """Whether a file that shrank ends before its own header says. A stripped or replaced library does not."""
    if path.suffix == ".py":
        return True
    with path.open("rb") as file:
        head = file.read(4096)
    try:
        if head.startswith(b"\x7fELF\x02\x01"):
            start, entry, count = struct.unpack_from("<Q14xHH", head, 32)
            segments = (struct.unpack_from("<8xQ16xQ", head, start + index * entry) for index in range(count))
            end = start + entry * count
            return end > size or (end <= len(head) and any(sum(segment) > size for segment in segments))
        if head.startswith(b"MZ"):
            (start,) = struct.unpack_from("<I", head, 60)
            count, optional = struct.unpack_from("<6xH12xH", head, start)
            sections = (struct.unpack_from("<16xII", head, start + 24 + optional + 40 * n) for n in range(count))
            return any(sum(section) > size for section in sections)
    except struct.error:
        return True
    return size < len(b"\x7fELF")
