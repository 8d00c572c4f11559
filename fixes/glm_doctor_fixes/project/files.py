"""All the files of a project. Only their bytes are held: a file is parsed when someone asks about it."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import filterfalse
from pathlib import PurePosixPath
from typing import Any, TypeVar

from ..editing.commands import README, SHELL_SUFFIXES, Commands, Launch, Readme
from ..editing.memory import forgetting, remembered
from ..editing.notebook import Notebook
from ..editing.shell import UNKNOWN
from ..editing.source import UNPARSABLE, Source
from ..libraries.installed import Installed
from .exports import Definition, Exports, Meaning

MOST_STEPS = 16  # of imports that one name is followed through
Answer = TypeVar("Answer")

SCRIPT_SUFFIXES = (".py", ".ipynb")


def is_script(name: str) -> bool:
    return name.lower().endswith(SCRIPT_SUFFIXES)


def is_shell_script(name: str) -> bool:
    return name.lower().endswith(SHELL_SUFFIXES)


@remembered
def parse(name: str, data: bytes) -> Source:
    return Notebook(name, data) if name.lower().endswith(".ipynb") else Source(name, data)


class Project:
    """Names are relative to the project's root, with `/` between their parts."""

    def __init__(self, files: Mapping[str, bytes], installed: Installed) -> None:
        self.files, self.installed = files, installed
        self._answers: dict[tuple[object, object], Any] = {}
        self._modules: dict[tuple[str, str], str | None] = {}

    def source(self, name: str) -> Source | None:
        """None if it cannot be parsed. The tree is kept for a while, so ask only about the few files that matter."""
        with suppress(*UNPARSABLE):
            source = parse(name, self.files[name])
            source.tree  # noqa: B018 - to see whether it can be parsed
            return source
        return None

    def ask(self, name: str, question: Callable[[Source], Answer]) -> Answer | None:
        """Ask once about a file, and keep the answer without the tree. So the answer must hold no node."""
        if (question, name) not in self._answers:
            with forgetting():
                source = self.source(name)
                self._answers[question, name] = question(source) if source else None
        return self._answers[question, name]

    def ask_all(self, words: Iterable[str], question: Callable[[Source], Answer]) -> dict[str, Answer]:
        """`ask` about each script that has one of these rare words, other than as a keyword in a call."""
        if (key := (question, tuple(words))) not in self._answers:
            scripts = filter(is_script, self.files)
            names = [name for name in scripts if any(_is_used(word, self.files[name]) for word in key[1])]
            answers = {name: self.ask(name, question) for name in sorted(names)}
            self._answers[key] = {name: answer for name, answer in answers.items() if answer is not None}
        return self._answers[key]

    @cached_property
    def launches(self) -> dict[str, list[Launch]]:
        """The commands of the shell scripts and notebooks, by the file of the project that each starts."""
        found: dict[str, list[Launch]] = {}
        for name in filterfalse(README.fullmatch, self.files):
            for launch in self._launches_of(name):
                if script := self.script_of(name, launch):
                    found.setdefault(script, []).append(launch)
        return found

    @cached_property
    def outputs(self) -> set[PurePosixPath]:
        """The folders that its commands tell a script to write."""
        entries = (launch.options.get("output_dir") for name in self.files for launch in self._launches_of(name))
        return {PurePosixPath(entry.value) for entry in entries if entry and isinstance(entry.value, str)}

    def _launches_of(self, name: str) -> list[Launch]:
        data = self.files[name]
        with suppress(*UNPARSABLE):
            if is_shell_script(name):
                return Commands(name, data).launches
            if README.fullmatch(name):
                return Readme(name, data).launches
        if name.lower().endswith(".ipynb") and b".py" in data:
            return self.ask(name, _launches_in) or []
        return []

    def script_of(self, file: str, launch: Launch) -> str | None:
        """The project's file that a command in `file` starts. We do not know in which folder that is run."""
        if not launch.script:
            return None
        path = posixpath.normpath(launch.script.rpartition(UNKNOWN)[2].lstrip("/"))
        near = (posixpath.normpath(home / path) for home in PurePosixPath(file).parents)
        if script := next((name for name in near if name in self.files), None):
            return script
        tail = f"/{path.replace('../', '')}"
        alike = self._by_last_part.get(posixpath.basename(path), ())
        fitting = [name for name in alike if f"/{name}".endswith(tail) or tail.endswith(f"/{name}")]
        return fitting[0] if len(fitting) == 1 else None

    @cached_property
    def _by_last_part(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name in self.files:
            names.setdefault(posixpath.basename(name), []).append(name)
        return names

    @cached_property
    def _own_names(self) -> set[str]:
        """With which an import of one of the project's files may begin."""
        return {part.removesuffix(".py") for name in self.files for part in name.split("/")}

    def module_file(self, importer: str, module: str) -> str | None:
        """The project's own file that `importer` gets for this module, which may be relative."""
        key = (posixpath.dirname(importer), module)
        if key not in self._modules:
            stems = (posixpath.join(home, *module.lstrip(".").split(".")) for home in self._homes(*key))
            names = (posixpath.normpath(stem + end) for stem in stems for end in ("/__init__.py", ".py"))
            self._modules[key] = next((name for name in names if name in self.files), None)
        return self._modules[key]

    def _homes(self, folder: str, module: str) -> Iterator[str]:
        """The folders from which an import in `folder` may start."""
        if module.startswith("."):
            yield posixpath.join(folder or ".", *[".."] * (len(module) - len(module.lstrip(".")) - 1))
            return
        upward = [PurePosixPath(folder), *PurePosixPath(folder).parents]
        yield from [str(home) for home in upward if str(home / "__init__.py") not in self.files][:1]
        # Projects put other folders on the path too. We cannot tell where, so a library of that name comes first.
        if not self.installed.find(module.partition(".")[0]):
            yield from (str(place) for home in upward for place in (home, home / "src"))

    def imported_by(self, name: str) -> list[str]:
        """The project's files that define what this one imports at its top level."""
        exports = self.ask(name, Exports)
        paths = [*exports.names.values(), *(star.removesuffix(".") for star in exports.stars)] if exports else []
        files = []
        for path in (path for path in paths if path and isinstance(path, str)):
            meaning = self.resolve(name, path)
            files.append(meaning.file if isinstance(meaning, Definition) else self.module_file(name, path))
        return [*dict.fromkeys(filter(None, files))]

    def resolve(self, importer: str, meaning: Meaning, steps: int = MOST_STEPS) -> Meaning:
        """Follow a dotted path through the project's files, to a definition or to a path outside the project."""
        if not (meaning and isinstance(meaning, str)):
            return meaning
        if not meaning.startswith(".") and meaning.partition(".")[0] not in self._own_names:
            return meaning
        module = meaning
        rest: list[str] = []
        while not (file := self.module_file(importer, module)):
            if not module.strip("."):
                return ""
            name = module.rpartition(".")[2]
            module = module.removesuffix(name)
            module = module[:-1] if module.strip(".") else module
            rest.insert(0, name)
            if not module:
                return meaning
        if not (rest and steps and (exports := self.ask(file, Exports))):
            return ""
        name, *members = rest
        if name not in exports.names:
            # Only the project's own files can tell for sure what a star brings.
            stars = [star for star in exports.stars if self.module_file(file, star.removesuffix("."))]
            found = (self.resolve(file, star + ".".join(rest), steps // 2) for star in stars)
            return next(filter(None, found), "")
        own = exports.names[name]
        if own and isinstance(own, str):
            return self.resolve(file, ".".join([own, *members]), steps - 1)
        return "" if members else own


def _is_used(word: str, code: bytes) -> bool:
    """In doubt it is. This spares a second parse of each script that only passes the keyword."""
    for match in re.finditer(re.escape(word.encode()) + rb"( *=[^=])?", code):
        before = code[max(match.start() - 4096, 0) : match.start()]
        is_parameter = b"def " in before and not re.search(rb"\) *(?::|->)", before.rpartition(b"def ")[2])
        if is_parameter or not (match[1] and before.rstrip().endswith((b"(", b","))):
            return True
    return False


def _launches_in(source: Source) -> list[Launch]:
    return source.commands.launches if isinstance(source, Notebook) else []
