"""A LoRA adapter of ChatGLM2, ChatGLM3 or GLM-4, for the converted model. `q`, `k` and `v` each get a copy of `A`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...common.families import ALL_SIZES
from ..adapter.base_model import size_of
from ..adapter.keys import PEFT_PREFIX
from ..adapter.reader import Adapter
from ..files.weight import Weight
from .model import NATIVE_NAMES, native_modules, refusal, require_a_native_twin, split_rows

BY_OUTPUT = ("lora_B", "lora_B.bias", "lora_magnitude_vector")
LEAVES = {module.rpartition(".")[2] for module in NATIVE_NAMES}
DROPPED_SETTINGS = ("auto_mapping", "revision", "exclude_modules", "enable_lora", "merge_weights")


def native_adapter(adapter: Adapter, base_config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Weight]]:
    """The new config and tensors. Without a config of the base, queries are as wide as the hidden state."""
    query_rows = (size_of(base_config, ALL_SIZES.heads) or 0) * (size_of(base_config, ALL_SIZES.head_size) or 0)
    adapter.match(None)
    weights: dict[str, Weight] = {}
    adapted: dict[str, tuple[int, float]] = {}
    for layer in adapter.layers:
        modules = _counterparts(adapter, layer.module)
        if not query_rows and len(modules) == 3 and "lora_A" in layer.parts:
            query_rows = layer.parts["lora_A"].shape[-1]
        for part, weight in layer.parts.items():
            pieces = dict.fromkeys(modules, weight)
            if part in BY_OUTPUT:
                pieces = _split(adapter, layer.module, weight, query_rows)
            ending = f"{part}.weight" if part in ("lora_A", "lora_B") else part
            weights |= {f"{PEFT_PREFIX}{new}.{ending}": piece for new, piece in pieces.items()}
        adapted |= dict.fromkeys(modules, adapter.rank_and_alpha(layer.module))
    for key, weight in adapter.saved.items():
        module, _, part = key.rpartition(".")
        for new, piece in _split(adapter, module, weight, query_rows).items():
            owner = f"{new}.base_layer" if new in adapted else new
            weights[f"{PEFT_PREFIX}{owner}.{part}"] = piece
    return _native_config(adapter, adapted), weights


def _native_config(adapter: Adapter, adapted: Mapping[str, tuple[int, float]]) -> dict[str, Any]:
    """`adapted` has the rank and alpha of each native module."""
    config = {name: value for name, value in adapter.config.items() if name not in DROPPED_SETTINGS}
    targets = config.get("target_modules")
    are_leaves = isinstance(targets, list) and all(str(target) in LEAVES for target in targets)
    if are_leaves and not adapter.config.get("exclude_modules"):
        config["target_modules"] = sorted({new.rpartition(".")[2] for new in adapted})
    else:
        config["target_modules"] = sorted(adapted)
        config.pop("layers_to_transform", None)
        config.pop("layers_pattern", None)
    saved = [key.rpartition(".")[0] for key in adapter.saved]
    copies = {new for module in saved if adapter.trains_a_copy_of(module) for new in native_modules(module)}
    config |= {"modules_to_save": sorted(copies) or None, "task_type": "CAUSAL_LM"}
    for place, (name, default) in enumerate([("rank_pattern", "r"), ("alpha_pattern", "lora_alpha")]):
        if config.get(name):
            config[name] = {new: pair[place] for new, pair in adapted.items() if pair[place] != config.get(default)}
    return config


def _counterparts(adapter: Adapter, module: str) -> list[str]:
    require_a_native_twin(adapter.folder, {}, [module])
    if option := next(filter(adapter.config.get, ("enable_lora", "trainable_token_indices")), None):
        raise refusal(
            adapter.folder,
            f"it uses {option}; merge it, then convert the result",
            f"它使用了 {option}；请先合并，再转换合并结果",
        )
    if not (modules := native_modules(module)):
        raise refusal(
            adapter.folder,
            f"{module} is not a layer of ChatGLM2, ChatGLM3 or GLM-4 that the native GLM has",
            f"{module} 不是原生 GLM 中有对应的 ChatGLM2、ChatGLM3 或 GLM-4 层",
        )
    return modules


def _split(adapter: Adapter, module: str, weight: Weight, query_rows: int) -> dict[str, Weight]:
    modules = _counterparts(adapter, module)
    if len(modules) == 3 and (not 0 < query_rows < weight.rows or (weight.rows - query_rows) % 2):
        raise refusal(
            adapter.folder,
            f"the {weight.rows} rows of {module} do not split into queries, keys and values; "
            "give its model with --base",
            f"{module} 的 {weight.rows} 行无法拆分为 query、key 和 value；请用 --base 指定其模型",
        )
    return split_rows(weight, modules, query_rows)
