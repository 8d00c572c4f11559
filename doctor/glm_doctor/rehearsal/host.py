"""Run the rehearsal in a child of the user's Python, and diagnose what it reports."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from glm_doctor_quant.common.text import DoctorError, Language, Text, verbatim

from ..diagnose import finding
from ..facts.environment import Environment, Interpreter
from ..facts.target import Target
from ..findings import Finding
from ..launch.exit_status import explain_exit
from ..launch.python_path import environment_with_our_code
from ..logs.exceptions import explain_exception
from ..signatures import SIGNATURES
from ..signatures.live.learning import STEP_FAILED, WRONG_RESULT
from ..signatures.signature import Sighting
from .child import stages_of
from .twin_folder import lay_out_twin

SECONDS = 300
HUNG = Text("no answer in {seconds} s", "{seconds} 秒内没有响应")
ENDED = Text("the process ended with status {status}", "进程以状态 {status} 结束")
NOT_REACHED = Text("the process had ended", "进程已经结束")


@dataclass(frozen=True)
class Stage:
    name: str
    status: Literal["passed", "failed", "not-testable"]
    note: str  # what was compared, what differed, or why it cannot be tested
    findings: tuple[Finding, ...] = ()


def rehearse_model(model: Target, environment: Environment, trust_remote_code: bool, language: Language) -> list[Stage]:
    python = environment.python
    if [*map(int, python.version.split(".")[:2])] < [3, 9]:
        raise DoctorError(
            f"a rehearsal needs Python 3.9 or later, not {python.version}",
            f"演练需要 Python 3.9 及以上，当前为 {python.version}",
        )
    # Where the model's path can stop its tokenizer, the twin gets such a path too.
    is_path_on_trial = environment.garbles(model.path_as_loaded)
    flags = [flag for flag, is_set in (("trust", trust_remote_code), ("path", is_path_on_trial)) if is_set]
    with tempfile.TemporaryDirectory(prefix="glm-doctor-模型-" if is_path_on_trial else "glm-doctor-") as name:
        scratch = Path(name)
        lay_out_twin(Path(model.directory), scratch / "twin", trust_remote_code)
        names = stages_of(scratch / "twin")
        (scratch / "outcomes").touch()
        status = _run_child(python, scratch, [language, *flags])
        if (scratch / "refusal").exists():
            raise DoctorError(*json.loads((scratch / "refusal").read_text()))
        outcomes = (scratch / "outcomes").read_text().splitlines()
        stages = [_diagnosed(stage, json.loads(line), language) for stage, line in zip(names, outcomes)]
        return [*stages, *_cut_short(names[len(stages) :], status, (scratch / "log").read_bytes(), language)]


def _run_child(python: Interpreter, scratch: Path, arguments: list[str]) -> int | None:
    """The exit status, or None if it hung."""
    environment = environment_with_our_code()
    environment.pop("GLM_DOCTOR_NOTES", None)  # under `run`, the pre-flight would repair what we are to judge
    # The child works in the scratch folder, where whatever the model's code writes is harmless.
    paths = (str(Path(path).absolute()) for path in environment["PYTHONPATH"].split(os.pathsep))
    environment |= {
        "PYTHONPATH": os.pathsep.join(paths),
        "HF_MODULES_CACHE": str(scratch / "modules"),
        "HF_HUB_OFFLINE": "1",
        "TRANSFORMERS_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",  # tensors this small only lose by threads
    }
    command = [python.executable, "-m", f"{__package__}.child", *arguments]
    with (scratch / "log").open("wb") as log:
        try:
            return subprocess.run(
                command, cwd=scratch, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, timeout=SECONDS
            ).returncode
        except subprocess.TimeoutExpired:
            return None


def _diagnosed(name: str, outcome: dict[str, Any], language: Language) -> Stage:
    findings: list[Finding] = []
    if "traceback" in outcome:
        findings = explain_exception(outcome["traceback"], language)
    elif outcome["status"] == "failed":
        signature = SIGNATURES.get(outcome["id"], WRONG_RESULT)
        findings = [finding(signature, [Sighting("error", verbatim(outcome["note"]))], language, "confirmed")]
    return Stage(name, outcome["status"], outcome["note"], tuple(findings))


def _cut_short(names: list[str], status: int | None, log: bytes, language: Language) -> Iterator[Stage]:
    if names:
        words = HUNG.format(seconds=SECONDS) if status is None else ENDED.format(status=status)
        findings = explain_exit(status, log, language).errors if status else []
        findings = findings or [finding(STEP_FAILED, [Sighting("error", words)], language, "confirmed")]
        yield Stage(names[0], "failed", words(language), tuple(findings))
        yield from (Stage(name, "not-testable", NOT_REACHED(language)) for name in names[1:])
