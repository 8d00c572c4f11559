"""What a model inherited from transformers 4, or looked up in it, and no longer finds."""

from __future__ import annotations

import copy
import inspect
from typing import Any

import torch
from torch import Tensor

from .patching import Function, wrap

# What every config had until transformers 5, with the defaults.
CONFIG_DEFAULTS = {
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "sep_token_id", "decoder_start_token_id")),
    **dict.fromkeys(("is_decoder", "add_cross_attention", "torchscript"), False),
    **dict.fromkeys(("tie_word_embeddings", "use_cache"), True),
}


def supply_config_defaults(model_class: type, *names: str) -> None:
    @wrap(model_class, "__init__")
    def _(original: Function, self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        for name in names:
            if not hasattr(config, name):
                setattr(config, name, CONFIG_DEFAULTS[name])
        original(self, config, *args, **kwargs)


def supply_methods(base_class: type, *names: str) -> None:
    for name in names:
        if not hasattr(base_class, name):
            setattr(base_class, name, getattr(_OldMethods, name))


class _OldMethods:
    def get_head_mask(self: Any, head_mask: Tensor | None, layers: int, is_attention_chunked: bool = False) -> Any:
        if head_mask is None:
            return [None] * layers
        mask = head_mask.expand(layers, -1)[:, None, :, None, None].to(self.dtype)
        return mask.unsqueeze(-1) if is_attention_chunked else mask

    def invert_attention_mask(self: Any, mask: Tensor) -> Tensor:
        wide = mask[:, None, None, :] if mask.dim() == 2 else mask[:, None]
        return (1.0 - wide.to(self.dtype)) * torch.finfo(self.dtype).min

    def get_extended_attention_mask(self: Any, mask: Tensor, shape: Any, device: Any = None, dtype: Any = None) -> Any:
        if mask.dim() == 2 and getattr(self.config, "is_decoder", False):
            mask = mask[:, None, :] * mask.new_ones(shape[1], mask.shape[1]).tril(mask.shape[1] - shape[1])
        wide = mask[:, None, None, :] if mask.dim() == 2 else mask[:, None]
        return (1.0 - wide.to(dtype or self.dtype)) * torch.finfo(dtype or self.dtype).min

    def _tie_or_clone_weights(self: Any, head: Any, table: Any) -> None:
        head.weight = table.weight


def with_default_rope(functions: dict[str, Function]) -> dict[str, Function]:
    """A copy of `ROPE_INIT_FUNCTIONS`. In transformers 5 it has no "default", and reads the settings elsewhere."""
    if "default" in functions:
        return functions

    def reading_rope_scaling(function: Function) -> Function:
        def compute(config: Any, *args: Any, **kwargs: Any) -> Any:
            config = copy.copy(config)
            config.rope_parameters = {**config.rope_scaling}
            return function(config, *args, **kwargs)

        return compute

    return {"default": _plain_rope, **{name: reading_rope_scaling(function) for name, function in functions.items()}}


def supply_default_rope(rotary_class: Any) -> None:
    """The `_init_weights` of transformers 5 asks the layer for it."""
    rotary_class.compute_default_rope_parameters = staticmethod(_plain_rope)


def with_old_keywords(create_mask: Function) -> Function:
    """The functions that make masks have renamed `input_embeds`, and no longer take `cache_position`."""
    taken = inspect.signature(create_mask).parameters

    def create(*args: Any, **kwargs: Any) -> Any:
        if "input_embeds" in kwargs and "inputs_embeds" in taken:
            kwargs["inputs_embeds"] = kwargs.pop("input_embeds")
        if "cache_position" not in taken:
            kwargs.pop("cache_position", None)
        return create_mask(*args, **kwargs)

    return create


def _plain_rope(config: Any, device: Any = None, **_: Any) -> tuple[Tensor, float]:
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    size = int(head_size * getattr(config, "partial_rotary_factor", 1.0))
    base = getattr(config, "rope_theta", None) or config.rope_parameters["rope_theta"]
    return 1.0 / base ** (torch.arange(0, size, 2, device=device).float() / size), 1.0
