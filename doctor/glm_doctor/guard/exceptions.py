"""Name an exception from a trial or a rehearsal, whether or not a signature knows it."""

from __future__ import annotations

import re

from glm_doctor_quant.common.text import Language, verbatim

from ..diagnose import finding
from ..findings import Finding
from ..signatures.live.learning import STEP_FAILED
from ..signatures.signature import Sighting

FRAME = re.compile(r'File "(?:[^"\n]*[/\\])?([^"/\\\n]+)", line (\d+), in (\S+)')


def explain_exception(traceback: str, language: Language) -> list[Finding]:
    from ..logs import explain_log

    report = explain_log(traceback, language)
    places = [f"{file}:{line}: {function}" for file, line, function in FRAME.findall(traceback)]
    evidence = [report.unexplained or traceback.strip().splitlines()[-1], *places[-1:]]
    unknown = finding(STEP_FAILED, [Sighting("error", verbatim(words)) for words in evidence], language, "confirmed")
    return report.errors or [unknown]
