"""The middle of a report: the findings in the order in which they are shown, under the files that they are in."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from glm_doctor_quant.common.text import Language, Text

from ..findings import SEVERITIES, Finding, Report
from ..shell import joined
from .answer import Step, is_whole
from .areas import ENVIRONMENT
from .unread import BETWEEN_PARTS

SECTIONS = {
    "error": Text("Errors", "错误"),
    "warning": Text("Warnings, which may not affect your job", "警告（不一定影响你的任务）"),
    "info": Text("Notes", "提示"),
}
RUN_IT = Text("Run the command above.", "运行上面的命令。")
TAKE_STEP = Text("Take step {number} above.", "执行上面的第 {number} 步。")
STEP = Text("step {number}", "第 {number} 步")
LINE, LINES = Text("line {lines}", "第 {lines} 行"), Text("lines {lines}", "第 {lines} 行")
CELL = Text("cell {cell} {line}", "单元格 {cell} {line}")
ALSO, MORE = Text("also {places}", "另见 {places}"), Text("{count} more", "另有 {count} 处")
AND_OTHERS = Text("{file} and {count} more", "{file} 及另外 {count} 个文件")
PLACES_SHOWN = 3
# How evidence about a file begins: "train.py:7", "a.ipynb:cell 2:7: ...", or "config.json: ...".
PLACE = re.compile(r"(?P<file>[^:`]+?\.[A-Za-z]\w*)(?::cell (?P<cell>\d+))?(?::(?P<line>\d+)\b|(?<!\s):\s)")


class Entry(NamedTuple):
    found: Finding
    remedy: str  # what the top of the report has not said
    where: str | None  # for a finding that takes one line: its places, and the step that repairs it


class Group(NamedTuple):
    severity: str
    name: str | None  # a file, a target or the environment
    entries: list[Entry]


def is_only_counted(found: Finding, verbose: bool) -> bool:
    return found.severity == "info" and bool(found.repair) and not verbose


def groups(report: Report, steps: Sequence[Step], language: Language, verbose: bool) -> Iterator[Group]:
    """The worst first. A log's findings have no files, and keep their order, which puts the root cause first."""
    if report.facts is None:
        for found in report.findings:
            yield Group(found.severity, None, [_entry(found, steps, language, verbose=True)])
        return
    shown = [found for found in report.findings if not is_only_counted(found, verbose)]
    environment = ENVIRONMENT(language)
    for severity in SEVERITIES:
        by_name: dict[str, list[Entry]] = {}
        for found in shown:
            if found.severity == severity:
                entry, home = _entry(found, steps, language, verbose), _home(found, report)
                if (
                    home
                    and entry.where is None
                    and (others := len({match["file"] for match in _matches(found)}) - 1) > 0
                ):
                    home = AND_OTHERS.format(file=home, count=others)(language)
                by_name.setdefault(home or environment, []).append(entry)
        if severity != "error" and environment in by_name:
            by_name[environment] = by_name.pop(environment)  # last
        yield from (Group(severity, name, entries) for name, entries in by_name.items())


def _entry(found: Finding, steps: Sequence[Step], language: Language, verbose: bool) -> Entry:
    number = next((number for number, step in enumerate(steps, start=1) if step.is_for(found)), None)
    if number is None:
        return Entry(found, found.remedy, None)
    if not found.step:
        return Entry(found, "", None)
    if found.repair and is_whole(found) and not verbose:
        parts = [*_places(found), *([STEP.format(number=number)] if len(steps) > 1 else [])]
        return Entry(found, "", BETWEEN_PARTS(language).join(part(language) for part in parts))
    pointer = TAKE_STEP.format(number=number) if len(steps) > 1 else RUN_IT
    return Entry(found, found.remedy.replace(found.step, pointer(language)), None)


def _matches(found: Finding) -> list[re.Match[str]]:
    """Those in a README or a notebook come last, so that an example does not head the script's own fault."""
    matches = filter(None, map(PLACE.match, found.evidence))
    places = [match for match in matches if match["line"] or " " not in match["file"]]  # which would be a sentence
    return sorted(places, key=lambda match: match["file"].endswith((".md", ".ipynb")))


def _home(found: Finding, report: Report) -> str | None:
    """The first file that its evidence names, or else its target."""
    assert report.facts
    target = next((target for target in report.facts.targets if target.name == found.target), None)
    if target is None:
        return None
    if found.area == "libraries" and not found.repair and not any(map(PLACE.match, found.evidence[:1])):
        return None
    if not (matches := _matches(found)):
        return target.name
    file = matches[0]["file"].removeprefix(target.place_in_project)
    if target.script or target.kind == "gguf":
        return target.name if file == posixpath.basename(target.name.replace("\\", "/")) else file
    return joined(target.name, file)


def _places(found: Finding) -> Iterator[Text]:
    matches = _matches(found)
    home = [match for match in matches if match["file"] == matches[0]["file"] and match["line"]]
    lines = sorted({(int(match["cell"] or 0), int(match["line"])) for match in home})
    others = [*dict.fromkeys(match[0].rstrip(": ") for match in matches if match["file"] != matches[0]["file"])]
    if lines and lines[0][0]:
        yield from (CELL.format(cell=cell, line=LINE.format(lines=line)) for cell, line in lines[:PLACES_SHOWN])
    elif lines:
        yield (LINES if len(lines) > 1 else LINE).format(lines=", ".join(str(line) for _, line in lines[:PLACES_SHOWN]))
    if others:
        yield ALSO.format(places=", ".join(others[:PLACES_SHOWN]))
    if count := len(lines[PLACES_SHOWN:]) + len(others[PLACES_SHOWN:]):
        yield MORE.format(count=count)
