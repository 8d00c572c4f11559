"""A transformers model that computes in fp32, with its matrices on disk."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...common.families import auto_class
from ...unstack import unstack_experts
from ..adapter.base_model import size_of
from ..adapter.names import Names
from ..files.weight import Weight
from .on_disk import OnDisk, in_fp32

CPU = torch.device("cpu")
NOT_FOR_TEXT = re.compile("vision|visual|audio|projector")


class Streamed:
    def __init__(
        self, code: Path, weights: Mapping[str, Weight], trust_remote_code: bool, device: torch.device = CPU
    ) -> None:
        """`code` is a folder with the config. The model cannot run while it `lacks` a weight."""
        self.model = _skeleton(code, trust_remote_code)
        self.weights, self.device = weights, device
        if any(".experts.0." in name for name in weights):
            unstack_experts(self.model)
        modules = [(name, module) for name, module in self.model.named_modules() if not NOT_FOR_TEXT.search(name)]
        lists = [(name, module) for name, module in modules if isinstance(module, nn.ModuleList)]
        self.prefix, blocks = max(lists, key=lambda item: sum(p.numel() for p in item[1].parameters()))
        self.blocks: list[Any] = list(blocks)
        self.block_weights = sum(parameter.numel() for parameter in blocks.parameters())
        names = Names(weights)
        parameters = dict(self.model.named_parameters(remove_duplicate=False))
        # A tied head has the embeddings' entry.
        tied = {id(parameter): stored for name, parameter in parameters.items() if (stored := names.find(name))}
        self.stored: dict[str, str] = {}  # each parameter's name in the checkpoint
        self.lacks: list[str] = []
        for name, parameter in parameters.items():
            stored = names.find(name) or tied.get(id(parameter))
            if stored and weights[stored].shape == parameter.shape:
                self.stored[name] = stored
            elif not NOT_FOR_TEXT.search(name):
                self.lacks.append(name)
        for name, buffer in list(self.model.named_buffers(remove_duplicate=False)):
            stored = names.find(name)
            values = weights[stored].whole() if stored and weights[stored].shape == buffer.shape else buffer
            self._set(name, values.to(device, torch.float32 if buffer.is_floating_point() else buffer.dtype))
        self.leave_on_disk(self.stored)

    def load(self, names: Iterable[str]) -> None:
        for name in names:
            self._set(name, in_fp32(self.weights[self.stored[name]], self.device))

    def leave_on_disk(self, names: Iterable[str]) -> None:
        """Vectors are small, and stay in memory."""
        for name in names:
            weight = self.weights[self.stored[name]]
            self._set(name, OnDisk.of(weight, self.device) if len(weight.shape) > 1 else in_fp32(weight, self.device))

    def size(self, names: Iterable[str]) -> int:
        """By the first of these settings that the config has, or 0."""
        return size_of(self.model.config.to_dict(), names) or 0

    def forward(self, ids: Tensor) -> Any:
        return self.model(input_ids=ids.to(self.device), use_cache=False, return_dict=True)

    def _set(self, name: str, values: Tensor) -> None:
        parent, _, leaf = name.rpartition(".")
        module = self.model.get_submodule(parent)
        (module._buffers if leaf in module._buffers else module._parameters)[leaf] = values


def _skeleton(code: Path, trust_remote_code: bool) -> Any:
    import transformers
    from accelerate import init_empty_weights

    config = transformers.AutoConfig.from_pretrained(
        str(code), trust_remote_code=trust_remote_code, local_files_only=True
    )
    config.torch_dtype = torch.float32
    settings = config.to_dict()
    has_images = "vision_config" in settings and not settings.get("auto_map")
    auto = getattr(transformers, "AutoModelForImageTextToText" if has_images else auto_class(settings))
    if hasattr(config, "_experts_implementation"):
        config._experts_implementation = "eager"  # the others take all the experts at once
    with init_empty_weights(include_buffers=False):
        model = auto.from_config(config, trust_remote_code=trust_remote_code)
    model.tie_weights()
    return model.eval()
