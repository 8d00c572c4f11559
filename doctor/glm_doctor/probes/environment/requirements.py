"""What installed distributions declare that they need."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress

from glm_doctor_fixes.libraries.installed import Installed, canonical
from glm_doctor_fixes.libraries.versions import is_among

from ...facts.environment import Interpreter
from ...facts.packages import Unmet
from .packages import read_if_possible

SPECIFIER = (
    r"(?:(?:[<>]=?|[=!]=) ?\d+(?:\.\d+)*(?:(?:a|b|rc|\.post|\.dev)\d+)?(?:\+[\w.]+)?"
    r"|[=!]=(?:\d+\.)+\*|~=\d+(?:\.\d+)+)"
)
# A name, specifiers and a marker. A requirement with a URL does not match, so none can reach an installer.
REQUIREMENT = re.compile(
    rf"\nRequires-Dist: ([A-Za-z0-9][\w.-]*)(?:\[[^\]\n]*\])? ?\(?((?:{SPECIFIER},? ?)*)\)? ?(?:;([^\n]*))?(?=\n)"
)
DECLARING = ("transformers", "accelerate", "peft", "bitsandbytes", "torchvision", "torch")


def requirements(installed: Installed, distribution: str) -> Iterator[tuple[str, str, str]]:
    """Each name, with its releases and its marker. Extras are left out."""
    for folder in installed.distributions.get(distribution, [])[:1]:
        text = read_if_possible(folder / "METADATA") or read_if_possible(folder / "PKG-INFO")
        for name, releases, marker in REQUIREMENT.findall(text.partition("\n\n")[0] + "\n"):
            if "extra" not in marker:
                yield canonical(name), re.sub(r"\+[\w.]+| ", "", releases), marker


def applies(marker: str, python: Interpreter) -> bool:
    if not marker:
        return True
    from packaging.markers import Marker

    with suppress(ValueError):
        minor = ".".join(python.version.split(".")[:2])
        return Marker(marker).evaluate({"python_version": minor, "python_full_version": python.version})
    return False


def probe_unmet(python: Interpreter, installed: Installed) -> tuple[Unmet, ...]:
    unmet = []
    for library in DECLARING:
        folders = installed.distributions.get(library, [])
        if len(folders) > 1 and folders[0].parent == folders[1].parent:  # no telling which describes the code
            continue
        for name, releases, marker in requirements(installed, library):
            found = installed.version(name)
            # Of torch's exact pins, only its CUDA libraries matter, and people run it with other releases of those.
            if library == "torch" and (found or not name.startswith("nvidia_")):
                continue
            if found != "?" and not is_among(found, releases) and applies(marker, python):
                checked = library == "transformers" and _fails_at_import(installed, name, found)
                if found or checked or installed.has_module(name) is False:
                    unmet.append(Unmet(library, name, releases, found, checked))
    return tuple(unmet)


def _fails_at_import(installed: Installed, name: str, found: str | None) -> bool:
    """transformers tests some requirements by a table of its own, which people do edit."""
    check, table = (installed.source(f"transformers.dependency_versions_{part}") for part in ("check", "table"))
    if not (check and table) or (name == "tokenizers" and not found):
        return False
    spelling = name.replace("_", "[-_]")
    pin = re.search(rf'"{spelling}": "{spelling}([^"]*)"', read_if_possible(table))
    is_listed = re.search(rf'pkgs_to_check_at_runtime.*[" ]{spelling}[" ]', read_if_possible(check), re.S)
    return bool(is_listed and pin and not is_among(found, pin[1]))
