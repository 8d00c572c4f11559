"""Reports as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import click

from glm_doctor_quant.common.text import Language, Text

from ..findings import Finding, Report
from .areas import LABELS, area_lines
from .charts import drawn
from .fit_table import fit_lines, fits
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
REPAIRED_BY = Text("{remedy} It repairs:", "{remedy}它会修复：")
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


def report_lines(report: Report, language: Language, verbose: bool = False) -> Iterator[str]:
    """Errors in full. Unless `verbose`, what the same `fix` would also repair takes a line each, to fit one screen."""
    yield from _areas(report, language)
    for fit in fits(report):
        yield from ("", *fit_lines(fit, language))
    for picture in report.pictures:
        yield from ("", wrapped(plain(picture.title(language)), 0), *(f"  {line}" for line in drawn(picture)))
    brief = [] if verbose else [found for found in report.findings if found.repair and found.severity != "error"]
    for found in report.findings:
        if found not in brief:
            yield from ("", *_finding_lines(found, language))
    warnings = [found for found in brief if found.severity == "warning"]
    for remedy in dict.fromkeys(found.remedy for found in warnings):
        yield ""
        yield wrapped(plain(REPAIRED_BY.format(remedy=remedy)(language)), 0)
        for found in warnings:
            if found.remedy == remedy:
                place = ":".join(found.evidence[0].split(":")[:2])
                yield wrapped(f"{_heading(found, language)} ({plain(place)})", 2)
    if verbose and report.skipped:
        yield ""
        for why in dict.fromkeys(report.skipped.values()):
            ids = ", ".join(id for id, reason in report.skipped.items() if reason == why)
            yield wrapped(f"{SKIPPED(language)} {ids}: {why}", 2)
    if report.facts:
        yield ""
        if len(brief) > len(warnings):
            yield wrapped(NOT_AFFECTED.format(count=len(brief) - len(warnings))(language), 0)
        yield totals_line(report, language)


def _areas(report: Report, language: Language) -> Iterator[str]:
    for line in area_lines(report):
        in_area = [found for found in report.findings if found.area == line.area]
        here = {found.severity for found in in_area if line.target in (None, found.target)}
        status = next((severity for severity in ("error", "warning") if severity in here), line.status)
        mark = click.style(MARKS[status], fg=COLOURS[status])
        yield f"{mark} {padded(LABELS[line.area](language), 10)}{wrapped(plain(line.words(language)), 15)}"


def _heading(found: Finding, language: Language) -> str:
    severity = click.style(SEVERITY[found.severity](language), fg=COLOURS[found.severity], bold=True)
    confidence = "" if found.confidence == "predicted" else f" ({CONFIDENCE[found.confidence](language)})"
    return f"{severity} {click.style(found.id, bold=True)}{confidence}: {found.message}"


def _finding_lines(found: Finding, language: Language) -> Iterator[str]:
    yield wrapped(_heading(found, language), 2)
    rows = [*((EVIDENCE, evidence) for evidence in found.evidence), (CAUSE, found.cause), (NEXT, found.remedy)]
    yield from (f"  {padded(label(language), 10)}{wrapped(plain(text), 12)}" for label, text in rows)


def totals_line(report: Report, language: Language) -> str:
    """The verdict, for text and for Markdown."""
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
