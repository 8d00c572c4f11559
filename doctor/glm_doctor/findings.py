"""What glm-doctor tells its users.

A signature describes a kind of failure. A finder reports a `Defect`, which is a place in a file, and a test of facts
reports a `Sighting`. All that was seen of one failure in one target becomes one `Finding`.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, Union, get_args

from glm_doctor_fixes import Severity as Severity
from glm_doctor_quant.common.text import Text

from .facts import Facts
from .facts.unread import Unread

Confidence = Literal["suspected", "predicted", "confirmed"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)  # the worst first


@dataclass(frozen=True)
class Finding:
    id: str
    severity: Severity
    confidence: Confidence
    message: str
    evidence: tuple[str, ...]
    cause: str
    remedy: str
    area: str
    target: str | None = None
    repair: str | None = None  # the repair that `fix` has for it
    repaired: bool = False  # repaired in memory by the pre-flight
    step: str = ""  # the sentence of `remedy` that gives the command which repairs it


@dataclass(frozen=True)
class Bars:
    """A picture with a bar for each labelled value."""

    id: str  # its name in JSON
    title: Text
    values: dict[str, float]
    limit: float | None = None  # the value that fills a bar, if not the largest. A value beyond it is marked.
    is_logarithmic: bool = False  # for values that differ by powers of ten
    marked: tuple[str, ...] = ()  # the labels to point at


@dataclass(frozen=True)
class Curve:
    """A picture of a value over the steps of a training run."""

    id: str
    title: Text
    values: dict[int, float]


Picture = Union[Bars, Curve]


@dataclass(frozen=True)
class Report:
    findings: list[Finding]
    passed: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # id: why it could not be checked
    facts: Facts | None = field(default=None, repr=False)
    ignored: list[str] = field(default_factory=list)  # the ids of findings that the user silenced
    unexplained: str | None = None  # a log's exception that no signature knows
    bystanders: list[Finding] = field(default_factory=list)  # known warnings above that exception
    unread: list[Unread] = field(default_factory=list)  # what was not examined
    pictures: list[Picture] = field(default_factory=list)

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]


def worst(severities: Iterable[Severity]) -> Severity:
    return min(severities, key=SEVERITIES.index)


def confirmed(predicted: Finding, severity: Severity, evidence: Iterable[str]) -> Finding:
    """A prediction that came true. What happened gives the severity, and the prediction the place and the remedy."""
    lines = dict.fromkeys((*evidence, *predicted.evidence))
    return replace(predicted, severity=severity, confidence="confirmed", evidence=tuple(lines))


def as_warning(found: Finding) -> Finding:
    return replace(found, severity="warning") if found.severity == "error" else found


def with_findings(report: Report, findings: list[Finding]) -> Report:
    """A check that found something has neither passed nor been skipped."""
    ids = {found.id for found in findings}
    passed = [id for id in report.passed if id not in ids]
    skipped = {id: why for id, why in report.skipped.items() if id not in ids}
    return replace(report, findings=findings, passed=passed, skipped=skipped)
