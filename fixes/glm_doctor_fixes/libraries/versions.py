"""Ranges of releases."""

from __future__ import annotations

from functools import cache

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version


@cache
def is_among(version: str | None, releases: str) -> bool:
    """`releases` are choices joined by "|": specifiers, or "absent", which alone takes in a version of None.

    No specifier means any release. A development version counts as the release that it leads to.
    """
    choices = releases.split("|")
    if version is None:
        return "absent" in choices
    try:
        release = Version(version).base_version
    except InvalidVersion:
        return not releases
    return any(release in SpecifierSet(choice) for choice in choices if choice != "absent")
