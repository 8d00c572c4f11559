"""Which of the targets' models each installed serving engine lists, read from its own files. None of them is run."""

from __future__ import annotations

import mmap
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from glm_doctor_fixes.libraries import Installed, read_if_possible, source_text

from ...facts.engines import Engine
from ...facts.target import Target

FALLBACK = re.compile(r"\bTransformers(?:Model|ForCausalLM)\b")
PARSER = re.compile(r'"([a-z]+\d+)"')
ENTRY_CLASS = re.compile(r"^EntryClass\w* = (\[[^\]]*|\w+)", re.M)
LIBRARY = re.compile(r"(?:lib)?llama\.(?:so|dylib|dll)")
OLD_ARCHITECTURE = b"starcoder\0"  # a file without it does not hold llama.cpp's list


def probe_engines(installed: Installed, targets: Sequence[Target]) -> tuple[Engine, ...]:
    """An engine whose list cannot be found is left out."""
    architectures = sorted({name for target in targets for name in target.architectures})
    types = sorted({target.model_type for target in targets if target.model_type})
    if not architectures and not types:
        return ()
    engines = (
        _vllm(installed, architectures),
        _sglang(installed, architectures),
        _mlx_lm(installed, types),
        *(_compiled(name, file, types) for name, file in _compiled_files(installed)),
    )
    return tuple(engine for engine in engines if engine)


def _vllm(installed: Installed, architectures: Sequence[str]) -> Engine | None:
    registry = source_text(installed, "vllm.model_executor.models.registry", "vllm.model_executor.models")
    if "ForCausalLM" not in registry:
        return None
    listed = tuple(name for name in architectures if f'"{name}"' in registry)
    tables = source_text(installed, "vllm.reasoning", "vllm.tool_parsers")
    # Before there were tables, each parser registered itself.
    parsers = _parsers([tables, *map(read_if_possible, _files(installed, "vllm.reasoning"))])
    return Engine("vLLM", installed.version("vllm"), listed, parsers, bool(FALLBACK.search(registry)))


def _sglang(installed: Installed, architectures: Sequence[str]) -> Engine | None:
    texts = map(read_if_possible, _files(installed, "sglang.srt.models"))
    entries = " ".join(entry for text in texts for entry in ENTRY_CLASS.findall(text, text.find("\nEntryClass")))
    if not entries:
        return None
    listed = tuple(name for name in architectures if name in re.findall(r"\w+", entries))
    modules = ("function_call.function_call_parser", "function_call_parser", "parser.reasoning_parser")
    parsers = _parsers(source_text(installed, f"sglang.srt.{module}") for module in modules)
    return Engine("SGLang", installed.version("sglang"), listed, parsers, bool(FALLBACK.search(entries)))


def _mlx_lm(installed: Installed, types: Sequence[str]) -> Engine | None:
    if not (package := installed.find("mlx_lm.models")):
        return None
    modules = {name.removesuffix(".py") for folder in package.folders for name in installed.listing(folder)}
    renamings = source_text(installed, "mlx_lm.utils")
    listed = tuple(name for name in types if name in modules or f'"{name}":' in renamings)
    return Engine("mlx-lm", installed.version("mlx_lm"), listed)


def _compiled_files(installed: Installed) -> Iterator[tuple[str, Path]]:
    folders = []
    if binding := installed.source("llama_cpp"):
        folders += [binding.parent, binding.parent / "lib"]
    if program := shutil.which("llama-server"):
        home = Path(program).resolve().parent
        folders += [home, home.parent / "lib"]
    for folder in folders:
        yield from (("llama.cpp", folder / name) for name in installed.listing(str(folder)) if LIBRARY.fullmatch(name))
    if program := shutil.which("ollama"):
        yield "Ollama", Path(program)


def _compiled(name: str, file: Path, types: Sequence[str]) -> Engine | None:
    """GGUF mostly spells a model type without its underscores."""
    try:
        with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if data.find(OLD_ARCHITECTURE) < 0:
                return None
            return Engine(name, None, tuple(it for it in types if data.find(it.replace("_", "").encode()) >= 0))
    except (OSError, ValueError):  # ValueError: the file is empty
        return None


def _files(installed: Installed, package: str) -> list[Path]:
    found = installed.find(package)
    return [file for folder in found.folders for file in Path(folder).rglob("*.py")] if found else []


def _parsers(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted({name for text in texts for name in PARSER.findall(text)}))
