"""A signature is one kind of failure: its words, its marks in a log, and its pure tests on facts."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Union, cast

from glm_doctor_quant.common.text import Text, verbatim

from ..facts.environment import Environment
from ..facts.live import LiveModel
from ..facts.target import Target
from ..facts.unknown import UnknownError as UnknownError
from ..findings import Severity
from .needs import MODEL, TRANSFORMERS, Need

Area = Literal["libraries", "gpu", "memory", "kernels", "model", "weights", "code", "run"]
Rating = Union[Severity, Callable[[Environment, Target], Severity]]

GAP = re.compile(r"\{([a-z_]+)\}")
# No signature's words promise `fix`: `diagnose` adds that command where the facts show a repair.
AS_WRITTEN_FOR = Text(
    "By hand, get the model's latest code from its publisher, or install the transformers release that it was written for: `transformers_version` in its config.json.",
    "手动处理：从发布者处获取最新的模型代码，或安装该代码对应的 transformers 版本（见其 config.json 中的 `transformers_version`）。",
)
ASK_ABOUT_CODE = Text(
    "`glm-doctor check FOLDER` tells whether a repair exists for your files. {remedy}",
    "运行 `glm-doctor check 目录` 可以知道你的文件是否有自动修复。{remedy}",
)
ASK_ABOUT_PACKAGES = Text(
    "{remedy} `glm-doctor check` with the same Python tells whether it has a plan for your packages.",
    "{remedy}用同一个 Python 运行 `glm-doctor check`，可以知道是否有适合你的软件包调整方案。",
)


@dataclass(frozen=True)
class Sighting:
    """One thing that a test of facts saw."""

    severity: Severity
    evidence: Text
    advice: Text | None = None  # for this case; it goes before the signature's remedy
    repair: str | None = None  # the name of the repair that `fix` has for it
    remedy: Text | None = None  # where the signature's would not help


@dataclass(frozen=True)
class Clue:
    """Text that marks a failure in a log. Only its letters and digits are compared, and `{name}` is a gap."""

    text: str
    also: tuple[str, ...] = ()  # one of these must be nearby
    alone: bool = False  # True waives `also` for a log that has no frames to show it
    unless: tuple[str, ...] = ()
    fatal: bool = True  # False for a warning that often stands above an unrelated crash
    wrapper: bool = False  # True for an exception that only passes another on, which then ranks above it
    when: Callable[[Mapping[str, str]], bool] | None = None  # a test of the log's text in the gaps
    detail: Text | Callable[[Mapping[str, str]], Text | None] | None = None  # advice that uses that text


def clues(*texts: str, **options: Any) -> tuple[Clue, ...]:
    """Several wordings of one message."""
    return tuple(Clue(text, **options) for text in texts)


@dataclass(frozen=True)
class Signature:
    id: str
    message: Text
    cause: Text
    remedy: Text = AS_WRITTEN_FOR
    wrong_remedy: Text | None = None
    area: Area = "code"
    log: tuple[Clue, ...] = ()
    leads_to: tuple[str, ...] = ()  # the ids that this can show as, which it then ranks above
    comes_first: bool = False  # advice that can make the other findings needless
    has_package_plan: bool = False  # whether `fix --packages` may have one
    # How bad a defect of this id is, where a repair's finder reports one that affects the installed transformers.
    in_code: Rating | None = None
    in_environment: Callable[[Environment], Iterable[Sighting]] | None = None
    in_target: Callable[[Environment, Target], Iterable[Sighting]] | None = None
    in_live_model: Callable[[LiveModel], Iterable[Sighting]] | None = None
    # What each test must have had to count as passed. The first need that is not met is the reason for skipping it.
    environment_needs: tuple[Need, ...] = (TRANSFORMERS,)
    target_needs: tuple[Need, ...] = (MODEL,)
    code_needs: tuple[Need, ...] = ()  # where `in_code` is set, the default is the model's own code
    # The transformers releases that a defect affects, as specifiers joined by "|"; "" for all.
    # Where that depends on the code's shape, one range for each `form` that the finders report.
    affects: str | Mapping[str, str] = ""
    repairs: tuple[str, ...] = ()  # the names of the repairs that `fix` has for it

    @property
    def ranges(self) -> list[str]:
        return [self.affects] if isinstance(self.affects, str) else [*self.affects.values()]

    def affected_releases(self, form: str) -> str:
        return self.affects if isinstance(self.affects, str) else self.affects[form]

    @property
    def has_own_remedy(self) -> bool:
        return self.remedy is not AS_WRITTEN_FOR

    def remedy_without_facts(self) -> Text:
        """For a page or a log, where only `check` could tell whether there is a repair."""
        if "glm-doctor check" in self.remedy.en:
            return self.remedy
        if self.in_code or not self.has_own_remedy:
            return ASK_ABOUT_CODE.format(remedy=self.remedy)
        if self.has_package_plan and self.in_environment:  # which `check` can tell without a target
            return ASK_ABOUT_PACKAGES.format(remedy=self.remedy)
        return self.remedy


def signature_list(**usual: Any) -> tuple[list[Signature], type[Signature]]:
    """A file's own list, and a function that makes a `Signature` and appends it. `usual` are its defaults."""
    signatures: list[Signature] = []

    def define(*args: Any, **fields: Any) -> Signature:
        signatures.append(Signature(*args, **(usual | fields)))
        return signatures[-1]

    return signatures, cast("type[Signature]", define)  # so that mypy checks the fields


def some(names: Sequence[str], shown: int = 2) -> Text:
    """The first few of a long list."""
    first = ", ".join(names[:shown])
    if len(names) <= shown:
        return verbatim(first)
    return Text(f"{first} and {len(names) - shown} more", f"{first} 等 {len(names)} 项")


def file_faults(faults: Mapping[str, Text]) -> Iterator[Sighting]:
    for name, fault in faults.items():
        yield Sighting("error", verbatim("{name}: {fault}").format(name=name, fault=fault))


def gibibytes(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 // 10 else f"{count / 2**20:.1f} MiB"


def listed(severity: Severity, names: Sequence[str], en: str, zh: str) -> list[Sighting]:
    """One sighting that says what is wrong with `names`, or none if there are none."""
    return [Sighting(severity, Text(en + ": {names}", zh + "：{names}").format(names=some(names)))] if names else []


def error_if(is_proof: bool) -> Severity:
    """An error stops the job, so it takes proof that the job cannot succeed."""
    return "error" if is_proof else "warning"


def all_of(*tests: Callable[[LiveModel], Iterable[Sighting]]) -> Callable[[LiveModel], list[Sighting]]:
    """One test from several that need different facts. It passes only if each had its facts."""

    def test(model: LiveModel) -> list[Sighting]:
        sightings: list[Sighting] = []
        unknowns = []
        for part in tests:
            try:
                sightings += part(model)
            except UnknownError as unknown:
                unknowns.append(unknown)
        if unknowns and not sightings:
            raise unknowns[0]
        return sightings

    return test
