"""What an import would find on a Python's path, read from the files and without running any of them."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from .outline import Outline

EXTENSIONS = (".so", ".pyd")
METADATA_FOLDERS = (".dist-info", ".egg-info")
# A pattern, because transformers has thousands of files to look through, and only their ends are read.
EXPORTS = re.compile(rb"\n__all__[^=\n]*= *[\[(]([^\])]*)")
TAIL_BYTES = 8192


def canonical(distribution: str) -> str:
    """One spelling for `huggingface-hub`, `Huggingface_Hub` and so on."""
    return distribution.lower().replace("-", "_").replace(".", "_")


class Module(NamedTuple):
    file: str | None  # None for a namespace package
    folders: tuple[str, ...]  # where its submodules are


class Installed:
    """An answer of None means that the files cannot tell. Each instance reads a file once, so make a new one after
    packages change."""

    def __init__(self, path: tuple[str, ...]) -> None:
        self.path = path
        self._listings: dict[str, frozenset[str]] = {}
        self._modules: dict[str, Module | None] = {}
        self._outlines: dict[str, Outline | None] = {}
        self._all_exports: dict[Path, bytes] = {}

    @cached_property
    def distributions(self) -> dict[str, list[Path]]:
        """The metadata folders of each distribution, by canonical name, in the order of the path."""
        found: dict[str, list[Path]] = {}
        for entry in dict.fromkeys(self.path):
            for name in sorted(name for name in self.listing(entry) if name.endswith(METADATA_FOLDERS)):
                found.setdefault(canonical(name.rpartition(".")[0].partition("-")[0]), []).append(Path(entry, name))
        return found

    def metadata(self, distribution: str) -> Path | None:
        """The metadata folder that comes first on the path."""
        return next(iter(self.distributions.get(canonical(distribution), ())), None)

    def is_ambiguous(self, distribution: str) -> bool:
        """Whether two metadata folders lie side by side, so that there is no telling which describes the code."""
        folders = self.distributions.get(distribution, [])
        return len(folders) > 1 and folders[0].parent == folders[1].parent

    def version(self, distribution: str) -> str | None:
        folder = self.metadata(distribution)
        return version_of(folder) if folder else None

    def source(self, module: str) -> Path | None:
        """The Python file that `import module` runs."""
        found = self.find(module)
        return Path(found.file) if found and found.file and found.file.endswith(".py") else None

    def has_module(self, module: str) -> bool | None:
        if self.find(module) or module in sys.builtin_module_names:
            return True
        parent, _, name = module.rpartition(".")
        if not parent:
            # Another build of Python may have it compiled in.
            is_standard = name in getattr(sys, "stdlib_module_names", ())
            return None if is_standard or not self.path or self._may_come_from_a_hook(name) else False
        if not (package := self.find(parent)):
            return False if self.has_module(parent) is False else None
        if not package.folders:  # a plain module can still register submodules, as `os` and `six` do
            return None
        outline = self.outline(parent)
        return None if outline and outline.may_register(module) else False

    def has_name(self, module: str, name: str) -> bool | None:
        """Whether `from module import name` finds something."""
        return self._has_name(module, name, frozenset())

    def find(self, module: str) -> Module | None:
        if module not in self._modules:
            parent, _, name = module.rpartition(".")
            package = self.find(parent) if parent else Module(None, self.path)
            self._modules[module] = self._find_in(package.folders, name) if package else None
        return self._modules[module]

    def outline(self, module: str) -> Outline | None:
        if module not in self._outlines:
            found = self.find(module)
            file = found.file if found else None
            self._outlines[module] = Outline.read(module, file) if file and file.endswith(".py") else None
        return self._outlines[module]

    def listing(self, folder: str) -> frozenset[str]:
        if folder not in self._listings:
            try:
                self._listings[folder] = frozenset(os.listdir(folder))  # noqa: PTH208 - Path objects cost too much here
            except OSError:
                self._listings[folder] = frozenset()
        return self._listings[folder]

    def _find_in(self, folders: tuple[str, ...], name: str) -> Module | None:
        portions = []
        for folder in folders:
            names, stem = self.listing(folder), f"{folder}{os.sep}{name}"
            if name in names and os.path.isfile(f"{stem}{os.sep}__init__.py"):  # noqa: PTH113
                return Module(f"{stem}{os.sep}__init__.py", (stem,))
            if f"{name}.py" in names:
                return Module(f"{stem}.py", ())
            prefix = f"{name}."
            for other in names:
                if other.startswith(prefix) and other.endswith((*EXTENSIONS, ".pyc")):
                    return Module(f"{folder}{os.sep}{other}", ())
            if name in names and Path(stem).is_dir():
                portions.append(stem)
        return Module(None, tuple(portions)) if portions else None

    def _may_come_from_a_hook(self, name: str) -> bool:
        """An editable install or an archive serves modules that lie in no folder of the path."""
        for entry in self.path:
            if not self.listing(entry) and Path(entry).is_file():
                return True
            finders = (file for file in self.listing(entry) if file.startswith(("__editable__", "_editable_")))
            if any(name.encode() in Path(entry, file).read_bytes() for file in finders if file.endswith(".py")):
                return True
        return False

    def _has_name(self, module: str, name: str, seen: frozenset[str]) -> bool | None:
        if not (found := self.find(module)):
            package, _, last = module.rpartition(".")
            above = self.outline(package) if package else None
            if above and above.may_register(module) and (target := above.alias(last)) and self.find(target):
                return self._has_name(target, name, seen)
            return False if self.has_module(module) is False else None
        outline = self.outline(module)
        if (outline and outline.binds(name)) or (found.folders and self.find(f"{module}.{name}")):
            return True
        if outline is None:
            has_code = found.file or any(file.startswith("__init__.") for file in self.listing(found.folders[0]))
            return None if has_code else False
        if name.startswith("__"):
            return None
        if outline.is_lazy:
            if outline.gathers_exports and self._is_exported_below(found.folders[0], name):
                return True
            # transformers 5 answers these with the plain class or module.
            return None if name.endswith(("Fast", "_fast")) else False
        starred = [self._has_name(other, name, seen | {module}) for other in outline.stars if other not in seen]
        if True in starred:
            return True
        return None if None in starred or outline.is_dynamic else False

    def _is_exported_below(self, folder: str, name: str) -> bool:
        """From 4.50, transformers' names are whatever the `__all__` of each model's files lists."""
        root = Path(folder, "models") if "models" in self.listing(folder) else Path(folder)
        squeezed, quoted = name.lower().replace("_", ""), f'"{name}"'.encode()
        likely = sorted(n for n in self.listing(str(root)) if n == "auto" or squeezed.startswith(n.replace("_", "")))
        if any(quoted in exports for child in likely for exports in exports_below(root / child)):
            return True
        if root not in self._all_exports:
            self._all_exports[root] = b"".join(exports_below(root))
        return quoted in self._all_exports[root]


def read_if_possible(file: Path) -> str:
    with suppress(OSError):
        return file.read_text(encoding="utf-8-sig", errors="replace")
    return ""


def version_of(metadata: Path) -> str:
    """The version in the name of a metadata folder, or else inside it."""
    name_and_version = metadata.name.rpartition(".")[0].split("-")
    if len(name_and_version) > 1:
        return name_and_version[1]
    text = "".join(map(read_if_possible, (metadata, metadata / "METADATA", metadata / "PKG-INFO")))
    match = re.search(r"^Version: *(\S+)", text, re.M)
    return match[1] if match else "?"


def exports_below(folder: Path) -> Iterator[bytes]:
    """What stands between the brackets of each file's `__all__`."""
    for directory, folders, files in os.walk(folder):
        folders[:] = (name for name in folders if name != "__pycache__")
        for name in files:
            if name.endswith(".py") and not name.startswith(("modular_", "convert_")):
                with open(f"{directory}{os.sep}{name}", "rb") as file:  # noqa: PTH123
                    file.seek(max(file.seek(0, os.SEEK_END) - TAIL_BYTES, 0))
                    match = EXPORTS.search(file.read())
                    if match is None:
                        file.seek(0)
                        match = EXPORTS.search(file.read())
                if match:
                    yield match[1]
