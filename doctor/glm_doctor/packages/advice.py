"""Put the one package plan into the findings that it repairs."""

from __future__ import annotations

from dataclasses import replace

from glm_doctor_quant.common.text import Language, Text

from ..findings import Report
from ..fix_command import RUN, fix_command
from ..shell import shell_command

RUN_EITHER = Text(
    "Run `{command}`; or `{fix}`, which also records it for `undo`.",
    "运行 `{command}`；或运行 `{fix}`，它还会留下记录供 `undo` 撤销。",
)
THEN = Text("`, then `", "`，再运行 `")


def with_package_plan(report: Report, language: Language) -> Report:
    if report.facts is None or all(found.severity == "info" or found.repair for found in report.findings):
        return report
    from .plan import plan_packages

    if not (plan := plan_packages(report.facts, report.findings, unsafe=True)):
        return report
    commands = THEN(language).join(map(shell_command, plan.commands(report.facts.environment.python)))
    flags = ("--packages", "--unsafe") if plan.unsafe else ("--packages",)
    fix = fix_command(report.facts.targets, report.facts.environment.python, *flags)
    remedy = (RUN_EITHER if fix else RUN).format(command=commands, fix=fix)(language)
    findings = [
        replace(found, remedy=remedy, step=remedy) if plan.covers(found) else found for found in report.findings
    ]
    return replace(report, findings=findings)
