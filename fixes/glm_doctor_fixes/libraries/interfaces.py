"""The parameters and fields of an installed library's classes, read from its source."""

from __future__ import annotations

import re
from functools import lru_cache
from pathlib import Path

from .installed import Installed


def source_text(installed: Installed, *modules: str) -> str:
    """The source of those of the modules that exist."""
    return "\n".join(_read(path, path.stat().st_mtime_ns) for path in filter(None, map(installed.source, modules)))


def class_body(text: str, name: str) -> str:
    """Without its docstring, whose lines can look like fields. Empty if `text` does not define the class."""
    match = re.search(
        rf"^class {name}\b[^:]*:\n(?:\s*r?\"\"\".*?\"\"\")?(.*?)(?=^(?:class |def |@)|\Z)", text, re.M | re.S
    )
    return match[1] if match else ""


def fields(text: str, *classes: str) -> set[str]:
    return {field for name in classes for field in re.findall(r"^    (\w+): ", class_body(text, name), re.M)}


def method_body(body: str, name: str) -> str:
    """Empty if the class has no such method."""
    match = re.search(rf"^    def {name}\(.*?(?=^    (?:def |@)|\Z)", body, re.M | re.S)
    return match[0] if match else ""


def method_parameters(body: str, name: str) -> list[str] | None:
    """In order and after `self`, or None if the class has no such method."""
    match = re.search(rf"^    def {name}\((.*?)\)(?: ->[^\n]*)?:[^\n]*$", body, re.M | re.S)
    if match is None:
        return None
    header, count = re.sub(r"#.*", "", match[1]), 1
    while count:  # annotations and defaults hold commas too
        header, count = re.subn(r"\[[^][]*\]|\([^()]*\)", "", header)
    return re.findall(r",\s*\**(\w+)", header)


@lru_cache(maxsize=16)
def _read(path: Path, modified: int) -> str:
    return path.read_text(encoding="utf-8", errors="replace")
