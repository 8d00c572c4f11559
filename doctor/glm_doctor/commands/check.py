"""`glm-doctor check`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import click

from glm_doctor_quant.common.text import Text

from ..diagnose import diagnose
from ..facts import Facts, Workload
from ..facts.unread import Unread
from ..ignore import without_ignored
from ..packages.advice import with_package_plan
from ..probes.environment.interpreter import probe_interpreter
from ..probes.environment.probe import probe_environment
from ..probes.target.probe import NoModelError, probe_targets
from ..probes.target.tree import TooLargeError
from .help import command, option
from .output import ANY_PATH, Output, ignore_option, speaks

COUNT = click.IntRange(1, 10**8)
targets_argument = click.argument("targets", nargs=-1, type=ANY_PATH, metavar="[TARGET]...")
python_option = option(
    "--python",
    metavar="PATH",
    type=ANY_PATH,
    help=Text(
        "The Python to examine.  [default: the active environment's]", "要检查的 Python。  [默认：当前激活的环境]"
    ),
)


def gather_facts(names: Sequence[str], python: str | None) -> Facts:
    """With no names the current folder is the target, if it holds anything that we know."""
    interpreter = probe_interpreter(python)
    try:
        targets = probe_targets(names or ["."], interpreter.path)
    except (NoModelError, TooLargeError) as error:
        if names:
            raise
        unread = Unread("too-large" if isinstance(error, TooLargeError) else "no-target", ".")
        return Facts(probe_environment(interpreter), unread=(unread,))
    return Facts(probe_environment(interpreter, targets), targets)


@command(
    Text(
        "Say what will fail, why, and what to do. No model code is run.",
        "指出哪里会出错、原因以及解决办法。不会运行模型代码。",
    ),
    Text(
        "A TARGET is a model folder, a Hub or ModelScope id in the local cache, an adapter, a whole project, or "
        "one script, notebook or file of arguments. The default is the current folder. The environment is always "
        "examined.",
        "TARGET 可以是模型目录、本地缓存中的 Hub 或 ModelScope id、适配器、整个项目，"
        "或单个脚本、notebook、参数文件。默认为当前目录。环境总是会被检查。",
    ),
    examples=(
        "glm-doctor check .",
        "glm-doctor check THUDM/chatglm2-6b-int4",
        "glm-doctor check ./model train.py --python .venv/bin/python",
    ),
)
@targets_argument
@option(
    "--deep",
    is_flag=True,
    help=Text(
        "Also import each library and run a kernel, in child processes.", "另在子进程中导入每个库，并试运行一个内核。"
    ),
)
@option(
    "--timeout",
    type=click.FloatRange(1, 86400),
    default=60,
    metavar="SECONDS",
    help=Text("For each of those processes.  [default: 60]", "每个子进程的时限。  [默认：60]"),
)
@option(
    "--length",
    type=COUNT,
    default=Workload.length,
    metavar="TOKENS",
    help=Text("For the memory table.  [default: 512]", "内存估算表所用的序列长度。  [默认：512]"),
)
@option(
    "--batch",
    type=COUNT,
    default=Workload.batch,
    metavar="ROWS",
    help=Text("For the memory table.  [default: 1]", "内存估算表所用的批大小。  [默认：1]"),
)
@option(
    "--gpus",
    type=COUNT,
    metavar="NUMBER",
    help=Text("For the memory table.  [default: this machine's]", "内存估算表所用的显卡数。  [默认：本机的显卡数]"),
)
@python_option
@ignore_option
@option(
    "-v",
    "--verbose",
    is_flag=True,
    help=Text(
        "Show every finding and the environment in full, and the skipped checks.",
        "完整显示每项问题和环境信息，并列出跳过的检查。",
    ),
)
@speaks
def check(
    output: Output,
    targets: Sequence[str],
    deep: bool,
    timeout: float,
    length: int,
    batch: int,
    gpus: int | None,
    python: str | None,
    verbose: bool,
) -> int:
    facts = replace(gather_facts(targets, python), workload=Workload(length, batch, gpus or 0))
    extra = {}
    if deep:
        from ..deep.findings import diagnose_deeply
        from ..deep.run import run_trials

        trials = run_trials(facts.environment, timeout)
        report = diagnose_deeply(facts, trials, output.language)
        extra["trials"] = {trial.module: trial.outcome for trial in trials}
    else:
        report = diagnose(facts, output.language)
    return output.report(with_package_plan(without_ignored(report, output.ignore), output.language), verbose, **extra)
