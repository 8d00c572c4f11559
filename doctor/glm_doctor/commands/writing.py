"""What `merge`, `quantize` and `convert` share: their options and their report."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import click

from glm_doctor_quant.checkpoint.reading import FLOAT_DTYPES
from glm_doctor_quant.common.text import Text

from ..checkpoints import Written
from .help import option
from .output import ANY_PATH, Output

WROTE = Text("Wrote {out}: {size:,.1f} MiB{bits}.", "已写入 {out}：{size:,.1f} MiB{bits}。")
BITS = Text(", int{bits}", "，int{bits}")
IN_GROUPS = Text(", int{bits} in groups of {size}", "，int{bits}，每 {size} 个权重一组")
CHANGE_KEPT = Text(
    "{share:.1%} of the adapter's change survived rounding. Rounding error is {noise:.2f} times that change.",
    "舍入后保留了适配器改动的 {share:.1%}。舍入误差是该改动的 {noise:.2f} 倍。",
)
DIVERGENCE = Text(
    "KL from the float model: {kl:.4f} nats a token, on {tokens:,} held-out tokens.",
    "与浮点模型的 KL 散度：每个 token {kl:.4f} nats（{tokens:,} 个留出 token）。",
)

out_option = option(
    "--out",
    required=True,
    type=ANY_PATH,
    metavar="DIR",
    help=Text("The folder to write. It must not exist yet.", "要写入的目录，不能已经存在。"),
)
out_or_file_option = option(
    "--out",
    required=True,
    type=ANY_PATH,
    metavar="PATH",
    help=Text(
        "The folder, or the .gguf file, to write. It must not exist yet.", "要写入的目录或 .gguf 文件，不能已经存在。"
    ),
)
dtype_option = option(
    "--dtype",
    type=click.Choice(FLOAT_DTYPES),
    help=Text("Of the float weights.  [default: the model's own]", "浮点权重的数据类型。  [默认：模型自身的类型]"),
)
group_size_option = option(
    "--group-size",
    type=int,
    metavar="N",
    help=Text(
        "The weights that share a scale. 0 is a row, as ChatGLM has it.  [default: 32 for int4, 0 for int8]",
        "共用一个缩放系数的权重个数。0 表示整行，即 ChatGLM 自己的格式。  [默认：int4 为 32，int8 为 0]",
    ),
)
calibration_option = option(
    "--calibration",
    type=ANY_PATH,
    metavar="TEXT_FILE",
    help=Text("Run GPTQ on this text, for a much closer result.", "用这份文本运行 GPTQ，结果会更接近原模型。"),
)
trust_option = option(
    "--trust-remote-code",
    is_flag=True,
    help=Text("Let calibration run the model's own code.", "允许校准过程运行模型自带的代码。"),
)


def form_option(forms: tuple[str, ...]) -> Callable[[Any], Any]:
    words = Text(
        "The form to write.  [default: gguf if --out ends in .gguf, else {usual}]",
        "要写出的格式。  [默认：--out 以 .gguf 结尾时为 gguf，否则为 {usual}]",
    )
    return option("--to", type=click.Choice(forms), help=words.format(usual=forms[0]))


def report(output: Output, written: Written) -> int:
    form = IN_GROUPS if written.group_size else BITS
    bits = form.format(bits=written.bits, size=written.group_size) if written.bits else ""
    output.say(WROTE.format(out=written.out, size=written.bytes / 2**20, bits=bits))
    if written.survived is not None:
        output.say(CHANGE_KEPT.format(share=written.survived, noise=written.noise))
    if written.kl is not None:
        output.say(DIVERGENCE.format(kl=written.kl, tokens=written.held_out_tokens))
    for note in written.notes:
        output.say(note)
    notes = [note(output.language) for note in written.notes]
    output.data(findings=[], **asdict(written) | {"out": str(written.out), "notes": notes})
    return 0
