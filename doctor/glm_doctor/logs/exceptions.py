"""The exception of a child process that is known to have failed."""

from __future__ import annotations

from .ending import Ending
from .errors import LoggedError


def innermost_exception(log: str) -> LoggedError | None:
    """The one that began the log's last chain."""
    ending = Ending(log)
    return next((error for error in ending.errors if error.kind == "exception"), ending.survived)
