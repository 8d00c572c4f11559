"""A project's own copy of an old Trainer. No rewrite brings it up to date, so it gets an environment of its time."""

from __future__ import annotations

import ast
import re
from pathlib import PurePosixPath

from glm_doctor_quant.common.decoding import decode
from glm_doctor_quant.common.text import Text

from ...editing.source import Source, methods, nodes
from ...folder import Folder
from ...libraries.advice import sentences
from ...libraries.eras import declared_in, environment_commands
from ...libraries.history import history, span_of_import
from ...libraries.versions import is_among
from ...repair import Defect, defect

INTERNALS = re.compile(r"transformers\.(?:trainer_\w+|integrations)")
IS_A_COPY = Text(
    "{file} is a copy of an old Trainer, from transformers {releases}, and you have {version}.",
    "{file} 是旧版 Trainer 的副本，来自 transformers {releases}，而当前安装的是 {version}。",
)
OWN_TIME = Text(
    "To run it unchanged, make a separate environment in the project's folder: `{make}`, then `{enter}`, then "
    "`{install}`. With conda, the first two are `conda create -n glm-old python={python}` and "
    "`conda activate glm-old`. Then run `glm-doctor check` there.",
    "要原样运行它，请在项目目录中单独建一个环境：先运行 `{make}`，再运行 `{enter}`，然后运行 `{install}`。"
    "如果使用 conda，前两步改为 `conda create -n glm-old python={python}` 和 `conda activate glm-old`。"
    "最后在该环境中运行 `glm-doctor check`。",
)


def copy_in(script: Source) -> ast.ClassDef | None:
    """A class that has Trainer's loop, and is made from Trainer's own parts."""
    if "training_step" not in script.text or len({*INTERNALS.findall(script.text)}) < 2:
        return None
    for cls in nodes(script.tree, ast.ClassDef):
        names = {function.name for function in methods(cls)}
        if not cls.bases and {"train", "training_step"} <= names:
            return cls if cls.name == "Trainer" or "_inner_training_loop" in names else None
    return None


def copied_trainer(folder: Folder, script: Source) -> Defect | None:
    """For a script with imports that fail."""
    cls, version = copy_in(script), folder.installed.version("transformers")
    releases = _releases_that_fit(script) if cls else []
    if not (cls and releases) or is_among(version, f"<{releases[0]}"):
        return None
    series = [release.rpartition(".")[0] for release in releases]
    file, declared = _requirements(folder, script)
    asked = declared.get("transformers", "")
    pinned = [pin for pin in re.findall(r"^==([\d.]+)$", asked) if ".".join(pin.split(".")[:2]) in series]
    allowed = [*pinned, *(release for release in reversed(releases) if is_among(release, asked))]
    if not allowed:  # the file would undo the rest of the command
        file, declared = None, {}
    python, (make, enter, install) = environment_commands(
        (allowed or releases[-1:])[0], _imported(folder, script), file, declared
    )
    words = sentences(
        IS_A_COPY.format(file=script.name, releases="-".join(dict.fromkeys((series[0], series[-1]))), version=version),
        OWN_TIME.format(make=make, enter=enter, install=install, python=python),
    )
    return defect("trainer-copied", script, cls, advice=words)


def _releases_that_fit(script: Source) -> list[str]:
    """Those that have all that it imports from transformers."""
    imports = [node for node in script.tree.body if isinstance(node, ast.ImportFrom) and not node.level]
    paths = (f"{node.module}.{alias.name}" for node in imports for alias in node.names)
    spans = [*filter(None, (span_of_import(path) for path in paths if path.startswith("transformers.")))]
    return [release for release in history("transformers").releases if all(span.holds(release) for span in spans)]


def _requirements(folder: Folder, script: Source) -> tuple[str | None, dict[str, str]]:
    """The nearest requirements file, with what it asks for."""
    for parent in PurePosixPath(script.name).parents:
        if (name := str(parent / "requirements.txt")) in folder.project.files:
            return name, declared_in(decode(folder.project.files[name]))
    return None, {}


def _imported(folder: Folder, script: Source) -> set[str]:
    """What the scripts beside it are sure to import."""
    home = PurePosixPath(script.name).parent
    beside = (
        data
        for name, data in folder.project.files.items()
        if name.endswith(".py") and PurePosixPath(name).parent == home
    )
    return {name.decode() for data in beside for name in re.findall(rb"^(?:from|import) (\w+)", data, re.M)}
