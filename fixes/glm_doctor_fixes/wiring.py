"""The block at the end of a repaired file, and the helper modules that it imports."""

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

FORMAT = 1
BEGIN = f"# >>> glm-doctor repairs, format {FORMAT}. `glm-doctor fix` rewrites this block."
END = "# <<< glm-doctor"
BLOCK = re.compile(rb"^# >>> glm-doctor repairs, format (\d+)\b.*?^# <<< glm-doctor[^\n]*\n?", re.M | re.S)
AS_A_PACKAGE = """\
if not __package__:  # imported by a script and not by transformers: the helpers are beside this file
    __package__, __path__ = __name__, [__import__("os").path.dirname(__file__)]
    if __spec__:
        __spec__.submodule_search_locations = __path__"""

HELPER_HEADER = "# Part of glm-doctor's repairs. `glm-doctor fix` replaces this file.\n"
HELPER_FOLDERS = (Path(__file__).with_name("runtime"), Path(glm_doctor_quant.__file__).parent)
HELPER_IMPORT = re.compile(r"^from (?:glm_doctor_quant)?\.(\w+) import", re.M)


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
    start = f"from .{HELPER_PREFIX}{wire.module} import "
    return any(line.startswith(start) and wire.name in line[len(start) :].split(", ") for line in lines)


def block_edit(source: Source, wires: list[Wire], also_needed: Iterable[str]) -> Edit:
    """Write the block for `wires`. `also_needed` names the helpers of the files that `source` imports."""
    modules = with_dependencies([*(wire.module for wire in wires), *also_needed])
    lines = [BEGIN, AS_A_PACKAGE]
    for module in modules:
        # transformers 4 copies only the files that the entry file itself imports, so each one gets a line.
        names = sorted({wire.name for wire in wires if wire.module == module}) or ["__name__ as _"]
        lines.append(f"from .{HELPER_PREFIX}{module} import {', '.join(names)}")
    lines += [*dict.fromkeys(wire.statement for wire in wires if wire.statement), END, ""]
    if match := BLOCK.search(source.utf8):
        return Edit(*match.span(), "\n".join(lines))
    gap = "\n\n" if source.utf8.endswith(b"\n") else "\n\n\n"
    return Edit(len(source.utf8), len(source.utf8), gap + "\n".join(lines))


def with_dependencies(modules: Iterable[str]) -> list[str]:
    found, waiting = set(), list(modules)
    while waiting:
        if (module := waiting.pop()) not in found:
            found.add(module)
            waiting += HELPER_IMPORT.findall(_helper_text(module))
    return sorted(found)


def helper_file(module: str) -> tuple[str, bytes]:
    """A helper's name and bytes in a model's folder, where all of them lie side by side."""
    text = HELPER_IMPORT.sub(rf"from .{HELPER_PREFIX}\1 import", _helper_text(module))
    return f"{HELPER_PREFIX}{module}.py", (HELPER_HEADER + text).encode()


@cache
def _helper_text(module: str) -> str:
    [path] = (path for folder in HELPER_FOLDERS if (path := folder / f"{module}.py").exists())
    return path.read_text(encoding="utf-8")
