"""The packages that a target imports or asks for, and that are not installed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from glm_doctor_fixes.libraries import canonical
from glm_doctor_quant.common.text import Text

from ...facts.environment import Environment
from ...facts.target import Required, Target
from ...shell import shell_word
from ..signature import Sighting, some
from .evidence import not_installed

ON_PYPI = {"sklearn": "scikit-learn", "yaml": "pyyaml", "cv2": "opencv-python"}
LONGEST_LIST = 20  # more absent packages than this in one file are the output of `pip freeze`, and few are needed
LISTED = Text("{place} and below list {names}", "{place} 及其后列出了 {names}")
TURNED_ON = Text("{place} turns on {name}", "{place} 启用了 {name}")
OR_REMOVE = Text("To train without DeepSpeed, remove that setting.", "如果不使用 DeepSpeed，请删除该设置。")
INSTALL = Text(
    "Install those that your scripts use: `python -m pip install {names}`. "
    "If you work in another environment, activate it or pass `--python PATH`.",
    "请安装你的脚本用到的那些：`python -m pip install {names}`。如果你使用的是另一个环境，请先激活它，或传入 `--python PATH`。",
)


def absent_packages(
    environment: Environment, target: Target, imports: Sequence[str], distributions: Mapping[str, str]
) -> Iterator[Sighting]:
    """`distributions` has the imports that are errors.

    The command leaves the project's pins out, as they would move the packages that are there.
    """
    # A repaired model needs no cpm_kernels.
    absent = [wanted for wanted in target.required if not wanted.found and canonical(wanted.name) != "cpm_kernels"]
    settings = [wanted for wanted in absent if wanted.is_setting]
    lists: dict[str, list[Required]] = {}
    for wanted in absent:
        if not wanted.is_setting:
            lists.setdefault(wanted.place.rpartition(":")[0], []).append(wanted)
    imported = {*map(canonical, target.script_imports)}
    listed = (
        wanted
        for own in lists.values()
        for wanted in own
        if len(own) <= LONGEST_LIST or canonical(wanted.name) in imported
    )
    names = [(ON_PYPI | dict(distributions)).get(name, name) for name in imports]
    names += [wanted.name for wanted in (*settings, *listed)]
    words = " ".join(map(shell_word, {canonical(name): name for name in names}.values()))
    remedy = INSTALL.format(names=words) if words else None
    for name in imports:
        yield Sighting("error" if name in distributions else "warning", not_installed(environment, name), remedy=remedy)
    for wanted in settings:
        evidence = TURNED_ON.format(place=wanted.place, name=wanted.name)
        yield Sighting("error" if wanted.is_used else "warning", evidence, OR_REMOVE, remedy=remedy)
    for own in lists.values():
        evidence = LISTED.format(place=own[0].place, names=some([wanted.name for wanted in own], LONGEST_LIST))
        yield Sighting("warning", evidence, remedy=remedy)
