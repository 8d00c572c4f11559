"""What the names in a peft adapter's file mean."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

PEFT_PREFIX = "base_model.model."
_LORA = re.compile(
    r"(?P<module>.+?)\.(?P<part>lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector|trainable_tokens_delta)"
    r"(?:\.(?!weight$|bias$)(?P<adapter>[^.]+))?(?:\.weight|(?P<bias>\.bias))?"
)
_SAVED = re.compile(r"\.modules_to_save(?:\.([^.]+))?(?=\.)")
_WRAPPERS = re.compile(r"\.(?:base_layer|token_adapter)(?=\.|$)")
# What torch.compile, DistributedDataParallel, FSDP and a second get_peft_model put into each name.
_OUTER_WRAPPERS = re.compile(r"(?:base_model\.model\.|_orig_mod\.|module\.)*")
_INNER_WRAPPERS = re.compile(r"(?:(?<=\.)|^)(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


class AdapterKey(NamedTuple):
    module: str  # as the base model names it
    part: str  # lora_A, lora_B.bias, lora_embedding_A and so on; or the module's own tensor, such as weight or bias
    adapter: str | None = None  # the adapter's name, which `state_dict()` has in its keys and `save_pretrained` drops


def split_key(key: str) -> AdapterKey:
    """`base_model.model.h.0.attn.lora_A.weight` is part `lora_A` of module `h.0.attn`."""
    key = key.removeprefix(PEFT_PREFIX)
    if lora := _LORA.fullmatch(key):
        return AdapterKey(_WRAPPERS.sub("", lora["module"]), lora["part"] + (lora["bias"] or ""), lora["adapter"])
    saved = _SAVED.search(key)
    module, _, part = _WRAPPERS.sub("", _SAVED.sub("", key)).rpartition(".")
    return AdapterKey(module, part, saved[1] if saved else None)


def plain_key(key: str) -> str:
    """The key as peft would have saved it, had nothing wrapped the model."""
    name = _OUTER_WRAPPERS.sub("", _INNER_WRAPPERS.sub("", key), count=1)
    if adapter := split_key(name).adapter:
        name = name.replace(f".modules_to_save.{adapter}.", ".")
        name = re.sub(rf"(\.lora_\w+)\.{re.escape(adapter)}(?=\.|$)", r"\1", name)
    return PEFT_PREFIX + name


class LayerId(NamedTuple):
    module: str
    depth: int  # adapters on several parameters of one module differ only in how deeply they are wrapped


class Keys(NamedTuple):
    layers: dict[LayerId, dict[str, str]]  # the key of each part of each LoRA layer
    saved: dict[str, str]  # the key of each whole tensor, by its name in the model
    twice: list[str]


def group_keys(keys: Iterable[str], config: Mapping[str, Any]) -> Keys:
    groups = Keys({}, {}, [])
    for key in keys:
        module, part, _ = split_key(plain_key(key))
        if part.startswith(("lora_", "trainable_tokens")):
            depth = key.count(".base_layer.") if config.get("target_parameters") else 0
            place, name = groups.layers.setdefault(LayerId(module, depth), {}), part
        elif ".original_module." in f"{module}.":
            continue  # early peft saved the untrained twin of each of `modules_to_save`
        else:
            place, name = groups.saved, f"{module}.{part}"
        if name in place and not _is_second_name(key, config):
            groups.twice.append(f"{module}.{part}")
        place[name] = key if "modules_to_save" in key else place.get(name, key)
    return groups


def _is_second_name(key: str, config: Mapping[str, Any]) -> bool:
    """Some peft releases save a trained module both under its own name and under its wrapper's."""
    return "lora_" not in key and bool(config.get("modules_to_save") or config.get("bias", "none") != "none")


def factor_names(parts: Container[str]) -> tuple[str, str]:
    """What a layer calls its two matrices."""
    return ("lora_embedding_A", "lora_embedding_B") if "lora_embedding_A" in parts else ("lora_A", "lora_B")
