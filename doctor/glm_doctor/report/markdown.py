"""Reports as Markdown, for pasting in public."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby

from glm_doctor_quant.common.text import Language, Text

from ..findings import Finding, Report
from ..signatures import SIGNATURES
from .answer import Step, answer_lines
from .areas import LABELS, AreaLine, environment_lines, is_caused_by_environment, target_lines
from .charts import drawn
from .fit_table import fit_markdown, fits
from .groups import SECTIONS, Entry, Group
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
NOT_AFFECTED = Text("These do not affect you with these libraries: {ids}.", "以下各项在当前的库版本下不会触发：{ids}。")
CODE_EVIDENCE = re.compile(
    r"(?P<place>.+?:\d+: )(?P<code>.*?)(?P<releases> \(transformers [<>=!][\d.,<>=!|]+\))?", re.S
)


def markdown_answer(report: Report, steps: Sequence[Step], language: Language, arguments: Iterable[str]) -> list[str]:
    """`arguments` are the command's. The names of the files that they lead to may be shown."""
    names = file_names(arguments) | tokens_of(_names_in(report))
    verdict, *rest = answer_lines(
        report, steps, language, lambda step: _remedy(step.words, step.findings[0], language, names)
    )
    return [Public(f"**{verdict}**"), *(Public(f"\n{line}") for line in rest)]


def markdown_lines(report: Report, listed: Sequence[Group], language: Language, arguments: Iterable[str]) -> list[str]:
    """All that follows the answer. A reader of a bug report cannot ask for `-v`, so the evidence is all there."""
    names = file_names(arguments) | tokens_of(_names_in(report))
    lines = [*_report_lines(report, listed, language, names)]
    if report.facts:
        lines += ["", public_sentence(redact(totals_line(report, language)), names)]
    said = (_remedy(found.remedy, found, language, names) for found in report.findings)  # some, in the answer
    if any(LEFT_OUT in line for line in (*lines, *said)):
        lines = ["", MEANING.format(mark=LEFT_OUT)(language), *lines]
    return [*map(Public, lines)]


def _report_lines(report: Report, listed: Sequence[Group], language: Language, names: Collection[str]) -> Iterator[str]:
    def bullets(lines: Sequence[AreaLine]) -> Iterator[str]:
        if lines:
            yield ""
        yield from (f"- **{LABELS[line.area](language)}**: {quoted(line.words(language), names)}" for line in lines)

    first, last = ([], environment_lines(report))
    if is_caused_by_environment(report):
        first, last = last, first
    yield from bullets(first)
    for severity, section in groupby(listed, lambda group: group.severity):
        if report.facts:
            yield from ("", f"## {SECTIONS[severity](language)}")
        for group in section:
            yield from ("", f"### {quoted(group.name, names)}", "") if group.name else ("",)
            for entry in group.entries:
                yield from _entry_lines(entry, language, names)
    shown = [entry.found for group in listed for entry in group.entries]
    if unseen := [found.id for found in report.findings if found.severity == "info" and found not in shown]:
        yield from ("", NOT_AFFECTED.format(ids=", ".join(unseen))(language))
    for fit in fits(report):
        yield from ("", *fit_markdown(fit, language))
    for picture in report.pictures:
        lines = drawn(picture, lambda label: public_sentence(redact(label), names))
        yield from ("", quoted(picture.title(language), names), "", *(f"    {line}" for line in lines))
    yield from bullets([*target_lines(report), *last])


def _entry_lines(entry: Entry, language: Language, names: Collection[str]) -> Iterator[str]:
    found = entry.found
    heading = f"- **{SEVERITY[found.severity](language)} {found.id}**: {found.message}"
    if entry.where is not None:
        yield f"{heading} ({', '.join(_evidence(evidence, names) for evidence in found.evidence)})"
        return
    yield heading
    yield from (f"  - **{EVIDENCE(language)}**: {_evidence(evidence, names)}" for evidence in found.evidence)
    yield f"  - **{CAUSE(language)}**: {found.cause}"
    if entry.remedy:
        yield f"  - **{NEXT(language)}**: {_remedy(entry.remedy, found, language, names)}"


def _remedy(remedy: str, found: Finding, language: Language, names: Collection[str]) -> str:
    """What goes before the signature's own remedy, or in its place, holds some of the user's text."""
    advice = remedy.removesuffix(SIGNATURES[found.id].remedy(language))
    before = f"{quoted(advice.strip(), names)} " if advice else ""
    return f"{before}{remedy[len(advice) :]}".rstrip()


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
    yield from (
        line.words("en") for line in (*environment_lines(report), *target_lines(report)) if line.area != "model"
    )
    yield from (item.name for item in report.unread if item.kind not in ("hub-code", "no-model"))  # names in a file
    if facts := report.facts:
        yield from (f"{name} {version}" for name, version in facts.environment.packages.items())
        for target in facts.targets:
            yield from (target.name, target.directory, *(defect.file for defect in target.defects))
