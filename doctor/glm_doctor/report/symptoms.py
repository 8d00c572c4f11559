"""The answer to a symptom in words: its likely causes, and the command that tells them apart."""

from __future__ import annotations

from collections.abc import Iterator

from glm_doctor_quant.common.text import Language, Text

from ..logs.result import Described
from .markup import Public, wrapped

LIKELY = Text("{message}. The likely causes, the most common first:", "{message}。可能的原因（常见的在前）：")
TELL_APART = Text("To tell them apart, run `{command}`. {shows}", "要区分这些原因，请运行 `{command}`。{shows}")


def symptom_lines(symptom: Described, language: Language, markdown: bool) -> Iterator[str]:
    """They hold none of the user's words."""
    lines = [LIKELY.format(message=symptom.message)(language)]
    for number, (cause, id) in enumerate(symptom.causes, start=1):
        lines.append(f"  {number}. {cause}" + (f" ({id})" if id else ""))
    lines += ["", TELL_APART.format(command=symptom.command, shows=symptom.shows)(language)]
    for line in lines:
        yield Public(line) if markdown else wrapped(line, 5 if line.startswith(" ") else 0)
