"""One rank's examination: probe, repair, and diagnose."""

from __future__ import annotations

from dataclasses import dataclass

from ..diagnose import diagnose
from ..facts import Facts
from ..findings import Report
from ..ignore import without
from ..packages.advice import with_package_plan
from ..probes.environment.interpreter import this_interpreter
from ..probes.environment.probe import probe_environment
from ..probes.live.identity import library_versions
from .messages import faults_reported, language
from .subject import Subject


@dataclass(frozen=True)
class Examination:
    report: Report
    # What the ranks should have in common.
    versions: dict[str, str]
    files: dict[str, str]


def examine(subject: Subject, ignored: frozenset[str], repair: bool) -> Examination:
    report = Report([])
    versions: dict[str, str] = {}
    files: dict[str, str] = {}
    with faults_reported("preflight", report.skipped):
        environment = probe_environment(this_interpreter())
        if subject.model is None:
            report = diagnose(Facts(environment), language())
        else:
            from .examine_model import examine_model  # it imports torch

            report, files = examine_model(subject, environment, repair)
        versions = library_versions(environment)
    report = without(report, ignored)
    with faults_reported("packages", report.skipped):
        report = with_package_plan(report, language())
    return Examination(report, versions, files)
