"""Let DeepSpeed's ZeRO-3 train a peft model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint

from glm_doctor_quant.partitions import is_partitioned, whole_shape

from ..runtime.patching import Function, wrap

WRAPPERS = ("AuxiliaryTrainingWrapper", "ModulesToSaveWrapper")
# ZeRO-3 gives these to each module that does not have them yet.
ZERO_3_STATE = ("pre_bwd_fn", "post_bwd_fn", "applied_pre_backward_ref_cnt")


def keep_zero_3_state_apart(peft: Any, on_repair: Callable[[], None]) -> None:
    """peft's wrapper answers with the attributes of the module inside, so ZeRO-3 takes that one's hooks for its own."""
    wrappers = filter(None, (getattr(peft.utils.other, name, None) for name in WRAPPERS))
    for wrapper in (wrapper for wrapper in wrappers if "__getattr__" in vars(wrapper)):

        @wrap(wrapper, "__getattr__")
        def _(original: Function, self: Any, name: str) -> Any:
            value = original(self, name)
            if name in ZERO_3_STATE:
                on_repair()
                raise AttributeError(name)
            return value


def compare_whole_shapes(on_repair: Callable[[], None]) -> None:
    """torch compares a recomputed tensor with the first one, and ZeRO-3 has emptied a frozen weight by then.

    ZeRO-3 fetches the weight again before its layer's backward pass uses it, so only the comparison is at fault.
    """
    describers = getattr(torch.utils.checkpoint, "_allowed_determinism_checks_to_fns", {})
    if not (original := describers.get("default")):  # torch 2.0 does not compare
        return

    def describe(tensor: torch.Tensor) -> Any:
        if not is_partitioned(tensor) or tensor.shape == whole_shape(tensor):
            return original(tensor)
        on_repair()
        return original(tensor) | {"shape": torch.Size(whole_shape(tensor))}

    describers["default"] = describe
