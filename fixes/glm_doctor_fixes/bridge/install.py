"""Put each bridge in place as the library's module that it belongs to is imported."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from glm_doctor_quant import when_imported

from ..libraries.replacements import ATTRIBUTES, IMPORTS, KEYWORDS, MOVED_MODULES, keywords_of
from . import notes
from .attributes import bridge_attribute, bridge_fields, bridge_generation_settings
from .flags import bridge_parser
from .imports import MovedModules, serve_moved_names
from .keywords import bridge_constructors, bridged_function
from .trainer import bridge_callbacks, bridge_overrides, drop_absent_labels
from .weights import read_safetensors_too

TOKENIZER_LOAD = "transformers.PreTrainedTokenizerBase.from_pretrained"
# These fetch a config before they hand their keywords on.
HANDED_ON = {
    f"transformers.{auto}.from_pretrained": TOKENIZER_LOAD
    for auto in ("_BaseAutoModelClass", "AutoConfig", "AutoTokenizer")
}
OTHER_BRIDGES: dict[str, Callable[[Any], None]] = {
    "transformers.HfArgumentParser": bridge_parser,
    "transformers.PretrainedConfig": bridge_generation_settings,
    "transformers.Trainer": bridge_overrides,
    "transformers.CallbackHandler": bridge_callbacks,
    "transformers.Seq2SeqTrainer": drop_absent_labels,
}
OWNERS = {*(owner for row in KEYWORDS for owner in row.owners), *(row.owner for row in ATTRIBUTES)}
OWNERS |= {*HANDED_ON, *OTHER_BRIDGES}
LIBRARIES = {path.partition(".")[0] for path in (*OWNERS, *MOVED_MODULES, *(row.library for row in IMPORTS))}


def bridge_libraries(
    listener: Callable[[str, str | None], None], contained: Callable[[str], AbstractContextManager[None]]
) -> None:
    """`listener` hears each old name once, with its successor. `contained` keeps our own faults from the program."""
    notes.listeners.append(listener)

    def adjust(name: str) -> None:
        with contained(name):
            _bridge_module(sys.modules[name])

    def adjust_torch(torch: ModuleType) -> None:
        with contained("torch"):
            read_safetensors_too(torch)

    for name in [name for name, module in sys.modules.items() if module and name.partition(".")[0] in LIBRARIES]:
        adjust(name)
    sys.meta_path.insert(0, _LibraryModules(adjust))
    when_imported("torch", adjust_torch)


class _LibraryModules:
    """Calls `adjust` after each module of the libraries has run."""

    def __init__(self, adjust: Callable[[str], None]) -> None:
        self.adjust = adjust

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in LIBRARIES:
            return None
        spec: Any = None
        for finder in (*sys.meta_path[sys.meta_path.index(self) + 1 :], MovedModules()):
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                break
        # A finder that asks again has brought it past us already, and a few loaders serve many modules.
        if spec and hasattr(spec.loader, "exec_module") and not hasattr(spec.loader, "is_bridged"):
            run = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                try:
                    run(module)
                except BaseException as error:  # a failed import would show this frame once for each module
                    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                    raise
                if module.__name__.partition(".")[0] in LIBRARIES:
                    self.adjust(module.__name__)

            spec.loader.exec_module, spec.loader.is_bridged = exec_module, True
        return spec


def _bridge_module(module: ModuleType) -> None:
    serve_moved_names(module)
    library = module.__name__.partition(".")[0]
    for owner in sorted(OWNERS):
        home, name, *method = owner.split(".")
        found: Any = vars(module).get(name) if home == library else None
        # The stand-in for a class whose requirement is missing has nothing to bridge.
        if getattr(found, "__module__", None) == module.__name__ and ".dummy_" not in module.__name__:
            if method:
                _bridge_method(owner, found, *method)
            elif isinstance(found, type):
                _bridge_class(owner, found)
            else:
                _rebind(name, found, bridged_function(found, keywords_of(owner)), (module.__name__, library))


def _bridge_method(owner: str, cls: Any, name: str) -> None:
    method, like = inspect.getattr_static(cls, name), HANDED_ON.get(owner)
    bridged = bridged_function(getattr(method, "__func__", method), keywords_of(like or owner), like)
    setattr(cls, name, classmethod(bridged) if isinstance(method, classmethod) else bridged)


def _bridge_class(owner: str, cls: type) -> None:
    if owner in OTHER_BRIDGES:
        OTHER_BRIDGES[owner](cls)
    if rows := keywords_of(owner):
        bridge_constructors(cls, rows)
        if hasattr(cls, "__dataclass_fields__"):
            bridge_fields(cls, rows)
    for row in ATTRIBUTES:
        if row.owner == owner and row.old not in getattr(cls, "__dataclass_fields__", ()):
            bridge_attribute(cls, row.old, row.new)


def _rebind(name: str, old: Any, new: Any, modules: tuple[str, ...]) -> None:
    """A script may have imported the function before it called `preflight()`."""
    for module in filter(None, map(sys.modules.get, (*modules, "__main__"))):
        if vars(module).get(name) is old:
            vars(module)[name] = new
