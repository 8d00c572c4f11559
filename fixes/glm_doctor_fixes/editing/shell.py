"""Split a POSIX or Windows shell script into commands and words, and fill in its variables. Nothing is run.

`shlex` cannot do this: it does not say where a word stands, and knows neither variables nor batch files.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace

UNKNOWN = "\0"  # in a word, stands for what only running the script would tell
LONGEST = 4096  # value of a variable, in characters or in words: each line of a script could double it
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=")
SUBSTITUTION = r"\$\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)|`[^`]*`"


@dataclass(frozen=True)
class Dialect:
    token: str  # a pattern with the groups `blank`, `end`, `redirection` and `word`
    part: str  # of a word: `quoted` and `literal` text, a variable's `name` with its `default`, or what is `unknown`


POSIX = Dialect(
    r"(?P<blank>[ \t\r]+|\\\r?\n|\#[^\n]*)"
    r"|(?P<document><<-?[ \t]*['\"\\]?(?P<mark>\w+)['\"]?[^\n]*\n(?:[^\n]*\n)*?[ \t]*(?P=mark)(?!\w))"
    r"|(?P<redirection>[\d&]?[<>]+&?)|(?P<end>[\n;&|()])"
    rf"""|(?P<word>(?:{SUBSTITUTION}|\$\{{[^}}\n]*\}}|'[^']*'|"(?:{SUBSTITUTION}|\\.|[^"\\`$]|\$(?!\())*"|\\[^\r\n]"""
    r"|[^\s;&|()<>\\])+)",
    rf"""(?P<unknown>{SUBSTITUTION}|\$[@*#?])|'(?P<literal>[^']*)'|\\\r?\n|\\(?=["$ \\])(?P<escaped>.)|\""""
    r"|\$\{(?P<braced>\w+)(?:\[[@*]\]|:?[-=](?P<default>[^}]*)|(?P<cut>[^}]+))?\}|\$(?P<name>\w+)",
)
BATCH = Dialect(
    r"(?P<blank>(?<![^\n])[ \t]*@?(?:(?i:rem)\b|::)[^\n]*|[ \t\r]+|\^\r?\n)"
    r"""|(?P<redirection>\d?[<>]+&?)|(?P<end>[\n&|()])|(?P<word>(?:"[^"\n]*"|\^[^\r\n]|[^\s&|()<>^])+)""",
    r"""(?P<unknown>%[%~\d*]\w*)|\^(?P<escaped>.)|"|%(?P<name>\w+)%|!(?P<braced>\w+)!""",
)


@dataclass(frozen=True)
class Word:
    value: str
    line: int
    spans: tuple[tuple[int, int], ...]  # of each variable that brings it into the command, and last of itself
    is_list: bool = False  # whether it stands for the caller's arguments

    @property
    def start(self) -> int:
        return self.spans[-1][0]

    @property
    def end(self) -> int:
        return self.spans[-1][1]


def split_commands(text: str, dialect: Dialect) -> Iterator[list[Word]]:
    return _Reader(text, dialect).commands(0, len(text))


class _Reader:
    def __init__(self, text: str, dialect: Dialect) -> None:
        self.text, self.is_batch = text, dialect is BATCH
        self.token, self.part = re.compile(dialect.token, re.S), re.compile(dialect.part, re.S)
        self.line_ends = [match.start() for match in re.finditer("\n", text)]
        self.variables: dict[str, list[Word]] = {}

    def commands(self, start: int, end: int) -> Iterator[list[Word]]:
        words: list[Word] = []
        tokens = (token for token in self.token.finditer(self.text, start, end) if token.lastgroup != "blank")
        for token in tokens:
            if token.lastgroup == "redirection":
                next(tokens, None)
            elif token.lastgroup != "word":
                if words:
                    yield words
                words = []
            elif self.is_batch and not words and token[0].lower().lstrip("@") == "set":
                self._set([*_until(tokens, "\n&)")])
            else:
                is_first = all(ASSIGNMENT.match(word.value) or word.value.isalpha() for word in words[-1:])
                if is_first and not self.is_batch and (assignment := ASSIGNMENT.match(self.text, token.start())):
                    self._assign(assignment, token, tokens)
                words += self._words(*token.span())
        if words:
            yield words

    def _assign(self, assignment: re.Match[str], token: re.Match[str], tokens: Iterator[re.Match[str]]) -> None:
        start, end = assignment.end(), token.end()
        if start == end and self.text.startswith("(", end):  # an array
            words = [word for item in _until(tokens, ")") for word in self._words(*item.span())]
        elif re.fullmatch(r""""[^"]*"|'[^']*'""", self.text[start:end]):  # which may hold options
            words = self._words_between(start + 1, end - 1)
        else:
            words = self._words(start, end)
        earlier = self.variables.get(assignment[1], []) if assignment[2] else []
        self.variables[assignment[1]] = [*earlier, *words][:LONGEST]

    def _set(self, tokens: list[re.Match[str]]) -> None:
        """`set NAME=VALUE`, which may be in quotes as a whole."""
        if tokens and (assignment := re.compile(r'("?)(\w+)=').match(self.text, tokens[0].start())):
            end = tokens[-1].end() - len(assignment[1])
            self.variables[assignment[2].upper()] = self._words_between(assignment.end(), end)[:LONGEST]

    def _words_between(self, start: int, end: int) -> list[Word]:
        tokens = (token for token in self.token.finditer(self.text, start, end) if token["word"])
        return [word for token in tokens for word in self._words(*token.span())]

    def _words(self, start: int, end: int) -> list[Word]:
        """One word; or those of a variable that stands alone."""
        written = self.text[start:end]
        whole = self.part.fullmatch(written.strip('"') if "[@]" in written else written)
        if whole and not whole.groupdict().get("cut") and (words := self._variable(whole)) is not None:
            return [replace(word, spans=((start, end), *word.spans)) for word in words]
        value = self.part.sub(self._filled, written)
        line = bisect_left(self.line_ends, start) + 1
        is_list = written.strip('"') in ("$@", "$*", "%*", "${@}")
        return [Word(value if len(value) < LONGEST else UNKNOWN, line, ((start, end),), is_list)]

    def _variable(self, part: re.Match[str]) -> list[Word] | None:
        name = part["name"] or part["braced"] or ""
        return self.variables.get(name.upper() if self.is_batch else name)

    def _filled(self, part: re.Match[str]) -> str:
        groups = part.groupdict()
        if groups["unknown"] or groups.get("cut"):
            return UNKNOWN
        if not (groups["name"] or groups["braced"]):
            return groups.get("literal") or groups["escaped"] or ""
        if (words := self._variable(part)) is not None:
            return " ".join(word.value for word in words)
        default = "~" if (groups["name"] or groups["braced"]) == "HOME" else groups.get("default")
        return UNKNOWN if default is None or "$" in default else default.strip("\"'")


def _until(tokens: Iterator[re.Match[str]], ends: str) -> Iterator[re.Match[str]]:
    """The words before the next of these characters."""
    for token in tokens:
        if token["end"] and token["end"] in ends:
            return
        if token["word"]:
            yield token
