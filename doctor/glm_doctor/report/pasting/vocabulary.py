"""The words that are no secret: those of glm-doctor's own source, of the libraries, and the names of files."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain, islice
from pathlib import Path
from statistics import mean

import glm_doctor_fixes
import glm_doctor_quant

LEFT_OUT = "…"
LIBRARY_WORDS = Path(__file__).with_name("library_words.txt")
HAN = "\u4e00-\u9fff"
BETWEEN_TOKENS = rf"\s()\[\]{{}}<>,;:='\"`/\\|，。；：、（）！？“”‘’{LEFT_OUT}"
TOKEN = re.compile(rf"[{HAN}]+|[^{BETWEEN_TOKENS}{HAN}]+")
WORD = re.compile(r"[A-Za-z0-9_]+")
EDGES = ".!?*#%~+-^&$"
HARMLESS_NUMBER = re.compile(
    r"""
      \d{1,5} | \d{1,3} \. \d{1,6} | \d (?:\.\d{1,4})? e[-+]?\d\d?  # too short to be a key or an account
    | \d{1,6} x \d{1,6}  # a shape
    | \d{1,4} (?:\.\d\d?)? (?: [KMGT]i?B | [bBkKs] )  # an amount with its unit
    | v? \d{1,4} (?:\.\d{1,3}){1,2}  # a version,
      (?: (?: a | b | rc | \.dev | \.post ) \d{1,2} )? (?: \+ (?: cpu | cu\d{3} | rocm[\d.]{3,5} ) )?  # with its build
    | \d{1,2}\.\d - \d{1,2}\.\d  # a range of CUDA's versions
    | sm_\d{2,3} | cu(?:da)?\d{2,3} | rank\d{1,3}
    """,
    re.VERBOSE,
)
SHARD_OR_STEP = re.compile(r"-\d{5}-of-\d{5}|(?<=^checkpoint)-\d{1,7}$")
NO_WORD = re.compile(r"[a-z\d]{16}|[A-Z\d]{16}|[a-f\d]{12}|[b-df-hj-np-tv-xz]{7}")
POPULAR_PASSWORDS = {"admin", "guest", "hello", "magic", "master", "secret", "shadow", "ubuntu", "welcome"}
MOST_PARTS = 7
MOST_FILES = 2000  # of each folder


def is_identifier(word: str) -> bool:
    """Whether it is spelled as only code is: `vocab_size`, `LoraConfig`, `int4`."""
    return re.search(r"[A-Za-z0-9]_|_[A-Za-z]|[a-z][A-Z]|[A-Z]{2}[a-z]|[A-Za-z]\d", word) is not None


def looks_random(word: str) -> bool:
    """A key has a stretch that no word has, or changes between capitals, small letters and digits all the time."""
    runs = map(_parts, re.findall(r"[A-Za-z0-9]+", word))
    is_choppy = any(len(parts) >= 5 and mean(map(len, parts)) < 3 for parts in runs)
    return (is_choppy or NO_WORD.search(word) is not None) and not is_known(word)


def _parts(identifier: str) -> list[str]:
    return re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^_]", identifier)


@cache
def own_source() -> str:
    packages = (Path(__file__).parents[2], Path(*glm_doctor_fixes.__path__), Path(*glm_doctor_quant.__path__))
    files = [file for package in packages for suffix in ("py", "json") for file in package.rglob(f"*.{suffix}")]
    return "\n".join(file.read_text(encoding="utf-8") for file in files).replace('\\"', '"')


@cache
def _words() -> frozenset[str]:
    source = own_source()
    words = {*TOKEN.findall(source), *WORD.findall(source), *LIBRARY_WORDS.read_text(encoding="utf-8").split()}
    words = {word.strip(EDGES) for word in words}
    return frozenset(words | {word.lower() for word in words if word.istitle()}) - POPULAR_PASSWORDS


def is_public(token: str, names: Collection[str] = ()) -> bool:
    word = token.strip(EDGES)
    if not word:
        return len(token) <= 4
    if token in names or word in names or is_known(word) or HARMLESS_NUMBER.fullmatch(word):
        return True
    if re.match(f"[{HAN}]", word):  # two of our phrases can meet with nothing between them
        return any(word[:cut] in _words() and word[cut:] in _words() for cut in range(1, min(len(word), 40)))
    parts = SHARD_OR_STEP.sub("", word).split(".")  # of a module, a tensor or a file
    return not parts[0].isdigit() and all(is_known(part) or re.fullmatch(r"\d\d?", part) for part in parts)


def is_made_of_known_words(identifier: str) -> bool:
    """Such as `matmul_result`. So is many a passphrase, so this is for what is surely code."""
    parts = _parts(identifier)
    return len(parts) <= MOST_PARTS and all(is_known(part.lower()) and part.isalpha() for part in parts)


def is_known(word: str) -> bool:
    return word in _words() or ((word.istitle() or word.isupper()) and word.isalpha() and word.lower() in _words())


def tokens_of(texts: Iterable[str]) -> set[str]:
    return {token.strip(EDGES) for text in texts for token in TOKEN.findall(text)}


def file_names(arguments: Iterable[str]) -> set[str]:
    """The tokens in the paths of Python, the current folder and the arguments that exist, and of what they hold."""
    pythons = [sys.executable, os.environ.get("VIRTUAL_ENV", ""), os.environ.get("CONDA_PREFIX", "")]
    return tokens_of(chain(pythons, *map(_names_at, (".", *arguments))))


def _names_at(argument: str) -> Iterator[str]:
    with suppress(OSError, ValueError, RuntimeError):
        path = Path(argument).expanduser()
        if path.exists():
            yield from (argument, str(path.resolve()))
            inside = chain(path.glob("*"), path.glob("*/*"), path.glob("*/*/*"))
            yield from (file.name for file in islice(inside, MOST_FILES))
