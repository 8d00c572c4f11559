"""Let ZeRO-3 train the modules that peft saves whole."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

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
