"""One rank's examination: probe, repair, and diagnose."""

from __future__ import annotations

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


def examine(subject: Subject, ignored: frozenset[str], repair: bool) -> tuple[Report, dict[str, dict[str, str]]]:
    """The report, and what the ranks should have in common."""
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
    return report, {"versions": versions, "files": files}
