"""`glm-doctor verify`."""

from __future__ import annotations

from typing import Any

import click

from glm_doctor_quant.checkpoint.reading import FLOAT_DTYPES
from glm_doctor_quant.common.text import verbatim

from .. import verification
from ..ignore import ignored_ids, without
from ..report.markup import Public
from ..report.text import totals_line
from .output import ANY_PATH, Output, ignore_option, speaks
from .progress import progress_of


@click.command()
@click.argument("model", type=ANY_PATH)
@click.option("--against", type=ANY_PATH, metavar="ORIGINAL", help="The model that this one was made from.")
@click.option("--adapter", type=ANY_PATH, metavar="DIR", help="A LoRA adapter for MODEL, or the one merged into it.")
@click.option("--data", type=ANY_PATH, metavar="FILE", help="Training data, as JSON or JSON Lines.")
@click.option(
    "--length", type=int, metavar="TOKENS", help="Where training cuts a sample.  [default: the model's limit]"
)
@click.option("--dtype", type=click.Choice(FLOAT_DTYPES), help="That you run it in.  [default: the model's own]")
@click.option("--trust-remote-code", is_flag=True, help="Run the model's own code, if it has any.")
@ignore_option
@speaks
def verify(output: Output, model: str, **options: Any) -> int:
    """Run the real weights, and find faults that raise no error.

    It is for a model that prints garbage, never stops, got worse, or did not change. The weights are read a little at
    a time, so a laptop is enough. Nothing is written.

    \b
    glm-doctor verify ./glm-4-9b-chat --trust-remote-code
    glm-doctor verify ./base --adapter ./lora --data train.jsonl
    glm-doctor verify ./merged --against ./base --adapter ./lora
    """
    ignored = ignored_ids(output.ignore)  # a mistyped id is refused before the long work
    result = verification.verify(model, **options, language=output.language, progress=progress_of(output))
    for line in result.summary:
        output.say(verbatim(line))
    report = without(result, ignored)
    status = output.report(report, verbose=True, summary=result.summary, measurements=result.measurements)
    output.lines(["", Public(totals_line(report, output.language))])
    return status
