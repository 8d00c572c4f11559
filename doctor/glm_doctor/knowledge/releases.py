"""The releases that a plan can move to, and which of them it would rather."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from packaging.version import InvalidVersion, Version

from glm_doctor_fixes.libraries import is_among

RECORDED = Path(__file__).with_name("releases.json")  # written by tools/record_releases.py
# From the one whose move disturbs most.
PLANNED = (
    *("torch", "transformers", "bitsandbytes", "peft", "accelerate", "torchvision", "torchaudio", "torchao"),
    *("tokenizers", "huggingface_hub", "numpy", "protobuf", "setuptools"),
)
REMOVABLE = ("torchvision", "torchao")  # what the libraries import only because it is there
OLDEST_TRANSFORMERS = ">=4.30"
# The Pythons that each has wheels for. These torch releases are all built for CUDA 12 on Linux.
LISTED = {
    "torch": {"2.1.2": "<3.12", **dict.fromkeys(("2.2.2", "2.3.1", "2.4.1", "2.5.1"), "<3.13"), "2.6.0": "<3.14"},
    "numpy": {"1.26.4": "<3.13"},
    "protobuf": {"3.20.3": ""},
    "setuptools": {"80.10.2": ""},
}
NO_WHEELS = {
    "tokenizers 0.13.3": ">=3.12",
    "tokenizers 0.14.1": ">=3.12",
    "tokenizers 0.15.2": ">=3.14",
    "tokenizers 0.19.1": ">=3.13",
}
# What came out alongside each transformers, and so was tested with it.
CONTEMPORARIES = {
    "4.30": {"accelerate": "0.20", "peft": "0.4", "bitsandbytes": "0.39"},
    "4.33": {"accelerate": "0.22", "peft": "0.5", "bitsandbytes": "0.41"},
    "4.36": {"accelerate": "0.25", "peft": "0.7", "bitsandbytes": "0.41"},
    "4.38": {"accelerate": "0.28", "peft": "0.9", "bitsandbytes": "0.42"},
    "4.42": {"accelerate": "0.32", "peft": "0.11", "bitsandbytes": "0.43"},
    "4.46": {"accelerate": "1.1", "peft": "0.13", "bitsandbytes": "0.44"},
    "4.49": {"accelerate": "1.4", "peft": "0.14", "bitsandbytes": "0.45.5"},
    "4.53": {"accelerate": "1.8", "peft": "0.16", "bitsandbytes": "0.46"},
    "4.57": {"accelerate": "1.11", "peft": "0.17", "bitsandbytes": "0.48"},
    "5.0": {"accelerate": "1.12", "peft": "0.18.1", "bitsandbytes": "0.49"},
    "5.24": {"accelerate": "1.16", "peft": "0.22", "bitsandbytes": "0.51"},
}
Row = TypeVar("Row")
Release = Mapping[str, str]  # the releases that it needs of each package; "binaries" lists bitsandbytes' builds


@cache
def _recorded() -> dict[str, Any]:
    return json.loads(RECORDED.read_bytes())


def releases(package: str, python: str) -> dict[str, Release]:
    """Those that install on this Python, oldest first."""
    found = {version: {"python": pythons} for version, pythons in LISTED.get(package, {}).items()}
    for key, release in _recorded()["releases"].items():
        name, version = key.split()
        is_supported = name != "transformers" or is_among(version, OLDEST_TRANSFORMERS)
        if name == package and is_supported and not (key in NO_WHEELS and is_among(python, NO_WHEELS[key])):
            found[version] = release
    return {version: release for version, release in found.items() if is_among(python, release["python"])}


def companions(package: str, torch_versions: list[str]) -> dict[str, Release]:
    """The torchvision or torchaudio that was built for each torch 2."""
    found: dict[str, Release] = {}
    for torch in sorted(filter(lambda version: is_among(version, ">=2.1,<2.15"), torch_versions), key=number):
        _, minor, patch = (*number(torch).release, 0)[:3]
        if package == "torchvision":
            found[f"0.{minor + 15}.{patch}"] = {"torch": f"=={torch}"}
        elif minor < 10:
            found[torch] = {"torch": f"=={torch}"}
    return found


def first_release_with(model_type: str) -> str | None:
    return next((version for version, names in _recorded()["model_types"].items() if model_type in names.split()), None)


def newest(package: str) -> str | None:
    return next((key.split()[1] for key in reversed(_recorded()["releases"]) if key.split()[0] == package), None)


@cache
def number(version: str | None) -> Version:
    try:
        return Version(Version(version or "0").base_version)
    except InvalidVersion:
        return Version("0")


def as_of(table: Mapping[str, Row], transformers: str | None) -> Row | None:
    """The row in force for this transformers, of a table that is keyed by the release where each row starts."""
    return next((row for since, row in reversed([*table.items()]) if is_among(transformers, f">={since}")), None)


def by_preference(package: str, choices: list[str], current: str | None, transformers: str | None) -> list[str]:
    """Down, as little as can be. Up, to transformers' contemporary; without one, as little for a main library."""
    older = [version for version in reversed(choices) if number(version) < number(current)]
    newer = [version for version in choices if number(version) > number(current)]
    contemporaries = as_of(CONTEMPORARIES, transformers) or {}
    if package not in contemporaries:
        return (newer if current and package in ("torch", "transformers") else newer[::-1]) + older
    era = number(contemporaries[package])
    newer = [v for v in newer if number(v) >= era] + [v for v in reversed(newer) if number(v) < era]
    return older + newer if number(current) > era else newer + older
