"""What installed distributions declare that they need."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from packaging.requirements import Requirement

from glm_doctor_fixes.libraries import Installed, canonical, is_among, read_if_possible, texts_in

from ...facts.environment import Interpreter
from ...facts.packages import Unmet

DECLARING = ("transformers", "accelerate", "peft", "bitsandbytes", "torchvision", "torch")


def requirements(python: Interpreter, installed: Installed, distribution: str) -> Iterator[tuple[str, str]]:
    """Each name that it needs on this Python, with the releases. Extras are left out."""
    if folder := installed.metadata(distribution):
        # Not by importlib.metadata, whose import alone would add a tenth to `check`.
        text = read_if_possible(folder / "METADATA") or read_if_possible(folder / "PKG-INFO")
        lines = re.findall(r"^Requires-Dist: (.*)", text.partition("\n\n")[0], re.M)
        yield from _parsed((line for line in lines if "extra" not in line.partition(";")[2]), python)


def _parsed(lines: Iterable[str], python: Interpreter) -> Iterator[tuple[str, str]]:
    """A URL, or the free text that `===` allows, is passed over, so that neither can reach an installer."""
    markers = {"python_version": ".".join(python.version.split(".")[:2]), "python_full_version": python.version}
    for line in lines:
        with suppress(ValueError):
            needed = Requirement(line)
            releases = re.sub(r"\+[\w.]+", "", str(needed.specifier))  # any build of a release will do
            if not needed.url and "===" not in releases and (not needed.marker or needed.marker.evaluate(markers)):
                yield canonical(needed.name), releases


def probe_unmet(python: Interpreter, installed: Installed) -> tuple[Unmet, ...]:
    unmet = []
    for library in DECLARING:
        if installed.is_ambiguous(library):
            continue
        for name, releases in requirements(python, installed, library):
            found = installed.version(name)
            # Of torch's exact pins, only its CUDA libraries matter, and people run it with other releases of those.
            if library == "torch" and (found or not name.startswith("nvidia_")):
                continue
            if found != "?" and not is_among(found, releases):
                checked = library == "transformers" and _fails_at_import(python, installed, name, found)
                if found or checked or installed.has_module(name) is False:
                    unmet.append(Unmet(library, name, releases, found, checked))
    return tuple(unmet)


def _fails_at_import(python: Interpreter, installed: Installed, name: str, found: str | None) -> bool:
    """transformers tests some requirements by a table of its own, which people do edit."""
    check, table = (installed.source(f"transformers.dependency_versions_{part}") for part in ("check", "table"))
    if not (check and table) or (name == "tokenizers" and not found):
        return False
    is_listed = any(canonical(word) == name for text in texts_in(check) for word in text.split())
    pins = [releases for needed, releases in _parsed(texts_in(table), python) if needed == name]
    return is_listed and not all(is_among(found, releases) for releases in pins)
