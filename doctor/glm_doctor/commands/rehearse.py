"""`glm-doctor rehearse`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import click

from glm_doctor_quant.common.text import DoctorError, Text

from ..diagnose import diagnose
from ..facts.unread import Unread
from ..findings import Finding, Report
from ..ignore import without_ignored
from ..rehearsal.findings import rehearsal_findings
from ..rehearsal.host import Stage, rehearse_model
from ..report.markup import Public, plain
from ..report.unread import not_examined
from .check import gather_facts, python_option
from .help import command, option
from .output import ANY_PATH, Output, ignore_option, speaks

MARKS = {"passed": ("[ok]", "green"), "failed": ("[x] ", "red"), "not-testable": ("[-] ", "yellow")}
HEADING = Text("Rehearsal of {name}, on a tiny twin:", "在微型副本上演练 {name}：")
NOT_TESTABLE = Text("not testable here: ", "此处无法测试：")
TOTALS = Text(
    "Errors: {errors}. Stages passed: {passed}, failed: {failed}, not testable: {untested}.",
    "错误 {errors} 项；通过 {passed} 个阶段，失败 {failed} 个，无法测试 {untested} 个。",
)
LONGEST_NOTE = 140


@command(
    Text(
        "Take a tiny twin of the model through a whole job, and check each result.",
        "用模型的微型副本走完整个流程，并检查每一步的结果。",
    ),
    Text(
        "The twin has the model's code, tokenizer and config, with two narrow layers of random weights. The real "
        "weights are not read, and need not be there.",
        "副本使用模型的代码、分词器和配置，只有两层很窄的随机权重。真实权重不会被读取，也不必存在。",
    ),
    examples=("glm-doctor rehearse ./chatglm3-6b --trust-remote-code",),
)
@click.argument("model", type=ANY_PATH)
@option(
    "--trust-remote-code",
    is_flag=True,
    help=Text("Run the model's own code, if it has any.", "运行模型自带的代码（如果有）。"),
)
@python_option
@ignore_option
@speaks
def rehearse(output: Output, model: str, trust_remote_code: bool, python: str | None) -> int:
    facts = gather_facts([model], python)
    target = facts.targets[0]
    if target.kind != "model":
        raise DoctorError(f"{model} is not a model's folder", f"{model} 不是模型目录")
    stages = rehearse_model(target, facts.environment, trust_remote_code, output.language)
    output.lines(_lines(output, target.name, stages))
    findings = rehearsal_findings(target.name, stages, diagnose(facts, output.language), output.language)
    report = without_ignored(Report(findings, unread=[Unread("real-weights", target.name, target.name)]), output.ignore)
    status = output.report(report, verbose=True, stages=_as_data(stages))
    counts = Counter(stage.status for stage in stages)
    totals = TOTALS.format(
        errors=len(report.errors), passed=counts["passed"], failed=counts["failed"], untested=counts["not-testable"]
    )
    output.lines(["", Public(f"{totals(output.language)} {not_examined(report.unread, output.language)}")])
    return status


def with_rehearsals(output: Output, report: Report) -> tuple[Report, list[dict[str, Any]]]:
    """Rehearse each model of the report, running its code. Show the stages, and add what failed to the findings."""
    assert report.facts
    findings: list[Finding] = []
    results = []
    for target in report.facts.targets:
        if target.kind != "model" or target.found_in:  # the user trusts only the models that they named
            continue
        stages = rehearse_model(target, report.facts.environment, True, output.language)
        output.lines([*_lines(output, target.name, stages), ""])
        findings += rehearsal_findings(target.name, stages, report, output.language)
        results.append({"target": target.name, "stages": _as_data(stages)})
    seen = {(found.id, found.target) for found in findings}
    findings += [found for found in report.findings if (found.id, found.target) not in seen]
    return replace(report, findings=findings), results


def _lines(output: Output, name: str, stages: Sequence[Stage]) -> Iterator[str]:
    yield plain(HEADING.format(name=name)(output.language))
    for stage in stages:
        mark, colour = MARKS[stage.status]
        note = plain(stage.note[:LONGEST_NOTE])
        if stage.status == "not-testable":
            note = NOT_TESTABLE(output.language) + note
        if output.format == "markdown":
            yield f"- `{mark}{stage.name}` `{note.replace('`', '')}`"
        else:
            yield f"{click.style(mark, fg=colour)} {stage.name:<13}{note}"


def _as_data(stages: Sequence[Stage]) -> list[dict[str, Any]]:
    return [
        {"name": stage.name, "status": stage.status, "note": stage.note, "ids": [found.id for found in stage.findings]}
        for stage in stages
    ]
