"""Failures of a model that has lost something of the one that it was made from."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from glm_doctor_fixes import RESTORE_SETTINGS
from glm_doctor_quant.common.text import Text

from ...facts.environment import Environment
from ...facts.original import Comparison, Part
from ...facts.target import Target
from ..needs import Need
from ..signature import Clue, Sighting, Signature, clues, signature_list

HAS_ORIGINAL = Need(
    lambda environment, target: target.comparison,
    Text("no target was compared with its original", "没有目标与其原模型做过比较"),
    leaves_a_gap=False,
)
HAS_TOKENIZERS = Need(
    lambda environment, target: target.comparison and target.comparison.has_tokenizers,
    Text("the model or its original has no tokenizer", "模型或其原模型没有分词器"),
)
SIGNATURES, define = signature_list(
    area="model", repairs=(RESTORE_SETTINGS.name,), target_needs=(HAS_ORIGINAL, HAS_TOKENIZERS)
)
THE_ORIGINAL = Text(
    "The original is {name}. If you trained with this change, keep it. Otherwise:",
    "原模型是 {name}。如果训练时就使用了这项改动，请保留它。否则：",
)


def sightings(comparison: Comparison, part: Part) -> Iterator[Sighting]:
    for found in comparison.differences:
        if found.part == part:
            repair = RESTORE_SETTINGS.name if found.restored_by else None
            yield Sighting(found.severity, found.evidence, THE_ORIGINAL.format(name=comparison.original), repair)


def _differences(part: Part, environment: Environment, target: Target) -> Iterator[Sighting]:
    if target.comparison:
        yield from sightings(target.comparison, part)


TOKENS = define(
    "token-ids-changed",
    Text("The tokenizer gives other ids than the original's", "分词器给出的 id 与原模型不同"),
    Text(
        "An export dropped or renumbered tokens, or the files are another model's. The weights still expect the old ids.",
        "导出时丢失了 token 或改变了编号，或者这些文件属于另一个模型。而权重仍然使用原来的 id。",
    ),
    Text(
        "Copy the tokenizer's files from the original, or from the training run if that added tokens.",
        "从原模型复制分词器文件；如果训练时添加过 token，则从训练的输出目录复制。",
    ),
    Text("Resizing the embeddings.", "调整词嵌入的大小。"),
    in_target=partial(_differences, "tokenizer"),
)

CONFIG = define(
    "config-changed",
    Text("The config makes the model compute otherwise than its original", "配置使模型的计算与原模型不同"),
    Text(
        "A merge, a conversion or an edit lost or changed a setting. The model still loads, and answers worse, with wrong rope settings most of all on long texts.",
        "合并、转换或手动编辑丢失或改变了某项设置。模型仍能加载，但回答会变差；rope 设置有误时在长文本上尤其明显。",
    ),
    Text(
        "Give config.json the original's values. If they are the same already, copy the original's modeling file.",
        "把 config.json 中的这些值改回原模型的值。如果它们本来就相同，请复制原模型的 modeling 文件。",
    ),
    Text("Training again, or changing the sampling settings.", "重新训练，或调整采样参数。"),
    in_target=partial(_differences, "config"),
    target_needs=(HAS_ORIGINAL,),
)

CHAT = define(
    "chat-template-replaced",
    Text("The chat template or the stop ids are not the original's", "对话模板或停止 id 与原模型不同"),
    Text(
        "Training frameworks export their own short template in place of the model's, and some exports leave it or generation_config.json behind. Tool calls then fail, prompts have another form, or replies do not end.",
        "训练框架导出时会用自己的简化模板替换模型的模板，有些导出则会漏掉模板或 generation_config.json。于是工具调用失败、提示词格式改变，或者回复停不下来。",
    ),
    Text(
        "Copy the chat template and `eos_token_id` from the original. `glm-doctor check ORIGINAL MODEL` shows what differs.",
        "从原模型复制对话模板和 `eos_token_id`。运行 `glm-doctor check 原模型 模型` 可查看差异。",
    ),
    Text(
        "Passing an empty `content`, which hides the error and still leaves out the tools.",
        "传入空的 `content`：报错消失了，但工具仍然不在提示词中。",
    ),
    log=(
        # A message that calls a tool has no content, which only the model's own template allows for.
        Clue('can only concatenate str (not "NoneType") to str', also=("in top-level template code",)),
        *clues(
            "because tokenizer.chat_template is not set",
            "default chat template is no longer allowed",
            detail=Text(
                "A base model or an early chat model may never have had a template. Then give it one in its own prompt format.",
                "基座模型或早期的对话模型可能本来就没有模板。这时请按它自己的提示词格式提供一个。",
            ),
        ),
    ),
    in_target=partial(_differences, "chat"),
)

OF_PART: dict[Part, Signature] = {"tokenizer": TOKENS, "config": CONFIG, "chat": CHAT}
