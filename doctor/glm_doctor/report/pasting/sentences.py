"""A sentence with only its public words."""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import cache

from .vocabulary import HAN, LEFT_OUT, POPULAR_PASSWORDS, TOKEN, is_identifier, is_public, looks_random, own_source

CONSTANTS = ("True", "False", "None", "true", "false", "null", "nan", "inf")
# A password can be an everyday word. So where a value stands, being a public word is not enough.
LABELLED = re.compile(
    r"""
    (?P<label>
        (?: pass(?:word|wd|phrase)s? | pwd | secrets? | credentials? | \bbearer | \bpin(?=[ =:'",]+\d) ) (?=[\s=:'"])
      | 密码 | 口令 | 密钥
      # These are common in messages, so they count only in an assignment or as an option.
      | (?<!pad_)(?<!eos_)(?<!bos_)(?<!unk_) (?: token | key | auth | pass ) (?= ['"]? \s? [=:] )
      | --[\w-]{0,30} (?: token | key | auth | pass | user ) (?=[ ]|['"],)
    )
    [^\n]*? (?= [ ]? `* $ )  # the rest of the line, less the backticks that close it
    """,
    re.VERBOSE | re.I | re.M,
)
# Also in a list of arguments. Four digits can be a code that opens something.
OPTION_WITH_NUMBER = re.compile(r"""(?<![\w-])(--?[A-Za-z][\w-]{0,60}['",= ]{1,4})\d{4,}""")
# Where Python's own errors name a piece of code.
CODE_NAME = re.compile(
    r"""
      (?: no[ ]attribute | NameError:[ ]name | Did[ ]you[ ]mean:
        | (?: keyword | keyword-only | positional | values[ ]for ) [ ]arguments?:? ) [ ]' ([\w.]+) '
    | cannot[ ]import[ ]name[ ]' (\w+) ' (?: [ ]from[ ]' ([\w.]+) ' )?
    | ' ([\w.]+) ' (?= [ ]object[ ](?: has | is ) | [ ]has[ ]no[ ]attribute )
    | (?<![\w.]) ([\w.]+) \(\)[ ] (?: got | missing | takes )
    """,
    re.VERBOSE | re.ASCII,
)
# A long number, or digits that are strewn among the letters.
NOT_IN_CODE = re.compile(r"\d{5}|\d[A-Za-z]\w*\d[A-Za-z]")
# What is judged as a whole. The first that fits is taken, and the last is a single token.
PIECE = re.compile(
    r"""
    # Any part of a URL or of a login at a host can be private.
      (?P<address> \b(?P<scheme>https?://) [^\s`]* | (?<![^\s`]) [^\s`]* (?: @ | :// ) [^\s`]* )
    # A quotation, which may have been cut short. An apostrophe within a word neither opens nor closes one.
    | (?<![A-Za-z0-9]) (?P<quote>['"]) (?P<quoted>[^\n]{0,400}?)
      (?: (?P<end>(?P=quote)) (?![A-Za-z0-9]) | (?= [ ]? `* $ ) )
    # An option or an assignment whose value is one plain word. A comparison is neither.
    | (?P<setting> (?<![\w-]) --?[A-Za-z][A-Za-z0-9_-]{0,60}[ =] | (?<![\w.-]) [\w.]{0,60} [ ]? (?<![<>=!~]) = [ ]? )
      (?P<value>[A-Za-z]+) (?= [.!]? (?: [\s,;)\]}`&] | $ ) )
    # A long number is harmless as a shape or a count of bytes.
    | (?P<size> (?:torch\.)? Size\(\[ \d{1,7} (?: ,[ ]?\d{1,7} ){0,5} \]\) | \b[\d,]{1,15} [ ] (?: bytes | 字节 ) )
    # Short numbers in a row can be the number of a card or a telephone.
    | (?P<digits> \b\d{3,6} (?: [ ]\d{3,6} ){2,} )
    | """
    + TOKEN.pattern,
    re.VERBOSE | re.M,
)
SEVERAL_LEFT_OUT = re.compile(rf"{LEFT_OUT}(?:[ ,;:=/\\|]*{LEFT_OUT})+")


def public_sentence(text: str, names: Collection[str] = ()) -> str:
    """`names` are further tokens that may be shown."""
    names = {*names, *_code_names(text)}
    text = LABELLED.sub(_without_value, text)
    text = OPTION_WITH_NUMBER.sub(rf"\1{LEFT_OUT}", text)
    text = PIECE.sub(lambda piece: _public_piece(piece, names), text)
    return SEVERAL_LEFT_OUT.sub(LEFT_OUT, text)


def _code_names(text: str) -> list[str]:
    names = [name for slots in CODE_NAME.findall(text) for name in slots if name and not looks_random(name)]
    return [name for name in names if is_public(name) or _is_spelled_as_code(name)]


def _is_spelled_as_code(name: str) -> bool:
    if name.startswith("transformers_modules") or NOT_IN_CODE.search(name):  # the first holds the user's folder
        return False
    return all(is_identifier(part) or is_public(part) for part in name.split("."))


def _without_value(labelled: re.Match[str]) -> str:
    return labelled[0] if _is_ours(labelled[0]) else f"{labelled['label']} {LEFT_OUT}"


def _public_piece(piece: re.Match[str], names: Collection[str]) -> str:
    if piece["size"]:
        return piece[0]
    if piece["digits"]:
        return LEFT_OUT
    if piece["address"]:
        return piece[0] if _is_ours(piece[0]) else f"{piece['scheme'] or ''}{LEFT_OUT}"
    if piece["quote"] and piece.string.endswith("No module named ", 0, piece.start()):
        return _tokens(piece[0], names)
    if piece["quote"]:
        return f"{piece['quote']}{_quoted(piece['quoted'], names)}{piece['end'] or ''}"
    if piece["setting"] and piece["setting"].strip() not in _own_switches():
        value = piece["value"]
        is_shown = value in CONSTANTS or value in names or (piece["setting"].strip(" =") and _is_ours(piece[0]))
        return _tokens(piece["setting"], names) + (value if is_shown else LEFT_OUT)
    return _tokens(piece[0], names)


def _quoted(text: str, names: Collection[str]) -> str:
    words = re.findall(rf"[^\W{HAN}]+", text)
    if text in _own_literals() or text in names or (not text.isalpha() and _is_ours(f'"{text}"')):
        return text
    if len(words) == 1 and words[0].isalpha() and not is_identifier(words[0]):  # a plain word in quotes is a value
        return LEFT_OUT
    shown = public_sentence(text, names)
    is_phrase = re.fullmatch(r"[A-Za-z ]+", text) and " " in text and not {*text.split()} <= {*names}
    return LEFT_OUT if is_phrase or (" " in text and LEFT_OUT in shown) else shown


def _tokens(text: str, names: Collection[str]) -> str:
    return TOKEN.sub(lambda token: token[0] if is_public(token[0], names) else LEFT_OUT, text)


def _is_ours(text: str) -> bool:
    return text in own_source()


@cache
def _own_switches() -> frozenset[str]:
    """Our options that take no value."""
    return frozenset(re.findall(r'"(--[\w-]+)",\s+is_flag', own_source()))


@cache
def _own_literals() -> frozenset[str]:
    """Our source's own names for settings and their values, such as `labels`, `auto` and `cuda`."""
    return frozenset(re.findall(r"""(?<=["'])[\w.-]{1,60}(?=["'])""", own_source())) - POPULAR_PASSWORDS
