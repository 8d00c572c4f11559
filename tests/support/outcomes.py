"""How a journey ends, in words that a test can compare and a file can keep."""

import traceback

import pytest
import torch

from .using import doctor_json

WORKS, WRONG = "works", "wrong result"


def outcome_of(journey, folder):
    """WORKS; WRONG; the id that `explain` gives the error; or the error itself. None if the stack lacks the feature."""
    torch.manual_seed(0)
    try:
        journey(folder)
    except pytest.skip.Exception:
        return None
    except Exception as error:
        log = traceback.format_exc()
        print(log)  # pytest shows it if the test fails
        if findings := doctor_json("explain", "-", input=log)["findings"]:
            return findings[0]["id"]
        if _is_failed_comparison(error):
            return WRONG
        return f"{type(error).__name__}: {' '.join(str(error).split())}"[:120]
    return WORKS


def _is_failed_comparison(error):
    """An assertion of the journey itself, and not one in the model's code or in a library."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    modules = [frame.f_globals["__name__"] for frame in frames]
    return isinstance(error, AssertionError) and modules[-1].startswith(("support.journeys", "torch.testing"))
