"""Build and load a model of 2023 the way that later releases of transformers expect."""

from __future__ import annotations

from typing import Any

import torch
from transformers import PreTrainedModel

from .patching import Function, after_init, after_loading, wrap

LOADER_NEEDS_POST_INIT = hasattr(PreTrainedModel, "get_expanded_tied_weights_keys")


def call_post_init(model_class: type) -> None:
    """transformers 5 cannot load a model whose constructor does not end with `post_init()`."""
    if LOADER_NEEDS_POST_INIT:
        after_init(model_class, lambda model: model.post_init())


def declare_tied_head(model_class: Any, head: str, embedding: str) -> None:
    """Early releases tied every output head by default. Later ones tie, and save, only what is declared."""
    model_class._tied_weights_keys = {head: embedding} if LOADER_NEEDS_POST_INIT else [head]

    @wrap(model_class, "__init__")
    def _(original: Function, self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        config.tie_word_embeddings = getattr(config, "tie_word_embeddings", True)
        original(self, config, *args, **kwargs)

    def tie_equal_copies(model: Any, missing_keys: set[str]) -> None:
        """transformers 5.0 leaves them apart if the checkpoint holds both."""
        output, shared = model.get_output_embeddings(), model.get_input_embeddings().weight
        apart = model.config.tie_word_embeddings and output.weight is not shared
        if (
            apart
            and output.weight.device == shared.device
            and not shared.is_meta
            and torch.equal(output.weight, shared)
        ):
            output.weight = shared

    after_loading(model_class, tie_equal_copies)


def parse_torch_dtype(model_class: type) -> None:
    """transformers 4.49.0 leaves `config.torch_dtype` a string."""

    @wrap(model_class, "__init__")
    def _(original: Function, self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(vars(config).get("torch_dtype"), str):
            config.torch_dtype = getattr(torch, config.torch_dtype)
        original(self, config, *args, **kwargs)


def choose_attention(model_class: type) -> None:
    """Before transformers 4.36, nothing chooses the attention implementation that the model looks up."""

    @wrap(model_class, "__init__")
    def _(original: Function, self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        if not hasattr(config, "_attn_implementation"):
            # What later releases choose. On the class, so that it is not saved.
            type(config)._attn_implementation = "sdpa" if getattr(self, "_supports_sdpa", False) else "eager"
        original(self, config, *args, **kwargs)


def keep_loaded_weights(base_class: type) -> None:
    """transformers 5.0 and 5.1 call `_init_weights` on loaded modules too, and cannot guard writes through `.data`."""

    @wrap(base_class, "_init_weights")
    def _(original: Function, self: Any, module: torch.nn.Module) -> None:
        parameters = list(module.parameters(recurse=False))
        if not parameters or not all(getattr(parameter, "_is_hf_initialized", False) for parameter in parameters):
            original(self, module)


def keep_computed_tables(base_class: type, table_class: type) -> None:
    """transformers 5 builds on the meta device, so a table that is computed and not loaded ends empty or as garbage."""

    @wrap(table_class, "__init__")
    def _(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
        if not torch.empty(0).is_meta:
            return original(self, *args, **kwargs)
        with torch.device("cpu"):
            original(self, *args, **kwargs)
        self.computed_tables = dict(self.named_buffers(recurse=False))

    def restore(model: Any, missing_keys: set[str]) -> None:
        for prefix, module in model.named_modules():
            for name, table in vars(module).pop("computed_tables", {}).items():
                loaded = getattr(module, name)
                if name in module._non_persistent_buffers_set or f"{prefix}.{name}" in missing_keys:
                    setattr(module, name, table if loaded.is_meta else table.to(loaded.device))

    after_loading(base_class, restore)


def refuse_lost_adapter(base_class: type) -> None:
    """In a layer on disk, `load_adapter` of transformers 5 leaves the adapter empty, and the model runs regardless."""
    if not LOADER_NEEDS_POST_INIT:
        return

    @wrap(base_class, "load_adapter")
    def _(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        is_on_disk = "disk" in getattr(self, "hf_device_map", {}).values()
        for name, weight in self.named_parameters():
            if is_on_disk and weight.is_meta and not self.peft_config.keys().isdisjoint(name.split(".")):
                raise RuntimeError(
                    f"load_adapter cannot fill {name}, because its layer is offloaded to disk. "
                    "Load the model again, and use peft.PeftModel.from_pretrained(model, adapter)."
                )
        return result
