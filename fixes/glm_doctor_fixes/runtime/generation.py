"""Stand between today's `generate` and model code that was written for the one of 2023.

That code expects a tuple under `past_key_values`, no key whose value is None, and its own masks and positions.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
from transformers.generation import utils as generation_utils

from .patching import Function, wrap

CACHE_KEY = "cache" if "cache" in getattr(generation_utils, "ALL_CACHE_NAMES", ()) else "past_key_values"

# What `generate` would reject or reshape travels through it under these names.
CARRIED = {f"model_own_{name}": name for name in ("attention_mask", "position_ids", "past_key_values")}
# What `generate` tells `prepare_inputs_for_generation`, and some models pass on unread.
STEP_DETAILS = ("cache_position", "is_first_iteration", "next_sequence_length")


def inherit_generation(model_class: type) -> None:
    """From transformers 4.50, a model has `generate` only if it inherits it itself."""
    if generation_utils.GenerationMixin not in model_class.__bases__:
        model_class.__bases__ = (*model_class.__bases__, generation_utils.GenerationMixin)


def take_cache_by_old_name(model_class: Any) -> None:
    """From transformers 5.24, `generate` passes `past_key_values` as `cache`."""
    inherit_generation(model_class)

    def rename(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        if CACHE_KEY in kwargs:
            kwargs["past_key_values"] = kwargs.pop(CACHE_KEY)
        return original(self, *args, **kwargs)

    wrap(model_class, "forward")(rename)
    if "prepare_inputs_for_generation" in vars(model_class):
        wrap(model_class, "prepare_inputs_for_generation")(rename)


def bridge_generation(model_class: Any) -> None:
    take_cache_by_old_name(model_class)
    prepare_takes = inspect.signature(model_class.prepare_inputs_for_generation).parameters
    model_class._supports_default_dynamic_cache = classmethod(lambda cls: False)
    model_class._prepare_position_ids_for_generation = lambda *args, **kwargs: None

    @wrap(model_class, "generate")
    def _(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        for carrier, name in CARRIED.items():
            value = kwargs.get(name)
            if isinstance(value, tuple) or getattr(value, "ndim", 0) > 2:
                kwargs[carrier] = kwargs.pop(name)
        return original(self, *args, **kwargs)

    @wrap(model_class, "_validate_model_kwargs")
    def _(original: Function, self: Any, model_kwargs: dict[str, Any]) -> None:
        original(self, {name: value for name, value in model_kwargs.items() if name not in CARRIED})

    @wrap(model_class, "prepare_inputs_for_generation")
    def _(original: Function, self: Any, input_ids: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        kwargs = _as_model_expects(kwargs)
        if "past_key_values" not in kwargs:
            kwargs.pop("is_first_forward", None)  # with no cache, each step needs the whole sequence
        if "cache_position" in prepare_takes:
            kwargs["cache_position"] = _new_places(input_ids, kwargs)
        inputs = original(self, input_ids, *args, **kwargs)
        if "use_cache" in kwargs:
            inputs["use_cache"] = kwargs["use_cache"]
        past = inputs.pop("past_key_values" if "past_key_values" in inputs else CACHE_KEY, None)
        forward_takes = inspect.signature(type(self).forward).parameters  # a subclass may take more, such as images
        takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in forward_takes.values())
        inputs = {
            name: value
            for name, value in inputs.items()
            if name in forward_takes or (takes_any and name not in STEP_DETAILS)
        }
        # peft looks under the library's name, and adds its virtual tokens again if it finds no cache.
        return {**inputs, CACHE_KEY: past}

    if hasattr(model_class, "_prefill"):

        @wrap(model_class, "_prefill")
        def _(original: Function, self: Any, ids: Any, settings: Any, kwargs: Any, *args: Any, **options: Any) -> Any:
            """From transformers 5.18 a mask of ones is dropped, and the model would count no positions."""
            if length := getattr(settings, "_mask_length", 0):
                kwargs["attention_mask"] = ids.new_ones(len(ids), length)
            return original(self, ids, settings, kwargs, *args, **options)

    if hasattr(model_class, "_reorder_cache"):
        reorder = inspect.getattr_static(model_class, "_reorder_cache")

        def reorder_either_kind(self: Any, past: Any, beams: torch.Tensor) -> Any:
            if not hasattr(past, "reorder_cache"):
                return reorder.__get__(self)(past, beams) if past else None
            past.reorder_cache(beams)
            return past

        model_class._reorder_cache = reorder_either_kind

    if "_update_model_kwargs_for_generation" in vars(model_class):

        @wrap(model_class, "_update_model_kwargs_for_generation")
        def _(original: Function, self: Any, outputs: Any, model_kwargs: dict[str, Any], *_: Any, **__: Any) -> Any:
            # The arguments left out concern encoder-decoders and other decoding modes, and differ in each release.
            updated = original(self, outputs, _as_model_expects(model_kwargs))
            updated[CACHE_KEY] = updated.pop("past_key_values", None)
            updated.setdefault("use_cache", None)
            return updated

    else:

        @wrap(model_class, "_update_model_kwargs_for_generation")
        def _(original: Function, self: Any, outputs: Any, model_kwargs: dict[str, Any], *args: Any, **kw: Any) -> Any:
            model_kwargs.pop("model_own_past_key_values", None)
            return original(self, outputs, model_kwargs, *args, **kw)


def _new_places(input_ids: torch.Tensor, kwargs: dict[str, Any]) -> torch.Tensor:
    """The places of the tokens that are not in the cache yet. transformers 5 no longer counts them."""
    past, seen = kwargs.get("past_key_values"), 0
    if past is not None:
        seen = past.get_seq_length() if hasattr(past, "get_seq_length") else past[0][0].shape[2]
    return torch.arange(seen, kwargs.get("attention_mask", input_ids).shape[1], device=input_ids.device)


def _as_model_expects(model_kwargs: dict[str, Any]) -> dict[str, Any]:
    kwargs = {name: value for name, value in model_kwargs.items() if value is not None}
    past = kwargs.pop(CACHE_KEY, None) or kwargs.pop("past_key_values", None)
    if past and (not hasattr(past, "get_seq_length") or past.get_seq_length()):
        kwargs["past_key_values"] = past
    kwargs.update({name: kwargs.pop(carrier) for carrier, name in CARRIED.items() if carrier in kwargs})
    return kwargs
