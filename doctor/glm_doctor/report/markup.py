"""Users' text, made safe for a terminal or for Markdown."""

import os
import re
import shutil
import sys
import unicodedata

from glm_doctor_quant.common.text import Text

SEVERITY = {"error": Text("error", "错误"), "warning": Text("warning", "警告"), "info": Text("info", "提示")}
CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# A word or a command in backticks. Chinese breaks anywhere but before a stop.
UNBROKEN = re.compile(r"(?:(?:`[^`]*`|[\x1b!-~])+|.)[，。；：、）]* *", re.S)


class Public(str):
    """A line of Markdown that holds nothing private. From any other, a report leaves out the words that may be."""


def plain(text: str) -> str:
    """Text from a log, a config or a file name, with nothing left that a terminal would obey."""
    return CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def wrapped(text: str, indent: int) -> str:
    """Broken to the terminal's width, for a line that has `indent` columns before it. Commands stay in one piece."""
    if not sys.stdout.isatty() and "COLUMNS" not in os.environ:
        return text
    return f"\n{' ' * indent}".join(broken(text, shutil.get_terminal_size().columns - indent - 1))


def broken(text: str, room: int) -> list[str]:
    lines = [""]
    for word in UNBROKEN.findall(text):
        if lines[-1] and width_of(lines[-1] + word.rstrip()) > max(room, 20):
            lines.append("")
        lines[-1] += word
    return [*map(str.rstrip, lines)]


def width_of(text: str) -> int:
    import click  # the guard uses `plain` in environments that lack it

    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in click.unstyle(text))


def padded(label: str, width: int) -> str:
    return label + " " * (width - width_of(label))


def code(text: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " if len(fence) > 1 else ""
    return f"{fence}{space}{plain(text)}{space}{fence}"
