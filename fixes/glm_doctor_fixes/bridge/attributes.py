"""Attributes that were renamed or removed. `hasattr` and `getattr` still say that they are gone."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from ..libraries.replacements import CONFIG_DEFAULTS, OLD_DEFAULTS, OVERRULED, Keyword
from .callers import needs
from .keywords import GIVEN, Rows
from .notes import note


def bridge_attribute(cls: type, old: str, new: str) -> None:
    own = getattr(cls, "__getattr__", None)
    if own is None:
        _add(cls, _Renamed(old, new))
        return

    # A tokenizer's looks into the classes' own dicts, and would hand out a descriptor as the value.
    def __getattr__(self: Any, name: str) -> Any:
        try:
            return own(self, name)
        except AttributeError:
            if name != old or not needs(name) or not hasattr(self, new):
                raise
        note(old, new)
        return getattr(self, new)

    cls.__getattr__ = __getattr__  # type: ignore[attr-defined]


def bridge_fields(cls: Any, rows: Rows) -> None:
    for row in rows.values():
        if row.old not in cls.__dataclass_fields__:
            _add(cls, _Argument(row))


def bridge_generation_settings(config_class: Any) -> None:
    if not hasattr(config_class(), "num_beams"):
        for name in CONFIG_DEFAULTS:
            _add(config_class, _GenerationSetting(name))


def _add(cls: type, attribute: _Gone) -> None:
    if not any(attribute.name in vars(base) for base in cls.__mro__):
        attribute.owner = cls
        setattr(cls, attribute.name, attribute)


class _Gone:
    owner: Any

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, instance: Any, cls: type) -> Any:
        if instance is not None and self.name in vars(instance):
            return vars(instance)[self.name]
        with suppress(AttributeError):  # a later base of a subclass may define it
            return getattr(super(self.owner, cls if instance is None else instance), self.name)
        if instance is None:
            raise AttributeError(f"type object {cls.__name__!r} has no attribute {self.name!r}")
        if needs(self.name):
            with suppress(AttributeError, KeyError):
                value, source = self.read(instance)
                note(self.name, source)
                return value
        raise AttributeError(f"{cls.__name__!r} object has no attribute {self.name!r}")

    def read(self, instance: Any) -> tuple[Any, str | None]:
        """The value that it would have had, and the successor that gave it."""
        raise NotImplementedError


class _Renamed(_Gone):
    def __init__(self, name: str, new: str) -> None:
        self.name, self.new = name, new

    def read(self, instance: Any) -> tuple[Any, str | None]:
        return getattr(instance, self.new), self.new


class _GenerationSetting(_Gone):
    def read(self, config: Any) -> tuple[Any, str | None]:
        """transformers 5 drops these as it reads config.json."""
        saved = {}
        if config.name_or_path:
            with suppress(OSError):
                saved = config.get_config_dict(config.name_or_path, local_files_only=True)[0]
        return saved.get(self.name, CONFIG_DEFAULTS[self.name]), None


class _Argument(_Gone):
    def __init__(self, row: Keyword) -> None:
        self.name, self.row = row.old, row

    def read(self, arguments: Any) -> tuple[Any, str | None]:
        row = self.row
        if row.new and not (row.values or row.is_same):
            return getattr(arguments, row.new), row.new
        return (OLD_DEFAULTS | vars(arguments).get(GIVEN, {}))[self.name], row.new

    def __set__(self, arguments: Any, value: Any) -> None:
        """Setting it would be ignored in silence, so this sets the successor too."""
        vars(arguments)[self.name] = value
        fields, new = arguments.__dataclass_fields__, self.row.new
        if new is None or new not in fields or self.name in fields or not needs(self.name, ("STORE_ATTR",)):
            return
        current = getattr(arguments, new)
        is_overruled = self.name in OVERRULED and current >= 1
        successor = (self.row.replacement(value) or {}).get(new, current)
        if successor != current and not is_overruled:
            setattr(arguments, new, successor)
            note(self.name, new)

    def __delete__(self, arguments: Any) -> None:
        del vars(arguments)[self.name]
