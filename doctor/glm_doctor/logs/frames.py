"""The frames of a traceback, as Python, rich and notebooks print them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from .result import Frame

FRAME = re.compile(
    r'File "(?P<file>[^"\n]{1,400})", line (?P<line>\d{1,9})(?:, in (?P<function>\S+))?'
    r"|│ (?P<rich_file>[^\s│❱][^│\n]{0,400}):(?P<rich_line>\d{1,9}) in (?P<rich_function>\S+)"
    r"|(?P<cell>(?:Cell|Input) In ?\[\d{1,9}\])"
    r"|^File (?P<notebook_file>[^\"\n]{1,400}?):\d{1,9}(?=,|\r?$)"
    r"|^(?P<old_notebook_file><ipython-input-[\w-]+>|\S{1,400}\.py) in ",
    re.M,
)
MARKED = re.compile(r"(?:❱|^-*>) *(?P<line>\d{1,9}) (?P<code>[^\r\n]*)", re.M)
BELOW = re.compile(r"[^\n]{0,30}\n *(?P<code>[^\r\n]*)")
NOT_THE_USERS = re.compile(
    r"(?:site|dist)-packages|[/\\]lib(?:64)?[/\\]python|(?:conda|envs|Python)[^\n]*[/\\][Ll]ib[/\\]|transformers_modules"
    r"|^<frozen|[/\\](?:bin|Scripts)[/\\][\w-]+(?:$|\.exe)|glm_doctor|\.pyx$|\.pxi$"
)
LONGEST_CODE = 200


def frames_in(traceback: str) -> Iterator[Frame]:
    matches = [*FRAME.finditer(traceback)]
    for match, end in zip(matches, [*(match.start() for match in matches[1:]), len(traceback)]):
        file = next(filter(None, match.group("file", "rich_file", "cell", "notebook_file", "old_notebook_file")))
        if match["file"]:
            source, line = BELOW.match(traceback, match.end(), end), match["line"]
        else:
            source = MARKED.search(traceback, match.end(), end)
            line = source["line"] if source else match["rich_line"]
        code = source["code"].strip("│| \t")[:LONGEST_CODE] if source else ""
        yield Frame(file, int(line) if line else None, match["function"] or match["rich_function"], code)


def dumped_frames(crash: str) -> tuple[Frame, ...]:
    """Those of the thread that crashed, which faulthandler prints without code and innermost first."""
    stack = crash.partition("Current thread ")[2].partition("\n\n")[0]
    return tuple(replace(frame, code="") for frame in reversed([*frames_in(stack)]))


def own_frames(frames: Sequence[Frame]) -> list[Frame]:
    return [frame for frame in frames if not NOT_THE_USERS.search(frame.file)]


def users_frame(frames: Sequence[Frame]) -> Frame | None:
    """The last one in the user's own code, or else the last of all."""
    own = own_frames(frames) or frames
    return own[-1] if own else None
