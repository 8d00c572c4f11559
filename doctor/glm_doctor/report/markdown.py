"""Reports as Markdown, for pasting in public."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator

from glm_doctor_quant.common.text import Language, Text

from ..findings import Finding, Report
from ..signatures import SIGNATURES
from .areas import LABELS, area_lines
from .charts import drawn
from .fit_table import fit_markdown, fits
from .markup import SEVERITY, Public, code
from .pasting.code import line_shape, shape
from .pasting.redact import redact
from .pasting.sentences import public_sentence
from .pasting.vocabulary import LEFT_OUT, file_names, tokens_of
from .text import CAUSE, EVIDENCE, NEXT, totals_line

MEANING = Text(
    "`{mark}` stands for text that may be private. To see it, run the command without `--format markdown`.",
    "`{mark}` 代表可能涉及隐私的内容。去掉 `--format markdown` 再运行即可看到原文。",
)
CODE_EVIDENCE = re.compile(
    r"(?P<place>.+?:\d+: )(?P<code>.*?)(?P<releases> \(transformers [<>=!][\d.,<>=!|]+\))?", re.S
)


def markdown_lines(report: Report, language: Language, arguments: Iterable[str]) -> Iterator[str]:
    """`arguments` are the command's. The names of the files that they lead to may be shown."""
    names = file_names(arguments) | tokens_of(_names_in(report))
    lines = [*_report_lines(report, language, names)]
    if any(LEFT_OUT in line for line in lines):
        lines = [MEANING.format(mark=LEFT_OUT)(language), "", *lines]
    return map(Public, lines)


def _report_lines(report: Report, language: Language, names: Collection[str]) -> Iterator[str]:
    for line in area_lines(report):
        yield f"- **{LABELS[line.area](language)}**: {quoted(line.words(language), names)}"
    for fit in fits(report):
        yield from ("", *fit_markdown(fit, language))
    for picture in report.pictures:
        lines = drawn(picture, lambda label: public_sentence(redact(label), names))
        yield from ("", quoted(picture.title(language), names), "", *(f"    {line}" for line in lines))
    for found in report.findings:
        yield from ("", *_finding_lines(found, language, names))
    if report.facts:
        yield from ("", public_sentence(redact(totals_line(report, language)), names))


def _finding_lines(found: Finding, language: Language, names: Collection[str]) -> Iterator[str]:
    yield from (f"### {SEVERITY[found.severity](language)}: {found.id}", "", found.message, "")
    yield from (f"- **{EVIDENCE(language)}**: {_evidence(evidence, names)}" for evidence in found.evidence)
    yield f"- **{CAUSE(language)}**: {found.cause}"
    # What goes before the signature's own remedy, or in its place, holds some of the user's text.
    usual = SIGNATURES[found.id].remedy(language)
    advice = found.remedy.removesuffix(usual)
    before = f"{quoted(advice.strip(), names)} " if advice else ""
    yield f"- **{NEXT(language)}**: {before}{found.remedy[len(advice) :]}".rstrip()


def _evidence(evidence: str, names: Collection[str]) -> str:
    if not (parts := CODE_EVIDENCE.fullmatch(evidence)):
        return quoted(evidence, names)
    is_python = re.search(r"\.(?:py|ipynb)\b", parts["place"])
    line = line_shape(parts["code"]) if is_python else shape(parts["code"], is_python=False)
    return code(f"{public_sentence(redact(parts['place']), names)}{line}{parts['releases'] or ''}")


def quoted(text: str, names: Collection[str] = ()) -> str:
    return code(public_sentence(redact(text), names))


def _names_in(report: Report) -> Iterator[str]:
    """What the report is about: the machine, its packages, and the targets with their files."""
    yield from (line.words("en") for line in area_lines(report) if line.area != "model")
    yield from (item.name for item in report.unread if item.kind not in ("hub-code", "no-model"))  # names in a file
    if facts := report.facts:
        yield from (f"{name} {version}" for name, version in facts.environment.packages.items())
        for target in facts.targets:
            yield from (target.name, target.directory, *(defect.file for defect in target.defects))
