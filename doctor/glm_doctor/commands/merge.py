"""`glm-doctor merge`."""

from __future__ import annotations

from typing import Any

import click

from glm_doctor_quant.common.text import Text

from .. import checkpoints
from .help import command, option
from .output import ANY_PATH, Output, speaks
from .progress import progress_of
from .writing import dtype_option, form_option, group_size_option, out_or_file_option, report


@command(
    Text(
        "Merge a LoRA adapter into its base model, with no GPU and little memory.",
        "把 LoRA 适配器合并到基座模型中，无需 GPU，占用内存很少。",
    ),
    Text(
        "BASE and ADAPTER are folders, or ids in a download cache. No model code is run.",
        "BASE 和 ADAPTER 是目录，或下载缓存中的 id。不会运行模型代码。",
    ),
    examples=(
        "glm-doctor merge ./chatglm2-6b ./lora --out ./merged",
        "glm-doctor merge ./chatglm2-6b ./lora --out ./merged-int4 --bits 4",
        "glm-doctor merge ./chatglm2-6b ./lora --out ./model.gguf --bits 4",
    ),
)
@click.argument("base", type=ANY_PATH)
@click.argument("adapter", type=ANY_PATH)
@out_or_file_option
@form_option(checkpoints.MERGED_FORMS)
@option(
    "--bits",
    type=click.Choice(["4", "8"]),
    help=Text("Quantize the result.  [default: as the base is]", "量化合并结果。  [默认：与基座模型相同]"),
)
@group_size_option
@dtype_option
@speaks
def merge(output: Output, base: str, adapter: str, out: str, bits: str | None, **options: Any) -> int:
    size = int(bits) if bits else None
    return report(output, checkpoints.merge(base, adapter, out, bits=size, progress=progress_of(output), **options))
