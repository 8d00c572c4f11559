"""Commands and paths as the user would type them."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePath


def user_path(name: str | Path) -> Path:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - pathlib's raises for `~model`, where there is no such user
    return _as_on_disk(path)


def _as_on_disk(path: Path) -> Path:
    """Windows finds Train.py as train.py. Writing it under that name would rename it, and break `import Train`."""
    with suppress(OSError, ValueError):
        if path.is_file():
            alike = [other for other in path.parent.iterdir() if other.name.casefold() == path.name.casefold()]
            if len(alike) == 1:
                return alike[0]
    return path


def find_program(name: str) -> str | None:
    """On Windows before Python 3.12, `which` adds .exe only to a name that has no folder."""
    if os.name == "nt":
        return shutil.which(name) or shutil.which(f"{name}.exe")
    return shutil.which(name)


def joined(folder: str, inside: str) -> str:
    """Windows takes either slash, so the whole path gets the one that the user typed."""
    path = PurePath(folder, inside)
    return str(path) if "\\" in folder else path.as_posix()


def shell_word(word: str) -> str:
    """`word` as one argument in the user's shell, and never as an option."""
    return shell_command([f".{os.sep}{word}" if word.startswith("-") else word])


def shell_command(arguments: Iterable[str]) -> str:
    if os.name == "nt":
        return " ".join(map(windows_word, arguments))
    return shlex.join(arguments)


def windows_word(word: str) -> str:
    if re.fullmatch(r"[\w.:/\\-]+", word):
        return word
    escaped = re.sub(r'(\\*)"', r'\1\1\\"', word)
    return '"' + re.sub(r"(\\+)\Z", r"\1\1", escaped) + '"'  # one backslash would escape the closing quote
