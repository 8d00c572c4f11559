"""The exception of a step or a child process that is known to have failed."""

from __future__ import annotations

from pathlib import PureWindowsPath

from glm_doctor_quant.common.text import Language, verbatim

from ..diagnose import finding
from ..findings import Finding
from ..signatures.live.learning import STEP_FAILED
from ..signatures.signature import Sighting
from .ending import Ending
from .errors import LoggedError
from .findings import explain_log
from .frames import frames_in


def innermost_exception(log: str) -> LoggedError | None:
    """The one that began the log's last chain."""
    ending = Ending(log)
    return next((error for error in ending.errors if error.kind == "exception"), ending.survived)


def explain_exception(traceback: str, language: Language) -> list[Finding]:
    """Always an error, whether or not a signature knows the exception."""
    report = explain_log(traceback, language)
    if report.errors:
        return report.errors
    evidence = [report.unexplained or traceback.strip().splitlines()[-1]]
    if calls := [frame for frame in frames_in(traceback) if frame.function]:
        evidence.append(f"{PureWindowsPath(calls[-1].file).name}:{calls[-1].line}: {calls[-1].function}")
    return [finding(STEP_FAILED, [Sighting("error", verbatim(words)) for words in evidence], language, "confirmed")]
