"""Reports as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

import click

from glm_doctor_quant.common.text import Language, Text

from ..findings import Finding, Report
from .areas import LABELS, AreaLine, environment_lines, is_caused_by_environment, target_lines
from .charts import drawn
from .fit_table import fit_lines, fits
from .groups import SECTIONS, Group, is_only_counted
from .markup import SEVERITY, padded, plain, wrapped
from .unread import not_examined

COLOURS = {"error": "red", "warning": "yellow", "info": "cyan", "ok": "green", "unknown": "yellow", "absent": None}
MARKS = {"error": "[x] ", "warning": "[!] ", "ok": "[ok]", "unknown": "[?] ", "absent": "[-] "}
CONFIDENCE = {
    "suspected": Text("suspected", "疑似"),
    "predicted": Text("predicted", "预测"),
    "confirmed": Text("confirmed", "已确认"),
}
EVIDENCE, CAUSE, NEXT = Text("Evidence", "依据"), Text("Cause", "原因"), Text("Next", "下一步")
EVIDENCE_SHOWN = 3
MORE_EVIDENCE = Text("and {count} more, which `-v` shows", "另有 {count} 条，用 `-v` 查看")
IN_SHORT = Text(
    "Environment: Python {python}; libraries: {libraries}; {gpu}.", "环境：Python {python}；库：{libraries}；{gpu}。"
)
NOT_AFFECTED = Text(
    "Findings that do not affect you with these libraries: {count}. `-v` shows them and their repairs.",
    "另有 {count} 项在当前的库版本下不会触发；用 `-v` 可查看它们及其修复方法。",
)
TOTALS = Text(
    "Errors: {error}. Warnings: {warning}. Checks passed: {passed}, skipped: {skipped}.",
    "错误 {error} 项，警告 {warning} 项；通过 {passed} 项检查，跳过 {skipped} 项。",
)
IGNORED = Text("Ignored: {ids}.", "已忽略：{ids}。")
SKIPPED = Text("skipped", "已跳过")


def report_lines(report: Report, listed: Sequence[Group], language: Language, verbose: bool) -> Iterator[str]:
    """All that follows the answer. Each part begins with an empty line."""
    environment = environment_lines(report)
    is_the_cause = is_caused_by_environment(report)
    if environment and is_the_cause:
        yield from ("", *_areas(report, environment, language))
    for severity, section in groupby(listed, lambda group: group.severity):
        if report.facts:
            yield from ("", click.style(SECTIONS[severity](language), bold=True, underline=True))
        for group in section:
            yield from _group_lines(group, language, verbose)
    for fit in fits(report):
        yield from ("", *fit_lines(fit, language))
    for picture in report.pictures:
        yield from ("", wrapped(plain(picture.title(language)), 0), *(f"  {line}" for line in drawn(picture)))
    if verbose and report.skipped:
        yield ""
        for why in dict.fromkeys(report.skipped.values()):
            ids = ", ".join(id for id, reason in report.skipped.items() if reason == why)
            yield wrapped(f"{SKIPPED(language)} {ids}: {why}", 2)
    if not report.facts:
        return
    yield from ("", *_areas(report, target_lines(report), language))
    if verbose and not is_the_cause:
        yield from _areas(report, environment, language)
    elif not is_the_cause:
        yield wrapped(plain(_in_short(environment, language)), 2)
    if count := sum(is_only_counted(found, verbose) for found in report.findings):
        yield wrapped(NOT_AFFECTED.format(count=count)(language), 0)
    yield totals_line(report, language)


def _areas(report: Report, lines: Iterable[AreaLine], language: Language) -> Iterator[str]:
    for line in lines:
        in_area = [found for found in report.findings if found.area == line.area]
        here = {found.severity for found in in_area if line.target in (None, found.target)}
        status = next((severity for severity in ("error", "warning") if severity in here), line.status)
        mark = click.style(MARKS[status], fg=COLOURS[status])
        yield f"{mark} {padded(LABELS[line.area](language), 10)}{wrapped(plain(line.words(language)), 15)}"


def _in_short(environment: Iterable[AreaLine], language: Language) -> str:
    words = {line.area: line.words for line in environment}
    return IN_SHORT.format(**words)(language)


def _group_lines(group: Group, language: Language, verbose: bool) -> Iterator[str]:
    yield click.style(plain(group.name), bold=True) if group.name else ""
    margin = "  " if group.name else ""
    for found, remedy, where in group.entries:
        severity = click.style(SEVERITY[found.severity](language), fg=COLOURS[found.severity], bold=True)
        confidence = "" if found.confidence == "predicted" else f" ({CONFIDENCE[found.confidence](language)})"
        heading = f"{severity} {found.id}{confidence}: {found.message}" + (f" ({plain(where)})" if where else "")
        yield margin + wrapped(heading, len(margin) + 2)
        if where is None:
            rows = [*((EVIDENCE, line) for line in _evidence(found, language, verbose)), (CAUSE, found.cause)]
            for label, text in [*rows, (NEXT, remedy)] if remedy else rows:
                yield f"{margin}  {padded(label(language), 10)}{wrapped(plain(text), len(margin) + 12)}"


def _evidence(found: Finding, language: Language, verbose: bool) -> Sequence[str]:
    """An error in code keeps all of it, because the user must go to each place."""
    rest = len(found.evidence) - EVIDENCE_SHOWN
    if verbose or (found.severity, found.area) == ("error", "code") or rest < 2:
        return found.evidence
    return [*found.evidence[:EVIDENCE_SHOWN], MORE_EVIDENCE.format(count=rest)(language)]


def totals_line(report: Report, language: Language) -> str:
    """The last line, for text and for Markdown."""
    counts = Counter(found.severity for found in report.findings)
    totals = TOTALS.format(
        error=counts["error"], warning=counts["warning"], passed=len(report.passed), skipped=len(report.skipped)
    )(language)
    sentences = [totals]
    if report.unread:
        has_several_targets = report.facts is not None and len(report.facts.targets) > 1
        sentences.append(not_examined(report.unread, language, has_several_targets))
    if report.ignored:
        sentences.append(IGNORED.format(ids=", ".join(report.ignored))(language))
    return " ".join(sentences)
