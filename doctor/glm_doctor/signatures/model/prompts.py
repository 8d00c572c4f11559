"""Failures on the way from a conversation to ids."""

from __future__ import annotations

from collections.abc import Iterator

from glm_doctor_quant.common.text import Text, verbatim

from ...facts.environment import Environment
from ...facts.target import Target
from .. import needs
from ..signature import Clue, Sighting, clues, signature_list

SIGNATURES, define = signature_list()
FIRST_SOUND_TIKTOKEN = "0.5"
# It is never called passed: a template that we do not know may be wrong too.
NAMES_A_TEMPLATE = needs.Need(
    lambda environment, target: False,
    Text("only well-known templates are held against models that are known", "只会把常见的模板与已知的模型进行比对"),
    leaves_a_gap=False,
)

define(
    "prompt-template-mismatch",
    Text("The framework's prompt template does not fit the model", "训练框架的提示词模板与模型不匹配"),
    Text(
        "A chat model knows one form of prompt. With another it answers badly or does not stop, and a fine-tune works only with that same template. A template of your own needs `{{content}}` in each message's slot.",
        "对话模型只认识一种提示词格式。换用其他格式，回答会变差或停不下来，微调出的模型也只能配合同一个模板使用。自定义模板的每条消息中都必须含有 `{{content}}`。",
    ),
    Text(
        "Set `template` to the model's own, as your release of the framework names it. Use the same one to train, to chat and to export.",
        "把 `template` 设为该模型自己的模板（名称以你所用的框架版本为准），并在训练、对话和导出时使用同一个。",
    ),
    Text(
        "Training for longer, or `template: default` to get past an error.",
        "延长训练，或为了绕过报错而改用 `template: default`。",
    ),
    log=(
        Clue("A placeholder is required in the string formatter"),
        Clue(
            "ValueError: Template {name} does not exist",
            also=("llamafactory", "llmtuner", "get_template_and_fix_tokenizer"),
            alone=True,
            when=lambda values: values["name"].isidentifier(),
            detail=Text(
                "This release of LLaMA-Factory has no template {name}: new models need a later one, and old models an earlier one.",
                "当前版本的 LLaMA-Factory 没有 {name} 模板：新模型需要更新的版本，旧模型则需要更早的版本。",
            ),
        ),
    ),
    in_code="warning",
    repairs=("use-the-models-template",),
    code_needs=(NAMES_A_TEMPLATE,),
)


def _old_tiktoken(environment: Environment, target: Target) -> Iterator[Sighting]:
    if "tiktoken" in target.imports and environment.has("tiktoken", f"<{FIRST_SOUND_TIKTOKEN}"):
        yield Sighting("error", verbatim(environment.stated("tiktoken")))


define(
    "tiktoken-too-old",
    Text("This tiktoken crashes on Chinese text", "当前 tiktoken 处理中文时会崩溃"),
    Text(
        "Before 0.5, its regular expressions fail on the pattern with which GLM-4 cuts text into words.",
        "0.5 之前，它的正则表达式引擎无法正确处理 GLM-4 的分词规则。",
    ),
    Text("Upgrade it: `pip install -U tiktoken`.", "升级它：`pip install -U tiktoken`。"),
    Text("Changing the prompt, or downloading the model again.", "修改提示词，或重新下载模型。"),
    area="libraries",
    log=(
        Clue("regex-1.8.1/src/dfa.rs", also=("panicked at",), unless=("tokenizers/src",)),
        *clues("is not a char boundary", "PanicException: index out of bounds", also=("tiktoken/core.py", "_core_bpe")),
    ),
    has_package_plan=True,
    in_target=_old_tiktoken,
    target_needs=(needs.MODEL, needs.installed("tiktoken"), needs.ALL_CODE),
)
