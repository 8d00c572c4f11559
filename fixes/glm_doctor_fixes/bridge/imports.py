"""Modules and names that moved."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ..libraries.replacements import IMPORTS, MOVED_MODULES, Import
from .callers import needs
from .notes import note


class MovedModules:
    """Finds and loads a module that no other finder has."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in MOVED_MODULES and needs(name, ("IMPORT_NAME",)) and _find(MOVED_MODULES[name]):
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, stand_in: ModuleType) -> None:
        old = stand_in.__name__
        moved = import_module(MOVED_MODULES[old])
        parent, _, child = old.rpartition(".")

        def __getattr__(name: str) -> Any:
            if not name.startswith("__"):  # it has served its import, and the next that asks must not find it
                sys.modules.pop(old, None)
                vars(sys.modules[parent]).pop(child, None)
            return getattr(moved, name)

        vars(stand_in).update(__getattr__=__getattr__, __all__=[name for name in vars(moved) if name[0] != "_"])
        note(old, moved.__name__)


def serve_moved_names(module: ModuleType) -> None:
    cls: Any = type(module)
    if not hasattr(cls, "__getattr__"):
        own = vars(module).get("__getattr__")
        vars(module)["__getattr__"] = functools.partial(_or_moved((lambda _, name: own(name)) if own else None), module)
    elif cls.__getattr__.__module__ != __name__:  # transformers' lazy modules share one class
        cls.__getattr__ = _or_moved(cls.__getattr__)


def _or_moved(own: Callable[[ModuleType, str], Any] | None) -> Callable[[ModuleType, str], Any]:
    def __getattr__(module: ModuleType, name: str) -> Any:
        try:
            if own is None:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return own(module, name)
        except AttributeError:
            # A module that is still being imported may yet define the name, or be importing a module of that name.
            is_settled = not getattr(module.__spec__, "_initializing", False) and not name.startswith("__")
            if is_settled and f"{module.__name__}.{name}" not in sys.modules and needs(name):
                found = _successor(module.__name__, name)
                if found is not None:
                    return found
            raise

    return __getattr__


def _successor(module: str, name: str) -> Any:
    old, library = f"{module}.{name}", module.partition(".")[0]
    row = next((row for row in IMPORTS if (row.library, row.old) == (library, name)), None)
    if row:
        places = [row.new]
    elif old in MOVED_MODULES:
        places = [MOVED_MODULES[old]]
    else:
        places = [f"{home}.{name}" for home in (MOVED_MODULES.get(module), library, f"{library}.utils") if home]
    for place in places:
        found = _find(place)
        # A module of that name elsewhere is another thing, unless the table says so.
        if found is not None and (old in MOVED_MODULES or not isinstance(found, ModuleType)):
            note(old, place)
            return _adapted(found, row) if row and row.shared else found
    return None


def _find(path: str) -> Any:
    """What a dotted path names, or None."""
    module, _, name = path.rpartition(".")
    with suppress(ImportError, AttributeError):
        return getattr(import_module(module), name)
    with suppress(ImportError):
        return import_module(path)
    return None


def _adapted(new: Any, row: Import) -> Any:
    """`new` with the old defaults. It refuses an argument that would mean something else."""

    def keywords(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        if len(args) > row.positional or kwargs.keys() - {*row.shared}:
            raise TypeError(f"{row.library} has no {row.old} now, and {row.new} does not take these arguments alike")
        return {**row.defaults, **kwargs}

    if not isinstance(new, type):
        return functools.wraps(new)(lambda *args, **kwargs: new(*args, **keywords(args, kwargs)))

    class Adapted(new):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            new.__init__(self, *args, **keywords(args, kwargs))
            if type(self) is Adapted:  # so that a pickle of it loads without us
                self.__class__ = new

    return Adapted
