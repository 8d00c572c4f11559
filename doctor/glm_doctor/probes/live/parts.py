"""A model's modules and tensors, listed once for all the probes, and what their names and types mean."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from glm_doctor_fixes.patches import is_partitioned
from glm_doctor_quant.common.families import PREFIX_ENCODER

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
PREFIXES = (PREFIX_ENCODER, "prompt_encoder")
# peft and ChatGLM cast around these themselves, so they may be fp32 in any model, and are in no device map.
ADDED_PARTS = ("lora_", "modules_to_save", "ia3_", *PREFIXES)
BITSANDBYTES_WEIGHTS = ("Params4bit", "Int8Params")


class Parts:
    def __init__(self, model: Any) -> None:
        while isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
            model = model.module
        self.model: Any = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
        self.config = getattr(self.model, "config", None)
        self.modules: dict[str, Any] = dict(self.model.named_modules())
        self.parameters: dict[str, Any] = dict(self.model.named_parameters())
        self.buffers: dict[str, Tensor] = dict(self.model.named_buffers())
        self.trainable = {name: weight for name, weight in self.parameters.items() if weight.requires_grad}

    @cached_property
    def devices(self) -> tuple[str, ...]:
        return tuple(sorted({str(weight.device) for weight in self.parameters.values() if not weight.is_meta}))

    @cached_property
    def embedding(self) -> Any:
        """The table of tokens. Some models lack `get_input_embeddings`, and theirs is the largest."""
        tables = (
            module
            for name, module in self.modules.items()
            if hasattr(module, "num_embeddings") and not any(part in name for part in (*PREFIXES, "original_module"))
        )
        return max(tables, key=lambda table: table.num_embeddings, default=None)

    @cached_property
    def learners(self) -> dict[str, Any]:
        """The weights that are meant to learn: the adapter's if one is trained, or else all that are."""
        added = (name for name in self.trainable if self.is_added(name) and "modules_to_save" not in name)
        return {name: self.trainable[name] for name in added} or self.trainable

    @cached_property
    def is_sharded(self) -> bool:
        """By FSDP, tensor parallelism or ZeRO-3, so that each rank holds a piece and a forward pass needs them all."""
        marks = ("ds_id", "to_local", "_fsdp_flattened", "_is_flat_param")
        return any(hasattr(weight, mark) for weight in self.parameters.values() for mark in marks)

    def is_added(self, name: str) -> bool:
        """Whether an adapter brought it. Every method of peft files its weights under the adapter's name."""
        return any(part in name for part in ADDED_PARTS) or not self._adapters.isdisjoint(name.split(".")[1:])

    def spare_a_trained_model(self, names: Iterable[str]) -> bool:
        """Whether these tensors lie in a model beside one that trains, as a teacher's do. It may never run or learn."""
        names = tuple(names)
        spared = (model for model in self._models if not any(name.startswith(model) for name in names))
        return all(name.startswith(self._models) for name in names) and any(
            name.startswith(model) for model in spared for name in self.trainable
        )

    @cached_property
    def _adapters(self) -> set[str]:
        return {name for module in self.modules.values() for name in vars(module).get("peft_config") or ()}

    @cached_property
    def _models(self) -> tuple[str, ...]:
        """The name prefixes of the models that stand side by side in this one, each with a table of its own."""
        tables = [
            name.split(".")
            for name, module in self.modules.items()
            if isinstance(module, nn.Embedding) and not self.is_added(name)
        ]
        depth = next((depth for depth, names in enumerate(zip(*tables)) if len(set(names)) > 1), None)
        if depth is None:
            return ()
        return tuple({".".join(table[: depth + 1]) + "." for table in tables if len(table) > depth + 1})


def is_packed(weight: Any) -> bool:
    """bitsandbytes can keep its bytes in a tensor of floats."""
    return getattr(weight, "quant_state", None) is not None or not weight.is_floating_point()


def local_values(weight: Any) -> Tensor:
    """What this process holds of the weight."""
    if is_partitioned(weight):
        return _partition(weight)
    values = weight.detach()
    return values.to_local() if hasattr(values, "to_local") else values


def _partition(weight: Any) -> Tensor:
    """ZeRO-3 cuts the flat weight into equal parts, and the last ones end in memory that nothing filled."""
    part = weight.ds_tensor
    if part.final_location == "nvme":
        return part.new_empty(0)
    before = part.ds_numel * torch.distributed.get_rank(weight.ds_process_group)
    return part.detach()[: max(weight.ds_numel - before, 0)]
