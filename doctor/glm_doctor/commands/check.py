"""`glm-doctor check`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import click

from ..diagnose import diagnose
from ..facts import Facts, Workload
from ..facts.unread import Unread
from ..ignore import without_ignored
from ..packages.advice import with_package_plan
from ..probes.environment.interpreter import probe_interpreter
from ..probes.environment.probe import probe_environment
from ..probes.target.probe import NoModelError, probe_targets
from ..probes.target.tree import TooLargeError
from .output import ANY_PATH, Output, ignore_option, speaks

COUNT = click.IntRange(1, 10**8)
targets_argument = click.argument("targets", nargs=-1, type=ANY_PATH, metavar="[TARGET]...")
python_option = click.option(
    "--python",
    metavar="PATH",
    type=ANY_PATH,
    help="The Python to examine.  [default: the active environment's]",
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


@click.command()
@targets_argument
@click.option("--deep", is_flag=True, help="Also import each library and run a kernel, in child processes.")
@click.option(
    "--timeout",
    type=click.FloatRange(1, 86400),
    default=60,
    show_default=True,
    metavar="SECONDS",
    help="For each of those processes.",
)
@click.option(
    "--length", type=COUNT, default=Workload.length, metavar="TOKENS", help="For the memory table.  [default: 512]"
)
@click.option("--batch", type=COUNT, default=Workload.batch, metavar="ROWS", help="For the memory table.  [default: 1]")
@click.option("--gpus", type=COUNT, metavar="NUMBER", help="For the memory table.  [default: this machine's]")
@python_option
@ignore_option
@click.option("-v", "--verbose", is_flag=True, help="Show every finding in full, and the skipped checks.")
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
    """Say what will fail, why, and what to do. No model code is run.

    A TARGET is a model folder, a Hub or ModelScope id in the local cache, an adapter, a whole project, or one
    script, notebook or file of arguments. The default is the current folder. The environment is always examined.

    \b
    glm-doctor check .
    glm-doctor check THUDM/chatglm2-6b-int4
    glm-doctor check ./model train.py --python .venv/bin/python
    """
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
