"""What is left to say about a log after its findings: how the program ended, and what it got past."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import PureWindowsPath
from typing import Any

from glm_doctor_quant.common.text import Language, Text

from ..logs.programs import NATIVE_CRASH, PROGRAMS
from ..logs.result import FailedLine, Frame, LogReport
from .markdown import quoted
from .markup import Public, code, plain
from .pasting.code import line_shape
from .pasting.sentences import public_sentence
from .symptoms import symptom_lines

NOTHING_KNOWN = Text(
    "No failure that glm-doctor knows was found in this log.", "这份日志中没有 glm-doctor 已知的故障。"
)
UNEXPLAINED = Text("Not explained: {error}", "未能解释的异常：{error}")
FAILED_WITH = Text("The program failed with: {error}", "程序失败时的报错：{error}")
THEN = Text("Then: {error}", "随后：{error}")
SURVIVED = Text("The program went on after: {error}", "程序在这个异常之后继续运行：{error}")
LAST_LINE = Text("The log ends with: {error}", "日志的最后一行：{error}")
AT = Text("at {place}", "位置：{place}")
PROGRAM = Text(
    "The error comes from {program}. Search for the line in its issues, and try its newest release.",
    "这个错误来自 {program}。请在它的 issue 中搜索这行报错，并试试它的最新版本。",
)
PANIC = Text("a library written in Rust", "某个用 Rust 编写的库")
USAGE = Text("The error comes from {program}.", "这个错误来自 {program}。")
CRASH = Text(
    "Compiled code crashed. If it ran in Python, `python -X faulthandler` shows the library, "
    "and `glm-doctor check --deep` tries each one.",
    "崩溃发生在编译后的代码中。如果是 Python 程序，`python -X faulthandler` 可以显示是哪个库，"
    "`glm-doctor check --deep` 会逐个试运行。",
)
BYSTANDER = Text(
    "Also in the log, but not known to cause that: {id}: {message}", "日志中还有，但不确定与之有关：{id}：{message}"
)
GOT_PAST = Text("The program got past this: {id}: {message}", "程序没有因此停止：{id}：{message}")


def ending_as_data(report: LogReport) -> dict[str, Any]:
    fields = asdict(report)
    return {
        name: fields[name] for name in ("failure", "survived", "last_line", "unexplained", "bystanders", "symptoms")
    }


def ending_lines(report: LogReport, language: Language, markdown: bool) -> Iterator[str]:
    def failed_lines(heading: Text, failed: FailedLine) -> Iterator[str]:
        yield heading.format(error=_public_error(failed) if markdown else plain(failed.error))(language)
        if frame := failed.frame:
            place = _public_place(frame) if markdown else plain(_place(frame.file, frame.line, frame.code))
            yield f"  {AT.format(place=place)(language)}"

    is_answered = report.findings or report.symptoms
    lines = [] if is_answered else [NOTHING_KNOWN(language)]
    heading = UNEXPLAINED if report.unexplained else FAILED_WITH
    for failed in report.failure:
        lines += failed_lines(heading, failed)
        heading = THEN
    if report.unexplained:
        lines += _whose_error(report.failure, language, markdown)
    if report.survived:
        lines += failed_lines(SURVIVED, report.survived)
    if report.last_line and not is_answered:
        lines += failed_lines(LAST_LINE, FailedLine(report.last_line, None))
    words = BYSTANDER if report.failure else GOT_PAST
    lines += [words.format(id=found.id, message=found.message)(language) for found in report.bystanders]
    if lines and (report.findings or markdown):
        yield ""
    for line in lines:
        yield Public(re.sub(r"^ *", r"\g<0>- ", line)) if markdown else line
    for index, symptom in enumerate(report.symptoms):
        if index or lines or report.findings:
            yield ""
        yield from symptom_lines(symptom, language, markdown)


def _whose_error(failure: list[FailedLine], language: Language, markdown: bool) -> Iterator[str]:
    program = next((failed.program for failed in failure if failed.program), None)
    if program in PROGRAMS:
        yield PROGRAM.format(program=program)(language)
    elif program == "Rust":
        yield USAGE.format(program=PANIC)(language)
    elif program:
        yield USAGE.format(program=quoted(program) if markdown else program)(language)
    elif any(re.search(NATIVE_CRASH, failed.error) for failed in failure):
        yield CRASH(language)


def _public_error(failed: FailedLine) -> str:
    """An exception's type is always shown. Below a traceback, that is any name."""
    name = failed.error.partition(":")[0]
    is_type = re.fullmatch(r"[\w.]+" if failed.frame else r"[A-Z][A-Za-z]+(?:Error|Exception)", name)
    return quoted(failed.error, [name] if is_type else [])


def _public_place(frame: Frame) -> str:
    name = PureWindowsPath(frame.file).name  # which splits at either kind of slash
    file = name if re.fullmatch(r"[\w. -]+\.py", name) else public_sentence(name)
    return code(_place(file, frame.line, line_shape(frame.code)))


def _place(file: str, line: int | None, source: str) -> str:
    return (f"{file}:{line}" if line else file) + (f": {source}" if source else "")
