"""The packages that a target imports or asks for, and that are not installed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from glm_doctor_fixes.libraries import canonical
from glm_doctor_quant.common.text import Text

from ...facts.environment import Environment
from ...facts.target import Target
from ...shell import shell_word
from ..signature import Sighting
from .evidence import not_installed

ON_PYPI = {"sklearn": "scikit-learn", "yaml": "pyyaml", "PIL": "pillow", "cv2": "opencv-python"}
LISTED = Text("{file} lists {names}", "{file} 中列出了 {names}")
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
    names = [
        *((ON_PYPI | dict(distributions)).get(name, name) for name in imports),
        *(wanted.name for wanted in absent),
    ]
    remedy = INSTALL.format(names=" ".join(map(shell_word, {canonical(name): name for name in names}.values())))
    for name in imports:
        yield Sighting("error" if name in distributions else "warning", not_installed(environment, name), remedy=remedy)
    lists: dict[str, list[str]] = {}
    for wanted in absent:
        if wanted.is_setting:
            evidence = TURNED_ON.format(place=wanted.place, name=wanted.name)
            yield Sighting("error" if wanted.is_used else "warning", evidence, OR_REMOVE, remedy=remedy)
        else:
            lists.setdefault(wanted.place.rpartition(":")[0], []).append(wanted.name)
    for file, own in lists.items():
        yield Sighting("warning", LISTED.format(file=file, names=", ".join(own)), remedy=remedy)
