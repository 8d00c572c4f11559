"""Change a model's classes in place. They keep their names and modules, which saved checkpoints refer to."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


def wrap(cls: type, name: str) -> Callable[[Function], None]:
    """Decorate `function(original, self, ...)` to make it the method `name`, with the original's signature."""

    def install(function: Function) -> None:
        own = vars(cls).get(name)

        @functools.wraps(getattr(cls, name))
        def method(*args: Any, **kwargs: Any) -> Any:
            return function(own or _inherited(cls, name), *args, **kwargs)

        setattr(cls, name, method)

    return install


def after_init(cls: type, finish: Callable[[Any], object]) -> None:
    """Call `finish(instance)` when the constructor ends."""

    @wrap(cls, "__init__")
    def _(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        finish(self)


def after_loading(cls: Any, finish: Callable[[Any, set[str]], object]) -> None:
    """Call `finish(model, missing_keys)` when `from_pretrained` has filled the model."""
    own = vars(cls).get("from_pretrained")

    @functools.wraps(cls.from_pretrained.__func__)
    def from_pretrained(model_class: Any, /, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        load = (own or _inherited(cls, "from_pretrained")).__func__
        loaded = load(model_class, *args, output_loading_info=True, **kwargs)
        # A model's own loader may pass over the request, as Baichuan2's does for a 4-bit checkpoint.
        model, info = loaded if isinstance(loaded, tuple) else (loaded, {"missing_keys": ()})
        finish(model, set(info["missing_keys"]))
        return (model, info) if output_loading_info else model

    cls.from_pretrained = classmethod(from_pretrained)


def _inherited(cls: Any, name: str) -> Any:
    """Looked up at each call, because a later repair may yet wrap the base class's method."""
    return getattr(super(cls, cls), name)
