"""How the guard speaks inside another program. This must import where none of our requirements is installed."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from glm_doctor_quant.common.text import Language, Text

from ..language import default_language
from ..report.markup import SEVERITY, plain

if TYPE_CHECKING:
    from ..findings import Finding, Report

logger = logging.getLogger("glm_doctor")
REPAIRED = Text("repaired in memory: {what} [{id}]", "已在内存中修复：{what} [{id}]")
FINDING = Text(
    "{level} [{found.id}] {found.message} ({evidence}). {found.remedy}",
    "{level} [{found.id}] {found.message}（{evidence}）。{found.remedy}",
)
FAULT = Text(
    "a check of ours failed ({where}: {error}); the run goes on without it",
    "我们的一项检查自身出错（{where}：{error}）；程序将跳过它继续运行",
)
STOPPED = Text(
    "every rank stops for {ids}; {rank} has logged the report", "所有进程均因 {ids} 停止；报告见 {rank} 的日志"
)


@dataclass
class Settings:
    """`glm-doctor run` sets these from its options, for every process that it starts."""

    language: Language | None = None
    ignored: frozenset[str] | None = None
    summary: Path | None = None  # the file that gathers the routine repairs, which are then not said one by one


settings = Settings()


class PreflightError(RuntimeError):
    """The run would fail or be wrong. `report` has the findings."""

    __module__ = "glm_doctor"

    def __init__(self, report: Report, message: str | None = None) -> None:
        super().__init__(message or "\n".join(map(one_line, report.errors)))
        self.report = report

    def __reduce__(self) -> tuple[type, tuple[Report, str]]:
        return type(self), (self.report, str(self))


def reported_elsewhere(report: Report, rank: str) -> PreflightError:
    ids = ", ".join(dict.fromkeys(finding.id for finding in report.errors))
    return PreflightError(report, STOPPED.format(ids=ids, rank=rank)(language()))


def language() -> Language:
    return settings.language or default_language()


def ignored(ids: Iterable[str] = ()) -> frozenset[str]:
    from ..ignore import ignored_ids

    ids = [ids] if isinstance(ids, str) else ids
    return ignored_ids(ids) if settings.ignored is None else settings.ignored.union(ids)


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") in ("0", "-1", "")


def say(text: Text | str, level: int = logging.WARNING) -> None:
    logger.log(level, "glm-doctor: %s", plain(text if isinstance(text, str) else text(language())))


def say_once_a_job(text: Text | str) -> None:
    """For what every rank would say alike."""
    say(text, logging.WARNING if is_first_rank() else logging.DEBUG)


def say_repaired(id: str, what: Text) -> None:
    say_once_a_job(REPAIRED.format(what=what, id=id))


def say_findings(findings: Iterable[Finding]) -> None:
    for finding in findings:
        if finding.severity != "info":
            say(one_line(finding), logging.ERROR if finding.severity == "error" else logging.WARNING)


def one_line(finding: Finding) -> str:
    evidence = Text("; ".join(finding.evidence), "；".join(finding.evidence))
    words = FINDING.format(level=SEVERITY[finding.severity], found=finding, evidence=evidence)
    return plain(words(language()))


@contextmanager
def faults_reported(where: str, skipped: dict[str, str] | None = None) -> Iterator[None]:
    """A fault of ours must not take a healthy run down."""
    try:
        yield
    except PreflightError:
        raise
    except Exception as error:
        words = FAULT.format(where=where, error=f"{type(error).__name__}: {error}")
        say(words)
        logger.debug("its traceback", exc_info=True)
        if skipped is not None:
            skipped[where] = words(language())
