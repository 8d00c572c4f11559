"""`glm-doctor merge`."""

from __future__ import annotations

import click

from .. import checkpoints
from .output import ANY_PATH, Output, speaks
from .progress import progress_of
from .writing import dtype_option, out_option, report


@click.command()
@click.argument("base", type=ANY_PATH)
@click.argument("adapter", type=ANY_PATH)
@out_option
@click.option("--bits", type=click.Choice(["4", "8"]), help="Quantize the result.  [default: as the base is]")
@dtype_option
@speaks
def merge(output: Output, base: str, adapter: str, out: str, bits: str | None, dtype: str | None) -> int:
    """Merge a LoRA adapter into its base model, with no GPU and little memory.

    BASE and ADAPTER are folders, or ids in a download cache. No model code is run.

    \b
    glm-doctor merge ./chatglm2-6b ./lora --out ./merged
    glm-doctor merge ./chatglm2-6b ./lora --out ./merged-int4 --bits 4
    """
    size = int(bits) if bits else None
    return report(output, checkpoints.merge(base, adapter, out, bits=size, dtype=dtype, progress=progress_of(output)))
