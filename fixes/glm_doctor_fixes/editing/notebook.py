"""A notebook as one Python file, whose edits change its cells' code and no other byte."""

from __future__ import annotations

import json
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from glm_doctor_quant.common.decoding import encoding_of

from .commands import Commands
from .source import UNPARSABLE, Edit, Source, parse_python

LARGEST_NOTEBOOK = 64 << 20
MOST_MAGICS = 200  # in one cell, which is parsed again for each
PUNCTUATION = re.compile(r"[\s,:]*")
LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")  # as Python counts them
AROUND_PYTHON = re.compile(r"%%(?:time|timeit|capture|prun|(?:write)?file\b.*\.py\s*$)")
AROUND_SHELL = re.compile(r"%%(?:bash|sh|shell|script (?:ba)?sh)\b")
# What IPython takes in the place of a statement. `prefix` is the part of the line that is no shell command.
MAGIC = re.compile(
    r"(?P<prefix>[ \t]*(?:[\w, ]+=[ \t]*(?=[!%]))?(?:(?P<timed>%time[ \t]+)|!+|(?=[%?]|[\w.]+\?+\s*$"
    r"|(?:pip|conda|cd|ls|pwd|mkdir|cat|rm|cp|mv|run|env)\b[^=(]*$|pip install)))"
)


@dataclass(frozen=True)
class Cell:
    number: int  # among all cells, from 1
    span: tuple[int, int]  # of its source in the JSON text
    code: str

    @property
    def lines(self) -> list[str]:
        return LINE.findall(f"{self.code}\n")


class Notebook(Source):
    """`text` is the code of all cells. `tree` is that of a copy in which blanks stand for what is not Python."""

    def __init__(self, name: str, data: bytes) -> None:
        if len(data) > LARGEST_NOTEBOOK:
            raise ValueError("over 64 MiB")
        self.name, self.encoding = name, encoding_of(data)
        self.json = data.decode(self.encoding)
        self.cells = [*_code_cells(self.json)]
        self.text = "".join(f"{cell.code}\n" for cell in self.cells)
        self.utf8 = self.text.encode()
        self.broken_cells: dict[int, str] = {}
        self._first_lines: list[int] = []
        python: list[str] = []
        self._shell: list[str] = []
        for cell in self.cells:
            self._first_lines.append(len(python) + 1)
            try:
                own_python, own_shell = _take_apart(cell.lines)
            except UNPARSABLE as error:
                self.broken_cells[cell.number] = str(error).replace("<cell>, ", "")
                own_python, own_shell = _blanks(cell.lines), _spaces(cell.lines)
            python += own_python
            self._shell += own_shell
        self.tree = parse_python("".join(python), name)

    @cached_property
    def commands(self) -> Commands:
        return _Magics(self, "".join(self._shell))

    def require_compilable(self) -> None:
        """A cell may do what a file may not, such as `await`. Those that cannot be parsed are in `broken_cells`."""

    def locate(self, line: int) -> tuple[int | None, int]:
        place = bisect_right(self._first_lines, line) - 1
        return self.cells[place].number, line - self._first_lines[place] + 1

    def edited(self, edits: Iterable[Edit]) -> bytes:
        edits = sorted(set(edits))
        parts, position, start = [], 0, 0
        for cell in self.cells:
            end = start + len(cell.code.encode()) + 1
            if own := [edit for edit in edits if start <= edit.start < end]:
                code = self.spliced(own, start, end).removesuffix("\n")
                parts += [self.json[position : cell.span[0]], _as_json(code, self.json[slice(*cell.span)])]
                position = cell.span[1]
            start = end
        return "".join([*parts, self.json[position:]]).encode(self.encoding)


class _Magics(Commands):
    """The shell commands of a notebook. Their edits count bytes, as those of its Python do."""

    def __init__(self, notebook: Notebook, text: str) -> None:
        self.notebook, self.name, self.text, self.is_json = notebook, notebook.name, text, False

    def locate(self, line: int) -> tuple[int | None, int]:
        return self.notebook.locate(line)

    def _edit(self, start: int, end: int, text: str) -> Edit:
        return Edit(len(self.notebook.text[:start].encode()), len(self.notebook.text[:end].encode()), text)

    def _between(self, edit: Edit) -> str:
        return self.notebook.between(edit.start, edit.end)


def _take_apart(lines: list[str]) -> tuple[list[str], list[str]]:
    """A cell's Python, with each byte in its place; and its shell commands, with each character in its place."""
    first = next((place for place, line in enumerate(lines) if line.strip()), 0)
    python, shell = [*lines], _spaces(lines)
    if lines[first].startswith("%%"):
        if AROUND_SHELL.match(lines[first]):
            shell[first + 1 :] = lines[first + 1 :]
        if not AROUND_PYTHON.match(lines[first]):
            return _blanks(lines), shell
        python[first] = _blanks(lines)[first]
    # Only Python's parser knows whether a line that begins with `%` is a magic, or goes on with an expression.
    for _ in range(MOST_MAGICS):
        try:
            parse_python("".join(python), "<cell>")
            return python, shell
        except SyntaxError as error:
            start = end = min(error.lineno or 1, len(lines)) - 1
            while start and _goes_on(python[start - 1]):
                start -= 1
            if not (magic := MAGIC.match(python[start])):
                raise
        size = len(magic["prefix"])
        if magic["timed"] and "=" not in magic["prefix"]:
            python[start] = python[start].replace(magic["timed"], "_;".ljust(len(magic["timed"])), 1)
            continue
        while end + 1 < len(lines) and _goes_on(lines[end]):
            end += 1
        shell[start : end + 1] = [" " * size + lines[start][size:], *lines[start + 1 : end + 1]]
        statement = magic["prefix"].rstrip("!").removesuffix(magic["timed"] or "") + "_"
        blanks = _blanks(lines[start : end + 1])
        python[start : end + 1] = [statement + blanks[0][len(statement.encode()) :], *blanks[1:]]
    raise ValueError(f"over {MOST_MAGICS} magics")


def _goes_on(line: str) -> bool:
    return line.rstrip("\r\n").endswith("\\")


def _spaces(lines: list[str]) -> list[str]:
    return [" " * (len(line) - 1) + "\n" for line in lines]


def _blanks(lines: list[str]) -> list[str]:
    return [" " * (len(line.encode()) - 1) + "\n" for line in lines]


def _code_cells(text: str) -> Iterator[Cell]:
    notebook = json.loads(text)
    try:
        language = notebook.get("metadata", {}).get("kernelspec", {}).get("language", "python")
        if not language.lower().startswith("python"):
            return
        starts = _items(text, _member(text, text.index("{"), "cells")[0])
        for number, (cell, (start, _)) in enumerate(zip(notebook["cells"], starts), 1):
            if cell["cell_type"] == "code":
                yield Cell(number, _member(text, start, "source"), "".join(cell["source"]))
    except (AttributeError, KeyError, TypeError):
        raise ValueError("it is not a notebook of format 4") from None


def _items(text: str, opening: int) -> Iterator[tuple[int, int]]:
    """Where each item of a JSON list stands, or each key and value of an object."""
    decoder, end = json.JSONDecoder(), opening + 1
    while (gap := PUNCTUATION.match(text, end)) and text[gap.end()] not in "]}":
        _, end = decoder.raw_decode(text, gap.end())
        yield gap.end(), end


def _member(text: str, opening: int, name: str) -> tuple[int, int]:
    items = _items(text, opening)
    return {json.loads(text[slice(*key)]): value for key, value in zip(items, items)}[name]


def _as_json(code: str, old: str) -> str:
    """In the layout of `old`, whose unchanged lines keep their spelling."""
    if not old.startswith("["):
        return json.dumps(code, ensure_ascii=old.isascii())
    spans = [*_items(old, 0)]
    spelled = {json.loads(old[slice(*span)]): old[slice(*span)] for span in spans}
    opening, closing = old[: spans[0][0]], old[spans[-1][1] :]
    gap = old[spans[0][1] : spans[1][0]] if spans[1:] else f",{opening[1:]}"
    lines = (spelled.get(line) or json.dumps(line, ensure_ascii=old.isascii()) for line in LINE.findall(code))
    return opening + gap.join(lines) + closing
