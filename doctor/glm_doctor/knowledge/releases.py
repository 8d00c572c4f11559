"""The releases that a plan can move to, and which of them it would rather."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from glm_doctor_fixes.libraries import CONTEMPORARIES, as_of, is_among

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


def cuda_of_plain_torch(version: str) -> str:
    """For the releases that a plan may install."""
    return "12.1" if is_among(version, "<2.5") else "12.4"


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
