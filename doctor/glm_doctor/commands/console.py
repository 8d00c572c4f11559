"""Whether output may have colours. Windows' classic console shows their codes as text until it is asked not to."""

from __future__ import annotations

import os
import sys
from typing import Any

STANDARD_OUTPUT, STANDARD_ERROR = -11, -12
VIRTUAL_TERMINAL_PROCESSING = 4


def allows_colour() -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    if sys.platform == "win32":
        from ctypes import WinDLL

        return enable_escapes(WinDLL("kernel32"))
    return True


def enable_escapes(kernel: Any) -> bool:
    """False if a console refuses, as before Windows 10."""
    from ctypes import c_ulong, c_void_p, pointer

    kernel.GetStdHandle.restype = c_void_p
    for stream in (STANDARD_OUTPUT, STANDARD_ERROR):
        handle, mode = c_void_p(kernel.GetStdHandle(stream)), c_ulong()
        is_console = kernel.GetConsoleMode(handle, pointer(mode))
        if is_console and not kernel.SetConsoleMode(handle, mode.value | VIRTUAL_TERMINAL_PROCESSING):
            return False
    return True
