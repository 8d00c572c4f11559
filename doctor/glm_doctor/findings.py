"""What glm-doctor tells its users."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal

from glm_doctor_fixes.repair import Severity as Severity

from .facts import Facts
from .facts.unread import Unread

Confidence = Literal["suspected", "predicted", "confirmed"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")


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
    repaired: bool = False  # mended in memory by the pre-flight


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

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]


def as_warning(found: Finding) -> Finding:
    return replace(found, severity="warning") if found.severity == "error" else found


def with_findings(report: Report, findings: list[Finding]) -> Report:
    """A check that found something has neither passed nor been skipped."""
    ids = {found.id for found in findings}
    passed = [id for id in report.passed if id not in ids]
    skipped = {id: why for id, why in report.skipped.items() if id not in ids}
    return replace(report, findings=findings, passed=passed, skipped=skipped)
