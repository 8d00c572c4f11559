"""How the program of a log ended, and what it got past on the way."""

from __future__ import annotations

import re
from bisect import bisect_right
from enum import IntEnum

from .errors import LONGEST_LINE, LoggedError, errors_in
from .lines import (
    RECOVERY,
    WARNING,
    WORK,
    ends_well,
    goes_on,
    is_notice,
    line_before,
    line_start,
    shows_work,
    successes,
    without_prose,
)
from .result import Frame

CHAINED = re.compile("During handling of the above exception|was the direct cause of the following")
LAUNCHERS = re.compile(r"ChildFailedError|CalledProcessError|Process(?:Raised|Exited)Exception|SystemExit")
# These say only that another process, a thread or a GPU kernel has failed. What it said stands above.
CONSEQUENCES = re.compile(
    r"device-side assert|CUBLAS_STATUS_(?:NOT_INIT|EXECUTION)|NCCL|Dist\w+Error|SignalException|by peer|Broken ?[Pp]ipe"
    r"|BrokenProcessPool|EOFError$|\bEmpty$|exited unexpectedly|Engine\w* .*(?:failed|dead)|EngineDead|ActorDied"
    r"|[Ss]ee .{0,30}above|Event loop is closed|KeyboardInterrupt|CancelledError"
)
# Nothing that a program said before explains these.
ABRUPT = re.compile(r"\bKilled\b|^[\w.-]+\.py: error: ")
PARALLEL = re.compile(r"ChildFailedError|exitcode|exits with return code|Exception in thread|Process \w+-\d+:")
ENTRY_POINTS = (None, "<module>", "_run_module_as_main", "_bootstrap", "_bootstrap_inner", "_wrap")
NEAR = 20_000  # characters that are read on each side of a message
LINES_OF_A_WARNING = 4
LINES_AFTER_A_MESSAGE = 8


class Telling(IntEnum):
    """How much an error says about the cause, least first."""

    LAUNCHERS_EXCEPTION = 0
    EXIT_STATUS = 1
    SIGNAL = 2
    MESSAGE = 3
    CONSEQUENCE = 4
    EXCEPTION = 5


class Ending:
    def __init__(self, log: str, has_ranks: bool = False) -> None:
        self._log = log
        self._is_parallel = has_ranks or bool(PARALLEL.search(log))
        self._errors = [error for error in errors_in(log) if not self._is_ignored(error)]
        self._starts = [error.start for error in self._errors]
        self._failure = self._last_failure()

    @property
    def errors(self) -> list[LoggedError]:
        """What ended the program: the first error of the last chain, its last, and a crash that followed."""
        if not self._failure:
            return []
        # A message can quote an exception, which then has no traceback.
        main = max(reversed(self._failure), key=lambda error: (_telling(error), bool(error.frames)))
        first = self._failure.index(main)
        while first and self._is_chained(self._failure[first - 1], self._failure[first]):
            first -= 1
        later = [error for error in self._failure if error.start > main.start]
        later = [error for error in later if _telling(error) >= Telling.SIGNAL and error.kind != "message"]
        shown: dict[str, LoggedError] = {}
        for error in (self._failure[first], main, *later[-1:]):
            shown.setdefault(error.words, error)
        return [*shown.values()]

    @property
    def survived(self) -> LoggedError | None:
        """In a log with no failure, the last exception."""
        exceptions = [error for error in self._errors if error.kind == "exception"]
        return exceptions[-1] if exceptions and not self._failure else None

    @property
    def last_line(self) -> str | None:
        """Of a log with no error that does not end well. `sys.exit("...")` prints nothing else."""
        lines = self._log[-NEAR:].strip().splitlines()
        if self._errors or not lines or ends_well(self._log[-NEAR:]):
            return None
        return " ".join(lines[-1][-LONGEST_LINE:].split())

    def frames_of(self, position: int) -> list[Frame]:
        """Of the exception at `position` and of those that it led to, outermost first."""
        chain: list[LoggedError] = []
        for error in self._errors:
            if error.opening <= position < error.end or (chain and self._is_chained(chain[0], error)):
                chain.insert(0, error)
            elif chain:
                break
        return [frame for error in chain for frame in error.frames]

    def got_past(self, position: int) -> bool:
        """Whether the program outlived the message at `position`."""
        if self._failure:
            return position < self._failure[0].opening and not self._explains(position, self._failure[0])
        if self.survived and position < self.survived.end:
            return True
        # A loss of NaN stands in a line of progress, and is no better for a run that goes on to its end.
        if WORK.search(self._line(position)):
            return False
        after = self._after(position, len(self._log))
        if self.is_warning(position) or self._continues_a_warning(position):
            return goes_on(after) or ends_well(after) or bool(RECOVERY.search(self._line(position)))
        return ends_well(after) or (bool(RECOVERY.search(self._line(position) + after)) and shows_work(after))

    def is_warning(self, position: int) -> bool:
        """Whether its line is a warning or a note, and no part of an error."""
        is_of_an_error = any(error.opening <= position < error.end for error in self._errors)
        return is_notice(line_before(self._log, position)) and not (is_of_an_error or WORK.search(self._line(position)))

    def _explains(self, position: int, error: LoggedError) -> bool:
        """Whether a message above the error may be its cause."""
        is_in_traceback = any(other.opening <= position < other.end for other in self._errors if other.is_whole)
        if self.is_warning(position) or is_in_traceback:
            return False
        between = self._after(position, error.opening)
        if _is_abrupt(error):
            return not between.strip() and not self._continues_a_warning(position)
        if error.opening == error.start or _is_consequence(error):  # native code says why before it gives up
            return not (goes_on(between) or self._continues_a_warning(position))
        return _was_caught(error) and not between.strip()  # who catches one may say why, just above it

    def _continues_a_warning(self, position: int) -> bool:
        index = bisect_right(self._starts, position)
        since = max(self._errors[index - 1].end if index else 0, position - NEAR)
        above = self._log[since:position].split("\n")[:-1]
        return any(WARNING.search(line) for line in above[-LINES_OF_A_WARNING:])

    def _last_failure(self) -> list[LoggedError]:
        """The errors that belong to the program's end, in order."""
        errors = list(self._errors)
        while errors and self._was_survived(errors[-1]):
            errors.pop()
        failure = errors[-1:]
        for earlier in reversed(errors[:-1]):
            if not self._belongs(earlier, failure):
                break
            failure.insert(0, earlier)
        return failure

    def _was_survived(self, error: LoggedError) -> bool:
        """Of the last error. It takes good evidence, because a shell script says "done" after a crash too."""
        after = self._after(error.start, len(self._log))
        if error.kind == "message":
            return shows_work(after) or ends_well(after) or after.strip().count("\n") >= LINES_AFTER_A_MESSAGE
        if error.kind != "exception":
            return shows_work(after) and ends_well(after)
        is_recovered = RECOVERY.search(after) or is_notice(line_before(self._log, error.opening))
        if is_recovered or _was_caught(error):
            return shows_work(after) or ends_well(after) or bool(is_recovered and goes_on(RECOVERY.sub("", after)))
        return ends_well(after) and (goes_on(after) or successes(after) > 1)

    def _belongs(self, earlier: LoggedError, failure: list[LoggedError]) -> bool:
        later = failure[0]
        if self._is_chained(earlier, later):
            return True
        between = self._after(earlier.start, later.opening)
        if _is_abrupt(later) and _was_caught(earlier):
            return False
        if all(map(_is_consequence, failure)):
            if self._is_parallel and earlier.kind != "message" and not _was_caught(earlier):
                return not RECOVERY.search(between)  # other ranks work on until they miss this one
            return not (shows_work(between) or RECOVERY.search(between))
        if goes_on(between):
            return False
        if earlier.kind == "message":  # of the lines above a traceback, those of a logger only announce it
            return later.opening == later.start
        # One process that dies of an exception has outlived all that it printed before.
        return (self._is_parallel and not _was_caught(earlier)) or not later.is_whole or _was_caught(later)

    def _is_chained(self, earlier: LoggedError, later: LoggedError) -> bool:
        return bool(CHAINED.search(self._log, earlier.start, later.start))

    def _is_ignored(self, error: LoggedError) -> bool:
        """Python reports an exception in a destructor, often after the one that matters, and goes on."""
        above = line_start(self._log, max(line_start(self._log, error.opening) - 2, 0))
        return "Exception ignored" in self._log[above : error.opening]

    def _line(self, position: int) -> str:
        return line_before(self._log, position) + self._log[position : position + NEAR].partition("\n")[0]

    def _after(self, position: int, end: int) -> str:
        """The program's lines below the one at `position`. Of very many, the first and the last."""
        start = self._log.find("\n", position, end) + 1 or end
        if end - start <= 2 * NEAR:
            return without_prose(self._log[start:end])
        return without_prose(f"{self._log[start : start + NEAR]}\n{self._log[end - NEAR : end]}")


def _was_caught(error: LoggedError) -> bool:
    """A traceback begins where its exception was caught. That of one that nothing caught begins with the program."""
    return error.is_whole and bool(error.frames) and error.frames[0].function not in ENTRY_POINTS


def _is_abrupt(error: LoggedError) -> bool:
    return error.kind != "exception" and bool(ABRUPT.search(error.words))


def _is_consequence(error: LoggedError) -> bool:
    return _telling(error) < Telling.EXCEPTION


def _telling(error: LoggedError) -> Telling:
    if error.kind != "exception":
        return {"launcher": Telling.EXIT_STATUS, "signal": Telling.SIGNAL, "message": Telling.MESSAGE}[error.kind]
    if LAUNCHERS.match(error.words):
        return Telling.LAUNCHERS_EXCEPTION
    return Telling.CONSEQUENCE if CONSEQUENCES.search(error.words) else Telling.EXCEPTION
