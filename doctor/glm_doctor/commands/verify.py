"""`glm-doctor verify`."""

from __future__ import annotations

from typing import Any

import click

from glm_doctor_quant.checkpoint.reading import FLOAT_DTYPES
from glm_doctor_quant.common.text import Text, verbatim

from .. import verification
from ..ignore import ignored_ids, without
from ..report.markup import Public
from ..report.text import totals_line
from .help import command, option
from .output import ANY_PATH, Output, ignore_option, speaks
from .progress import progress_of


@command(
    Text("Run the real weights, and find faults that raise no error.", "运行真实权重，找出不报错的故障。"),
    Text(
        "It is for a model that prints garbage, never stops, got worse, or did not change. The weights are read a "
        "little at a time, so a laptop is enough. "
        "A GGUF file is compared with its original, and not run. Nothing is written.",
        "适用于输出乱码、停不下来、效果变差或毫无变化的模型。权重分批读取，笔记本电脑即可运行。"
        "GGUF 文件只与原模型比较，不会被运行。不会写入任何内容。",
    ),
    examples=(
        "glm-doctor verify ./glm-4-9b-chat --trust-remote-code",
        "glm-doctor verify ./base --adapter ./lora --data train.jsonl",
        "glm-doctor verify ./merged --against ./base --adapter ./lora",
        "glm-doctor verify ./merged.gguf --against ./merged",
    ),
)
@click.argument("model", type=ANY_PATH)
@option(
    "--against",
    type=ANY_PATH,
    metavar="ORIGINAL",
    help=Text("The model that this one was made from.", "该模型所源自的原始模型。"),
)
@option(
    "--adapter",
    type=ANY_PATH,
    metavar="DIR",
    help=Text(
        "A LoRA adapter for MODEL, or the one merged into it.", "用于 MODEL 的 LoRA 适配器，或已合并进 MODEL 的适配器。"
    ),
)
@option(
    "--data",
    type=ANY_PATH,
    metavar="FILE",
    help=Text("Training data, as JSON or JSON Lines.", "训练数据，格式为 JSON 或 JSON Lines。"),
)
@option(
    "--length",
    type=int,
    metavar="TOKENS",
    help=Text(
        "Where training cuts a sample.  [default: the model's limit]", "训练时样本的截断长度。  [默认：模型的上限]"
    ),
)
@option(
    "--dtype",
    type=click.Choice(FLOAT_DTYPES),
    help=Text("That you run it in.  [default: the model's own]", "运行模型所用的数据类型。  [默认：模型自身的类型]"),
)
@option(
    "--trust-remote-code",
    is_flag=True,
    help=Text("Run the model's own code, if it has any.", "运行模型自带的代码（如果有）。"),
)
@ignore_option
@speaks
def verify(output: Output, model: str, **options: Any) -> int:
    ignored = ignored_ids(output.ignore)  # a mistyped id is refused before the long work
    result = verification.verify(model, **options, language=output.language, progress=progress_of(output))
    report = without(result, ignored)
    if not report.errors:  # else the report begins with the worst of them
        output.answer(report)
    status = output.report(report, verbose=True, summary=result.summary, measurements=result.measurements)
    output.lines([" "])
    for line in result.summary:
        output.say(verbatim(line))
    output.lines(["", Public(totals_line(report, output.language))])
    return status
