"""Failures of a script that was written for other releases of the libraries. The advice comes from their history."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from glm_doctor_fixes.libraries import about_attribute, about_flags, about_import, about_keyword, keyword_row
from glm_doctor_quant.common.text import Text

from .signature import Clue, clues, signature_list

SIGNATURES, define = signature_list()
Values = Mapping[str, str]
Advice = Callable[[Values], "Text | None"]
OF_TRAINER = r"\w*(?:Trainer|TrainingArguments)\w*|(?:SFT|DPO|GRPO|KTO|ORPO|Reward)Config"
OF_A_MODEL = r"(?!DataCollator|Peft|Lora)\w+(?:Model|For[A-Z]\w+)\.__init__"
NOT_THE_LIBRARY = ("(unknown location)", "partially initialized module")
IN_A_LIBRARY = Text(
    "If the failing line lies in another library, such as trl, move that one to a release of the same time.",
    "如果出错的那一行位于 trl 等其他库中，请把那个库换成同一时期的版本。",
)
BY_THE_SOURCE = Text(
    "Change the code for the installed release, or install the release that it was written for. {other}",
    "请按已安装的版本修改代码，或安装代码原本对应的版本。{other}",
).format(other=IN_A_LIBRARY)


def _last_name(text: str) -> str:
    """Such as `Trainer`, of "type object 'Trainer'" or "'Trainer' object"."""
    return ["", *re.findall(r"[\w.]+", re.sub(r"\bobject\W*$", "", text))][-1]


def _first_name(text: str) -> str:
    return [*re.findall(r"\w+(?:\.\w+)*", text), ""][0]


def _import(values: Values) -> Text | None:
    module = _first_name(values["module"])
    if "name" in values:
        return about_import(module, _first_name(values["name"]))
    return about_import(*module.rsplit(".", 1)) if "." in module else None


def _member_of_a_module(values: Values) -> Text | None:
    return about_import(_last_name(values["owner"]), _first_name(values["name"]))


def _keyword(values: Values) -> Text | None:
    return about_keyword(_last_name(values["owner"]), values["name"])


def _attribute(values: Values) -> Text | None:
    return about_attribute(_last_name(values["owner"]), _first_name(values["name"]))


def _keyword_of(function: str) -> Advice:
    return lambda values: about_keyword(function, values["name"])


def _known(text: str, advice: Advice, owner: str = "", wrapper: bool = True, **options: Any) -> Clue:
    """A clue that holds where the history knows the name. A signature that knows the words better ranks above it."""

    def holds(values: Values) -> bool:
        return bool(re.match(owner, _last_name(values.get("owner", "")))) and advice(values) is not None

    return Clue(text, when=holds, detail=advice, wrapper=wrapper, **options)


UNEXPECTED = "TypeError: {owner}() got an unexpected keyword argument '{name}'"
UNNAMED = "TypeError: __init__() got an unexpected keyword argument '{name}'"
NO_ATTRIBUTE = "AttributeError: {owner} has no attribute {name}"

define(
    "trainer-copied",
    Text("The project carries its own copy of an old Trainer", "项目自带了一份旧版 Trainer 的副本"),
    Text(
        "The copy is made from parts of transformers that have changed since, so no rewrite of its imports makes it run.",
        "这份副本依赖 transformers 的内部实现，而这些实现已经改变，所以只改导入语句无法让它运行。",
    ),
    Text(
        "If glm-doctor has changed the project's files, run `glm-doctor undo` first. To stay on today's libraries, replace the copy with a subclass of the library's Trainer that keeps only the project's own changes.",
        "如果 glm-doctor 已修改过项目文件，请先运行 `glm-doctor undo`。若想继续使用当前的库，请把副本换成库中 Trainer 的子类，只保留项目自己的改动。",
    ),
    Text("Repairing its imports one by one.", "逐个修复它的导入语句。"),
    leads_to=("removed-import", "trainer-api-changed"),
    comes_first=True,
)

define(
    "removed-import",
    Text("The script imports a name that the installed library lacks", "脚本导入了当前库中不存在的名称"),
    Text(
        "It was removed or moved, or the library is older than the script.",
        "该名称已被删除或移动，也可能是库比脚本更旧。",
    ),
    BY_THE_SOURCE,
    Text("Installing a package of that name, or downgrading every library.", "安装同名的包，或把所有库都降级。"),
    log=(
        Clue(
            "cannot import name 'prepare_model_for_int8_training'",
            detail=lambda _: about_import("peft", "prepare_model_for_int8_training"),
        ),
        _known("cannot import name '{name}' from '{module}'", _import, unless=NOT_THE_LIBRARY),
        # transformers 5 serves this one from another module, which has no file of that name.
        _known(
            "cannot import name '{name}' from 'transformers.tokenization_utils'",
            lambda values: about_import("transformers.tokenization_utils", values["name"]),
        ),
        _known("No module named '{module}'", _import, unless=("is not a package",)),
        _known(NO_ATTRIBUTE, _member_of_a_module, unless=NOT_THE_LIBRARY),
        # At the top level, a name that no release has had may be a typo.
        *clues(
            "cannot import name '{name}' from 'transformers.{module}'",
            "cannot import name '{name}' from 'peft.{module}'",
            when=lambda values: all(re.fullmatch(r"[\w.]+", text) for text in values.values()),
            unless=NOT_THE_LIBRARY,
            wrapper=True,
        ),
    ),
    repairs=("update-imports",),
)

define(
    "trainer-api-changed",
    Text("The script was written for another release's Trainer", "脚本是为其他版本的 Trainer 编写的"),
    Text(
        "Trainer's arguments, attributes and methods change from release to release.",
        "Trainer 的参数、属性和方法会随版本变化。",
    ),
    Text(
        "Make the same change wherever the old name stands: in the scripts, their JSON or YAML arguments and their command lines. {other}",
        "旧名称出现的地方都要同样修改：脚本、JSON 或 YAML 参数文件以及命令行。{other}",
    ).format(other=IN_A_LIBRARY),
    Text(
        "Deleting an argument that was only renamed, which changes the run unnoticed.",
        "直接删掉只是改了名的参数：训练过程会悄悄改变。",
    ),
    log=(
        _known(UNEXPECTED, _keyword, OF_TRAINER, wrapper=False),
        # The same words, pasted without the start of their line.
        *(
            _known(
                f"{cls}.__init__() got an unexpected keyword argument '{{name}}'",
                _keyword_of(f"{cls}.__init__"),
                unless=("TypeError",),
            )
            for cls in (
                "TrainingArguments",
                "SFTTrainer",
                "DPOTrainer",
                "Trainer",
                "SFTConfig",
                "DPOConfig",
                "GRPOConfig",
            )
        ),
        _known(NO_ATTRIBUTE, _attribute, OF_TRAINER, wrapper=False),
        # A subclass may have any name, and before Python 3.10 the message has none.
        Clue(
            "__init__() got an unexpected keyword argument '{name}'",
            unless=("Accelerator", "Trainer.__init__()"),
            when=lambda values: keyword_row("transformers", "TrainingArguments()", values["name"]) is not None,
            detail=_keyword_of("TrainingArguments.__init__"),
            wrapper=True,
        ),
        _known(UNNAMED, _keyword_of("Trainer.__init__"), also=("Trainer",)),
        _known(UNNAMED, _keyword_of("TrainingArguments.__init__"), also=("TrainingArguments",)),
        _known(
            "are not used by the HfArgumentParser: [{name}]", lambda values: about_flags(values["name"]), wrapper=False
        ),
        Clue(
            "got an unexpected keyword argument 'num_items_in_batch'",
            detail=Text(
                "From transformers 4.46, Trainer calls `compute_loss` with `num_items_in_batch`, so an override must take that too.",
                "从 transformers 4.46 起，Trainer 调用 `compute_loss` 时会传入 `num_items_in_batch`，重写的方法也必须接受。",
            ),
            wrapper=True,
        ),
        Clue(
            "but you didn't pass an `eval_dataset` to `Trainer`",
            detail=Text(
                "Trainer now refuses this at the start, and not at the first evaluation: give the script its evaluation data, or set `eval_strategy` to `no`.",
                "Trainer 现在一开始就会拒绝，而不是等到第一次评估：请给脚本提供评估数据，或把 `eval_strategy` 设为 `no`。",
            ),
        ),
        *clues(
            "_maybe_log_save_evaluate() takes",
            "_maybe_log_save_evaluate() missing",
            "_maybe_log_save_evaluate() got an unexpected",
            "_get_train_sampler() takes 1 positional argument but 2",
            "Trainer.log() takes 2 positional arguments but 3",
        ),
        Clue("training_step() takes 3 positional arguments but 4", unless=("lightning",)),
        Clue("log() takes 2 positional arguments but 3", also=("trainer",)),
    ),
    repairs=("update-training-arguments", "update-launch-options", "update-trainer"),
)

define(
    "load-in-kbit-kwarg",
    Text("`from_pretrained` does not take this keyword", "`from_pretrained` 不接受这个参数"),
    Text(
        "A keyword that this release does not know is handed on to the model's constructor. And `load_in_4bit` or `load_in_8bit` never goes together with a `quantization_config`.",
        "当前版本不认识的参数会被转交给模型的构造函数。另外，`load_in_4bit` 或 `load_in_8bit` 不能与 `quantization_config` 同时使用。",
    ),
    Text(
        "Pass only what this release takes. To quantize, that is `quantization_config=BitsAndBytesConfig(...)` alone.",
        "只传入当前版本支持的参数。量化时只传入 `quantization_config=BitsAndBytesConfig(...)`。",
    ),
    Text(
        "Deleting `load_in_4bit`, which loads the model at full size.",
        "直接删掉 `load_in_4bit`：模型会以完整大小加载。",
    ),
    log=(
        *(
            Clue(
                f"__init__() got an unexpected keyword argument '{name}'",
                detail=lambda _, name=name: about_keyword("AutoModel.from_pretrained", name),  # type: ignore[misc]
            )
            for name in ("load_in_4bit", "load_in_8bit", "use_flash_attention_2")
        ),
        _known(UNEXPECTED, _keyword, OF_A_MODEL),
        _known(UNNAMED, _keyword_of("AutoModel.from_pretrained"), also=("from_pretrained",)),
        Clue("as a kwarg when passing `quantization_config`"),
        Clue("can't pass `load_in_4bit`or `load_in_8bit` as a kwarg"),
    ),
    repairs=("update-load-keywords", "update-calls"),
)

define(
    "library-api-changed",
    Text(
        "The script uses a keyword or an attribute that the installed library lacks",
        "脚本使用了当前库中不存在的参数或属性",
    ),
    Text(
        "It was removed or renamed, or the library is older than the script.",
        "它已被删除或改名，也可能是库比脚本更旧。",
    ),
    BY_THE_SOURCE,
    Text("Editing the installed library, or downgrading every library.", "修改已安装的库，或把所有库都降级。"),
    log=(
        _known(UNEXPECTED, _keyword, f"(?!{OF_TRAINER}|{OF_A_MODEL}|__init__)"),
        _known(NO_ATTRIBUTE, _attribute, f"(?!{OF_TRAINER})[A-Z]"),
        _known(UNNAMED, _keyword_of("load_dataset"), also=("load_dataset",)),
        _known("doesn't have a '{name}' key", _keyword_of("load_dataset"), also=("BuilderConfig",)),
    ),
    repairs=("update-calls",),
)
