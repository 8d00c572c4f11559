"""Notice an adapter that loads as a no-op. Only at the load can it be told from a new one, which is zero too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..runtime.patching import Function, wrap

# For each adapter, what became of its file. It is kept on the model, since its peft configs are saved whole.
LOADS = "_glm_doctor_loads"
NEW, WHOLE, MISSED, UNTOLD = "new", "whole", "missed", "untold"


def watch_loads(peft: Any, on_load: Callable[[Any, str], None]) -> None:
    @wrap(peft.PeftModel, "__init__")
    def _(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        vars(self)[LOADS] = dict.fromkeys(self.peft_config, NEW)

    @wrap(peft.PeftModel, "load_adapter")
    def _(original: Function, self: Any, model_id: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        result = original(self, model_id, adapter_name, *args, **kwargs)
        if result is None:  # peft 0.3 does not say what it missed
            outcome = UNTOLD
        else:
            outcome = MISSED if any(f"lora_B.{adapter_name}." in key for key in result.missing_keys) else WHOLE
        vars(self).setdefault(LOADS, {})[adapter_name] = outcome
        if _was_loaded(self, adapter_name):
            on_load(self, adapter_name)
        return result


def _was_loaded(model: Any, adapter: str) -> bool:
    """For the sake of what it had learnt. One that loads whole, to be trained, may well have been saved new."""
    outcome = _outcome(model, adapter)
    is_frozen = bool(getattr(getattr(model, "peft_config", {}).get(adapter), "inference_mode", False))
    return outcome == MISSED or (outcome != NEW and is_frozen)


def lost_adapters(model: Any, zero: list[str]) -> list[str]:
    """Those of the loaded adapters of zeros that cannot be meant as a reference."""
    # With no word from the load, the mark is a model as `from_pretrained` leaves it, with no other adapter to serve.
    is_all_there_is = not model.training and set(zero) == set(getattr(model, "peft_config", ()))
    signs_of_loss = (MISSED, UNTOLD) if is_all_there_is else (MISSED,)
    return [adapter for adapter in zero if _outcome(model, adapter) in signs_of_loss]


def _outcome(model: Any, adapter: str) -> str:
    return vars(model)[LOADS].get(adapter, NEW) if LOADS in vars(model) else UNTOLD


def zero_adapters(model: Any) -> list[str]:
    """The LoRA adapters that were loaded, and add nothing to any layer."""
    adds: dict[str, bool] = {}
    for name, weight in model.named_parameters():
        if adapter := name.partition("lora_B.")[2].partition(".")[0]:
            unknown = weight.is_meta or not weight.numel() or hasattr(weight, "to_local")  # offloaded or sharded
            adds[adapter] = adds.get(adapter, False) or unknown or bool(weight.detach().any())
    return [adapter for adapter in adds if not adds[adapter] and _was_loaded(model, adapter)]
