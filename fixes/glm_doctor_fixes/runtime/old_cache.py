"""The cache object as model code of 2024 knows it. The library has since dropped most of what that code calls."""

from __future__ import annotations

from typing import Any

from transformers.cache_utils import DynamicCache

from .generation import CACHE_KEY
from .patching import Function, wrap


class OldCache(DynamicCache):
    """Takes the place of `DynamicCache` in the model's module alone."""

    # Early releases assign to it.
    seen_tokens = property(lambda self: self.get_seq_length(), lambda self, count: None)

    def __getitem__(self, layer: int) -> tuple[Any, ...]:
        return self.to_legacy_cache()[layer]

    def get_usable_length(self, new_length: int, layer_idx: int = 0) -> int:
        return self.get_seq_length(layer_idx)

    def get_max_length(self, *args: Any, **kwargs: Any) -> Any:
        return None  # transformers 5 says -1, which the model would take for a limit

    get_max_cache_shape = get_max_length

    def to_legacy_cache(self) -> tuple[Any, ...]:
        return tuple(layer[:2] for layer in self)

    @classmethod
    def from_legacy_cache(cls, past_key_values: Any = None) -> OldCache:
        cache = cls()
        for index, (keys, values, *_) in enumerate(past_key_values or ()):
            cache.update(keys, values, index)
        return cache


def use_old_cache(model_class: Any) -> None:
    """A cache that the caller or the library made gets the old methods too."""

    def adopt(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        past = kwargs.get("past_key_values", kwargs.get(CACHE_KEY))
        if type(past) is DynamicCache:
            past.__class__ = OldCache
        return original(self, *args, **kwargs)

    wrap(model_class, "forward")(adopt)
    if "prepare_inputs_for_generation" not in vars(model_class):
        return
    wrap(model_class, "prepare_inputs_for_generation")(adopt)

    @wrap(model_class, "_update_model_kwargs_for_generation")
    def _(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        """Given no cache, the model answers with tuples, which its later revisions cannot take back."""
        updated = original(self, *args, **kwargs)
        if isinstance(updated.get(CACHE_KEY), tuple):
            updated[CACHE_KEY] = OldCache.from_legacy_cache(updated[CACHE_KEY])
        return updated
