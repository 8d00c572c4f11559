"""Keep answers about syntax trees while many finders ask for them, and no longer."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])
_answers: dict[tuple[object, ...], Any] = {}


def remembered(function: Function) -> Function:
    """Use this, and not `lru_cache`, for a function of a source or a node: a cached answer keeps its tree alive."""

    @wraps(function)
    def ask(*arguments: object) -> Any:
        key = (function, arguments)
        if (answer := _answers.get(key, ask)) is ask:
            answer = _answers[key] = function(*arguments)
        return answer

    return cast(Function, ask)


@contextmanager
def forgetting() -> Iterator[None]:
    """What is first asked inside the block is forgotten at its end."""
    count = len(_answers)
    try:
        yield
    finally:
        while len(_answers) > count:
            _answers.popitem()
