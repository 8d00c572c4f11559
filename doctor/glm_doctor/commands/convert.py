"""`glm-doctor convert`."""

from __future__ import annotations

from typing import Any

import click

from glm_doctor_quant.common.text import Text

from .. import checkpoints
from .help import command, option
from .output import ANY_PATH, Output, speaks
from .progress import progress_of
from .writing import (
    calibration_option,
    dtype_option,
    form_option,
    group_size_option,
    out_or_file_option,
    report,
    trust_option,
)


@command(
    Text(
        "Convert a model for llama.cpp and Ollama, for vLLM, or into transformers' native GLM.",
        "把模型转换为 llama.cpp 和 Ollama、vLLM 所用的格式，或 transformers 原生的 GLM。",
    ),
    Text(
        "gguf is one file for llama.cpp, with a Modelfile for Ollama beside it. compressed-tensors is a quantized "
        "folder for vLLM. native turns ChatGLM2, ChatGLM3 or GLM-4, or a LoRA adapter of theirs, into a folder that "
        "needs no remote code, only transformers 4.46 or later (4.48 for ChatGLM2-6B-32K).",
        "gguf 是供 llama.cpp 使用的文件，旁边附有 Ollama 的 Modelfile。compressed-tensors 是供 vLLM 使用的量化目录。"
        "native 把 ChatGLM2、ChatGLM3、GLM-4 或它们的 LoRA 适配器转换为不需要远程代码的目录，"
        "只需要 transformers 4.46 或更高版本（ChatGLM2-6B-32K 需要 4.48）。",
    ),
    examples=(
        "glm-doctor convert ./merged --to gguf --bits 4 --out ./model.gguf",
        "glm-doctor convert ./merged --to compressed-tensors --out ./for-vllm",
        "glm-doctor convert ./chatglm3-6b --out ./chatglm3-native",
        "glm-doctor convert ./lora --out ./lora-native --base ./chatglm3-native",
    ),
)
@click.argument("model", type=ANY_PATH)
@out_or_file_option
@form_option(checkpoints.FORMS)
@option(
    "--base",
    type=ANY_PATH,
    metavar="DIR",
    help=Text(
        "For an adapter: the converted model that it is to be loaded onto.",
        "转换适配器时使用：将要加载该适配器的、已转换的模型。",
    ),
)
@option("--bits", type=click.Choice(["4", "8"]), help=Text("Quantize the result.", "量化转换结果。"))
@group_size_option
@dtype_option
@calibration_option
@trust_option
@speaks
def convert(output: Output, model: str, out: str, bits: str | None, **options: Any) -> int:
    size = int(bits) if bits else None
    return report(output, checkpoints.convert(model, out, bits=size, progress=progress_of(output), **options))
