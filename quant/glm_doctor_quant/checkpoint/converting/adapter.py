"""A LoRA adapter of ChatGLM2, ChatGLM3 or GLM-4, for the converted model. `q`, `k` and `v` each get a copy of `A`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...common.text import Text
from ..adapter.keys import PEFT_PREFIX
from ..adapter.reader import Adapter, Layer
from ..files.weight import Weight
from .model import FIRST_GENERATION, INNER, OUTER, native_modules, refusal, split_rows

BY_OUTPUT = ("lora_B", "lora_B.bias", "lora_magnitude_vector")
LEAVES = {
    old.rpartition(".")[2]: [name.rpartition(".")[2] for name in new]
    for old, new in (INNER | {old: [new] for old, new in OUTER.items()}).items()
}


def native_adapter(adapter: Adapter, base_config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Weight]]:
    """The new config and tensors. Without a config of the base, queries are as wide as the hidden state."""
    query_rows = base_config.get("num_attention_heads", 0) * base_config.get(
        "kv_channels", base_config.get("head_dim", 0)
    )
    adapter.match(None)
    config = dict(adapter.config)
    weights: dict[str, Weight] = {}
    ranks, alphas = {}, {}
    for layer in adapter.layers:
        modules = _counterparts(adapter, layer.module)
        query_rows = query_rows or _hidden_size(layer, modules)
        for part, weight in layer.parts.items():
            if len(modules) == 3 and part in BY_OUTPUT:
                _require_fused(adapter, layer.module, weight, query_rows)
            pieces = (
                split_rows(weight, modules, query_rows) if part in BY_OUTPUT else ((new, weight) for new in modules)
            )
            ending = f"{part}.weight" if part in ("lora_A", "lora_B") else part
            weights |= {f"{PEFT_PREFIX}{new}.{ending}": piece for new, piece in pieces}
        for new in modules:
            ranks[new], alphas[new] = adapter.rank_and_alpha(layer.module)
    for key, weight in adapter.saved.items():
        module, _, part = key.rpartition(".")
        if len(modules := _counterparts(adapter, module)) == 3:
            _require_fused(adapter, module, weight, query_rows)
        for new, piece in split_rows(weight, modules, query_rows):
            weights[f"{PEFT_PREFIX}{new}.{'base_layer.' * (new in ranks)}{part}"] = piece
    saved = [key.rpartition(".")[0] for key in adapter.saved]
    copies = sorted({new for module in saved if adapter.trains_a_copy_of(module) for new in native_modules(module)})
    targets = config.get("target_modules")
    is_plain = (
        isinstance(targets, list)
        and all(str(target) in LEAVES for target in targets)
        and not config.get("exclude_modules")
    )
    config |= {
        "target_modules": sorted({new.rpartition(".")[2] for new in ranks} if is_plain else ranks),
        "modules_to_save": copies or None,
        "task_type": "CAUSAL_LM",
    }
    for name, values, default in (("rank_pattern", ranks, "r"), ("alpha_pattern", alphas, "lora_alpha")):
        if config.get(name):
            config[name] = {new: value for new, value in values.items() if value != config.get(default)}
    dropped = {"auto_mapping", "revision", "exclude_modules", "enable_lora", "merge_weights"}
    dropped |= set() if is_plain else {"layers_to_transform", "layers_pattern"}
    return {name: value for name, value in config.items() if name not in dropped}, weights


def _counterparts(adapter: Adapter, module: str) -> list[str]:
    if module.startswith("transformer.layers."):
        raise refusal(adapter.folder, FIRST_GENERATION)
    for option in filter(adapter.config.get, ("enable_lora", "trainable_token_indices")):
        raise refusal(
            adapter.folder,
            Text(
                f"it uses {option}; merge it, then convert the result", f"它使用了 {option}；请先合并，再转换合并结果"
            ),
        )
    if not (modules := native_modules(module)):
        raise refusal(
            adapter.folder,
            Text(
                f"{module} is not a layer of ChatGLM2, ChatGLM3 or GLM-4 that the native GLM has",
                f"{module} 不是原生 GLM 中有对应的 ChatGLM2、ChatGLM3 或 GLM-4 层",
            ),
        )
    return modules


def _hidden_size(layer: Layer, modules: list[str]) -> int:
    return layer.parts["lora_A"].shape[-1] if len(modules) == 3 and "lora_A" in layer.parts else 0


def _require_fused(adapter: Adapter, module: str, weight: Weight, query_rows: int) -> None:
    if not 0 < query_rows < weight.rows or (weight.rows - query_rows) % 2:
        raise refusal(
            adapter.folder,
            Text(
                f"the {weight.rows} rows of {module} do not split into queries, keys and values; "
                "give its model with --base",
                f"{module} 的 {weight.rows} 行无法拆分为 query、key 和 value；请用 --base 指定其模型",
            ),
        )
