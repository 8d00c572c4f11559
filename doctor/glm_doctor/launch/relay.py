"""Pass a child's error output on as it comes, and keep its start and its end."""

from __future__ import annotations

import os
import select
import subprocess
import sys
import threading
import time
from contextlib import suppress

STDOUT, STDERR = 1, 2
KEPT_BYTES = 512 << 10  # at each end
LINGER_SECONDS = 1.0


class Relay:
    """The child writes to `sink`, which is a terminal if our own error output is one."""

    def __init__(self) -> None:
        self.is_terminal = sys.platform != "win32" and os.isatty(STDERR)
        self._source, self.sink = _terminal() if self.is_terminal else os.pipe()
        self.resize()
        self._head, self._tail = bytearray(), bytearray()
        self._deadline = float("inf")
        self._thread = threading.Thread(target=self._copy, daemon=True)

    @property
    def takes_stdout(self) -> bool:
        """Two streams to one place keep their order only through one relay. Windows has no terminal to offer."""
        with suppress(OSError):
            return sys.platform != "win32" and os.path.sameopenfile(STDOUT, STDERR)
        return False

    def start(self) -> None:
        os.close(self.sink)
        self._thread.start()

    def finish(self) -> bytes:
        self._deadline = time.monotonic() + LINGER_SECONDS
        self._thread.join(LINGER_SECONDS if sys.platform == "win32" else None)
        return bytes(self._head + self._tail)

    def resize(self, *_: object) -> None:
        if sys.platform != "win32" and self.is_terminal:
            import fcntl
            import termios

            with suppress(OSError):
                fcntl.ioctl(self._source, termios.TIOCSWINSZ, fcntl.ioctl(STDERR, termios.TIOCGWINSZ, bytes(8)))

    def _copy(self) -> None:
        # A terminal ends with an error. If our own output is closed, closing the source passes that on.
        with suppress(OSError):
            while self._wait() and (data := os.read(self._source, 1 << 16)):
                self._keep(data)
                while data:
                    data = data[_write(data) :]
        os.close(self._source)

    def _wait(self) -> bool:
        """Until there is output. False once the command has ended and the relay has lingered long enough."""
        if sys.platform == "win32":  # which cannot select on a pipe
            return True
        while (late := time.monotonic() - self._deadline) <= 10 * LINGER_SECONDS:
            if select.select([self._source], [], [], 0 if late > 0 else 0.1)[0]:
                return True
            if late > 0:
                break
        # A daemon that the command left behind must not lose its output when we exit.
        subprocess.Popen(["cat"], stdin=self._source, stdout=STDERR, stderr=subprocess.DEVNULL)
        return False

    def _keep(self, data: bytes) -> None:
        if len(self._head) < KEPT_BYTES:
            self._head += data
        else:
            self._tail += data
            del self._tail[:-KEPT_BYTES]


def _write(data: bytes) -> int:
    try:
        return os.write(STDERR, data)
    except BlockingIOError:  # whoever reads our output has made it non-blocking
        select.select([], [STDERR], [])
        return 0


def _terminal() -> tuple[int, int]:
    assert sys.platform != "win32"
    import tty

    source, sink = os.openpty()
    tty.setraw(sink)  # the real terminal will do the translating
    return source, sink
