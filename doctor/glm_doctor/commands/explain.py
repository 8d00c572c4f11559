"""`glm-doctor explain`."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from glm_doctor_quant.common.text import DoctorError, Language, Text

from ..diagnose import diagnose
from ..facts import Facts
from ..ignore import close_id
from ..logs import confirm, explain_log, read_log
from ..packages.advice import with_package_plan
from ..probes.environment.interpreter import probe_interpreter
from ..probes.environment.probe import probe_environment
from ..report.markup import Public
from ..report.pages import page_lines, reference_lines
from ..signatures import SIGNATURES
from ..signatures.signature import Signature
from .check import gather_facts, python_option
from .help import command, option
from .output import ANY_PATH, Output, ignore_option, speaks

# A mistyped file name or id, which may well hold the words of a symptom: "输出乱码.txt", "logs/oom".
NAME = re.compile(
    r".*\.(?i:log|txt|out|err|md|jsonl?)|(?:\.{0,2}/|~|\.{0,2}\\|[A-Za-z]:[/\\]).*|\w+(?:[/\\._-]\w+)+", re.A
)


def _complete(context: click.Context, parameter: click.Parameter, start: str) -> list[Any]:
    ids = [id for id in SIGNATURES if start and id.startswith(start)]
    return ids or ANY_PATH.shell_complete(context, parameter, start)


@command(
    Text(
        "Name the root cause of a log, or the likely causes of a symptom. Or show the page of an id.",
        "指出日志中的根本原因，或某种症状的可能原因；也可显示某个故障 id 的说明。",
    ),
    examples=(
        "glm-doctor explain train.log --target ./model",
        "python train.py 2>&1 | glm-doctor explain -",
        'glm-doctor explain "loss stays at 0"',
        "glm-doctor explain whole-loop-autocast",
    ),
)
@click.argument("words", metavar="LOG|-|ID|SYMPTOM", nargs=-1, shell_complete=_complete)
@option("--all", "every_page", is_flag=True, help=Text("Show the page of every id.", "显示所有故障 id 的说明。"))
@option(
    "--target",
    "targets",
    multiple=True,
    type=ANY_PATH,
    metavar="TARGET",
    help=Text("A model or script to confirm the log against.", "用这个模型或脚本来核实日志中的问题。"),
)
@python_option
@ignore_option
@speaks
def explain(output: Output, words: Sequence[str], every_page: bool, targets: Sequence[str], python: str | None) -> int:
    from ..logs.described import with_likely_causes, with_symptoms
    from ..logs.releases import with_installed_releases

    if len(words) > 1 and all(map(os.path.isfile, words)):
        raise DoctorError("give one log at a time", "一次只能指定一份日志")
    subject = " ".join(words) if words else None
    if every_page == (subject is not None):
        raise DoctorError(
            "give one of a log, - for standard input, a symptom in words, an id, or --all",
            "请指定日志、-（标准输入）、症状描述、id 或 --all 中的一个",
        )
    markdown = output.format == "markdown"
    if subject is None:
        output.data(findings=[], pages=[_page(signature, output.language) for signature in SIGNATURES.values()])
        output.lines(map(Public, reference_lines(output.language, markdown)))
        return 0
    if subject in SIGNATURES and not Path(subject).is_file():
        output.data(findings=[], page=_page(SIGNATURES[subject], output.language))
        output.lines(map(Public, page_lines(SIGNATURES[subject], output.language, markdown)))
        return 0
    is_typed = subject != "-" and not os.path.exists(subject)  # noqa: PTH110 - Path refuses a long text
    if is_typed and NAME.fullmatch(subject):
        raise DoctorError(
            f"{subject} is neither a file nor the id of a finding{close_id(subject)}",
            f"{subject} 既不是文件，也不是已知的故障 id{close_id(subject)}",
        )
    log = subject if is_typed else _read(subject)
    report = with_symptoms(explain_log(log, output.language), log, output.language, is_typed)
    if is_typed and not (report.findings or report.symptoms or report.failure):
        raise _not_understood(subject)
    if targets or python or (report.findings and _is_from_here(log)):
        facts = gather_facts(targets, python) if targets else Facts(probe_environment(probe_interpreter(python)))
        report = confirm(report, with_package_plan(diagnose(facts, output.language), output.language))
        report = with_installed_releases(report, facts.environment, output.language)
    return output.log_report(with_likely_causes(report, output.language) if output.format == "json" else report)


def _not_understood(words: str) -> DoctorError:
    return DoctorError(
        f"{words} is neither a file nor the id of a finding{close_id(words)}. Nor is it a symptom that glm-doctor "
        'knows, such as "the output is garbage", "it never stops", "fine-tuning had no effect" or "loss is NaN".',
        f"{words} 既不是文件，也不是已知的故障 id{close_id(words)}。它也不是 glm-doctor 认识的症状，"
        "例如“输出乱码”“停不下来”“微调没有效果”“loss 为 nan”。",
    )


def _read(subject: str) -> str:
    if subject == "-":
        return read_log(sys.stdin.buffer)
    with Path(subject).open("rb") as file:
        return read_log(file)


def _is_from_here(log: str) -> bool:
    """Whether its frames lie in the active environment. Local facts say nothing about somebody else's log."""
    home = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX") or sys.prefix
    return f"{Path(home, 'lib')}{os.sep}".lower() in log.lower()


def _page(signature: Signature, language: Language) -> dict[str, Any]:
    words = {name: getattr(signature, name) for name in ("message", "cause", "remedy", "wrong_remedy")}
    return {
        "id": signature.id,
        **{name: text and text(language) for name, text in words.items()},
        "log": [clue.text for clue in signature.log],
    }
