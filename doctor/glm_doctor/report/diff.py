"""What `fix` would change in files, as a diff."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterable, Iterator, Sequence
from importlib.util import decode_source

import click

from glm_doctor_fixes import Change
from glm_doctor_quant.common.decoding import decode

from .markup import Public, plain

LONGEST_DIFF_LINE = 200
LONGEST_REMOVAL = 40
DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


def diff_lines(changes: Sequence[Change], whole: bool, markdown: bool) -> list[str]:
    if not changes:
        return []
    if markdown:
        diff = [line for change in changes for line in _shortened(_public_diff(change), whole)]
        return [Public(plain(line)) for line in ("", "~~~~diff", *diff, "~~~~")]
    diff = [line for change in changes for line in unified_diff(change, whole)]
    return ["", *(click.style(plain(line), fg=DIFF_COLOURS.get(line[:1])) for line in diff)]


def unified_diff(change: Change, whole: bool) -> Iterator[str]:
    before, after = _lines(change.name, change.before), _lines(change.name, change.after)
    return _shortened(difflib.unified_diff(before, after, *_names(change), lineterm=""), whole)


def _public_diff(change: Change) -> Iterator[str]:
    """Only the changed lines, and of those that we did not write only the shape."""
    from .pasting.vocabulary import own_source

    before, after = _lines(change.name, change.before), _lines(change.name, change.after)
    old, new = _shapes(change.name, before), _shapes(change.name, after)
    ours = {*own_source().splitlines()}
    yield from (f"{mark} {name}" for mark, name in zip(("---", "+++"), _names(change)))
    for tag, old_start, old_end, start, end in difflib.SequenceMatcher(None, before, after).get_opcodes():
        if tag != "equal":
            yield f"@@ -{old_start + 1},{old_end - old_start} +{start + 1},{end - start} @@"
            yield from (f"-{line}" for line in old[old_start:old_end])
            yield from (f"+{after[row] if after[row] in ours else new[row]}" for row in range(start, end))


def _shapes(name: str, lines: list[str]) -> list[str]:
    from .pasting.code import notebook_line_shape, shape

    if name.endswith(".ipynb"):
        return [*map(notebook_line_shape, lines)]
    return shape("\n".join(lines), is_python=name.endswith(".py")).split("\n")


def _lines(name: str, data: bytes | None) -> list[str]:
    """As Python counts them. `str.splitlines` would also end a comment at a form feed."""
    text = (decode_source if name.lower().endswith(".py") else decode)(data or b"")
    return [line.decode() for line in text.encode(errors="replace").splitlines()]


def _names(change: Change) -> tuple[str, str]:
    return os.devnull if change.before is None else f"a/{change.name}", f"b/{change.name}"


def _shortened(diff: Iterable[str], whole: bool) -> Iterator[str]:
    """Unless `whole`, long lines and removals are cut: quantization.py can hold megabytes of encoded kernels."""
    removed = 0
    for line in diff:
        removed = removed + 1 if line.startswith("-") else 0
        if whole or removed < LONGEST_REMOVAL:
            yield line if whole or len(line) <= LONGEST_DIFF_LINE else f"{line[:LONGEST_DIFF_LINE]}..."
        elif removed == LONGEST_REMOVAL:
            yield "-..."
