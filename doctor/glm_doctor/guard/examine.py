"""One rank's examination: probe, repair, and diagnose."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from ..diagnose import diagnose
from ..facts import Facts
from ..findings import Finding, Report
from ..probes.environment.interpreter import this_interpreter
from ..probes.environment.probe import probe_environment
from ..probes.live.identity import library_versions
from .messages import faults_reported, language


@dataclass(frozen=True)
class Subject:
    model: Any = None
    args: Any = None
    tokenizer: Any = None
    batch: Any = None
    trainer: Any = None
    is_unasked: bool = False  # by `glm-doctor run`, which must not call the script's dataset
    resumes: bool = False


@dataclass(frozen=True)
class Examination:
    report: Report
    # What the ranks should have in common.
    versions: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)


def examine(subject: Subject, repair: bool) -> Examination:
    skipped: dict[str, str] = {}
    with faults_reported("preflight", skipped):
        environment = probe_environment(this_interpreter())
        if subject.model is None:
            return Examination(diagnose(Facts(environment), language()), library_versions(environment))
        from .examine_model import examine_model  # it imports torch

        report, files = examine_model(subject, environment, repair)
        return Examination(report, library_versions(environment), files)
    return Examination(Report([], skipped=skipped))


def as_warning(found: Finding) -> Finding:
    return replace(found, severity="warning") if found.severity == "error" else found


def with_findings(report: Report, findings: list[Finding]) -> Report:
    """A check that found something has neither passed nor been skipped."""
    ids = {found.id for found in findings}
    passed = [id for id in report.passed if id not in ids]
    skipped = {id: why for id, why in report.skipped.items() if id not in ids}
    return replace(report, findings=findings, passed=passed, skipped=skipped)
