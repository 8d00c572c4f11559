"""A JSON or YAML file that can be edited in place, keeping its comments, layout and encoding."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from glm_doctor_quant.common.decoding import encoding_of
from glm_doctor_quant.common.text import DoctorError

from .source import Edit

SUFFIXES = (".json", ".yaml", ".yml")
NOT_IN_YAML = re.compile(r"[\t\x7f-\x9f\u2028\u2029\ufffe\uffff]")  # but for these, JSON is YAML
ANCHOR_OR_BLOCK = re.compile(r"(?<!\S)[&|>]")


class UnparsableError(DoctorError):
    def __init__(self, name: str, error: Exception) -> None:
        self.cause = " ".join(str(error).split())
        super().__init__(f"{name} cannot be parsed: {self.cause}", f"无法解析 {name}：{self.cause}")


@dataclass(frozen=True)
class Entry:
    key: str
    value: Any  # `...` for a YAML mapping, or a list of more than plain strings
    line: int
    key_span: tuple[int, int]
    value_span: tuple[int, int]


class Document:
    """An edit's offsets count characters."""

    def __init__(self, name: str, data: bytes) -> None:
        self.name, self.data = name, data
        self.encoding = encoding_of(data)
        self.text = data.decode(self.encoding)
        self.is_json = name.lower().endswith(".json")

    @cached_property
    def newline(self) -> str:
        return "\r\n" if "\r\n" in self.text else "\n"

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The object of a JSON file; empty if it holds anything else."""
        try:
            settings = json.loads(self.text)
        except (ValueError, RecursionError):
            return {}
        return settings if isinstance(settings, dict) else {}

    @cached_property
    def tables(self) -> list[dict[str, Entry]]:
        """Each mapping in the file, outermost first. Raises UnparsableError."""
        import yaml  # slow to import, so finders ask only once they have seen a fault

        try:
            if self.is_json:
                json.loads(self.text)  # YAML would take a comment for part of a key
            text = NOT_IN_YAML.sub(" ", self.text) if self.is_json else self.text
            waiting = [*yaml.compose_all(text, yaml.SafeLoader)]
        except (ValueError, yaml.YAMLError, RecursionError) as error:
            raise UnparsableError(self.name, error) from None
        tables = []
        seen = set()
        for node in waiting:
            if id(node) in seen or isinstance(node, yaml.ScalarNode):  # an alias names a node again
                continue
            seen.add(id(node))
            if isinstance(node, yaml.MappingNode):
                tables.append({entry.key: entry for entry in self._entries(node)})
                waiting += [value for _, value in node.value]
            else:
                waiting += node.value
        return tables

    def _entries(self, mapping: Any) -> Iterator[Entry]:
        import yaml

        parse = json.loads if self.is_json else yaml.safe_load
        for key, value in mapping.value:
            key_span, value_span = ((node.start_mark.index, node.end_mark.index) for node in (key, value))
            if value.id == "sequence" and value.value and not value.flow_style:  # it ends at the next key
                value_span = value_span[0], max(value.value[-1].end_mark.index, value_span[0])
            if key.id == "scalar" and key_span[1] <= value_span[0]:
                try:
                    parsed = parse(self.text[slice(*value_span)]) if self.is_json or value.id == "scalar" else ...
                except Exception:  # PyYAML lets any error of a tag's constructor through
                    parsed = ...
                if parsed is ... and value.id == "sequence" and all(item.tag.endswith(":str") for item in value.value):
                    parsed = [item.value for item in value.value]
                yield Entry(key.value, parsed, key.start_mark.line + 1, key_span, value_span)

    def locate(self, line: int) -> tuple[int | None, int]:
        """A notebook's cell, and the line as the user sees it."""
        return None, line

    def code(self, entry: Entry) -> str:
        return " ".join(self.text[entry.key_span[0] : entry.value_span[1]].split())[:100]

    def rename(self, entry: Entry, key: str) -> Edit:
        return Edit(*entry.key_span, self.text[slice(*entry.key_span)].replace(entry.key, key))

    def replace(self, entry: Entry, value: Any) -> Edit:
        start, end = entry.value_span
        if isinstance(value, list) and self.text.startswith("-", start):  # a YAML list, with a line for each item
            return Edit(start, end, f"\n{self._indent(start) or ''}".join(f"- {json.dumps(item)}" for item in value))
        return Edit(start, end, json.dumps(value, ensure_ascii=False))

    def insert_before(self, entry: Entry, key: str, value: Any) -> Edit:
        """For JSON alone."""
        start = entry.key_span[0]
        indent = self._indent(start)
        gap = " " if indent is None else f"\n{indent}"
        return Edit(start, start, f"{json.dumps(key)}: {json.dumps(value, ensure_ascii=False)},{gap}")

    def assign(self, key: str, value: Any) -> Edit:
        """A key of the top level, for JSON that has at least one."""
        table = self.tables[0]
        if key in table:
            return self.replace(table[key], value)
        return self.insert_before(next(iter(table.values())), key, value)

    def remove(self, entry: Entry) -> Edit:
        start, end = entry.key_span[0], entry.value_span[1]
        if comma := re.compile(r"\s*,\s*").match(self.text, end):
            return Edit(start, comma.end(), "")
        earlier = self._skip_back(start, " \t\r\n")
        indent = self._indent(start)
        if self.text.endswith(",", 0, earlier) and (self.is_json or indent is None):
            return Edit(earlier - 1, end, "")
        if indent is None:
            return Edit(start, end, "")
        rest = re.compile(r"[ \t]*(\r?\n)?").match(self.text, end)
        assert rest
        return Edit(start - len(indent) if rest[1] else start, rest.end(), "")

    def edited(self, edits: Iterable[Edit]) -> bytes:
        parts, position = [], 0
        for edit in sorted(set(edits)):
            parts += [self.text[position : edit.start], edit.text.replace("\n", self.newline)]
            position = max(position, edit.end)
        return "".join([*parts, self.text[position:]]).encode(self.encoding)

    def can_take(self, edits: Iterable[Edit]) -> bool:
        """Not if an edit takes a YAML anchor or block with it."""
        lost = (self.text[edit.start : edit.end] for edit in edits)
        return self.is_json or not any(ANCHOR_OR_BLOCK.search(text) for text in lost)

    def _indent(self, position: int) -> str | None:
        """The blanks before `position` on its line, or None if there is more than that."""
        start = self._skip_back(position, " \t")
        return self.text[start:position] if not start or self.text[start - 1] == "\n" else None

    def _skip_back(self, position: int, blanks: str) -> int:
        while position and self.text[position - 1] in blanks:
            position -= 1
        return position


def tables_with(document: Document, word: re.Pattern[str]) -> list[dict[str, Entry]]:
    """No tables if the text lacks the word, which spares the parser; or if it cannot be parsed."""
    try:
        return document.tables if word.search(document.text) else []
    except UnparsableError:
        return []
