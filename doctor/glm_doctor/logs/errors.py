"""The errors in a log, whether or not a signature knows them: exceptions, signals, and what other programs say."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from .frames import FRAME, dumped_frames, frames_in
from .lines import is_notice, line_before, line_start
from .result import Frame
from .text import SOURCE_LINE

NAME = r"[A-Z][A-Za-z0-9]{0,60}(?:Error|Exception|Interrupt)"
REST = r"[^\r\n]{0,300}"
RAISED = re.compile(
    rf"(?:发生异常|Exception has occurred): ?(?P<debugger>{NAME})\s+(?P<message>{REST})"  # VS Code
    rf"|(?<![A-Za-z])(?P<line>(?:{NAME}|Exception): ?{REST})"  # with a message
    rf"|^ ?(?:\w+\.){{0,9}}(?P<bare>(?:{NAME}|Exception)(?:\({REST})?) ?(?=\r?$)",  # alone on its line
    re.M,
)
# Any name is an exception's if it closes a traceback: `StopIteration`, `_queue.Empty`, `socket.timeout`.
CLOSING = re.compile(
    r'(?:^(?P<indent> {0,8})  File "[^\n]*\n(?:(?P=indent)   [^\n]*\n){0,12}(?P=indent)|─╯ *\r?\n ?|\n ?\r?\n)'
    rf"(?P<line>(?P<name>(?:\w+\.){{0,9}}_?[A-Z]\w*|(?:\w+\.){{1,9}}\w+(?=: )|[a-z]+_[a-z_]+(?=: ))"
    rf"(?:: {REST}|(?=\r?$)))",
    re.M,
)
SIGNALLED = re.compile(
    r"\b(?:Killed(?=\s*$|:| {2}| python| process)|Segmentation fault|Bus error|Illegal instruction"
    r"|Aborted(?=\s*$| +\()|Floating point exception|Terminated(?=\s*$)|core dumped|Windows fatal exception"
    r"|SIG(?:SEGV|ABRT|ILL|BUS): "
    r"|(?:killed|abort|segmentation fault|bus error|hardware instruction) {2}|terminated by signal"
    r"|OOMKilled|oom[-_]kill|DUE TO TIME LIMIT)",
    re.M,
)
LAUNCHED = re.compile(
    r"failed \(exitcode: ?-?\d+|exits with return code = -?[1-9]|Signal \d+ \(SIG\w+\) received"
    r"|(?i:exit(?:ed with)?(?: exit)? (?:code|status):? -?[1-9])|退出代码为? ?-?[1-9]"
)
SAID = re.compile(
    r"\b(?:[Ee]rror|ERROR|[Ff]atal|FATAL|CRITICAL)(?::(?! ?\d*\.\d)|\]| +[-|] )|\berror (?:while )?loading"
    r"|\bwhat\(\):|panicked at|\bpanic: |level=ERROR|\bGGML_ASSERT\b|\bggml_\w+: (?:not enough|failed)"
    r"|[Ff]ailed to (?:load (?:the )?model|(?:initialize|create) (?:the )?context)|\bE[A-Z]\d{4}: "
    r"|command not found|: No such file or directory|: Permission denied|can't open file|Assertion .{1,200} failed"
    r"|: No module named|is not recognized as|不是内部或外部命令|未找到命令|错误[:：]"
)
HEADER = re.compile(r"Traceback \(most recent call last\)")
MOST_ERRORS = 200
LONGEST_TRACEBACK = 100_000
LONGEST_LINE = 300

Kind = Literal["exception", "signal", "launcher", "message"]


@dataclass(frozen=True)
class LoggedError:
    kind: Kind
    start: int
    end: int
    words: str
    opening: int  # where its traceback begins; without one, `start`
    frames: tuple[Frame, ...] = ()
    is_whole: bool = False  # whether the traceback has its header, and so its outermost frame


def errors_in(log: str) -> list[LoggedError]:
    """The last of them, in order, and one to a line."""
    errors = [*_exceptions(log)]
    taken = {line_start(log, error.start) for error in errors}
    kinds: dict[Kind, re.Pattern[str]] = {"launcher": LAUNCHED, "signal": SIGNALLED, "message": SAID}
    for kind, pattern in kinds.items():
        for match in deque(pattern.finditer(log), MOST_ERRORS):
            start = line_start(log, match.start())
            is_mention = _is_source(log, start) or (kind != "launcher" and is_notice(line_before(log, match.start())))
            if start in taken or is_mention or any(error.opening <= start < error.start for error in errors):
                continue
            taken.add(start)
            line = log[start : match.end()] + re.split(r"[\r\n]", log[match.end() : match.end() + LONGEST_LINE])[0]
            frames = dumped_frames(log[start : start + LONGEST_TRACEBACK]) if kind == "signal" else ()
            end = start + len(line)
            errors.append(LoggedError(kind, start, end, _whole_message(line, log, end), start, frames))
    return sorted(errors, key=lambda error: error.start)


def _exceptions(log: str) -> Iterator[LoggedError]:
    previous = 0
    for start, end, words in sorted(_exception_lines(log))[-MOST_ERRORS:]:
        before = line_before(log, start)
        if before.endswith("except ") or _is_source(log, line_start(log, start)):
            continue
        earliest = max(previous, start - LONGEST_TRACEBACK)
        headers = [*HEADER.finditer(log, earliest, start)]
        first = headers[-1] if headers else FRAME.search(log, earliest, start)
        if not first and is_notice(before):
            continue
        opening = first.start() if first else start
        frames = tuple(frames_in(log[opening:start]))
        yield LoggedError("exception", start, end, _whole_message(words, log, end), opening, frames, bool(headers))
        previous = end


def _whole_message(words: str, log: str, end: int) -> str:
    if words.endswith((":", " ")):  # it goes on below
        words += " " + log[end : end + LONGEST_LINE].strip().partition("\n")[0].strip("= \r")
    return " ".join(words.split())


def _exception_lines(log: str) -> Iterator[tuple[int, int, str]]:
    ends = set()
    for match in RAISED.finditer(log):
        ends.add(line_start(log, match.end()))
        yield match.start(), match.end(), match["line"] or match["bare"] or f"{match['debugger']}: {match['message']}"
    in_notebook = set(re.findall(rf"(?<!\w)(\w{{1,60}}) +{HEADER.pattern}", log)) if HEADER.search(log) else set()
    for match in CLOSING.finditer(log):
        is_closing = not match[0].startswith("\n") or match["name"] in in_notebook
        if is_closing and line_start(log, match.end()) not in ends:
            yield match.start("line"), match.end(), match["line"]


def _is_source(log: str, start: int) -> bool:
    return SOURCE_LINE.match(log, start) is not None
