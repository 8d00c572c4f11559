"""What a report of a log holds besides its findings."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..findings import Report


@dataclass(frozen=True)
class Frame:
    file: str
    line: int | None
    function: str | None
    code: str


@dataclass(frozen=True)
class FailedLine:
    error: str
    frame: Frame | None  # the user's own last one
    program: str | None = None  # a serving engine, a driver or a tool that the error comes from


@dataclass(frozen=True)
class Described:
    """A symptom that the text gives in words."""

    kind: str
    message: str
    words: str  # the user's own
    causes: list[tuple[str, str | None]]  # each with its signature's id, if it has one
    command: str
    shows: str


@dataclass(frozen=True)
class LogReport(Report):
    failure: list[FailedLine] = field(default_factory=list)  # what ended the program, cause first
    survived: FailedLine | None = None  # in a log with no failure, the last exception
    last_line: str | None = None  # of a log that shows neither an error nor a good end
    symptoms: list[Described] = field(default_factory=list)
