"""`glm-doctor run`."""

from __future__ import annotations

import os
import re
import sys
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path

import click

from glm_doctor_quant.common.text import DoctorError, Text

from ..diagnose import diagnose
from ..facts import Facts
from ..guard.summary import summarise
from ..ignore import ignored_ids
from ..launch.exit_status import explain_exit
from ..launch.process import Exit, end_like, run_through
from ..launch.python_path import environment_with_our_code
from ..logs import confirm
from ..probes.environment.interpreter import probe_interpreter
from ..probes.environment.probe import probe_environment
from ..shell import find_program
from .help import command, option
from .output import ANY_PATH, Output, ignore_option, speaks

COMMAND_FAILED = Text("glm-doctor: the command failed.", "glm-doctor：命令执行失败。")
UNGUARDED = Text(
    "glm-doctor: no process was guarded. That needs Python 3.9 or later, started without -E, -I or -S, "
    "and with PYTHONPATH added to, not replaced.",
    "glm-doctor：没有任何进程受到保护。这需要 Python 3.9 及以上版本，启动时不带 -E、-I 或 -S，"
    "并且只能追加而不能覆盖 PYTHONPATH。",
)


@command(
    Text(
        "Run a command with the pre-flight on in each Python process that it starts. No file is edited.",
        "运行一条命令，并在它启动的每个 Python 进程中开启预检。不会修改任何文件。",
    ),
    Text(
        "Output, signals and the exit status pass through. If the command dies, the diagnosis follows on standard "
        "error. Our options go before the command.",
        "输出、信号和退出码原样传递。如果命令失败，诊断结果会随后写到标准错误。glm-doctor 的选项要写在命令之前。",
    ),
    examples=("glm-doctor run train.py --epochs 3", "glm-doctor run torchrun --nproc_per_node 2 train.py"),
    context_settings={"allow_interspersed_args": False},
)
@click.argument("words", nargs=-1, required=True, type=ANY_PATH, metavar="COMMAND...")
@option(
    "-v",
    "--verbose",
    is_flag=True,
    help=Text("Say each bridged name and each repair, as it happens.", "实时显示每个被兼容的旧名称和每项修复。"),
)
@ignore_option
@speaks
def run(output: Output, words: Sequence[str], verbose: bool) -> int:
    with tempfile.TemporaryDirectory(prefix="glm-doctor-") as notes:
        variables = {"NOTES": notes, "LANG": output.language, "IGNORE": " ".join(ignored_ids(output.ignore))}
        variables["VERBOSE"] = "1" if verbose else ""
        environment = environment_with_our_code() | {f"GLM_DOCTOR_{name}": value for name, value in variables.items()}
        ended = run_through(_program(words), environment)
        noted = Path(notes, "pythons")
        pythons = os.fsdecode(noted.read_bytes()).splitlines() if noted.exists() else []
        summary = summarise(Path(notes, "summary"))
    # Whatever happens to the diagnosis, the status is the command's.
    with redirect_stdout(sys.stderr), suppress(OSError):
        if not pythons:
            output.say(UNGUARDED)
        if summary:
            output.say(summary)
        if ended.status and not ended.was_told_to_stop:
            _diagnose(output, ended, pythons)
    return end_like(ended.status)


def _program(words: Sequence[str]) -> list[str]:
    name, *arguments = words
    if name.lower().endswith(".py") and Path(name).is_file():
        return [probe_interpreter(None).executable, *words]
    if program := find_program(name):
        with suppress(OSError), Path(program).open("rb") as file:
            if re.fullmatch(rb"#!.*\r\n", file.readline(512)) and os.name != "nt":
                raise DoctorError(
                    f"{name} has Windows line ends (CRLF), so its #! line names no program; save it with LF",
                    f"{name} 使用 Windows 换行符（CRLF），#! 行因此找不到解释器；请改用 LF 保存",
                )
        return [program, *arguments]
    if Path(name).exists():
        raise DoctorError(f"{name} is neither a program nor a .py script", f"{name} 既不是可执行程序，也不是 .py 脚本")
    raise DoctorError(f"{name}: no such command or script", f"{name}：找不到该命令或脚本")


def _diagnose(output: Output, ended: Exit, pythons: list[str]) -> None:
    if b"glm_doctor.PreflightError: " in ended.log:  # which is a diagnosis already
        return
    report = explain_exit(ended.status, ended.log, output.language)
    if not (report.findings or report.unexplained or report.bystanders):
        return
    if report.findings and pythons:
        with suppress(DoctorError):
            facts = Facts(probe_environment(probe_interpreter(pythons[-1])))
            report = confirm(report, diagnose(facts, output.language))
    output.lines([f"\n{COMMAND_FAILED(output.language)}"])
    output.log_report(report)
