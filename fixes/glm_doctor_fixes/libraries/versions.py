"""Ranges of releases."""

from __future__ import annotations

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version


def is_among(version: str | None, releases: str) -> bool:
    """`releases` are specifiers joined by "|". A development version counts as the release that it leads to."""
    try:
        release = Version(version or "").base_version
    except InvalidVersion:
        return False
    return any(release in SpecifierSet(choice) for choice in releases.split("|"))
