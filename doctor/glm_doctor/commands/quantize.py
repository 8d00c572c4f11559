"""`glm-doctor quantize`."""

from __future__ import annotations

import click

from glm_doctor_quant.common.text import Text

from .. import checkpoints
from .help import command, option
from .output import ANY_PATH, Output, speaks
from .progress import progress_of
from .writing import out_option, report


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
@option(
    "--calibration",
    type=ANY_PATH,
    metavar="TEXT_FILE",
    help=Text("Run GPTQ on this text, for a much closer result.", "用这份文本运行 GPTQ，结果会更接近原模型。"),
)
@option(
    "--trust-remote-code",
    is_flag=True,
    help=Text("Let calibration run the model's own code.", "允许校准过程运行模型自带的代码。"),
)
@speaks
def quantize(output: Output, model: str, out: str, bits: str, calibration: str | None, trust_remote_code: bool) -> int:
    written = checkpoints.quantize(
        model,
        out,
        bits=int(bits),
        calibration=calibration,
        trust_remote_code=trust_remote_code,
        progress=progress_of(output),
    )
    return report(output, written)
