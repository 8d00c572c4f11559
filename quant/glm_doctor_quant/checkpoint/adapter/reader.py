"""Open a peft adapter's folder, and refuse the kinds that are not a change to a model's weights."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...common.text import DoctorError
from ..files.reader import read_weights
from ..files.settings import read_settings, setting
from ..files.shards import ADAPTER_CONFIG, ADAPTER_FILES
from ..files.weight import Weight, in_tiles, require_finite
from .base_model import BaseModel
from .keys import LayerId, group_keys
from .matching import Match
from .settings import is_lora, other_maths, value_for

SETTING_KINDS = {"r": int, "rank_pattern": dict, "alpha_pattern": dict, "modules_to_save": list, "enable_lora": list}
INITS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")


@dataclass(frozen=True)
class Layer:
    """The LoRA tensors of one module."""

    id: LayerId
    parts: dict[str, Weight]

    @property
    def module(self) -> str:
        return self.id.module


@dataclass(frozen=True)
class Adapter:
    folder: Path
    config: dict[str, Any]
    weights: dict[str, Weight]  # by the keys in its file
    layers: list[Layer]
    saved: dict[str, Weight]  # whole tensors, which take the place of the base model's

    def rank_and_alpha(self, module: str) -> tuple[int, float]:
        rank, alpha = self._for(module, "rank_pattern", "r"), self._for(module, "alpha_pattern", "lora_alpha")
        if type(rank) is not int or rank < 1 or type(alpha) not in (int, float) or not math.isfinite(alpha):
            raise self.refusal(f"r is {rank!r} and lora_alpha is {alpha!r}", f"r 为 {rank!r}，lora_alpha 为 {alpha!r}")
        return rank, alpha

    def scale(self, module: str) -> float:
        rank, alpha = self.rank_and_alpha(module)
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    def trains_a_copy_of(self, module: str) -> bool:
        """peft trains copies of `modules_to_save`, which ends any tie to the original."""
        return any(module.endswith(str(name)) for name in self.config.get("modules_to_save") or ())

    def match(self, base: BaseModel | None) -> Match:
        """Where its tensors belong in `base`. Whatever stands against that is refused."""
        shapes = {key: weight.shape for key, weight in self.weights.items()}
        match = Match(self.config, shapes, base, any_pattern=True)
        if match.faults:
            reason = match.faults[0].text
            raise self.refusal(reason.en, reason.zh)
        return match

    def refusal(self, en: str, zh: str) -> DoctorError:
        return DoctorError(f"cannot use {self.folder}: {en}", f"无法使用 {self.folder}：{zh}")

    def _for(self, module: str, patterns: str, default: str) -> Any:
        try:
            return value_for(self.config, module, patterns, default)
        except re.error as error:
            raise self.refusal(f"{patterns}: {error}", f"{patterns}：{error}") from None


@in_tiles()
def read_adapter(folder: Path) -> Adapter:
    if not (config := read_settings(folder / ADAPTER_CONFIG)):
        raise DoctorError(
            f"{folder} has no {ADAPTER_CONFIG}, so it is not a peft adapter",
            f"{folder} 中没有 {ADAPTER_CONFIG}，不是 peft 适配器",
        )
    for name, kind in SETTING_KINDS.items():
        setting(config, name, kind, folder / ADAPTER_CONFIG)
    _require_plain_lora(Adapter(folder, config, {}, [], {}))
    weights = read_weights(folder, ADAPTER_FILES)
    for key, weight in weights.items():
        for rows in weight.tiles():
            require_finite(f"{folder}: {key}", weight.read(rows))
    keys = group_keys(weights, config)
    layers = [Layer(id, {part: weights[key] for part, key in parts.items()}) for id, parts in keys.layers.items()]
    saved = {name: weights[key] for name, key in keys.saved.items()}
    return Adapter(folder, config, weights, layers, saved)


def _require_plain_lora(adapter: Adapter) -> None:
    config = adapter.config
    kind = config.get("peft_type")
    init = config.get("init_lora_weights")
    if not is_lora(config):
        raise adapter.refusal(
            f"its type is {kind}, and only LoRA can be merged or converted; load it with peft",
            f"它的类型是 {kind}，而只有 LoRA 可以合并或转换；请用 peft 加载",
        )
    if option := next(iter(other_maths(config)), None):
        raise adapter.refusal(
            f"with {option} it is not a plain change to the weights; load it with peft",
            f"设置了 {option} 后它不再是对权重的简单修改；请用 peft 加载",
        )
    if init not in INITS_THAT_KEEP_THE_BASE:
        raise adapter.refusal(
            f"init_lora_weights={init!r} changed the base model before training. Save the adapter with peft's "
            "path_initial_model_for_weight_conversion; or, if the base is the changed model, "
            "set init_lora_weights to true",
            f"init_lora_weights={init!r} 在训练前修改了基座模型。请用 peft 的 path_initial_model_for_weight_conversion "
            "重新保存适配器；如果基座就是修改后的模型，请把 init_lora_weights 改为 true",
        )
