"""`check --deep`: what really importing and running the libraries adds to a report."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from glm_doctor_fixes.libraries.installed import Installed
from glm_doctor_quant.common.text import Language, Text

from ..diagnose import diagnose, finding
from ..facts import Facts
from ..findings import SEVERITIES, Finding, Report, Severity
from ..logs import explain_log
from ..logs.exceptions import innermost_exception
from ..probes.environment.integrity import damaged_sources
from ..signatures import SIGNATURES
from ..signatures.environment.packages import MASKS
from ..signatures.signature import Sighting
from .run import LibraryRun

GENERAL = ("import-fails", "import-crashes", "kernel-fails")
# If it matters, the import of transformers or peft fails too.
OPTIONAL = ("cpm_kernels", "icetk", "torchvision", "torchao", "flash_attn", "bitsandbytes", "transformers.trainer")
FRAME = re.compile(r'File "([^"<]+)", line (\d+)')
STAGES = {
    "import": Text("import {module}", "import {module}"),
    "kernel": Text("a kernel of {module}", "{module} 的内核"),
}
ENDINGS = {
    "raised": Text("{what}: {ending}{where}", "{what}：{ending}{where}"),
    "crashed": Text("{what} ended the process ({ending}){where}", "{what} 导致进程退出（{ending}）{where}"),
    "hung": Text("{what} did not finish in {ending}{where}", "{what} 在 {ending} 内没有完成{where}"),
}


def diagnose_deeply(facts: Facts, trials: Sequence[LibraryRun], language: Language) -> Report:
    failed = [trial for trial in trials if trial.outcome != "ok"]
    facts = _with_damaged_sources(facts, failed)
    report = diagnose(facts, language)
    found = {(known.id, known.target): known for known in report.findings}
    told: dict[tuple[str, str], str] = {}  # the id of each ending, which the libraries above a broken one repeat
    for trial in failed:
        is_repeat = _ending(trial) in told
        id = told.setdefault(_ending(trial), _id(trial, facts, report))
        severity: Severity = "warning" if trial.module in OPTIONAL else "error"
        seen = finding(SIGNATURES[id], [Sighting(severity, _evidence(trial))], language, "confirmed")
        for key in [key for key in found if key[0] == id] or [(id, None)]:
            if not (is_repeat and found[key].severity in ("error", severity)):
                found[key] = _merged(found.get(key, seen), seen)
    named = {id for id, _ in found}
    order = {id: place for place, id in enumerate(SIGNATURES)}
    return replace(
        report,
        findings=sorted(found.values(), key=lambda known: (SEVERITIES.index(known.severity), order[known.id])),
        passed=[id for id in dict.fromkeys((*report.passed, *GENERAL * bool(trials))) if id not in named],
        skipped={id: why for id, why in report.skipped.items() if id not in named},
    )


def _with_damaged_sources(facts: Facts, failed: Sequence[LibraryRun]) -> Facts:
    """A shortened file counts only if the failure happened in it."""
    python, installation = facts.environment.python, facts.environment.installation
    installed, output = Installed(python.path), "".join(trial.output for trial in failed)
    damaged = [
        damage
        for library in dict.fromkeys(trial.module.partition(".")[0] for trial in failed if trial.outcome == "raised")
        for damage in damaged_sources(python, installed, library)
        if damage.fault == "absent" or f'{damage.file}"' in output or f"({damage.file})" in output
    ]
    installation = replace(installation, damaged=tuple(dict.fromkeys((*installation.damaged, *damaged))))
    return replace(facts, environment=replace(facts.environment, installation=installation))


def _id(trial: LibraryRun, facts: Facts, predicted: Report) -> str:
    library, installation = trial.module.partition(".")[0], facts.environment.installation
    for damage in installation.damaged:
        if damage.distribution == library or (library == "torch" and damage.distribution.startswith("nvidia_")):
            return "package-built-for-another-python" if damage.fault == "foreign" else "package-files-damaged"
    suspects = [known.id for known in explain_log(trial.output, "en").errors if known.id not in MASKS]
    if suspects:
        return next((id for id in suspects if any(known.id == id for known in predicted.findings)), suspects[0])
    if library in ("cpm_kernels", "flash_attn"):
        return "cpm-kernels-not-loaded" if library == "cpm_kernels" else "flash-attn-unusable"
    return (
        "import-crashes" if trial.outcome != "raised" else "kernel-fails" if trial.stage == "kernel" else "import-fails"
    )


def _ending(trial: LibraryRun) -> tuple[str, str]:
    """How the child ended, and in which file."""
    if trial.outcome != "raised":  # a dump of the stack has the innermost frame first
        frames = FRAME.findall(trial.output.rpartition("(most recent call first)")[2])[:1]
        return trial.ending, "".join(f"{file}:{line}" for file, line in frames)
    raised = innermost_exception(trial.output)
    frames = FRAME.findall(trial.output[: raised.start if raised else None])[-1:]
    return raised.words if raised else "?", "".join(f"{file}:{line}" for file, line in frames)


def _evidence(trial: LibraryRun) -> Text:
    ending, where = _ending(trial)
    what = STAGES[trial.stage].format(module=trial.module)
    return ENDINGS[trial.outcome].format(what=what, ending=ending, where=f" [{where}]" if where else "")


def _merged(known: Finding, seen: Finding) -> Finding:
    evidence = (*known.evidence, *seen.evidence)
    severity = min(known.severity, seen.severity, key=SEVERITIES.index)
    return replace(known, severity=severity, confidence="confirmed", evidence=tuple(dict.fromkeys(evidence)))
