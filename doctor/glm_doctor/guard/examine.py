"""One rank's examination: probe, repair, and diagnose."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..diagnose import diagnose
from ..facts import Facts
from ..findings import Report
from ..probes.environment.interpreter import this_interpreter
from ..probes.environment.probe import probe_environment
from ..probes.live.identity import library_versions
from .messages import faults_reported, language
from .subject import Subject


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
