"""Show how far long work has come."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable

from glm_doctor_quant.common.text import Text

from .output import Output, echo

SECONDS_BETWEEN_LOG_LINES = 10


def progress_of(output: Output) -> Callable[[Text, int, int], None]:
    """On stderr: one changing line on a terminal, and a line now and then in a log."""
    on_terminal = sys.stderr.isatty()
    shown_at = time.monotonic()

    def show(stage: Text, done: int, total: int) -> None:
        nonlocal shown_at
        is_due = on_terminal or done == total or time.monotonic() - shown_at > SECONDS_BETWEEN_LOG_LINES
        if is_due and output.format == "text":
            shown_at = time.monotonic()
            end = "\r" if on_terminal and done < total else "\n"
            echo(f"{stage(output.language)}: {100 * done // max(total, 1)}%{end}", err=True, nl=False)

    return show
