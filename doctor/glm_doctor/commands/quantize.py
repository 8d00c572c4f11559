"""`glm-doctor quantize`."""

from __future__ import annotations

import click

from .. import checkpoints
from .output import ANY_PATH, Output, speaks
from .progress import progress_of
from .writing import out_option, report


@click.command()
@click.argument("model", type=ANY_PATH)
@out_option
@click.option("--bits", type=click.Choice(["4", "8"]), required=True)
@click.option(
    "--calibration", type=ANY_PATH, metavar="TEXT_FILE", help="Run GPTQ on this text, for a much closer result."
)
@click.option("--trust-remote-code", is_flag=True, help="Let calibration run the model's own code.")
@speaks
def quantize(output: Output, model: str, out: str, bits: str, calibration: str | None, trust_remote_code: bool) -> int:
    """Write a model in int4 or int8, with no GPU and little memory.

    \b
    glm-doctor quantize ./chatglm3-6b --out ./chatglm3-6b-int4 --bits 4
    glm-doctor quantize ./chatglm3-6b --out ./better --bits 4 --calibration chats.txt --trust-remote-code
    """
    written = checkpoints.quantize(
        model,
        out,
        bits=int(bits),
        calibration=calibration,
        trust_remote_code=trust_remote_code,
        progress=progress_of(output),
    )
    return report(output, written)
