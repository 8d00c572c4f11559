"""The block at the end of a repaired file, and the two helper files that it imports."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import glm_doctor_quant
from glm_doctor_quant.common.text import DoctorError

from .editing.source import Edit, Source
from .folder import HELPER_PREFIX
from .repair import Wire

FORMAT = 2
BEGIN = f"# >>> glm-doctor repairs, format {FORMAT}. `glm-doctor fix` rewrites this block."
END = "# <<< glm-doctor"
BLOCK = re.compile(rb"^# >>> glm-doctor repairs, format (\d+)\b.*?^# <<< glm-doctor[^\n]*\n?", re.M | re.S)
AS_A_PACKAGE = """\
if not __package__:  # imported by a script and not by transformers: the helpers are beside this file
    __package__, __path__ = __name__, [__import__("os").path.dirname(__file__)]
    if __spec__:
        __spec__.submodule_search_locations = __path__"""

# A tokenizer and a config load without torch, so their modules have a file of their own. It always holds them all,
# because a tokenizer from one folder is often saved over a model from another.
COMMON_FILE = f"{HELPER_PREFIX}common"
COMMON_MODULES = ("backports", "config", "tokenizer", "tool_calls")
MODELING_FILE = f"{HELPER_PREFIX}modeling"

HELPER_HEADER = "# Part of glm-doctor's repairs. `glm-doctor fix` replaces this file.\n"
HELPER_FOLDERS = (Path(__file__).with_name("runtime"), Path(glm_doctor_quant.__file__).parent)
HELPER_IMPORT = re.compile(r"^from (?:glm_doctor_quant)?\.(\w+) import (\([^)]*\)|.*)\n", re.M)
FUTURE = "from __future__ import annotations\n"


def block_lines(source: Source) -> list[str]:
    match = BLOCK.search(source.utf8)
    if match and int(match[1]) > FORMAT:
        raise DoctorError(
            f"{source.name} was repaired by a later glm-doctor (format {int(match[1])}); upgrade glm-doctor",
            f"{source.name} 由更新版本的 glm-doctor 修复（格式 {int(match[1])}），请升级 glm-doctor",
        )
    return match[0].decode().splitlines() if match else []


def is_wired(wire: Wire, lines: list[str]) -> bool:
    if wire.statement:
        return wire.statement in lines
    imports = (line.partition(" import ")[2] for line in lines if line.startswith(f"from .{HELPER_PREFIX}"))
    return any(wire.name in names.split(", ") for names in imports)


def block_edit(source: Source, wires: list[Wire], also_needed: Iterable[str]) -> Edit:
    """Write the block for `wires`. `also_needed` names the helpers of the files that `source` imports."""
    modules = with_dependencies([*(wire.module for wire in wires), *also_needed])
    lines = [BEGIN, AS_A_PACKAGE]
    for file in sorted(set(map(_file_of, modules))):
        # transformers 4 copies only the files that the entry file itself imports, so each one gets a line.
        names = sorted({wire.name for wire in wires if _file_of(wire.module) == file}) or ["__name__ as _"]
        lines.append(f"from .{file} import {', '.join(names)}")
    lines += [*dict.fromkeys(wire.statement for wire in wires if wire.statement), END, ""]
    if match := BLOCK.search(source.utf8):
        return Edit(*match.span(), "\n".join(lines))
    gap = "\n\n" if source.utf8.endswith(b"\n") else "\n\n\n"
    return Edit(len(source.utf8), len(source.utf8), gap + "\n".join(lines))


def with_dependencies(modules: Iterable[str]) -> list[str]:
    """Each module comes after those that it imports."""
    ordered: list[str] = []
    for module in sorted(set(modules)):
        ordered += with_dependencies(imported for imported, _ in HELPER_IMPORT.findall(helper_text(module)))
        ordered.append(module)
    return [*dict.fromkeys(ordered)]


def helper_files(modules: Iterable[str]) -> dict[str, bytes]:
    """The files that hold these modules in a model's folder. The modules of a file share one namespace."""
    needed = with_dependencies(modules)
    for_modeling = [module for module in needed if _file_of(module) == MODELING_FILE]
    files = {}
    if len(for_modeling) < len(needed):
        files[f"{COMMON_FILE}.py"] = _joined(_common_modules())
    if for_modeling:
        files[f"{MODELING_FILE}.py"] = _joined(for_modeling)
    return files


def _joined(modules: list[str]) -> bytes:
    def import_line(match: re.Match[str]) -> str:
        return "" if match[1] in modules else f"from .{COMMON_FILE} import {match[2]}\n"

    parts = [HELPER_HEADER + FUTURE]
    for module in modules:
        text = helper_text(module).replace(f"{FUTURE}\n", "")
        parts.append(f"# ---- {module} ----\n{HELPER_IMPORT.sub(import_line, text)}")
    return "\n\n".join(parts).encode()


def _file_of(module: str) -> str:
    return COMMON_FILE if module in _common_modules() else MODELING_FILE


@cache
def _common_modules() -> list[str]:
    return with_dependencies(COMMON_MODULES)


@cache
def helper_text(module: str) -> str:
    [path] = (path for folder in HELPER_FOLDERS if (path := folder / f"{module}.py").exists())
    return path.read_text(encoding="utf-8")
