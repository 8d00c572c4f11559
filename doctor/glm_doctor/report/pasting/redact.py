"""Take home folders, the user's name and what looks like a key out of a report that will be pasted in public."""

from __future__ import annotations

import getpass
import re
from contextlib import suppress
from pathlib import Path

from .vocabulary import LEFT_OUT, looks_random

# Other people's too, because a log may come from another machine.
HOME_FOLDER = re.compile(
    r"""
      (?: [A-Za-z]: | /mnt/[a-z] ) (?: \\{1,2} | / ) (?: Users | 用户 ) (?: \\{1,2} | / )  # Windows, also from WSL
      (?: [^\\/:*?"<>|`]{1,64} (?=[\\/]) | [^\s\\/:"'`]+ )  # the name can hold spaces, if a slash shows its end
    | (?<![\w.~-]) (?: /[\w-]+ )?? / (?: home\d* | Users ) / [^/\s:"'`]+  # Linux and macOS, also on a mounted disk
    | (?<![\w.~-]) /root (?![\w.-])
    """,
    re.VERBOSE | re.I,
)
NAME = re.compile(r"\b(?!\d{1,15} (?:bytes|字节))\w[\w-]*", re.ASCII)
COMMON_ACCOUNTS = {"root", "user", "admin", "administrator", "ubuntu", "model", "test", "python", "torch"}


def redact(text: str) -> str:
    with suppress(KeyError, OSError, RuntimeError):  # a container's user may have neither a home nor a name
        if len((home := Path.home()).parts) > 1:
            text = re.sub(rf"(?<![\w.~-]){re.escape(str(home))}(?![\w.-])", "~", text)
    text = HOME_FOLDER.sub("~", text)
    with suppress(KeyError, OSError):
        if (name := getpass.getuser()).lower() not in COMMON_ACCOUNTS and len(name) > 1:
            text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", "<user>", text)
    return NAME.sub(lambda name: LEFT_OUT if looks_random(name[0]) else name[0], text)
