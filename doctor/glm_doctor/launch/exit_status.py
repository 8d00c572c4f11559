"""Why a process died, from its exit status and its output."""

from __future__ import annotations

import io
import signal
from dataclasses import replace

from glm_doctor_quant.common.text import Language, Text

from ..diagnose import finding
from ..logs import explain_log, read_log
from ..logs.result import LogReport
from ..signatures import SIGNATURES
from ..signatures.signature import Sighting

CRASH = "process-crashed"
CAUSES = {"SIGKILL": "host-ram-exhausted", "SIGBUS": "package-files-damaged"} | dict.fromkeys(
    ("SIGSEGV", "SIGILL", "SIGABRT", "SIGFPE"), CRASH
)
WINDOWS_FAULTS = {0xC0000005: "SIGSEGV", 0xC000001D: "SIGILL", 0xC0000409: "SIGABRT", 0xC00000FD: "SIGSEGV"}
DIED = Text("the process died of {signal}", "进程因 {signal} 而终止")


def explain_exit(status: int, log: bytes, language: Language) -> LogReport:
    report = explain_log(read_log(io.BytesIO(log)), language)
    names = {number.value: number.name for number in signal.Signals}
    # A shell gives 128 and the signal's number.
    name = WINDOWS_FAULTS.get(status) or names.get(-status if status < 0 else status - 128, "")
    if name not in CAUSES:
        return report
    by_signal = finding(SIGNATURES[CAUSES[name]], [Sighting("error", DIED.format(signal=name))], language, "suspected")
    others = [found for found in report.findings if found.id != by_signal.id]
    # A native library says why before it aborts. Nothing is said before a SIGKILL.
    is_explained = by_signal.id == CRASH and any(found.severity == "error" for found in others)
    return replace(report, findings=others if is_explained else [by_signal, *others], unexplained=None)
