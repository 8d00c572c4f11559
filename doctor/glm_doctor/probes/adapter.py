"""Hold an adapter's tensors against its config and its base model."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from glm_doctor_quant.checkpoint.adapter_keys import PEFT_PREFIX, AdapterKey, split_key
from glm_doctor_quant.text import DoctorError, Text

from ..facts.weights import Adapter
from .model_folder import ModelFolder
from .weights import Checkpoint

# What torch.compile, DistributedDataParallel and a second get_peft_model put before each name.
WRAPPERS = re.compile(r"(?:base_model\.model\.|_orig_mod\.|module\.)*")
INNER_WRAPPERS = re.compile(r"(?<=\.)(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
BODIES = ("transformer", "model")  # what a model with a head calls the rest
HEADS = ("lm_head", "score", "classifier", "classifier_head", "v_head")
OTHER_RANK = Text(
    "{name} has rank {rank}, but adapter_config.json has r={r}", "{name} 的秩是 {rank}，而 adapter_config.json 中 r={r}"
)
OTHER_BASE = Text(
    "{name} is {shape}, but that layer of {base} is {wanted}: it was trained on another model",
    "{name} 的形状是 {shape}，而 {base} 中该层是 {wanted}：它是在另一个模型上训练的",
)
OTHER_VOCABULARY = Text(
    "{name} has {rows} rows, and {base} has {wanted}: call resize_token_embeddings({rows}) before loading it",
    "{name} 有 {rows} 行，而 {base} 有 {wanted} 行：加载之前请调用 resize_token_embeddings({rows})",
)


def probe_adapter(place: ModelFolder, named: ModelFolder | None) -> Adapter:
    """`named` is the model that the user named beside it."""
    recorded = place.adapter_config.get("base_model_name_or_path")
    try:
        base = named or (ModelFolder.find(recorded, *list(place.directory.parents)[:2]) if recorded else None)
    except DoctorError:  # its own check says what is wrong with it
        base = None
    return _facts(
        place.checkpoint, place.adapter_config, base.checkpoint if base else None, base.name if base else None
    )


def _facts(adapter: Checkpoint, config: dict[str, Any], base: Checkpoint | None, base_name: str | None) -> Adapter:
    keys = {name: split_key(name) for name in adapter.tensors}
    lora = {name: key for name, key in keys.items() if key.part.startswith("lora_")}
    ups = [
        name for name, key in lora.items() if key.part in ("lora_B", "lora_embedding_A") and adapter.tensors[name].bytes
    ]
    facts = Adapter(
        has_config=bool(config),
        empty=tuple(name for name, info in adapter.tensors.items() if not info.bytes),
        not_finite=tuple(name for name in adapter.tensors if not adapter.is_finite(name)),
        is_untrained=bool(ups) and all((data := adapter.sample_of(name)) and not data.strip(b"\0") for name in ups),
    )
    if config.get("peft_type", "LORA") != "LORA" or not config or facts.empty:
        return facts
    if base and not (
        base.is_whole and base.is_plain_decoder
    ):  # transformers renames the parts of the others as it loads
        base = None
    modules = {name.rpartition(".")[0] for name in base.tensors} if base else set()
    proper = {name: _proper_name(name, modules, config) for name in keys} if lora else {}
    renames = {name: new for name, new in proper.items() if new != name}
    named = [name for name, key in lora.items() if key.adapter and name.replace(f".{key.adapter}", "") == proper[name]]
    keys = {name: split_key(proper.get(name, name)) for name in keys}
    homeless = [
        name for name in lora if base and _in_base(keys[name].module, modules) is None and not _is_head(keys[name])
    ]
    return replace(
        facts,
        base=base_name if base else None,
        unloaded=tuple(sorted((renames.keys() & lora.keys()) - {*named} | {*homeless})),
        still_named=tuple(named),
        untargeted=tuple(name for name in lora if not _is_targeted(keys[name].module, config)),
        renames=renames if not homeless and len({*proper.values()}) == len(proper) else {},
        misshapen=tuple(_misshapen(adapter, keys, config, base, base_name, modules)),
        unmatched_targets=_unmatched_targets(config, modules),
    )


def _proper_name(name: str, modules: set[str], config: dict[str, Any]) -> str:
    """The name under which peft would have saved the tensor."""
    key = split_key(name)
    name = INNER_WRAPPERS.sub("", WRAPPERS.sub("", name, count=1))
    if key.adapter:
        name = name.replace(f".modules_to_save.{key.adapter}.", ".")
        name = re.sub(rf"(\.lora_\w+)\.{re.escape(key.adapter)}(?=\.|$)", r"\1", name)
    module = split_key(name).module
    if modules and key.part.startswith("lora_") and _in_base(module, modules) is None:
        # Trained inside a class of the user's, or on the model without its head.
        parts = module.split(".")
        inner = (".".join(parts[start:]) for start in range(1, len(parts) - 1))
        outer = (f"{body}.{module}" for body in BODIES if config.get("task_type") == "CAUSAL_LM")
        name = next((other for other in (*inner, *outer) if other in modules), module) + name[len(module) :]
    return PEFT_PREFIX + name


def _in_base(module: str, modules: set[str]) -> str | None:
    """Its name in the base's files. Those of GPT-2 and the like were saved from the model without its head."""
    body, _, rest = module.partition(".")
    if module in modules:
        return module
    if (
        rest in modules
        and not rest.startswith(tuple(f"{name}." for name in BODIES))
        and body not in ("module", "base_model")
    ):
        return rest
    return None


def _is_head(key: AdapterKey) -> bool:
    """A checkpoint lacks a head that is tied or new, and stores experts that transformers fuses as it loads."""
    return key.module.rpartition(".")[2] in HEADS or ".experts" in key.module


def _is_targeted(module: str, config: dict[str, Any]) -> bool:
    targets = config.get("target_modules")
    if not isinstance(targets, list) or config.get("target_parameters"):  # a stranger's pattern is not run
        return True
    return any(f".{module}".endswith(str(target)) for target in targets)


def _unmatched_targets(config: dict[str, Any], modules: set[str]) -> tuple[str, ...]:
    targets = config.get("target_modules")
    if not modules or not isinstance(targets, list) or config.get("target_parameters"):
        return ()
    leaves = {module.rpartition(".")[2] for module in modules} | {*HEADS}
    return () if any(str(target).rpartition(".")[2] in leaves for target in targets) else tuple(map(str, targets))


def _misshapen(
    adapter: Checkpoint,
    keys: dict[str, AdapterKey],
    config: dict[str, Any],
    base: Checkpoint | None,
    base_name: str | None,
    modules: set[str],
) -> Iterator[Text]:
    for name, key in keys.items():
        shape = adapter.tensors[name].shape
        if len(shape) != 2 or ".experts" in key.module:
            continue
        rank, r = shape[key.part == "lora_B"], config.get("r")
        if key.part in ("lora_A", "lora_B") and type(r) is int and rank != r and not config.get("rank_pattern"):
            yield OTHER_RANK.format(name=name, rank=rank, r=r)
        weight = base.tensors.get(f"{_in_base(key.module, modules)}.weight") if base else None
        if base is None or weight is None or len(weight.shape) != 2 or weight.dtype == "uint8":
            continue
        outputs, inputs = (
            weight.shape[::-1]
            if config.get("fan_in_fan_out") or base.config.get("model_type") == "gpt2"
            else weight.shape
        )
        inputs *= 2 if weight.dtype == "int8" and base.packed_bits == 4 else 1
        if (
            key.part == "weight"
            and shape[0] != weight.shape[0]
            and shape[1] == weight.shape[1]
            and base.embeddings
            and weight.shape == base.embeddings[1].shape
        ):
            yield OTHER_VOCABULARY.format(name=name, rows=shape[0], base=base_name, wanted=weight.shape[0])
        elif (key.part == "lora_A" and shape[1] != inputs) or (key.part == "lora_B" and shape[0] != outputs):
            yield OTHER_BASE.format(
                name=name, shape="x".join(map(str, shape)), base=base_name, wanted=f"{outputs}x{inputs}"
            )
