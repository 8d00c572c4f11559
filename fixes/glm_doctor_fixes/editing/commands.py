"""The commands of a shell script that start a program, with their options as tables that can be edited in place."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import takewhile
from typing import Any

from .document import Document, Entry
from .shell import BATCH, POSIX, UNKNOWN, Word, split_commands
from .source import Edit

BATCH_SUFFIXES = (".bat", ".cmd")
SHELL_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch", *BATCH_SUFFIXES)
RUNS_PYTHON = re.compile(rf"(?:.*[/\\])?(?:python[\d.]*|py|torchrun|deepspeed|accelerate|run|{UNKNOWN})(?:\.exe)?")
LAUNCHER = re.compile(r"\b(?:torchrun|accelerate launch|deepspeed|torch\.distributed\.(?:launch|run))\s")
ONE_PROCESS = re.compile(r"(?:nproc.per.node|num.processes|num.gpus)[ =]+1\b|(?:localhost:|VISIBLE_DEVICES=)\d\s")
LAUNCHER_MODULES = ("torch.distributed.", "accelerate.", "deepspeed", "glm_doctor")
README = re.compile(r"(?:.*/)?readme[^/]*\.md", re.I)
FENCED = re.compile(r"^[ \t]*```+[ \t]*(\w*)[^`\n]*\n(.*?)^[ \t]*```", re.M | re.S)
SHELL_FENCES = ("", "bash", "sh", "shell", "zsh", "console")
MOST_VALUES = 32  # of one option
OPTION = re.compile(r"--(\w[\w-]*)(?:=(.*))?", re.S)


@dataclass(frozen=True)
class Launch:
    head: str  # the command, up to the program's options
    script: str | None  # as written, with `/`; None for another program, such as `llamafactory-cli`
    options: dict[str, Entry]  # by their names with `_`, and without the leading dashes

    @property
    def is_in_several_processes(self) -> bool:
        return bool(LAUNCHER.search(self.head)) and not ONE_PROCESS.search(self.head)


def launches(text: str, is_batch: bool = False) -> Iterator[Launch]:
    folder = ""
    for words in split_commands(text, BATCH if is_batch else POSIX):
        first = words[0].value.lower().lstrip("@%")
        if first in ("cd", "pushd"):
            folder += f"{words[-1].value}/"
        elif first not in ("echo", "printf"):
            start, script = _script(words)
            options = {entry.key: entry for entry in _options(words[start:])}
            if script or options:
                head = " ".join(word.value for word in words[: start or 2])
                yield Launch(head, script and (folder + script).replace("\\", "/"), options)


def _script(words: list[Word]) -> tuple[int, str | None]:
    """Where the program's own options begin, and its file."""
    runs_python = False
    for place, word in enumerate(words):
        if word.value.endswith(".py") and "=" not in word.value and (runs_python or not place):
            return place + 1, word.value
        is_module = runs_python and words[place - 1].value in ("-m", "--module")
        if is_module and not word.value.startswith(LAUNCHER_MODULES):
            return place + 1, f"{word.value.replace('.', '/')}.py"
        runs_python |= bool(RUNS_PYTHON.fullmatch(word.value.lstrip("@%")))
    return 0, None


def _options(words: list[Word]) -> Iterator[Entry]:
    for place, word in enumerate(words):
        if not (option := OPTION.fullmatch(word.value)):
            continue
        key, key_end = option[1].replace("-", "_"), min(word.start + 2 + len(option[1]), word.end)
        if option[2] is not None:
            yield Entry(key, _value(option[2]), word.line, (word.start, key_end), (key_end + 1, word.end))
            continue
        values = [*takewhile(partial(_is_value, word), words[place + 1 : place + MOST_VALUES])]
        spans = [value.spans[len(word.spans) - 1] for value in values] or [(word.end, word.end)]
        value: Any = [_value(value.value) for value in values] or [True]
        value = value if len(value) > 1 else value[0]
        yield Entry(key, value, word.line, (word.start, word.end), (spans[0][0], spans[-1][1]))


def _is_value(option: Word, word: Word) -> bool:
    """It must be written in the same place as the option: in the command itself, or in the same variable."""
    is_beside = word.spans[: len(option.spans) - 1] == option.spans[:-1] and len(word.spans) >= len(option.spans)
    return is_beside and not (word.is_list or re.match(r"--?[A-Za-z]", word.value))


def _value(text: str) -> Any:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return ... if UNKNOWN in text else text


class Commands(Document):
    @cached_property
    def launches(self) -> list[Launch]:
        return [*launches(self.text, self.name.lower().endswith(BATCH_SUFFIXES))]

    @cached_property
    def tables(self) -> list[dict[str, Entry]]:
        return [launch.options for launch in self.launches]

    def rename(self, entry: Entry, key: str) -> Edit:
        return self._edit(*entry.key_span, f"--{key}")

    def replace(self, entry: Entry, value: Any) -> Edit:
        start, end = entry.value_span
        items = value if isinstance(value, list) else [value]
        text = " ".join(item if isinstance(item, str) else json.dumps(item) for item in items)
        return self._edit(start, end, f" {text}" if start == entry.key_span[1] else text)

    def remove(self, entry: Entry) -> Edit:
        """With the blanks and the line's continuation before it, so that no command ends in one."""
        start = self._skip_back(entry.key_span[0], " \t")
        for continuation in ("\\\n", "\\\r\n", "^\n", "^\r\n"):
            if self.text.endswith(continuation, 0, start):
                start = self._skip_back(start - len(continuation), " \t")
        return self._edit(start, entry.value_span[1], "")

    def can_take(self, edits: Iterable[Edit]) -> bool:
        """Not if an edit takes a command, a comment or half of a pair of quotes with it."""
        lost = [self._between(edit) for edit in edits]
        return not any(re.search(r"\$\(|[`#;&|]", text) or text.count('"') % 2 or text.count("'") % 2 for text in lost)

    def _edit(self, start: int, end: int, text: str) -> Edit:
        return Edit(start, end, text)

    def _between(self, edit: Edit) -> str:
        return self.text[edit.start : edit.end]


class Readme(Commands):
    """Many projects have their commands nowhere else. Each block of code is a shell script of its own."""

    @cached_property
    def launches(self) -> list[Launch]:
        blank = re.sub(".", " ", self.text)  # which keeps each block in its place
        blocks = (block for block in FENCED.finditer(self.text) if block[1].lower() in SHELL_FENCES)
        scripts = (blank[: block.start(2)] + block[2] for block in blocks if "--" in block[2])
        return [launch for script in scripts for launch in launches(script)]
