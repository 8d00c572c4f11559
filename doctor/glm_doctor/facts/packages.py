"""What is wrong with the installed packages, as their files show it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from .engines import Engine


@dataclass(frozen=True)
class BrokenImport:
    entry_point: str  # the import of the user's that gets here
    importer: str
    module: str
    name: str | None  # None if the module itself is absent

    @property
    def library(self) -> str:
        return self.importer.partition(".")[0]

    @property
    def provider(self) -> str:
        return self.module.partition(".")[0]


@dataclass(frozen=True)
class Imports:
    broken: tuple[BrokenImport, ...] = ()
    followed: tuple[tuple[str, str], ...] = ()  # each library, with each that it was seen to import


@dataclass(frozen=True)
class Unmet:
    """A requirement that a library declares."""

    library: str
    needs: str
    releases: str
    found: str | None
    checked_at_import: bool = False  # the library's import fails over it
    is_optional: bool = False


@dataclass(frozen=True)
class Damage:
    distribution: str
    version: str
    file: str
    fault: Literal["absent", "cut", "foreign"]  # foreign: built for another Python
    essential: bool


@dataclass(frozen=True)
class Shadow:
    module: str
    file: str
    hidden: str
    is_copy: bool  # a whole library, which may well be meant
    is_fatal: bool = True  # False if the libraries import it, and use it only later


@dataclass(frozen=True)
class Duplicate:
    distribution: str
    folders: tuple[str, ...]  # of metadata; the first wins
    side_by_side: bool


@dataclass(frozen=True)
class Installation:
    imports: Imports = Imports()
    unmet: tuple[Unmet, ...] = ()
    damaged: tuple[Damage, ...] = ()
    shadows: tuple[Shadow, ...] = ()
    duplicates: tuple[Duplicate, ...] = ()
    # Answers for the targets only.
    model_types: Mapping[str, bool] = field(default_factory=dict)
    takes_label_count: Mapping[str, bool] = field(default_factory=dict)  # by model type, where that matters
    engines: tuple[Engine, ...] = ()
    absent_modules: tuple[str, ...] = ()
    pure_python_protobuf: bool = False
