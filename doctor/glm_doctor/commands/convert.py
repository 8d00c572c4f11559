"""`glm-doctor convert`."""

from __future__ import annotations

import click

from .. import checkpoints
from .output import ANY_PATH, Output, speaks
from .progress import progress_of
from .writing import dtype_option, out_option, report


@click.command()
@click.argument("model", type=ANY_PATH)
@out_option
@click.option(
    "--base", type=ANY_PATH, metavar="DIR", help="For an adapter: the converted model that it is to be loaded onto."
)
@dtype_option
@speaks
def convert(output: Output, model: str, out: str, base: str | None, dtype: str | None) -> int:
    """Turn ChatGLM2, ChatGLM3 or GLM-4, or a LoRA adapter of theirs, into transformers' native GLM.

    The result needs no remote code and no glm-doctor, only transformers 4.46 or later (4.48 for ChatGLM2-6B-32K).

    \b
    glm-doctor convert ./chatglm3-6b --out ./chatglm3-native
    glm-doctor convert ./lora --out ./lora-native --base ./chatglm3-native
    """
    return report(output, checkpoints.convert(model, out, base=base, dtype=dtype, progress=progress_of(output)))
