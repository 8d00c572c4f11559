"""Routine repairs. `preflight()` says each one, and `run` gathers those of all its processes into one line."""

from __future__ import annotations

import json
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from glm_doctor_quant.common.text import Text

from .messages import say_once_a_job, settings

if TYPE_CHECKING:
    from glm_doctor_fixes import Repair

MOST_NAMES = 6
REPAIRED = Text("repaired {model} in memory: {summary} [{name}]", "已在内存中修复 {model}：{summary} [{name}]")
BRIDGED = Text("bridged in memory: `{old}` is now `{new}`", "已在内存中桥接：`{old}` 现在是 `{new}`")
BRIDGED_AWAY = Text(
    "bridged in memory: the library no longer takes `{old}`", "已在内存中桥接：当前的库不再接受 `{old}`"
)
NAMES = Text("bridged {names}", "桥接了 {names}")
MORE = Text("{names} and {count} more", "{names} 及另外 {count} 项")
MODEL = Text("repaired {model} ({count})", "修复了 {model}（{count} 项）")
SUMMARY = Text(
    "glm-doctor: in memory, {parts}. `run -v` lists all.", "glm-doctor：已在内存中{parts}。`run -v` 可列出全部。"
)


def say_bridged(old: str, new: str | None) -> None:
    _say((BRIDGED if new else BRIDGED_AWAY).format(old=old, new=new), None, old)


def say_code_repaired(model: str, repair: Repair) -> None:
    _say(REPAIRED.format(model=model, summary=repair.summary, name=repair.name), model, repair.name)


@cache
def _say(text: Text, model: str | None, name: str) -> None:
    if settings.summary is None:
        say_once_a_job(text)
        return
    with suppress(OSError), settings.summary.open("a") as file:  # a daemon may outlive `run`
        file.write(json.dumps([model, name]) + "\n")


def summarise(file: Path) -> Text | None:
    if not file.exists():
        return None
    entries = [json.loads(line) for line in dict.fromkeys(file.read_text().splitlines())]
    parts = [MODEL.format(model=model, count=count) for model, count in Counter(m for m, _ in entries if m).items()]
    if bridged := [f"`{name}`" for model, name in entries if not model]:
        names = Text(", ".join(bridged[:MOST_NAMES]), "、".join(bridged[:MOST_NAMES]))
        if len(bridged) > MOST_NAMES:
            names = MORE.format(names=names, count=len(bridged) - MOST_NAMES)
        parts.insert(0, NAMES.format(names=names))
    return SUMMARY.format(parts=Text("; ".join(part.en for part in parts), "；".join(part.zh for part in parts)))
