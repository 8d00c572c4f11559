"""The shape of code or settings: no comment, no string, no long number, and only public names."""

from __future__ import annotations

import json
import re

from .sentences import CONSTANTS
from .vocabulary import LEFT_OUT, is_identifier, is_known, is_made_of_known_words, is_public

# Python's tokenizer refuses what we have here: one line of a statement, a line cut short, YAML, or a shell's command.
LEXEME = re.compile(
    r"""
      (?P<comment> [ \t]* \# [^\n]* )
    | (?: \b[rbfuRBFU]{1,2} )?  # a string's prefix
      (?: (?P<triple> "{3} | '{3} ) (?P<lines> (?: \\. | . )*? ) (?: (?P=triple) | \Z )  # it may never be closed
        | (?P<quote> ["'] ) (?P<line> (?: \\. | [^\n] )*? ) (?: (?P=quote) | $ )
      )
    | (?P<number> \d[\w.]* (?: -\d[\w.]* )* )  # with its dashes, so that a telephone number is one piece
    | [^\s"'#()\[\]{}<>,;:=.+*/%|\\~-]+  # a word: all that is left, apart from punctuation
    """,
    re.VERBOSE | re.S | re.M,
)
SHORT_NUMBER = re.compile(r"\d{1,3}(?:\.\d{0,4})?(?:e-?\d\d?)?")  # such as a rank or a learning rate
JSON_STRING = re.compile(r'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"')


def shape(text: str, is_python: bool) -> str:
    """It has as many lines as `text`. Outside Python a value needs no quotes, so only keys and flags are names."""

    def public(lexeme: re.Match[str]) -> str:
        if lexeme["comment"]:
            return ""
        is_key = text.startswith(":", lexeme.end()) and text[lexeme.end() + 1 : lexeme.end() + 2] in ' \n"[{'
        if quote := lexeme["triple"] or lexeme["quote"]:
            inside = lexeme["lines"] or lexeme["line"] or ""
            is_shown = re.fullmatch(r"[\w.]*", inside) and (is_key or not inside or is_identifier(inside))
            if is_shown and is_public(inside):
                return lexeme[0]
            return quote + "\n".join(LEFT_OUT for _ in inside.split("\n")) + quote
        if lexeme["number"]:
            return lexeme[0] if SHORT_NUMBER.fullmatch(lexeme[0]) or is_known(lexeme[0]) else LEFT_OUT
        word = lexeme[0]
        if is_python and is_identifier(word) and is_made_of_known_words(word):
            return word
        is_name = is_python or is_key or text.endswith("--", 0, lexeme.start()) or is_identifier(word)
        return word if word in CONSTANTS or (is_name and is_public(word)) else LEFT_OUT

    return LEXEME.sub(public, text)


def notebook_line_shape(line: str) -> str:
    """A notebook keeps each line of code as a JSON string."""
    if source := JSON_STRING.fullmatch(line.lstrip(" ").removesuffix(",")):
        return line_shape(json.loads(source[0]).rstrip("\n"))
    return shape(line, is_python=False)


def line_shape(line: str) -> str:
    """Of one line of Python, which may begin inside a string or be a notebook's shell command."""
    return shape(line, is_python=not re.search(r"^\s*[!%]|\"\"\"|'''", line))
