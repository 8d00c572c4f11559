"""What a LoRA adapter's config says of each module. Nothing here needs torch."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ..files.tensors import LAYER

OTHER_MATHS = ("alora_invocation_tokens", "layer_replication")
# peft names each new variant of LoRA `use_x` or `x_config`. These are the ones that still add a product to a weight.
PLAIN_VARIANTS = (
    "use_dora",
    "use_rslora",
    "astra_config",
    "corda_config",
    "eva_config",
    "loftq_config",
    "lora_ga_config",
    "megatron_config",
    "runtime_config",
    "velora_config",
)


def is_lora(config: Mapping[str, Any]) -> bool:
    return config.get("peft_type", "LORA") == "LORA"


def other_maths(config: Mapping[str, Any]) -> list[str]:
    """The settings in use with which the adapter is no plain change to the base's weights."""
    variants = (name for name in config if name.startswith("use_") or name.endswith("_config"))
    return [name for name in (*OTHER_MATHS, *variants) if config.get(name) and name not in PLAIN_VARIANTS]


def value_for(config: Mapping[str, Any], module: str, patterns: str, default: str) -> Any:
    """A module's rank or alpha, as peft looks it up. A bad pattern raises re.error."""
    for pattern, value in (config.get(patterns) or {}).items():
        if re.match(rf"(.*\.)?({pattern})$", module):
            return value
    return config.get(default, 8)


def is_quick(pattern: str) -> bool:
    """Whether a stranger's pattern is safe to run: a repeated group, or many repeats, can take for ever."""
    return not re.search(r"\)[*+{]", pattern) and len(re.findall(r"[*+{]", pattern)) <= 3 and pattern.count("?") <= 12


def is_targeted(config: Mapping[str, Any], module: str) -> bool | None:
    """Whether peft gives this module LoRA as it loads the adapter, or None if the config alone does not say."""
    targets = config.get("target_modules")
    if config.get("target_parameters") or targets == "all-linear":
        return None
    if _names(config.get("exclude_modules"), module):
        return False
    if not isinstance(targets, list):
        return _names(targets, module)
    layers = config.get("layers_to_transform")
    number = LAYER.search(module)
    if module in targets or layers in (None, []) or not _names(targets, module):
        return _names(targets, module)
    if number is None or len(LAYER.findall(module)) > 1:
        return None
    return int(number[0]) in (layers if isinstance(layers, list) else [layers])


def _names(modules: object, module: str) -> bool | None:
    """peft takes a list for the ends of names, and a string for a pattern."""
    if isinstance(modules, list):
        return any(f".{module}".endswith(str(name)) for name in modules)
    if not isinstance(modules, str) or not is_quick(modules):
        return None
    try:
        return bool(re.fullmatch(modules, module))
    except re.error:
        return None


def before_replication(config: Mapping[str, Any], name: str) -> str:
    """`layer_replication` builds a longer model from ranges of the base's layers. This is the name in the base."""
    ranges = config.get("layer_replication")
    number = LAYER.search(name)
    if not isinstance(ranges, list) or number is None:
        return name
    index = int(number[0])
    for ends in ranges:
        if not isinstance(ends, list) or list(map(type, ends)) != [int, int]:
            break
        if index < ends[1] - ends[0]:
            return LAYER.sub(str(ends[0] + index), name, count=1)
        index -= ends[1] - ends[0]
    return name


def listed(config: Mapping[str, Any], name: str) -> list[Any]:
    value = config.get(name)
    return value if isinstance(value, list) else []
