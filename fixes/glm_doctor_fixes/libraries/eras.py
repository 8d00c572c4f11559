"""The releases that belong together, and the commands for an environment of one time."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import TypeVar

from packaging.requirements import Requirement

from .installed import canonical
from .versions import is_among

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
# From each transformers on: a Python for which it and that torch have wheels, and the newest neighbours that fit.
GROUNDS = {
    "0": (
        "3.10",
        {"torch": "2.0", "numpy": "1.26", "setuptools": "80", "protobuf": "3.20", "datasets": "2.21", "trl": "0.4"},
    ),
    "4.36": ("3.10", {"torch": "2.1", "numpy": "1.26", "setuptools": "80", "datasets": "2.21", "trl": "0.7"}),
    "4.42": ("3.11", {"torch": "2.4", "datasets": "2.21", "trl": "0.9"}),
    "4.46": ("3.11", {"torch": "2.5", "datasets": "3.1", "trl": "0.12"}),
    "4.49": ("3.11", {"torch": "2.6", "datasets": "3.6", "trl": "0.16"}),
    "5.0": ("3.12", {"torch": "2.9"}),
}
ALWAYS = ("torch", "accelerate", "numpy", "setuptools", "protobuf")
# What fine-tuning projects import besides. Any other name may be a module of the project's own.
COMPANIONS = (
    *("datasets", "deepspeed", "fire", "gradio", "jieba", "loguru", "matplotlib", "mdtex2html", "modelscope", "nltk"),
    *("pandas", "rouge_chinese", "sklearn", "streamlit", "tensorboard", "trl", "typer", "wandb"),
)
FOLDER = ".venv-old"
Row = TypeVar("Row")


def as_of(table: Mapping[str, Row], transformers: str | None) -> Row | None:
    """The row in force for this transformers, of a table that is keyed by the release where each row starts."""
    return next((row for since, row in reversed([*table.items()]) if is_among(transformers, f">={since}")), None)


def declared_in(requirements: str) -> dict[str, str]:
    """The releases that a requirements file asks for, by package."""
    found = {}
    for line in requirements.splitlines():
        with suppress(ValueError):
            needed = Requirement(line.partition("#")[0].strip())
            found[canonical(needed.name)] = str(needed.specifier)
    return found


def environment_commands(
    transformers: str, imported: Collection[str], file: str | None, declared: Mapping[str, str]
) -> tuple[str, list[str]]:
    """The Python to use, and the commands. What the requirements `file` has `declared` overrules our choice."""
    python, ground = as_of(GROUNDS, transformers) or GROUNDS["0"]
    series = {**ground, **(as_of(CONTEMPORARIES, transformers) or CONTEMPORARIES["4.30"])}
    packages = [f'"transformers=={transformers}"']
    for name in dict.fromkeys((*series, *COMPANIONS)):
        if name not in (*ALWAYS, *imported):
            continue
        asked = declared.get(name, "")
        if name in series and "==" not in asked and is_among(f"{series[name]}.99", asked):
            packages.append(f'"{name}=={series[name]}.*"')
        elif name not in declared:
            packages.append("scikit-learn" if name == "sklearn" else name)
    if file and re.fullmatch(r"\w[\w./-]*", file):
        packages += ["-r", file]
    if os.name == "nt":
        start = [f"py -{python} -m venv {FOLDER}", rf"{FOLDER}\Scripts\activate"]
    else:
        start = [f"python{python} -m venv {FOLDER}", f"source {FOLDER}/bin/activate"]
    return python, [*start, f"python -m pip install {' '.join(packages)}"]
