"""The settings with which llama.cpp runs a file, so that two ways to say one thing compare equal."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .llama_cpp import POSITIONS_BY_DEPTH, ROTATION, SAME_ARCHITECTURE, SETTINGS, own_settings

ARCHITECTURE = "general.architecture"
LAYERS, DRAFT_LAYERS, HEADS = "block_count", "nextn_predict_layers", "attention.head_count"
NOT_FOR_THE_NUMBERS = ("vocab_size", "tensor_data_layout", "rope.scaling.finetuned", "rope.scale_linear")


def compute_alike(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Whether the two architectures make the same use of a tensor."""
    names = {str(one.get(ARCHITECTURE)), str(other.get(ARCHITECTURE))}
    return len(names) == 1 or names <= {*SAME_ARCHITECTURE}


def settings_in_use(stated: Mapping[str, Any]) -> dict[str, Any]:
    """By their names without the architecture's. One that has no effect is left out."""
    architecture = str(stated.get(ARCHITECTURE))
    prefix = f"{architecture}."
    own = {name.removeprefix(prefix): stated[name] for name in stated if name.startswith(prefix)}
    layers = _count(own, LAYERS) - _count(own, DRAFT_LAYERS)
    tokens = stated.get("tokenizer.ggml.tokens")
    sizes = layers, len(tokens) if isinstance(tokens, list) else 0, _count(own, "context_length")
    every = SETTINGS | own_settings(architecture, *sizes) | own | {LAYERS: layers}
    used = {name: _for_all_layers(value) for name, value in every.items()}
    head_size = _count(used, "embedding_length") // (_count(used, HEADS) or 1)
    used.setdefault(f"{HEADS}_kv", used.get(HEADS))
    used.setdefault("attention.key_length", head_size)
    used.setdefault("attention.value_length", head_size)
    used.setdefault("rope.dimension_count", used["attention.key_length"])
    used["expert_weights_scale"] = used.get("expert_weights_scale") or 1.0
    used["expert_group_count"] = used.get("expert_group_count") or 1
    used["rope.scaling.factor"] = used.get("rope.scaling.factor", used.get("rope.scale_linear")) or 1.0
    if used["rope.scaling.type"] == "none" or used["rope.scaling.factor"] == 1:
        used |= {"rope.scaling.type": "linear", "rope.scaling.factor": 1.0}
    used.setdefault("rope.scaling.original_context_length", used.get("context_length"))
    used["positions"] = ROTATION
    if architecture in POSITIONS_BY_DEPTH:
        used["positions"] = POSITIONS_BY_DEPTH[architecture].get(used[LAYERS], "none")

    idle = [*NOT_FOR_THE_NUMBERS, DRAFT_LAYERS]
    if used["positions"] != ROTATION:
        idle.append("rope.")
    if used["rope.scaling.type"] != "yarn":
        idle += ["rope.scaling.original_context_length", "rope.scaling.yarn"]
    if used["expert_group_count"] in (1, used.get("expert_group_used_count")):
        used["expert_group_count"] = 1
        idle.append("expert_group_used_count")
    return {name: value for name, value in used.items() if not name.startswith(tuple(idle))}


def _for_all_layers(value: Any) -> Any:
    """A size may be given once, or for each layer."""
    if isinstance(value, list) and value and value == value[:1] * len(value):
        return value[0]
    return value


def _count(settings: Mapping[str, Any], name: str) -> int:
    value = settings.get(name)
    return value if isinstance(value, int) else 0
