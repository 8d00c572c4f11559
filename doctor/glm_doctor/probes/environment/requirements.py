"""What installed distributions declare that they need."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from packaging.requirements import Requirement

from glm_doctor_fixes.libraries import Installed, canonical, is_among, read_if_possible, texts_in

from ...facts.environment import Interpreter
from ...facts.packages import Unmet
from .imports import MODULES_CHECKED, Walk
from .optional import uses_at_import

DECLARING = ("transformers", "accelerate", "peft", "bitsandbytes", "torchvision", "torch")


def requirements(python: Interpreter, installed: Installed, distribution: str) -> Iterator[tuple[str, str]]:
    """Each name that it needs on this Python, with the releases. Extras are left out."""
    return _parsed((line for line in _lines(installed, distribution) if "extra" not in line.partition(";")[2]), python)


def _lines(installed: Installed, distribution: str) -> list[str]:
    if not (folder := installed.metadata(distribution)):
        return []
    # Not by importlib.metadata, whose import alone would add a tenth to `check`.
    text = read_if_possible(folder / "METADATA") or read_if_possible(folder / "PKG-INFO")
    return re.findall(r"^Requires-Dist: (.*)", text.partition("\n\n")[0], re.M)


def _parsed(lines: Iterable[str], python: Interpreter) -> Iterator[tuple[str, str]]:
    """A URL, or the free text that `===` allows, is passed over, so that neither can reach an installer."""
    markers = {"python_version": ".".join(python.version.split(".")[:2]), "python_full_version": python.version}
    for line in lines:
        with suppress(ValueError):
            needed = Requirement(line)
            releases = re.sub(r"\+[\w.]+", "", str(needed.specifier))  # any build of a release will do
            if not needed.url and "===" not in releases and (not needed.marker or needed.marker.evaluate(markers)):
                yield canonical(needed.name), releases


def probe_unmet(python: Interpreter, installed: Installed, walk: Walk) -> tuple[Unmet, ...]:
    unmet = []
    required = set()
    for library in DECLARING:
        if installed.is_ambiguous(library):
            continue
        for name, releases in requirements(python, installed, library):
            found = installed.version(name)
            required.add((library, name))
            # Of torch's exact pins, only its CUDA libraries matter, and people run it with other releases of those.
            if library == "torch" and (found or not name.startswith("nvidia_")):
                continue
            if found != "?" and not is_among(found, releases):
                checked = library == "transformers" and _fails_at_import(python, installed, name, found)
                module = name if installed.find(name) or (library, name) in walk.needed else name.removeprefix("py")
                is_absent = not found and installed.has_module(module) is False
                checked |= (
                    is_absent
                    and library == "transformers"
                    and name not in MODULES_CHECKED
                    and (library, module) in walk.needed
                )
                if found or checked or is_absent:
                    unmet.append(Unmet(library, name, releases, found, checked))
    for (library, name), modules in walk.optional.items():
        if (library, name) not in required and name not in DECLARING and (found := installed.version(name)):
            unmet += _outside_an_extra(python, installed, library, name, found, modules)
    return tuple(unmet)


def _outside_an_extra(
    python: Interpreter, installed: Installed, library: str, name: str, found: str, modules: list[str]
) -> Iterator[Unmet]:
    """`modules` are those of the library that import it whenever it is installed."""
    lines = {line.partition(";")[0] for line in _lines(installed, library) if canonical(line).startswith(name)}
    ranges = sorted(releases for needed, releases in _parsed(lines, python) if needed == name)
    if found != "?" and ranges and not any(is_among(found, releases) for releases in ranges):
        uses = [fails for module in dict.fromkeys(modules) for fails in uses_at_import(installed, module, name)]
        if uses:
            yield Unmet(library, name, ranges[0], found, any(uses), is_optional=True)


def _fails_at_import(python: Interpreter, installed: Installed, name: str, found: str | None) -> bool:
    """transformers tests some requirements by a table of its own, which people do edit."""
    check, table = (installed.source(f"transformers.dependency_versions_{part}") for part in ("check", "table"))
    if not (check and table) or (name == "tokenizers" and not found):
        return False
    is_listed = any(canonical(word) == name for text in texts_in(check) for word in text.split())
    pins = [releases for needed, releases in _parsed(texts_in(table), python) if needed == name]
    return is_listed and not all(is_among(found, releases) for releases in pins)
