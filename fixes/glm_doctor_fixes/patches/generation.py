"""Watch `generate`: give it the stop ids that a model has lost, and look at each step's logits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..runtime.patching import Function, wrap


def watch_generation(mixin: type, lost_ids: Callable[[Any], list[int]], watcher: Callable[[Any, Any], Any]) -> None:
    """`watcher` makes a logits processor from the model and the settings of one call."""

    @wrap(mixin, "generate")
    def _(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        own = stop_ids(getattr(self, "generation_config", None))
        given = stop_ids(args[1] if len(args) > 1 else kwargs.get("generation_config"))
        # Other ids than the model's may be meant, as to write a whole dialogue or to measure speed.
        is_chosen = "eos_token_id" in kwargs or given not in ([], own)
        if not is_chosen and (lost := [id for id in lost_ids(self) if id not in own]):
            kwargs["eos_token_id"] = [*own, *lost]
        return original(self, *args, **kwargs)

    @wrap(mixin, "_get_logits_processor")
    def _(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        processors = original(self, *args, **kwargs)
        settings = args[0] if args else kwargs.get("generation_config")
        # First, since the others put infinities in, and ChatGLM's takes NaN out. The old list may be the caller's.
        return type(processors)([watcher(self, settings), *processors])


def stop_ids(settings: Any) -> list[int]:
    ids: Any = getattr(settings, "eos_token_id", None)
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    return [ids] if isinstance(ids, int) else [*(ids or ())]
