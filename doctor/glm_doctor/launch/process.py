"""Run a command as if nothing stood between it and the shell."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from .relay import Relay

PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2")
FROM_KEYBOARD = ("SIGINT", "SIGQUIT")


@dataclass(frozen=True)
class Exit:
    status: int  # negative for a signal
    log: bytes
    was_told_to_stop: bool


def run_through(command: Sequence[str], environment: Mapping[str, str]) -> Exit:
    relay = Relay()
    child: subprocess.Popen[bytes] | None = None
    received: list[signal.Signals] = []

    def pass_on(number: int, frame: Any) -> None:
        received.append(signal.Signals(number))
        if child and not (received[-1].name in FROM_KEYBOARD and _hears_the_keyboard()):
            child.send_signal(number)

    by_name: dict[str, Any] = {**dict.fromkeys(PASSED_ON, pass_on), "SIGWINCH": relay.resize}
    handlers = {getattr(signal, name): handler for name, handler in by_name.items() if hasattr(signal, name)}
    inherited_ignored = {number for number in handlers if signal.getsignal(number) == signal.SIG_IGN}
    with ExitStack() as undo:
        for number in handlers.keys() - inherited_ignored:
            undo.callback(signal.signal, number, signal.signal(number, handlers[number]))
        # Descriptors that we inherited go on to the command, as they would from a shell.
        stdout = relay.sink if relay.takes_stdout else None
        started = subprocess.Popen(command, env=environment, stdout=stdout, stderr=relay.sink, close_fds=False)
        early, child = [*received], started  # as one step, so that a signal is passed on here or by `pass_on`
        if sys.platform != "win32":
            for number in early:
                child.send_signal(number)
        # Only now, so that the command starts with them ignored too, as under nohup. It may yet choose to handle them.
        for number in inherited_ignored:
            undo.callback(signal.signal, number, signal.signal(number, handlers[number]))
        relay.start()
        status = child.wait()
    was_told_to_stop = any(not number.name.startswith("SIGUSR") for number in {*received} - inherited_ignored)
    return Exit(status, relay.finish(), was_told_to_stop)


def end_like(status: int) -> int:
    """Die of the signal that the command died of, so that a shell's loop stops on Ctrl-C; or return its status."""
    if status < 0 and sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return status - 2**32 if status >= 2**31 else status  # `exit` takes Windows' codes as signed


def _hears_the_keyboard() -> bool:
    """Then so does the command, which must not get one Ctrl-C twice."""
    if sys.platform == "win32":
        return True
    for stream in range(3):
        with suppress(OSError):
            return os.tcgetpgrp(stream) == os.getpgrp()
    return False
