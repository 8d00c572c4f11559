"""Marks for the tests that only some systems can run."""

import os
import shlex
import tempfile
from pathlib import Path

import pytest


def _can_link():
    with tempfile.TemporaryDirectory() as folder:
        try:
            Path(folder, "link").symlink_to("target")
        except OSError:
            return False
    return True


WINDOWS = os.name == "nt"
CAN_LINK = _can_link()
only_on_windows = pytest.mark.skipif(not WINDOWS, reason="only Windows does this; tests/windows.py runs it")
needs_links = pytest.mark.skipif(not CAN_LINK, reason="this user may not make symbolic links")


def not_on_windows(lack):
    return pytest.mark.skipif(WINDOWS, reason=f"Windows has no {lack}")


def typed_words(command):
    """The arguments that this system's shell makes of a command that we print."""
    return shlex.split(command.replace("\\", "\\\\") if WINDOWS else command)
