"""The installed libraries that are outside the ranges of LLaMA-Factory or ms-swift."""

from __future__ import annotations

from glm_doctor_fixes.libraries import FRAMEWORKS, Installed, enforced_at_start, is_among

from ...facts.environment import Interpreter
from ...facts.packages import Unmet
from .requirements import requirements


def probe_framework_ranges(python: Interpreter, installed: Installed) -> tuple[Unmet, ...]:
    """What is absent is left out: people leave out the parts that they do not use, such as the web UI."""
    unmet: dict[tuple[str, str], Unmet] = {}
    for framework in FRAMEWORKS:
        owner = framework.distribution
        if not installed.version(owner):
            continue
        for name, releases in (*requirements(python, installed, owner), *enforced_at_start(installed, framework)):
            found = installed.version(name)
            if found and found != "?" and not is_among(found, releases):
                unmet.setdefault((owner, name), Unmet(owner, name, releases, found, False))
    return tuple(unmet.values())
