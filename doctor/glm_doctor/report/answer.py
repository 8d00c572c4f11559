"""The top of a report: the verdict, and what to do first."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from glm_doctor_quant.common.text import Language, Text

from ..diagnose import assumed_release
from ..findings import Finding, Report
from ..fix_command import RUN, fix_command, run_fix
from ..signatures import SIGNATURES

FAILS = Text("This will fail or give wrong results: {counts}.", "会运行失败或得出错误结果：{counts}。")
WARNS = Text("No error was found, only {counts}.", "没有发现错误，只有 {counts}。")
SOUND = Text("No fault was found.", "没有发现问题。")
CAUSE = Text("The cause: {message} ({id}).", "原因：{message}（{id}）。")
LIKELY_CAUSE = Text("The likely cause: {message} ({id}).", "可能的原因：{message}（{id}）。")
IN_PART = Text("The last line names what was not examined.", "未检查的内容见最后一行。")
ASSUMED = Text(
    "transformers is not installed here, so this report assumes today's release, {release}. "
    "To examine another environment, add `--python PATH`.",
    "这里没有安装 transformers，因此本报告假定使用当前的最新版本 {release}。要检查其他环境，请加上 `--python PATH`。",
)
REPAIRS = Text("It repairs {counts}.", "它会修复 {counts}。")
REPAIRS_A_PART = Text("It repairs a part of {counts}.", "它只能部分修复 {counts}。")
NEXT, FAULT = Text("Next: ", "下一步："), Text("{message}. ", "{message}。")
BY_HAND = Text(
    "Errors left to repair by hand: {count}. Each has a line `Next` below.",
    "另有 {count} 个错误需要手动处理，见下文各项的“下一步”。",
)
NOUNS = {"error": "错误", "warning": "警告"}


class Step(NamedTuple):
    words: str
    findings: list[Finding]  # the errors and warnings that call for it

    def is_for(self, found: Finding) -> bool:
        return any(one is found or (found.step and one.step == found.step) for one in self.findings)


def first_steps(report: Report, language: Language) -> list[Step]:
    """Each command that repairs files or an error, once."""
    steps: dict[str, list[Finding]] = {}
    if report.errors and _must_come_first(report.errors[0], report):
        steps[report.errors[0].remedy] = report.errors[:1]
    matter = [found for found in report.findings if found.severity != "info"]
    wanted = {found.step for found in matter if found.step and (found.repair or found.severity == "error")}
    joined = _joined(report, wanted, language)
    for found in matter:
        if found.step in wanted:
            steps.setdefault(joined.get(found.step, found.step), []).append(found)
    return [Step(*step) for step in steps.items()]


def _must_come_first(error: Finding, report: Report) -> bool:
    """Whether a remedy by hand leads. What a project's own code asks for can wait until `fix` has run."""
    if error.step:
        return False
    is_of_code = error.area == "code" or (error.target and error.id == "library-missing")
    can_wait = report.facts and is_of_code and not SIGNATURES[error.id].comes_first
    return not (can_wait and any(other.step for other in report.errors))


def _joined(report: Report, steps: set[str], language: Language) -> dict[str, str]:
    """One plain `fix` of all the targets does the work of one for each."""
    if report.facts is None or len(steps) < 2:
        return {}
    targets, python = report.facts.targets, report.facts.environment.python
    plain = (run_fix(one, targets, python, safe=True) for one in targets if one.is_carried or not one.found_in)
    apart = steps & {step(language) for step in plain if step}
    command = fix_command(targets, python)
    return dict.fromkeys(apart, RUN.format(command=command)(language)) if command and len(apart) > 1 else {}


def is_whole(found: Finding) -> bool:
    """Whether its step leaves nothing more to do."""
    return found.remedy.endswith(found.step)


def verdict(report: Report, language: Language) -> str:
    counts = _counts(report.findings)
    if report.errors and not report.facts:  # it has happened already
        first = report.errors[0]
        words = (LIKELY_CAUSE if first.confidence == "suspected" else CAUSE).format(message=first.message, id=first.id)
    elif counts:
        words = (FAILS if report.errors else WARNS).format(counts=counts)
    else:
        words = SOUND
    return _sentences(words(language), IN_PART(language) if report.unread else "", language)


def answer_lines(
    report: Report, steps: Sequence[Step], language: Language, shown: Callable[[Step], str] = lambda step: step.words
) -> Iterator[str]:
    """`shown` gives a step's words, which hold some of the user's text, as the reader may see them."""
    yield verdict(report, language)
    for number, step in enumerate(steps, start=1):
        first = step.findings[0]
        if first.step:
            line = shown(step)
            if counts := _counts([found for found in step.findings if is_whole(found)]):
                line = _sentences(line, REPAIRS.format(counts=counts)(language), language)
            if counts := _counts([found for found in step.findings if not is_whole(found)]):
                line = _sentences(line, REPAIRS_A_PART.format(counts=counts)(language), language)
        else:
            label = FAULT.format(message=first.message) if report.facts else NEXT  # else the verdict names it
            line = label(language) + shown(step)
        yield f"{number}. {line}" if len(steps) > 1 else line
    done = [found for step in steps for found in step.findings if is_whole(found)]
    if steps and report.facts and (count := sum(found not in done for found in report.errors)):
        yield BY_HAND.format(count=count)(language)
    if report.facts and report.facts.targets and (release := assumed_release(report.facts.environment)):
        yield ASSUMED.format(release=release)(language)


def _counts(findings: Sequence[Finding]) -> Text | None:
    parts = [
        Text(f"{count} {severity}{'s' if count > 1 else ''}", f"{count} 个{noun}")
        for severity, noun in NOUNS.items()
        if (count := sum(found.severity == severity for found in findings))
    ]
    return Text(" and ".join(part.en for part in parts), "和 ".join(part.zh for part in parts)) if parts else None


def _sentences(first: str, second: str, language: Language) -> str:
    return f"{first}{' ' if language == 'en' else ''}{second}".rstrip()
