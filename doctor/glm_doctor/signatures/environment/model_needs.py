"""What a model or a checkpoint needs of the installed libraries."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from glm_doctor_quant.common.families import NATIVE_TYPES, family_of
from glm_doctor_quant.common.text import Text, verbatim

from ...facts.environment import Environment
from ...facts.target import Target
from ...knowledge.releases import first_release_with, newest
from .. import needs
from ..signature import Clue, Sighting, UnknownError, clues, signature_list
from .evidence import by_rules

SIGNATURES, define = signature_list()

NEEDS_OWN_CODE = Text(
    "No transformers has {name} built in: it needs the model's own code and `trust_remote_code=True`.",
    "任何版本的 transformers 都没有内置 {name}：它需要模型自带的代码和 `trust_remote_code=True`。",
)
CAME_WITH = Text("transformers {first} has {name}.", "transformers {first} 支持 {name}。")
NOT_YET = Text("No transformers up to {last} has this type.", "直到 {last} 的 transformers 都没有这个类型。")


def _when_it_came(values: Mapping[str, str]) -> Text | None:
    name = values["name"]
    if name in needs.NOT_BUILT_IN:
        return NEEDS_OWN_CODE.format(name=name)
    if first := first_release_with(name):
        return CAME_WITH.format(first=first, name=name)
    return NOT_YET.format(last=newest("transformers"))


def _unknown_model_type(environment: Environment, target: Target) -> Iterator[Sighting]:
    if target.kind == "gguf" or not target.model_type or target.model_type in needs.NOT_BUILT_IN or target.has_own_code:
        return
    if (is_known := environment.installation.model_types.get(target.model_type)) is None:
        raise UnknownError("transformers' model types could not be read", "无法读取 transformers 支持的模型类型")
    if not is_known:  # another library may register a type that transformers never had
        is_ours = family_of({"model_type": target.model_type}).model_type in NATIVE_TYPES
        is_certain = is_ours or first_release_with(target.model_type)
        evidence = verbatim(f"model_type: {target.model_type}; {environment.stated('transformers')}")
        yield Sighting("error" if is_certain else "warning", evidence, _when_it_came({"name": target.model_type}))


define(
    "model-type-unknown",
    Text("transformers does not know this kind of model", "transformers 不认识这种模型"),
    Text(
        "The checkpoint relies on code inside transformers that came with a later release.",
        "该权重依赖 transformers 内置的代码，而这些代码在更新的版本中才有。",
    ),
    Text(
        "Upgrade transformers. If you also use older ChatGLM models, run `glm-doctor check` on them afterwards.",
        "升级 transformers。如果你还在使用较早的 ChatGLM 模型，升级后请对它们运行 `glm-doctor check`。",
    ),
    Text(
        "Editing `model_type`, or `trust_remote_code=True` where the model has no code.",
        "修改 `model_type`，或在模型没有自带代码时使用 `trust_remote_code=True`。",
    ),
    area="model",
    log=(
        Clue("has model type `{name}` but Transformers does not recognize", detail=_when_it_came),
        Clue("Transformers does not recognize this architecture"),
        Clue(
            "KeyError: '{name}'",
            when=lambda values: bool(re.fullmatch(r"glm\w*", values["name"]) and first_release_with(values["name"])),
            detail=_when_it_came,
        ),
        Clue(
            "KeyError: '{name}'",
            also=("configuration_auto.py",),
            when=lambda values: bool(first_release_with(values["name"])),
            detail=_when_it_came,
        ),
        Clue("cannot import name 'Glm{name}' from 'transformers'"),
    ),
    in_target=_unknown_model_type,
    target_needs=(needs.BUILT_IN,),
)

define(
    "torch-load-weights-only",
    Text("torch refuses the objects in a pickled file", "torch 拒绝加载 pickle 文件中的对象"),
    Text(
        "From 2.6, `torch.load` takes only tensors and plain data by default. Trainer's rng_state.pth holds NumPy objects, which transformers allows only from 4.47.",
        "从 2.6 起，`torch.load` 默认只接受张量和简单数据。Trainer 的 rng_state.pth 含有 NumPy 对象，而 transformers 从 4.47 起才把它们列入白名单。",
    ),
    Text(
        "To resume, use transformers 4.47 or later, or move rng_state*.pth out of the checkpoint, which changes only the random order. For another file of your own, allow the named types with `torch.serialization.add_safe_globals`.",
        "要恢复训练，请使用 transformers 4.47 及以上版本，或把 rng_state*.pth 移出检查点目录（只影响随机顺序）。对你自己的其他文件，用 `torch.serialization.add_safe_globals` 放行报错中的类型。",
    ),
    Text(
        "`weights_only=False` on a downloaded file, which can then run code.",
        "对下载来的文件使用 `weights_only=False`：文件可以借此执行代码。",
    ),
    area="libraries",
    log=(
        *clues("Unsupported global: GLOBAL", "was not an allowed global by default"),
        Clue("Weights only load failed", unless=("Unsupported operand",), wrapper=True),
    ),
    in_environment=by_rules("torch-load-weights-only"),
    environment_needs=(needs.TORCH, needs.TRANSFORMERS),
)
