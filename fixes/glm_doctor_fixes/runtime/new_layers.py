"""Layers that a checkpoint lacks, such as a classifier's head. The models' `_init_weights` does nothing for them."""

from __future__ import annotations

from typing import Any

import torch

from glm_doctor_quant.import_hook import when_imported
from glm_doctor_quant.partitions import gathered

from .patching import Function, after_loading, wrap


def initialise_if_new(base_class: type, owner_class: type[Any], part: str = "") -> None:
    """From transformers 4.36, they are whatever the memory held. `part` narrows it to one module of the owner."""

    @wrap(owner_class, "__init__")
    def _(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
        before = torch.get_rng_state()
        original(self, *args, **kwargs)
        # Where the constructor did draw its weights, drawing again would change a seeded run.
        self.was_initialised = not torch.equal(before, torch.get_rng_state())

    def initialise(model: Any, missing_keys: set[str]) -> None:
        owners = (module for module in model.modules() if isinstance(module, owner_class))
        undrawn = {
            layer for owner in owners if not owner.was_initialised for layer in owner.get_submodule(part).modules()
        }
        for name, layer in model.named_modules():
            if layer in undrawn and f"{name}.weight" in missing_keys:
                with gathered(layer.parameters(), to_change=True):
                    layer.reset_parameters()

    after_loading(base_class, initialise)


def train_new_head(model_class: type, head: str) -> None:
    """peft knows heads only as `classifier` and `score`. This one would stay random, and not be saved."""

    def note(model: Any, missing_keys: set[str]) -> None:
        model.has_new_head = f"{head}.weight" in missing_keys

    def teach(peft: Any) -> None:
        @wrap(peft.PeftModelForSequenceClassification, "__init__")
        def _(original: Function, self: Any, model: Any, peft_config: Any, *args: Any, **kwargs: Any) -> None:
            is_new = isinstance(model, model_class) and getattr(model, "has_new_head", False)
            if is_new and hasattr(peft_config, "modules_to_save") and not peft_config.inference_mode:
                peft_config.modules_to_save = [*dict.fromkeys([*(peft_config.modules_to_save or ()), head])]
            original(self, model, peft_config, *args, **kwargs)
            # Older releases go through this set in any order, and lose the saved head if `classifier` comes first.
            if isinstance(model, model_class) and (names := vars(self).get("modules_to_save")):
                self.modules_to_save = {*names} - {"classifier"}

    after_loading(model_class, note)
    when_imported("peft", teach)
