"""Which releases of the libraries had a name. tools/record_history.py writes the records from the real releases.

After a line with the releases, each line of a record has an owner, a span of releases, and names. An owner is a module
(`peft.utils`), a class (`Trainer`), or what is called (`Trainer()`, `Trainer.train()`). Of classes and calls, only the
names that came or went are listed, and those whose span is not that of a base.
A line with `<` in place of the span lists the bases of a class.
"""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from .versions import is_among

RECORDED = Path(__file__).with_name("recorded")
BASES = "<"
# For a class that we cannot read, such as an Auto class or a model's own: the library's classes that it is like.
SHAPES = {
    r"\w*Tokenizer(?:Fast)?|\w+Backend": ("PreTrainedTokenizer", "PreTrainedTokenizerFast"),
    r"\w*Trainer": ("Trainer",),
    r"\w*TrainingArguments": ("TrainingArguments",),
    r"\w+Config": ("PretrainedConfig",),
    r"\w+Model(?:For\w+|WithLMHead)?|\w+For[A-Z]\w+": ("PreTrainedModel", "GenerationMixin"),
}


class Span(NamedTuple):
    """The first and the last minor release with a name. Each is "" where the records end before the name does."""

    library: str
    first: str
    last: str

    def is_before(self, version: str | None) -> bool:
        return bool(self.last) and is_among(version, f">{self.last},!={self.last}.*")

    def is_after(self, version: str | None) -> bool:
        return bool(self.first) and is_among(version, f"<{self.first}")

    def holds(self, version: str) -> bool:
        return not (self.is_before(version) or self.is_after(version))


class History:
    def __init__(self, library: str) -> None:
        self.library = library
        _, releases, *lines = (RECORDED / f"{library}.txt").read_text(encoding="ascii").splitlines()
        self.releases = releases.split()  # the last patch of each minor release, oldest first
        self._rows: dict[str, list[str]] = {}
        for line in lines:
            owner, _, rest = line.partition("\t")
            self._rows.setdefault(owner, []).append(rest)

    def names(self, owner: str) -> dict[str, Span]:
        rows = (row.split("\t") for row in self._rows.get(owner, ()) if not row.startswith(BASES))
        return {name: Span(self.library, *span.split("-")) for span, names in rows for name in names.split()}

    def bases(self, cls: str) -> list[str]:
        return [name for row in self._rows.get(cls, ()) if row.startswith(BASES) for name in row.split()[1:]]

    def homes(self, name: str) -> dict[str, Span]:
        """The modules that have had this name, the most public first."""
        modules = (owner for owner in self._rows if owner.partition(".")[0] == self.library)
        likely = (module for module in modules if any(name in row for row in self._rows[module]))
        found = {module: span for module in likely if (span := self.names(module).get(name))}
        return dict(sorted(found.items(), key=lambda item: item[0].count(".")))


history = cache(History)


def like(cls: str) -> tuple[str, ...]:
    """The classes of transformers that a class of this name derives from, going by the name alone."""
    return next((classes for shape, classes in SHAPES.items() if re.fullmatch(shape, cls)), ())


@cache
def owners_like(library: str, owner: str) -> tuple[tuple[str, str], ...]:
    """The owner, and the same one in each of its class's bases, each with its library."""
    cls = re.split(r"[.(]", owner)[0]
    exported = history(library).names(library)
    bases = ((library if base in exported else "transformers", base) for base in history(library).bases(cls))
    return ((library, owner), *((home, base + owner.removeprefix(cls)) for home, base in bases))


@cache
def changes(library: str, owner: str) -> dict[str, Span]:
    """The members of a class, or the parameters of a call, that came or went. Inherited ones count."""
    tables = (history(home).names(other) for home, other in reversed(owners_like(library, owner)))
    spans = {name: span for table in tables for name, span in table.items()}
    return {name: span for name, span in spans.items() if span.first or span.last}


def span_of_import(path: str) -> Span | None:
    """Of a module, or a name in one. Where a whole package came or went, that of the package."""
    record, parts = history(path.partition(".")[0]), path.split(".")
    for depth in range(len(parts) - 1, 0, -1):
        if span := record.names(".".join(parts[:depth])).get(parts[depth]):
            return span if span.first or span.last or depth == len(parts) - 1 else None
    return None
