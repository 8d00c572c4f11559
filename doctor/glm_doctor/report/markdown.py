"""Reports as Markdown, for pasting in public, and the end of a log's report."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from pathlib import PureWindowsPath

from glm_doctor_quant.common.text import Language, Text

from ..facts import Facts
from ..findings import Finding, Report
from ..logs.result import FailedLine, Frame, LogReport
from ..signatures import SIGNATURES
from .areas import LABELS, area_lines
from .fit_table import fit_markdown, fits
from .markup import Public, code, plain
from .pasting.code import line_shape, shape
from .pasting.redact import redact
from .pasting.sentences import public_sentence
from .pasting.vocabulary import LEFT_OUT, tokens_of
from .text import CAUSE, EVIDENCE, NEXT, SEVERITY, totals_line

UNKNOWN = Text("No failure that glm-doctor knows was found in this log.", "这份日志中没有 glm-doctor 已知的故障。")
UNEXPLAINED = Text("Not explained: {error}", "未能解释的异常：{error}")
FAILED = Text("The program failed with: {error}", "程序失败时的报错：{error}")
THEN = Text("Then: {error}", "随后：{error}")
SURVIVED = Text("The program went on after: {error}", "程序在这个异常之后继续运行：{error}")
LAST_LINE = Text("The log ends with: {error}", "日志的最后一行：{error}")
AT = Text("at {place}", "位置：{place}")
BYSTANDER = Text(
    "Also in the log, but not known to cause that: {id}: {message}", "日志中还有，但不确定与之有关：{id}：{message}"
)
GOT_PAST = Text("The program got past this: {id}: {message}", "程序没有因此停止：{id}：{message}")
MEANING = Text(
    "`{mark}` stands for text that may be private. To see it, run the command without `--format markdown`.",
    "`{mark}` 代表可能涉及隐私的内容。去掉 `--format markdown` 再运行即可看到原文。",
)
CODE_EVIDENCE = re.compile(
    r"(?P<place>.+?:\d+: )(?P<code>.*?)(?P<releases> \(transformers [<>=!][\d.,<>=!|]+\))?", re.S
)


def markdown_lines(report: Report, language: Language, file_names: Collection[str]) -> Iterator[str]:
    names = {*file_names, *(tokens_of(_names_in(report.facts)) if report.facts else ())}
    names |= tokens_of(item.name for item in report.unread if item.kind != "hub-code")  # which a config names
    lines = [*_report_lines(report, language, names)]
    if any(LEFT_OUT in line for line in lines):
        lines = [MEANING.format(mark=LEFT_OUT)(language), "", *lines]
    return map(Public, lines)


def _report_lines(report: Report, language: Language, names: Collection[str]) -> Iterator[str]:
    for line in area_lines(report.facts) if report.facts else ():
        yield f"- **{LABELS[line.area](language)}**: {_quoted(line.words(language), names)}"
    for fit in fits(report):
        yield from ("", *fit_markdown(fit, language))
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
    quoted = f"{_quoted(advice.strip(), names)} " if advice else ""
    yield f"- **{NEXT(language)}**: {quoted}{found.remedy[len(advice) :]}".rstrip()


def _evidence(evidence: str, names: Collection[str]) -> str:
    if not (parts := CODE_EVIDENCE.fullmatch(evidence)):
        return _quoted(evidence, names)
    is_python = re.search(r"\.(?:py|ipynb)\b", parts["place"])
    line = line_shape(parts["code"]) if is_python else shape(parts["code"], is_python=False)
    return code(f"{public_sentence(redact(parts['place']), names)}{line}{parts['releases'] or ''}")


def _quoted(text: str, names: Collection[str] = ()) -> str:
    return code(public_sentence(redact(text), names))


def _names_in(facts: Facts) -> Iterator[str]:
    """What the report is about: the machine, its packages, and the targets with their files."""
    yield from (line.words("en") for line in area_lines(facts) if line.area != "model")
    yield from (f"{name} {version}" for name, version in facts.environment.packages.items())
    for target in facts.targets:
        yield from (target.name, target.directory)
        yield from (defect.file for defect in target.defects)


def unexplained_lines(report: Report, language: Language, markdown: bool = False) -> Iterator[str]:
    """What is left to say about a log after its findings."""
    assert isinstance(report, LogReport)
    lines = [] if report.findings else [UNKNOWN(language)]
    heading = UNEXPLAINED if report.unexplained else FAILED
    for failed in report.failure:
        lines += _failed_lines(heading, failed, language, markdown)
        heading = THEN
    if report.survived:
        lines += _failed_lines(SURVIVED, report.survived, language, markdown)
    if report.last_line and not report.findings:
        lines += _failed_lines(LAST_LINE, FailedLine(report.last_line, None), language, markdown)
    words = BYSTANDER if report.failure else GOT_PAST
    lines += [words.format(id=found.id, message=found.message)(language) for found in report.bystanders]
    if lines and (report.findings or markdown):
        yield ""
    for line in lines:
        yield Public(re.sub(r"^ *", r"\g<0>- ", line)) if markdown else line


def _failed_lines(heading: Text, failed: FailedLine, language: Language, markdown: bool) -> Iterator[str]:
    yield heading.format(error=_public_error(failed) if markdown else plain(failed.error))(language)
    if frame := failed.frame:
        place = _public_place(frame) if markdown else plain(_place(frame.file, frame.line, frame.code))
        yield f"  {AT.format(place=place)(language)}"


def _public_error(failed: FailedLine) -> str:
    """An exception's type is always shown. Below a traceback, that is any name."""
    name = failed.error.partition(":")[0]
    is_type = re.fullmatch(r"[\w.]+" if failed.frame else r"[A-Z][A-Za-z]+(?:Error|Exception)", name)
    return _quoted(failed.error, [name] if is_type else [])


def _public_place(frame: Frame) -> str:
    name = PureWindowsPath(frame.file).name  # which splits at either kind of slash
    file = name if re.fullmatch(r"[\w. -]+\.py", name) else public_sentence(name)
    return code(_place(file, frame.line, line_shape(frame.code)))


def _place(file: str, line: int | None, source: str) -> str:
    return (f"{file}:{line}" if line else file) + (f": {source}" if source else "")
