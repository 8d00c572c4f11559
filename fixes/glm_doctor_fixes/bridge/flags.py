"""Old arguments in a command line or a file, which HfArgumentParser refuses before any constructor sees them."""

from __future__ import annotations

import dataclasses
import sys
from contextlib import suppress
from typing import Any

from ..libraries.replacements import Keyword, keywords_of
from ..runtime.patching import Function, wrap
from .keywords import remember, translate

WORDS = {"true": True, "yes": True, "false": False}  # not "no", which is also a strategy


def bridge_parser(parser_class: type) -> None:
    @wrap(parser_class, "parse_known_args")
    def _(original: Function, self: Any, args: Any = None, namespace: Any = None) -> Any:
        words, rows = list(sys.argv[1:] if args is None else args), _rows(self)
        places = {index: word[2:].partition("=")[0].replace("-", "_") for index, word in _options(words)}
        given = {name: _value(words, index)[0] for index, name in places.items()}
        translated = translate(given, rows, lambda name: f"--{name}" in self._option_string_actions)
        self.glm_doctor_flags = given, translated
        for index in reversed(places):
            if places[index] not in translated:
                del words[index : index + _value(words, index)[1]]
        for name, value in translated.items():
            if name not in given or value is not given[name]:
                words += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
        return original(self, words, namespace)

    @wrap(parser_class, "parse_args_into_dataclasses")
    def _(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        return _remembering(original(self, *args, **kwargs), *vars(self).pop("glm_doctor_flags", ({}, {})))

    @wrap(parser_class, "parse_dict")
    def _(original: Function, self: Any, args: Any, *others: Any, **kwargs: Any) -> Any:
        fields = {field.name for cls in self.dataclass_types for field in dataclasses.fields(cls) if field.init}
        translated = translate(args, _rows(self), fields.__contains__)
        return _remembering(original(self, translated, *others, **kwargs), args, translated)


def _rows(parser: Any) -> dict[str, Keyword]:
    return {name: row for cls in parser.dataclass_types for name, row in _rows_of(cls).items()}


def _rows_of(cls: type) -> dict[str, Keyword]:
    return keywords_of(*(f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in cls.__mro__))


def _remembering(outputs: Any, given: dict[str, Any], translated: dict[str, Any]) -> Any:
    for output in outputs:
        rows = _rows_of(type(output))
        remember(output, {name: given[name] for name in given if name in rows}, translated)
    return outputs


def _options(words: list[Any]) -> list[tuple[int, str]]:
    return [(index, word) for index, word in enumerate(words) if str(word).startswith("--")]


def _value(words: list[str], index: int) -> tuple[Any, int]:
    """Of the flag at `index`, and the number of words that the two take."""
    _, equals, text = words[index].partition("=")
    if not equals:
        if index + 1 == len(words) or str(words[index + 1]).startswith("--"):
            return True, 1
        text = str(words[index + 1])
    length = 1 if equals else 2
    for number in (int, float):
        with suppress(ValueError):
            return number(text), length
    return WORDS.get(text.lower(), text), length
