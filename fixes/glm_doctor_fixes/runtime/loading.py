"""Build and load a model of 2023 the way that later releases of transformers expect."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import PreTrainedModel

from glm_doctor_quant.partitions import gathered

from .patching import Function, after_init, after_loading, wrap

LOADER_NEEDS_POST_INIT = hasattr(PreTrainedModel, "get_expanded_tied_weights_keys")


def call_post_init(model_class: type) -> None:
    """transformers 5 cannot load a model whose constructor does not end with `post_init()`."""
    if not LOADER_NEEDS_POST_INIT:
        return

    @wrap(model_class, "init_weights")
    def _(original: Function, self: Any) -> None:
        """Code of 2021 calls this in its place."""
        if hasattr(self, "all_tied_weights_keys"):
            original(self)
        else:
            self.post_init()

    after_init(model_class, lambda model: model.post_init())


def accept_tying_options(model_class: type) -> None:
    """transformers 5 passes options to `tie_weights`, which the model's own method does not take."""
    wrap(model_class, "tie_weights")(lambda original, self, **options: original(self))


def declare_tied_head(model_class: Any) -> None:
    """Early releases tied every output head by default. Later ones tie, and save, only what is declared."""

    def declare(model: Any) -> None:
        config, head, ties = model.config, model.get_output_embeddings(), {}
        config.tie_word_embeddings = getattr(config, "tie_word_embeddings", True)
        if config.tie_word_embeddings and head is not None and head is not model.get_input_embeddings():
            names = {module: f"{name}.weight" for name, module in model.named_modules()}
            ties[names[head]] = names[model.get_input_embeddings()]
        if LOADER_NEEDS_POST_INIT:
            model._tied_weights_keys = ties
        elif not getattr(model, "_tied_weights_keys", None):
            model._tied_weights_keys = [*ties]

    if not LOADER_NEEDS_POST_INIT:
        return after_init(model_class, declare)

    @wrap(model_class, "post_init")
    def _(original: Function, self: Any) -> None:
        declare(self)
        original(self)

    def tie_equal_copies(model: Any, missing_keys: set[str]) -> None:
        """transformers 5.0 leaves them apart if the checkpoint holds both."""
        for head, table in model._tied_weights_keys.items():
            output, shared = (model.get_parameter_or_buffer(name) for name in (head, table))
            is_apart = output is not shared and output.device == shared.device and not shared.is_meta
            if is_apart and _are_equal(output, shared):
                model.get_output_embeddings().weight = shared

    after_loading(model_class, tie_equal_copies)


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    with gathered([first, second]):  # under ZeRO-3 any two are equal, being empty
        return torch.equal(first, second)


def parse_torch_dtype(model_class: type) -> None:
    """transformers 4.49.0 leaves `config.torch_dtype` a string."""

    @wrap(model_class, "__init__")
    def _(original: Function, self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(vars(config).get("torch_dtype"), str):
            config.torch_dtype = getattr(torch, config.torch_dtype)
        original(self, config, *args, **kwargs)


def choose_attention(model_class: type) -> None:
    """Before transformers 4.36 nothing chooses the attention. 5 refuses a config's sdpa, unless it is declared."""

    @wrap(model_class, "__init__")
    def _(original: Function, self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        if not hasattr(config, "_attn_implementation"):
            # What later releases choose. On the class, so that it is not saved.
            type(config)._attn_implementation = "sdpa" if getattr(self, "_supports_sdpa", False) else "eager"
        own_classes = (cls for cls in type(self).__mro__ if not cls.__module__.startswith("transformers."))
        if config._attn_implementation == "sdpa" and not any("_supports_sdpa" in vars(cls) for cls in own_classes):
            vars(self)["_supports_sdpa"] = True  # the code picks its attention by that name, or has only one
        original(self, config, *args, **kwargs)


def keep_loaded_weights(base_class: type) -> None:
    """transformers 5 calls `_init_weights` on loaded modules too, and cannot guard writes through `.data`."""

    @wrap(base_class, "_init_weights")
    def _(original: Function, self: Any, module: torch.nn.Module) -> None:
        own = [*map(_is_loaded, module.parameters(recurse=False))]
        # For a module with no weights of its own, some models draw those of its children.
        if not all(own) or not any(map(_is_loaded, module.parameters())):
            original(self, module)


def keep_computed_tables(model_class: type) -> None:
    """transformers 5 builds on the meta device, so a table that is computed and not loaded ends empty or as garbage."""
    if not LOADER_NEEDS_POST_INIT:
        return

    @wrap(model_class, "__init__")
    def _(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
        if not torch.empty(0).is_meta:
            return original(self, *args, **kwargs)
        with _only_parameters_on_meta():
            original(self, *args, **kwargs)
        for module in self.modules():
            vars(module).pop("_is_hf_initialized", None)  # no weight was really drawn
            module.computed_tables = {name: it for name, it in module.named_buffers(recurse=False) if not it.is_meta}

    @wrap(model_class, "initialize_weights")
    def _(original: Function, self: Any) -> None:
        """The loader calls this when it has read the checkpoint, and given the other tensors empty memory."""
        for module in self.modules():
            for name, table in vars(module).pop("computed_tables", {}).items():
                present = getattr(module, name, None)
                if present is not None and (not _is_loaded(present) or _is_rounded(present, table)):
                    setattr(module, name, table if present.is_meta else table.to(present.device))
                    getattr(module, name)._is_hf_initialized = True
        original(self)


def recompute_when_widened(table_class: Any) -> None:
    """transformers 5 loads in the checkpoint's dtype, so `model.float()` would keep a table that is rounded to it."""

    def remember_arguments(cls: type, *args: Any, **kwargs: Any) -> Any:
        layer: Any = object.__new__(cls)
        layer.built_with = args, kwargs
        return layer

    table_class.__new__ = remember_arguments

    @wrap(table_class, "_apply")
    def _(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        before = dict(self.named_buffers(recurse=False))
        original(self, *args, **kwargs)
        widened = [name for name, old in before.items() if getattr(self, name).element_size() > old.element_size()]
        if widened:
            exact = type(self)(*self.built_with[0], **self.built_with[1])
            for name in widened:
                if _is_rounded(before[name], getattr(exact, name)):
                    getattr(self, name).data = getattr(exact, name).to(getattr(self, name))
        return self


def show_plain_linears(model_class: type, linear_class: type) -> None:
    """transformers 5 quantizes only layers whose class is `nn.Linear` itself. This class computes the same."""

    def make_plain(model: Any) -> None:
        if getattr(model.config, "quantization_config", None):
            for module in model.modules():
                if type(module) is linear_class:
                    module.__class__ = torch.nn.Linear

    after_init(model_class, make_plain)


@contextmanager
def _only_parameters_on_meta() -> Iterator[None]:
    """As transformers 4 builds a model."""
    builder = threading.get_ident()

    def to_meta(module: torch.nn.Module, name: str, parameter: Any) -> Any:
        if type(parameter) is torch.nn.Parameter and not parameter.is_meta and threading.get_ident() == builder:
            return torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)
        return None

    with torch.device("cpu"), torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


def _is_loaded(tensor: torch.Tensor) -> bool:
    return getattr(tensor, "_is_hf_initialized", False)


def _is_rounded(loaded: torch.Tensor, table: torch.Tensor) -> bool:
    """Whether `loaded` is the table, cast to the dtype of the weights."""
    return loaded.dtype != table.dtype and not loaded.is_meta and torch.equal(table.to(loaded), loaded)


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
