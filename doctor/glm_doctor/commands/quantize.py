"""`glm-doctor quantize`."""

from __future__ import annotations

import click

from glm_doctor_quant.common.text import Text

from .. import checkpoints
from .help import command, option
from .output import ANY_PATH, Output, speaks
from .progress import progress_of
from .writing import calibration_option, group_size_option, out_option, report, trust_option


@command(
    Text(
        "Write a model in int4 or int8, with no GPU and little memory.",
        "把模型写成 int4 或 int8，无需 GPU，占用内存很少。",
    ),
    examples=(
        "glm-doctor quantize ./chatglm3-6b --out ./chatglm3-6b-int4 --bits 4",
        "glm-doctor quantize ./chatglm3-6b --out ./better --bits 4 --calibration chats.txt --trust-remote-code",
    ),
)
@click.argument("model", type=ANY_PATH)
@out_option
@option(
    "--bits", type=click.Choice(["4", "8"]), required=True, help=Text("The bits of each weight.", "每个权重的位数。")
)
@group_size_option
@calibration_option
@trust_option
@speaks
def quantize(
    output: Output,
    model: str,
    out: str,
    bits: str,
    group_size: int | None,
    calibration: str | None,
    trust_remote_code: bool,
) -> int:
    written = checkpoints.quantize(
        model,
        out,
        bits=int(bits),
        group_size=group_size,
        calibration=calibration,
        trust_remote_code=trust_remote_code,
        progress=progress_of(output),
    )
    return report(output, written)
