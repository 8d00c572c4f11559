"""Follow the libraries' imports through their installed source, to find those that would fail.

Only the head of each file is read, with patterns. Parsing these 500 files with `ast` takes three times all of `check`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import cache

from glm_doctor_fixes.libraries import Installed, absolute

from ...facts.packages import BrokenImport, Imports

# What loading any model imports, then what only some jobs do.
ENTRY_POINTS = (
    "transformers",
    "transformers.modeling_utils",
    "transformers.generation.utils",
    "accelerate",
    "peft",
    "bitsandbytes",
    "transformers.trainer",
)
NAMES_CHECKED = {"torch", "transformers", "accelerate", "peft", "huggingface_hub", "bitsandbytes", "torchao"}
MODULES_CHECKED = {*NAMES_CHECKED, "triton", "safetensors", "tokenizers", "pkg_resources", "scipy"}
HEAD_BYTES = 8192
DEFINITION = re.compile(rb"\n(?:def |class |@)")
STATEMENT = r"(?:from ([\w.]+) import (\([^)]*|[^\n]*)|import ([\w.]+))"
# An unindented import, or the block under `if is_library_available():`.
TOP_LEVEL = re.compile(rf"\n(?:{STATEMENT}|if is_(\w+)_available\(\):((?:\n+ [^\n]*)*))")
OPTIONAL = re.compile(r"\n(?:try:\n    (?:from|import) (\w+)|if is_(\w+)_available\(\):)")
IN_BLOCK = re.compile(rf"\n    {STATEMENT}")
COMMENT_OR_ALIAS = re.compile(r"#[^\n]*| as \w+")
GUARD_NAMES = {"bnb": "bitsandbytes"}


def follow_imports(installed: Installed, is_available: Callable[[str, str], bool]) -> Walk:
    """`is_available(importer, library)` is what the importer's own `is_library_available()` would say."""
    walk = Walk(installed, is_available)
    for entry_point in ENTRY_POINTS:
        if installed.find(entry_point):
            walk.visit(entry_point, entry_point)
    return walk


class Walk:
    """Each library is followed within itself. Where it imports from another, the name is only looked up."""

    def __init__(self, installed: Installed, is_available: Callable[[str, str], bool]) -> None:
        self.installed = installed
        self.is_available = is_available
        self.visited: set[str] = {""}
        self.broken: list[BrokenImport] = []
        self.pairs: set[tuple[str, str]] = set()
        self.needed: set[tuple[str, str]] = set()  # each library, with each package without which it cannot be imported
        self.optional: dict[tuple[str, str], list[str]] = {}  # with the modules that import it only if it is there
        self.has_module = cache(installed.has_module)
        self.has_name = cache(installed.has_name)

    @property
    def imports(self) -> Imports:
        return Imports(tuple(self.broken), tuple(sorted(self.pairs)))

    def visit(self, module: str, entry_point: str) -> None:
        if module in self.visited:
            return
        self.visit(module.rpartition(".")[0], entry_point)
        found = self.installed.find(module)
        if module in self.visited or not (found and found.file and found.file.endswith(".py")):
            return
        self.visited.add(module)
        library = module.partition(".")[0]
        head = _head(found.file)
        for tried, guarded in OPTIONAL.findall(head):
            self.optional.setdefault((library, tried or guarded), []).append(module)
        for spelling, names in _imports(head, lambda guard: self.is_available(library, GUARD_NAMES.get(guard, guard))):
            imported = absolute(spelling, module, found.file)
            provider = imported.partition(".")[0]
            if entry_point != "transformers.trainer":
                self.needed.add((library, provider))
            if provider not in MODULES_CHECKED:
                continue
            if self.has_module(imported) is False:
                self.broken.append(BrokenImport(entry_point, module, imported, None))
            elif provider == library:
                self.visit(imported, entry_point)
                for submodule in self._submodules(imported, names):
                    self.visit(submodule, entry_point)
            else:
                self.pairs.add((library, provider))
                if provider in NAMES_CHECKED:
                    lacking = [name for name in split_names(names) if self.has_name(imported, name) is False]
                    self.broken += [BrokenImport(entry_point, module, imported, name) for name in lacking]

    def _submodules(self, package: str, names: str) -> list[str]:
        found = self.installed.find(package)
        if not (found and found.folders):
            return []
        files = self.installed.listing(found.folders[0])
        return [f"{package}.{name}" for name in split_names(names) if name in files or f"{name}.py" in files]


def imports_in(file: str, is_available: Callable[[str], bool]) -> Iterator[tuple[str, str]]:
    """Each module that the head of a file is sure to import, with the names that it takes from it."""
    return _imports(_head(file), is_available)


def _imports(head: str, is_available: Callable[[str], bool]) -> Iterator[tuple[str, str]]:
    for match in TOP_LEVEL.finditer(head):
        if head.count('"""', 0, match.start()) % 2:  # an example in a docstring
            continue
        source, names, plain, guard, block = match.groups("")
        if not guard:
            yield source or plain, names
        elif is_available(guard):
            yield from ((source or plain, names) for source, names, plain in IN_BLOCK.findall(block))


def _head(file: str) -> str:
    """The file up to its first definition."""
    try:
        with open(file, "rb", buffering=0) as stream:  # noqa: PTH123 - Path objects cost too much here
            data = b"\n" + stream.read(HEAD_BYTES)
            if not (definition := DEFINITION.search(data)):
                data += stream.read()
                definition = DEFINITION.search(data)
    except OSError:
        return ""
    return data[: definition.start() if definition else None].decode("latin-1").replace("\r", "")


def split_names(names: str) -> list[str]:
    return re.findall(r"\w+", COMMENT_OR_ALIAS.sub("", names))
