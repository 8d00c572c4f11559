"""Keywords that were renamed or removed. Signatures and dataclass fields stay as the library has them."""

from __future__ import annotations

import functools
import inspect
import linecache
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any

from ..libraries.replacements import IN_ENVIRONMENT, OVERRULED, Keyword
from ..runtime.patching import Function
from .notes import note

Rows = Mapping[str, Keyword]
# The old keywords that a dataclass was given, for the code that reads them back. It is plain data in a pickle.
GIVEN = "_glm_doctor_given"
BRIDGED = "_glm_doctor_bridged"


def translate(given: Mapping[str, Any], rows: Rows, takes: Callable[[str], bool]) -> dict[str, Any]:
    """`given` as the library takes it. What has no exact equivalent stays, to fail as it would without us."""
    result = dict(given)
    stale = [rows[name] for name in given if name in rows and not takes(name)]
    for row in stale:
        value = given[row.old]
        new = row.replacement(value)
        if new is None and row.old in IN_ENVIRONMENT and isinstance(value, (str, os.PathLike)):
            os.environ[IN_ENVIRONMENT[row.old]] = os.fspath(value)
            note(row.old, f"${IN_ENVIRONMENT[row.old]}")
        elif row.inside and getattr(given.get(row.inside[0]), str(row.new), ...) == value:  # said twice
            note(row.old, row.inside[0])
        elif new == {} or (row.old in OVERRULED and takes(str(row.new)) and given.get(str(row.new))):
            note(row.old, None)
        elif new and not row.inside and all(takes(key) and given.get(key) in (None, 0, new[key]) for key in new):
            result.update(new)
            note(row.old, row.new)
        else:
            continue
        del result[row.old]
    left = [row for row in stale if row.old in result]
    for parameter, cls in {row.inside for row in left if row.inside and row.idle}:  # the others only adjust these
        if takes(parameter) and given.get(parameter) is None:
            members = [row for row in left if row.inside == (parameter, cls)]
            result[parameter] = resolve_name(cls)(**{str(row.new): result.pop(row.old) for row in members})
            for row in members:
                note(row.old, parameter)
    return result


def remember(instance: object, given: Mapping[str, Any], translated: Mapping[str, Any]) -> None:
    gone = {name: value for name, value in given.items() if name not in translated}
    if gone and hasattr(instance, "__dataclass_fields__"):
        vars(instance)[GIVEN] = vars(instance).get(GIVEN, {}) | gone


def bridged_function(function: Function, rows: Rows, like: str | None = None) -> Function:
    """`like` names the function that the keywords are handed on to."""

    @functools.wraps(function)
    def bridged(*args: Any, **kwargs: Any) -> Any:
        if rows.keys().isdisjoint(kwargs):
            return function(*args, **kwargs)
        judge = resolve_name(like) if like else function
        translated = translate(kwargs, rows, functools.partial(_takes, judge, rows))
        result = function(*args, **translated)
        if function.__name__ == "__init__":
            remember(args[0], kwargs, translated)
        return result

    setattr(bridged, BRIDGED, rows)
    return bridged


def bridge_constructors(owner: type, rows: Rows) -> None:
    owner.__init__ = bridged_function(owner.__init__, rows)  # type: ignore[misc]
    owner.__new__ = _BeforeConstruction(owner, rows)  # type: ignore[assignment,method-assign]


class _BeforeConstruction:
    """Stands as `__new__`, to bridge a subclass's constructor. `@dataclass` writes that after `__init_subclass__`."""

    def __init__(self, owner: Any, rows: Rows) -> None:
        self.owner, self.rows, self.own = owner, rows, vars(owner).get("__new__")

    def __get__(self, instance: object, asked: Any) -> Function:
        @functools.wraps(asked.__init__)  # `inspect.signature` of a class may read its `__new__`
        def __new__(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not self.rows.keys().isdisjoint(kwargs):
                self._bridge(cls)
            new = self.own.__func__ if self.own else super(self.owner, cls).__new__
            return new(cls) if new is object.__new__ else new(cls, *args, **kwargs)

        return __new__

    def _bridge(self, cls: Any) -> None:
        for subclass in cls.__mro__[: cls.__mro__.index(self.owner)]:
            constructor = vars(subclass).get("__init__")
            is_new = constructor and getattr(constructor, BRIDGED, None) is not self.rows
            # One that takes `**kwargs` may read them, and hands the rest up to one that we bridge.
            if is_new and issubclass(subclass, self.owner) and not _has_kwargs(constructor):
                subclass.__init__ = bridged_function(constructor, self.rows)


def _takes(function: Function, rows: Rows, name: str) -> bool:
    inside = rows[name].inside if name in rows else None
    # A library that still gathers one of these into its class gathers them all.
    names = [row.old for row in rows.values() if row.inside == inside] if inside else [name]
    return not _parameters(getattr(function, "__func__", function)).isdisjoint(names)


@functools.cache
def _parameters(function: Function) -> set[str]:
    """Also those that it or its decorators pick out of `**kwargs`."""
    names = {*inspect.signature(function).parameters}
    inner = inspect.unwrap(function)
    files = {inner.__code__.co_filename} if _has_kwargs(inner) else set()
    while function is not inner:
        files |= {function.__code__.co_filename} - {inner.__code__.co_filename, __file__}
        function = function.__wrapped__  # type: ignore[attr-defined]
    text = "".join(line for file in files for line in linecache.getlines(file))
    names.update(re.findall(r'kwargs\.(?:pop|get)\(\s*"(\w+)"', text))
    with suppress(OSError):  # a dataclass's constructor has no source
        names.update(re.findall(r'@deprecate_kwarg\(\s*"(\w+)"', inspect.getsource(inner)))
    return names


def _has_kwargs(function: Any) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in inspect.signature(function).parameters.values())
