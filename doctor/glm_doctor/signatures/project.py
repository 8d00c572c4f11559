"""Failures of a project as a whole: the packages that it asks for."""

from __future__ import annotations

from collections.abc import Iterator

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from glm_doctor_fixes.libraries import canonical, is_among
from glm_doctor_quant.common.text import Text

from ..facts.environment import Environment
from ..facts.target import Required, Target
from ..knowledge.libraries import COMPANIONS, LIBRARIES
from . import needs
from .signature import Sighting, signature_list

SIGNATURES, define = signature_list(area="libraries")
PINNED = Text(
    "{place} asks for {name} {releases}, and {found} is installed", "{place} 要求 {name} {releases}，已安装的是 {found}"
)


def _is_far(required: Required) -> bool:
    """In another major release, or more than two minor ones from a release that the line names."""
    if not required.found or is_among(required.found, required.releases):
        return False
    try:
        major, minor = (*Version(required.found).release, 0)[:2]
        named = [(*Version(part.version.removesuffix(".*")).release, 0) for part in SpecifierSet(required.releases)]
    except InvalidVersion:
        return False
    return any(release[0] != major or abs(release[1] - minor) > 2 for release in named)


def _far_pins(environment: Environment, target: Target) -> Iterator[Sighting]:
    for required in target.required:
        if canonical(required.name) in (*LIBRARIES, *COMPANIONS) and _is_far(required):
            yield Sighting("info", PINNED.format(**vars(required)))


define(
    "project-pins-other-releases",
    Text("The project was written for other releases", "项目是为其他版本的库编写的"),
    Text(
        "Its requirements name releases that are far from the installed ones, so its code may use what these lack.",
        "它的依赖清单指定的版本与已安装的相差很大，因此它的代码可能用到当前版本没有的内容。",
    ),
    Text(
        "Deal with the errors that are listed for it. Install its pins only in an environment of its own.",
        "请处理针对该项目列出的错误。如需安装它指定的版本，请使用单独的环境。",
    ),
    Text(
        "`pip install -r requirements.txt` in an environment that other projects use.",
        "在其他项目也在使用的环境中运行 `pip install -r requirements.txt`。",
    ),
    in_target=_far_pins,
    target_needs=(needs.REQUIREMENTS,),
)
