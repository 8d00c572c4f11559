"""From one rank's examination to the job's report, said once."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any

from glm_doctor_quant.common.text import Text

from ..diagnose import finding
from ..findings import SEVERITIES, Finding, Report, as_warning, with_findings
from ..ignore import without
from ..signatures.live.distributed import RANKS_DISAGREE, disagreements
from .examine import examine
from .imports import imports_would_fail
from .messages import (
    PreflightError,
    faults_reported,
    ignored,
    is_first_rank,
    language,
    reported_elsewhere,
    say_findings,
)
from .ranks import Meeting, job_store, on_ranks, received
from .subject import Subject

NOT_COMPARED = Text("not every rank reached the pre-flight", "并非所有进程都到达了预检")


def verdict(subject: Subject, repair: bool, raise_on_error: bool, ignore: Iterable[str] = ()) -> Report:
    ignored_ids = ignored(ignore)
    report, identity = examine(subject, ignored_ids, repair)
    if subject.model is None and report.errors and not imports_would_fail():
        report = replace(report, findings=[*map(as_warning, report.findings)])
    meeting = answers = None
    with faults_reported("ranks", report.skipped):
        if store := job_store():
            meeting = Meeting(store, "environment" if subject.model is None else "model")
            answer = {"findings": [*map(asdict, report.findings)], "skipped": report.skipped}
            answers = meeting.gather(answer | identity)
            if not answers:
                report.skipped[RANKS_DISAGREE.id] = NOT_COMPARED(language())
    if not (meeting and answers):
        if report.errors and raise_on_error:
            raise PreflightError(report)
        say_findings(report.findings if is_first_rank() else report.errors)
        return report
    report = without(_merged(report, answers), ignored_ids)
    reporter = meeting.leave(lambda: say_findings(report.findings))
    if report.errors and raise_on_error:
        raise reported_elsewhere(report, "rank 0") if reporter else PreflightError(report)
    return report


def _merged(own: Report, answers: Sequence[dict[str, Any]]) -> Report:
    """A finding stands once, and names its ranks unless all have it."""
    having: dict[tuple[str, str], dict[int, Finding]] = {}
    for rank, answer in enumerate(answers):
        for found in map(received, answer["findings"]):
            having.setdefault((found.id, found.severity), {})[rank] = found
    # Other releases usually compute the same. Other files are another model, whose gradients must not be averaged in.
    sightings = disagreements([answer["files"] for answer in answers], "error")
    sightings += disagreements([answer["versions"] for answer in answers], "warning")
    findings = [finding(RANKS_DISAGREE, sightings, language(), "confirmed")] if sightings else []
    for by_rank in having.values():
        first = next(iter(by_rank.values()))
        findings.append(first if len(by_rank) == len(answers) else on_ranks(first, list(by_rank)))
    findings.sort(key=lambda found: SEVERITIES.index(found.severity))
    # A check has passed only if it did on every rank.
    skipped = {
        id: f"rank {rank}: {why}" for rank, answer in enumerate(answers) for id, why in answer["skipped"].items()
    }
    passed = [id for id in own.passed if id not in skipped]
    if all(answer["versions"] for answer in answers) and "files" not in skipped:
        passed.append(RANKS_DISAGREE.id)
    return with_findings(replace(own, passed=passed, skipped=skipped | own.skipped), findings)
