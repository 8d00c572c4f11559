"""What `fix` would change in files, as a diff."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterator, Sequence

import click

from glm_doctor_fixes.plan import Change
from glm_doctor_quant.decoding import decode

from .markup import plain

LONGEST_DIFF_LINE = 200
LONGEST_REMOVAL = 40
DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


def diff_lines(changes: Sequence[Change], whole: bool, markdown: bool) -> list[str]:
    diff = [line for change in changes for line in unified_diff(change, whole)]
    if not diff:
        return []
    if markdown:
        return ["", "~~~~diff", *map(plain, diff), "~~~~"]
    return ["", *(click.style(plain(line), fg=DIFF_COLOURS.get(line[:1])) for line in diff)]


def unified_diff(change: Change, whole: bool) -> Iterator[str]:
    """Unless `whole`, long lines and removals are cut: quantization.py can hold megabytes of encoded kernels."""
    before, after = (decode(data or b"").splitlines() for data in (change.before, change.after))
    old_name = os.devnull if change.before is None else f"a/{change.name}"
    removed = 0
    for line in difflib.unified_diff(before, after, old_name, f"b/{change.name}", lineterm=""):
        removed = removed + 1 if line.startswith("-") else 0
        if whole or removed < LONGEST_REMOVAL:
            yield line if whole or len(line) <= LONGEST_DIFF_LINE else f"{line[:LONGEST_DIFF_LINE]}..."
        elif removed == LONGEST_REMOVAL:
            yield "-..."
