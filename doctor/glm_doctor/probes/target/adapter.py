"""Hold an adapter's tensors against its config and its base model."""

from __future__ import annotations

import math
import re
import struct
from dataclasses import replace
from typing import Any, Literal

from glm_doctor_quant.checkpoint.reading import (
    FLOAT_DTYPES,
    PEFT_PREFIX,
    BaseModel,
    Match,
    Shape,
    is_lora,
    other_generation,
    split_key,
    unmatched_targets,
)
from glm_doctor_quant.common.text import DoctorError, Text

from ...facts.weights import AdapterFacts
from .model_folder import ModelFolder
from .weights import NUMBER, WeightHeaders

PACKED_WEIGHTS = ("qweight", "weight_packed", "W_q", "_data")  # what GPTQ, AWQ and others have in place of `weight`
STACKED_EXPERTS = re.compile(r"\.experts(\.base_layer)*\.lora_")
NO_BASE = Text("the base model was not found; name it beside the adapter", "找不到基座模型；请把它与适配器一起指定")
BASE_NOT_WHOLE = Text("the base model's weights are missing or damaged", "基座模型的权重缺失或已损坏")
NOT_WHOLE = Text("the adapter's config or weights are missing or damaged", "适配器的配置或权重缺失或已损坏")
NOT_LORA = Text("only LoRA's tensors are compared with the base model", "只有 LoRA 的张量会与基座模型比对")


def probe_adapter(place: ModelFolder, named: ModelFolder | None) -> AdapterFacts:
    """`named` is the model that the user named beside it."""
    adapter = place.checkpoint
    config = place.adapter_config
    folder = named or _recorded_base(place)
    base = _base_model(folder) if folder and folder.checkpoint.is_whole else None
    facts = AdapterFacts(
        has_config=bool(config),
        empty=tuple(_empty(adapter, config)),
        not_finite=tuple(name for name in adapter.tensors if not adapter.is_finite(name)),
        has_base=base is not None,
        on_stacked_experts=tuple(filter(STACKED_EXPERTS.search, adapter.tensors)),
        faults=tuple(other_generation(config, base)) if base else (),
    )
    if not config or not adapter.is_whole or facts.empty:
        return replace(facts, not_compared=NOT_WHOLE)
    if not is_lora(config):
        return replace(facts, not_compared=NOT_LORA)
    match = Match(config, {key: info.shape for key, info in adapter.tensors.items()}, base)
    idle = match.lack_of_effect(lambda key: _is_zero(adapter.sample_of(key)))
    faults = [*match.faults, idle] if idle else match.faults
    renames = {key: new for key, new in match.peft_keys.items() if new != key}
    lora = [key for key in renames if split_key(key).part.startswith("lora_")]
    named_keys = [key for key in lora if key.replace(f".{split_key(key).adapter}", "") == renames[key]]
    can_rename = lora and len({*match.peft_keys.values()}) == len(match.peft_keys)
    undecided = next((fault.text for fault in match.faults if fault.kind == "undecided"), None)
    no_base = BASE_NOT_WHOLE if folder else NO_BASE
    return replace(
        facts,
        not_compared=undecided if base else no_base,
        faults=tuple(dict.fromkeys(faults)),
        resized=tuple(match.resized),
        misnamed=tuple(sorted({*lora} - {*named_keys})),
        still_named=tuple(named_keys),
        renames=renames if can_rename and all(fault.kind not in ("unloaded", "untrained") for fault in faults) else {},
        unmatched_targets=tuple(unmatched_targets(config, base)) if base and match.faults else (),
    )


def weights_beside_adapter(place: ModelFolder) -> Literal["merged", "unknown"] | None:
    """None if the model's folder has no adapter, or if its weights are the adapter's base."""
    if not place.adapter_config or not is_lora(place.adapter_config):
        return None
    model = place.checkpoint
    if not model.is_whole or any(name.startswith(PEFT_PREFIX) or ".lora_" in name for name in model.samples):
        return None
    if (folder := _recorded_base(place)) is None or not folder.checkpoint.is_whole:
        return "unknown"
    base, targets = folder.checkpoint, place.adapter_config.get("target_modules")
    matrices = [name for name, info in model.tensors.items() if len(info.shape) > 1 and NUMBER.search(name)]
    if isinstance(targets, list):
        matrices = [name for name in matrices if name.endswith(tuple(f"{target}.weight" for target in targets))]
    samples = [name for name in (*matrices[:4], *matrices[-4:]) if name in base.tensors]
    if not samples or any(one.tensors[name].dtype not in FLOAT_DTYPES for one in (model, base) for name in samples):
        return "unknown"
    is_cast = any(model.tensors[name].dtype != base.tensors[name].dtype for name in samples)
    rounding = {"rel_tol": 2**-8, "abs_tol": 2**-24} if is_cast else {}  # of bfloat16, and of float16 near 0
    pairs = (pair for name in samples for pair in zip(_first_values(model, name), _first_values(base, name)))
    return None if all(math.isclose(*pair, **rounding) for pair in pairs) else "merged"


def _first_values(checkpoint: WeightHeaders, name: str) -> list[float]:
    data, dtype = checkpoint.sample_of(name)[:4096], checkpoint.tensors[name].dtype
    if dtype == "bfloat16":  # the upper half of a float32
        data = b"".join(b"\0\0" + data[start : start + 2] for start in range(0, len(data), 2))
    return [value for (value,) in struct.iter_unpack("<e" if dtype == "float16" else "<f", data)]


def _recorded_base(place: ModelFolder) -> ModelFolder | None:
    recorded = place.adapter_config.get("base_model_name_or_path")
    try:
        return ModelFolder.find(recorded, *list(place.directory.parents)[:2]) if recorded else None
    except DoctorError:  # its own check says what is wrong with it
        return None


def _base_model(folder: ModelFolder) -> BaseModel:
    bits = folder.checkpoint.code_bits
    shapes: dict[str, Shape] = {}
    packed = []
    for name, info in folder.checkpoint.tensors.items():
        module, _, part = name.rpartition(".")
        if part in PACKED_WEIGHTS or (part == "weight" and info.dtype in ("uint8", "int32", "uint32")):
            shapes[f"{module}.weight"] = ()
        elif part == "weight" and info.dtype == "int8" and len(info.shape) == 2:
            shapes[name] = (info.shape[0], info.shape[1] * 8 // bits) if bits else ()
            packed.append(name)
        else:
            shapes[name] = info.shape
    return BaseModel(folder.name, folder.directory, folder.config, shapes, packed)


def _empty(adapter: WeightHeaders, config: dict[str, Any]) -> list[str]:
    """AdaLoRA prunes some layers to rank 0. What ZeRO-3 leaves of a tensor has no second dimension."""
    empty = {name: info for name, info in adapter.tensors.items() if not info.bytes}
    if config.get("peft_type") == "ADALORA" and len(empty) < len(adapter.tensors):
        return [name for name, info in empty.items() if len(info.shape) < 2]
    return list(empty)


def _is_zero(data: bytes) -> bool:
    return bool(data) and not data.strip(b"\0\x80")  # a zero may have a sign
