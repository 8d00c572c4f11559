"""The failures that a folder can have too, with the causes and the remedy that they have in a GGUF file."""

from __future__ import annotations

from dataclasses import replace

from glm_doctor_quant.common.text import Text

from ...signatures import SIGNATURES
from ...signatures.model import measured, original
from ...signatures.signature import Signature

CONVERT_AGAIN = Text(
    "Convert the original again: `glm-doctor convert ORIGINAL --to gguf --out MODEL.gguf`.",
    "请重新转换原模型：`glm-doctor convert 原模型 --to gguf --out 模型.gguf`。",
)


def _in_a_file(signature: Signature, cause: Text) -> Signature:
    return replace(signature, cause=cause, remedy=CONVERT_AGAIN, repairs=())


CORRUPT = SIGNATURES["weights-file-corrupt"]
MISSING = _in_a_file(
    measured.MISSING,
    Text(
        "The converter left them out, or the file is another model's. llama.cpp refuses the file, or runs without a "
        "bias or an output layer and gives no warning.",
        "转换程序漏掉了这些权重，或者该文件属于另一个模型。llama.cpp 会拒绝加载；若缺少的是偏置或输出层，则照常运行。",
    ),
)
WEIGHTS_DIFFER = _in_a_file(
    measured.WEIGHTS_DIFFER,
    Text(
        "The converter swapped, reordered or rescaled them, the file is damaged, or it was made from another folder.",
        "转换程序交换、重排或缩放了这些权重，文件已损坏，或者它是从另一个目录转换而来的。",
    ),
)
CONFIG = _in_a_file(
    original.CONFIG,
    Text(
        "The converter looked for a setting under another name, and wrote a default. The model then answers worse, "
        "with wrong rope settings most of all on long texts.",
        "转换程序按别的名称查找某项设置，于是写入了默认值。模型的回答会因此变差；rope 设置有误时在长文本上尤其明显。",
    ),
)
TOKENS = _in_a_file(
    original.TOKENS,
    Text(
        "The converter dropped or renumbered tokens, gave them the wrong type, or read another model's tokenizer.",
        "转换程序丢失了 token、改变了编号、标错了类型，或者读取了另一个模型的分词器。",
    ),
)
TOKENIZER_DIFFERS = _in_a_file(
    measured.TOKENIZER_DIFFERS,
    Text(
        "The file has another pre-tokenizer, other merges or scores, or adds another token or blank to each text.",
        "文件中的预分词器、合并规则或分数与原模型不同，或者在每段文本前后添加了不同的 token 或空格。",
    ),
)
CHAT = _in_a_file(
    original.CHAT,
    Text(
        "The converter left out the chat template or wrote another, so the model gets prompts in a form that it was "
        "not trained on.",
        "转换程序漏掉了对话模板或写入了别的模板，模型收到的提示词格式与训练时不同。",
    ),
)
RUNAWAY = _in_a_file(
    SIGNATURES["runaway-or-garbage-output"],
    Text(
        "llama.cpp stops at the file's eos, eot and eom ids, and at a few tokens that it knows by name. It never "
        "reads generation_config.json.",
        "llama.cpp 只在文件的 eos、eot、eom id 以及少数它按名称识别的 token 处停止，不会读取 generation_config.json。",
    ),
)
