"""`check --deep`: what really importing and running the libraries adds to a report."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from glm_doctor_fixes.libraries import Installed
from glm_doctor_quant.common.text import Language, Text

from ..diagnose import diagnose, finding
from ..facts import Facts
from ..findings import SEVERITIES, Report, Severity, confirmed, with_findings, worst
from ..logs import explain_log
from ..logs.exceptions import innermost_exception
from ..probes.environment.integrity import damaged_sources
from ..signatures import SIGNATURES
from ..signatures.environment.packages import MASKS
from ..signatures.signature import Sighting
from .run import LibraryRun

GENERAL = ("import-fails", "import-crashes", "kernel-fails")
OF_LIBRARY = {"cpm_kernels": "cpm-kernels-not-loaded", "flash_attn": "flash-attn-unusable"}
# If it matters, the import of transformers or peft fails too.
OPTIONAL = ("cpm_kernels", "icetk", "torchvision", "torchao", "flash_attn", "bitsandbytes", "transformers.trainer")
FRAME = re.compile(r'File "([^"<]+)", line (\d+)')
KERNEL = Text("a kernel of {module}", "{module} 的内核")
ENDINGS = {
    "raised": Text("{what}: {ending}{where}", "{what}：{ending}{where}"),
    "crashed": Text("{what} ended the process ({ending}){where}", "{what} 导致进程退出（{ending}）{where}"),
    "hung": Text("{what} did not finish in {ending}{where}", "{what} 在 {ending} 内没有完成{where}"),
}


def diagnose_deeply(facts: Facts, runs: Sequence[LibraryRun], language: Language) -> Report:
    failed = [run for run in runs if run.outcome != "ok"]
    facts = _with_damaged_sources(facts, failed)
    report = diagnose(facts, language)
    found = {(known.id, known.target): known for known in report.findings}
    told: dict[tuple[str, str], str] = {}  # the id of each ending, which the libraries above a broken one repeat
    for run in failed:
        is_repeat = _ending(run) in told
        id = told.setdefault(_ending(run), _id(run, facts, report))
        severity: Severity = "warning" if run.module in OPTIONAL else "error"
        seen = finding(SIGNATURES[id], [Sighting(severity, _evidence(run))], language, "confirmed")
        for key in [key for key in found if key[0] == id] or [(id, None)]:
            known = found.get(key, seen)
            if not (is_repeat and known.severity in ("error", severity)):
                found[key] = confirmed(known, worst((known.severity, severity)), known.evidence + seen.evidence)
    if runs:
        report = replace(report, passed=[*dict.fromkeys((*report.passed, *GENERAL))])
    order = [*SIGNATURES]
    findings = sorted(found.values(), key=lambda known: (SEVERITIES.index(known.severity), order.index(known.id)))
    return with_findings(report, findings)


def _with_damaged_sources(facts: Facts, failed: Sequence[LibraryRun]) -> Facts:
    """A shortened file counts only if the failure happened in it."""
    python = facts.environment.python
    installed = Installed(python.path)
    output = "".join(run.output for run in failed)
    damaged = [
        damage
        for library in dict.fromkeys(run.library for run in failed if run.outcome == "raised")
        for damage in damaged_sources(python, installed, library)
        if damage.fault == "absent" or f'{damage.file}"' in output or f"({damage.file})" in output
    ]
    installation = facts.environment.installation
    installation = replace(installation, damaged=tuple(dict.fromkeys((*installation.damaged, *damaged))))
    return replace(facts, environment=replace(facts.environment, installation=installation))


def _id(run: LibraryRun, facts: Facts, predicted: Report) -> str:
    library = run.library
    for damage in facts.environment.installation.damaged:
        if damage.distribution == library or (library == "torch" and damage.distribution.startswith("nvidia_")):
            return "package-built-for-another-python" if damage.fault == "foreign" else "package-files-damaged"
    suspects = [known.id for known in explain_log(run.output, "en").errors if known.id not in MASKS]
    if suspects:
        return next((id for id in suspects if any(known.id == id for known in predicted.findings)), suspects[0])
    if library in OF_LIBRARY:
        return OF_LIBRARY[library]
    if run.outcome != "raised":
        return "import-crashes"
    return "kernel-fails" if run.stage == "kernel" else "import-fails"


def _ending(run: LibraryRun) -> tuple[str, str]:
    """How the child ended, and in which file."""
    if run.outcome != "raised":  # a dump of the stack has the innermost frame first
        frames = FRAME.findall(run.output.rpartition("(most recent call first)")[2])[:1]
        return run.ending, "".join(f"{file}:{line}" for file, line in frames)
    raised = innermost_exception(run.output)
    frames = FRAME.findall(run.output[: raised.start if raised else None])[-1:]
    return raised.words if raised else "?", "".join(f"{file}:{line}" for file, line in frames)


def _evidence(run: LibraryRun) -> Text:
    ending, where = _ending(run)
    what = KERNEL.format(module=run.module) if run.stage == "kernel" else f"import {run.module}"
    return ENDINGS[run.outcome].format(what=what, ending=ending, where=f" [{where}]" if where else "")
