"""Search a log by its letters and digits alone.

Terminals, notebooks and web pages wrap lines anywhere, join them, and change or eat quotation marks and underscores.
"""

from __future__ import annotations

import html
import itertools
import re
import string
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from ..signatures.signature import GAP, Clue

COLOUR = r"(?:\x1b|\\u001b|\\x1b|\ufffd|\^\[)\[[0-9;?]{0,30}[A-Za-z]"
QUOTE_IN_JSON = r"\\u201[89cd]"
# What launchers, loggers and containers put before each line.
RANK_PREFIX = r"\[(?:rank|default) ?\d{1,6}\]:"
PREFIX = (
    rf"{RANK_PREFIX}|\(\w{{1,40}} pid=\d{{1,9}}[^)\n]{{0,40}}\)"  # torchrun, Ray
    r"|(?P<level>ERROR|WARNING|INFO) \d\d-\d\d [\d:]{8} \[?[\w./]{1,80}:\d{1,6}\]"  # vLLM
    r"|\d{4}-\d\d-\d\d[ T][\d:.,]{8,18}Z?(?: \| [A-Z]{4,8} {1,5}\| std(?:err|out) \|)?"  # a time, FastChat
    r"|^[\w.-]{1,60}[-_]\d{1,3} {1,30}\||^\d{1,3}(?:\.\d{1,3}){3}:"  # docker compose, DeepSpeed's hosts
    r"|^ {0,3}\d{1,4}: |^\[pod/[\w./-]{1,200}\]|^#\d{1,3} \d{1,5}\.\d{1,3} "  # srun, kubectl, docker build
    r"|^\d{1,6}\.\ds\s\d{1,7}\s|^[A-Z][a-z]{2} [ \d]\d [\d:]{8} \S{1,64} [^\s:]{1,64}:"  # Kaggle, syslog
)
DECORATION = re.compile(rf"{COLOUR}|{PREFIX}|{QUOTE_IN_JSON}|\0", re.M)  # NULs: UTF-16 that PowerShell appended
RANK = re.compile(rf"{RANK_PREFIX}|\(\w{{1,40}} pid=\d")
# A level's letters would break a wrapped message, so a rare kind of white space stands for them.
WARNING_MARK, INFO_MARK = "\u2004", "\u2005"
LEVEL_MARKS = {"WARNING": WARNING_MARK, "INFO": INFO_MARK}
# A Chinese shell names the signal that ended a process with no letter to search for.
SIGNALS = {"已杀死": " Killed", "段错误": " Segmentation fault", "已放弃": " Aborted"}
SIGNAL = re.compile(rf"(?<![\u4e00-\u9fff])(?:{'|'.join(SIGNALS)})(?![\u4e00-\u9fff])")
# A traceback shows source too. rich and IPython add the numbered lines around it, whose messages were not raised.
SOURCE_LINE = re.compile(r"[│|] (?:❱|>| ) {1,6}\d{1,5} |-{0,5}> {0,4}\d{1,5} | {2,8}\d{1,5} | {2,40}raise ")
KEPT = (string.ascii_letters + string.digits).encode()
DROPPED = bytes(byte for byte in range(256) if byte not in KEPT)
IS_KEPT = bytes(byte in KEPT for byte in range(256))
QUOTES = "'\"`‘’“”"
LONGEST_GAP = 600
LONGEST_QUOTE = 200
CONTEXT_BEFORE, CONTEXT_AFTER = 30_000, 10_000  # a rich traceback is long
MOST_OCCURRENCES = 200
SHORT = 12  # a clue of fewer letters must be a word of its own


def squeeze(text: str | bytes) -> bytes:
    return (text.encode("ascii", "replace") if isinstance(text, str) else text).translate(None, DROPPED).lower()


@cache
def anchor(clue: Clue) -> bytes:
    """The clue's longest run of fixed text."""
    return max(map(squeeze, GAP.split(clue.text)[::2]), key=len)


@dataclass(frozen=True)
class Occurrence:
    start: int
    quote: str
    values: dict[str, str]
    in_source_listing: bool


class LogText:
    def __init__(self, log: str) -> None:
        log = SIGNAL.sub(lambda name: SIGNALS[name[0]], log)
        log = re.sub(r"&(?:quot|#39|#x27|apos|lt|gt|nbsp);", lambda entity: html.unescape(entity[0]), log)
        self.has_ranks = RANK.search(log) is not None
        self.text = DECORATION.sub(lambda prefix: LEVEL_MARKS.get(prefix["level"], ""), log)
        letters = self.text.encode("ascii", "replace")  # one byte a character
        self.squeezed = squeeze(letters)
        self._places = array("I", itertools.compress(itertools.count(), letters.translate(IS_KEPT)))

    def find(self, clue: Clue) -> Iterator[Occurrence]:
        if anchor(clue) not in self.squeezed:
            return
        pieces = GAP.split(clue.text)
        pattern = (b".{0,%d}?" % LONGEST_GAP).join(b"(%s)" % squeeze(fixed) for fixed in pieces[::2])
        matches = list(re.finditer(pattern, self.squeezed))
        del matches[MOST_OCCURRENCES // 2 : -MOST_OCCURRENCES // 2]
        for match in matches:
            start, end = self._places[match.start()], self._places[match.end() - 1] + 1
            if not (self._is_whole(clue, start, end) and self._has_context(clue, match)):
                continue
            values = self._values(pieces, match)
            if clue.when is None or clue.when(values):
                yield Occurrence(start, self._quote(start, end), values, self._is_source_line(start))

    def _is_whole(self, clue: Clue, start: int, end: int) -> bool:
        """Whether a name that the clue closes ends there in the log too."""
        is_short = len(squeeze(clue.text)) < SHORT
        if is_short and self.text[max(start - 1, 0) : start].isalnum():
            return False
        if not squeeze(GAP.split(clue.text)[-1]):
            return True
        if clue.text.endswith(tuple(QUOTES)):
            return not re.match(r"\.?[A-Za-z0-9_]", self.text[end : end + 2])
        is_closed = is_short or clue.text[-1] in ",.)]: "
        return not (is_closed and re.match("[A-Za-z0-9]", self.text[end : end + 1]))

    def _has_context(self, clue: Clue, match: re.Match[bytes]) -> bool:
        near = self.squeezed[max(match.start() - CONTEXT_BEFORE, 0) : match.end() + CONTEXT_AFTER]
        is_waived = not clue.also or (clue.alone and ".py" not in self.text)
        has_company = is_waived or any(squeeze(text) in near for text in clue.also)
        return has_company and not any(squeeze(text) in near for text in clue.unless)

    def _values(self, pieces: list[str], match: re.Match[bytes]) -> dict[str, str]:
        """The log's own text in each gap. A gap that ends the clue runs to its closing mark, or to the line's end."""
        values = {}
        for index, name in enumerate(pieces[1::2], start=1):
            before, after = pieces[2 * index - 2], pieces[2 * index]
            start = self._places[match.end(index) - 1] + 1
            opening = before[len(before.rstrip(string.punctuation + " ")) :]
            closing = after[: len(after) - len(after.lstrip(string.punctuation + " "))]
            end = self._places[match.start(index + 1)] if squeeze(after) else start + LONGEST_GAP
            value = self.text[start:end].lstrip(opening + QUOTES + string.whitespace)
            if not squeeze(after):
                stop = QUOTES if closing and closing[0] in QUOTES else closing[:1]
                value = re.split(f"[{re.escape(stop)}\r\n]", value, maxsplit=1)[0]
            value = re.sub(f"[\r\n│{WARNING_MARK}{INFO_MARK}]+", "", value)
            values[name] = value.rstrip(closing + QUOTES + string.whitespace)
        return values

    def _quote(self, start: int, end: int) -> str:
        word = re.search(r"[\w'\"`]*\Z", self.text[max(start - 40, 0) : start])
        rest = re.match(r"[^\r\n]*", self.text[end : end + LONGEST_QUOTE])
        assert word and rest
        return " ".join(f"{word[0]}{self.text[start:end]}{rest[0]}".replace("│", "").split())[:LONGEST_QUOTE]

    def _is_source_line(self, position: int) -> bool:
        line_start = self.text.rfind("\n", max(position - LONGEST_QUOTE, 0), position)
        return line_start >= 0 and SOURCE_LINE.match(self.text, line_start + 1) is not None
