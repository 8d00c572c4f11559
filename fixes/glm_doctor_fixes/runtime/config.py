"""Give a config the attributes that its model reads, on releases of transformers that lack them."""

from __future__ import annotations

from typing import Any

from .patching import Function, after_init, wrap


def keep_generation_settings(config_class: Any) -> None:
    """transformers 5 drops `max_length` and `use_cache` from configs."""

    @wrap(config_class, "__init__")
    def _(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if not hasattr(self, "use_cache"):
            self.use_cache = kwargs.get("use_cache", True)

    if "max_length" not in vars(config_class):
        config_class.max_length = None  # a number here would make saving fail


def keep_rope_scaling(config_class: Any) -> None:
    """transformers 5 makes it another name for `rope_parameters`, which is never None and has more keys."""
    config_class.rope_scaling = None


def supply_standard_names(config_class: Any, model_type: str) -> None:
    """peft reads `model_type` and `vocab_size`, which ChatGLM2's first revisions do not set."""
    config_class.model_type = config_class.model_type or model_type
    after_init(
        config_class, lambda config: vars(config).setdefault("vocab_size", getattr(config, "padded_vocab_size", None))
    )
