"""Reports as Markdown, for pasting in public."""

from __future__ import annotations

from collections.abc import Iterator

from glm_doctor_quant.text import Language, Text

from .areas import LABELS, area_lines
from .findings import Report
from .fit_table import fit_markdown, fits
from .markup import code, plain
from .render import CAUSE, EVIDENCE, NEXT, SEVERITY, totals_line
from .signatures import SIGNATURES

UNKNOWN = Text("No failure that glm-doctor knows was found in this log.", "这份日志中没有 glm-doctor 已知的故障。")
UNEXPLAINED = Text("Not explained: {exception}", "未能解释的异常：{exception}")
BYSTANDER = Text(
    "Also in the log, but not known to cause that: {id}: {message}", "日志中还有，但不确定与之有关：{id}：{message}"
)


def markdown_lines(report: Report, language: Language) -> Iterator[str]:
    if report.facts:
        yield from (
            f"- **{LABELS[line.area](language)}**: {code(line.words(language))}" for line in area_lines(report.facts)
        )
    for fit in fits(report):
        yield from ("", *fit_markdown(fit, language))
    for found in report.findings:
        yield from ("", f"### {SEVERITY[found.severity](language)}: {found.id}", "", found.message, "")
        yield from (f"- **{EVIDENCE(language)}**: {code(evidence)}" for evidence in found.evidence)
        yield f"- **{CAUSE(language)}**: {found.cause}"
        is_ours = found.remedy == SIGNATURES[found.id].remedy(language)  # any other holds some of the user's text
        yield f"- **{NEXT(language)}**: {found.remedy if is_ours else code(found.remedy)}"
    if report.facts:
        yield from ("", totals_line(report, language))


def unexplained_lines(report: Report, language: Language, markdown: bool = False) -> Iterator[str]:
    """What is left to say about a log after its findings."""
    if not report.findings:
        yield UNKNOWN(language)
    if report.unexplained:
        yield UNEXPLAINED.format(exception=(code if markdown else plain)(report.unexplained))(language)
    for found in report.bystanders:
        yield BYSTANDER.format(id=found.id, message=found.message)(language)
