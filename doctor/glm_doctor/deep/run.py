"""Import each library in a child process, so that a crash or a hang is only a result."""

from __future__ import annotations

import os
import signal
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from glm_doctor_fixes.libraries import Installed

from ..facts.environment import Environment, Interpreter

SCRIPT = Path(__file__).with_name("child.py")
# Each wave waits for the one before, so that a failure is laid at its own door.
NEED_NO_TORCH = (
    "numpy",
    "tokenizers",
    "safetensors",
    "sentencepiece",
    "tiktoken",
    "huggingface_hub",
    "torch",
    "cpm_kernels",
)
NEED_TORCH = ("torchvision", "torchao", "flash_attn", "bitsandbytes", "accelerate", "icetk", "transformers")
NEED_TRANSFORMERS = ("transformers.modeling_utils", "peft", "transformers.trainer")
AT_ONCE = 4
GRACE_SECONDS = 5
LONGEST_OUTPUT = 200_000


@dataclass(frozen=True)
class LibraryRun:
    module: str
    outcome: Literal["ok", "raised", "crashed", "hung"]
    stage: str  # "import" or "kernel"
    ending: str = ""  # the signal, or the exit status
    output: str = ""

    @property
    def library(self) -> str:
        return self.module.partition(".")[0]


def run_trials(environment: Environment, seconds: float) -> list[LibraryRun]:
    python = environment.python
    device = "cuda" if environment.can_use_cuda else "cpu"
    installed = Installed(python.path)
    with ThreadPoolExecutor(min(AT_ONCE, os.cpu_count() or 1)) as pool:

        def wave(modules: tuple[str, ...]) -> list[LibraryRun]:
            return [*pool.map(lambda module: _run(python, module, seconds, device), filter(installed.source, modules))]

        runs = wave(NEED_NO_TORCH)
        if _was_imported("torch", runs):
            runs += wave(NEED_TORCH)
        if _was_imported("transformers", runs):
            runs += wave(NEED_TRANSFORMERS)
    return runs


def _was_imported(module: str, runs: list[LibraryRun]) -> bool:
    return any(run.module == module and (run.outcome == "ok" or run.stage == "kernel") for run in runs)


def _run(python: Interpreter, module: str, seconds: float, device: str) -> LibraryRun:
    """In an empty folder, so that no file of the user's or a model's is imported."""
    path = os.pathsep.join(
        str(Path(entry).absolute()) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry
    )
    variables = {**os.environ, "PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "PYTHONIOENCODING": "utf-8"}
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as log:
        status = None
        progress = Path(scratch, "progress")
        progress.write_text("import")
        with suppress(subprocess.TimeoutExpired):  # the child normally ends itself, after saying where it stands
            status = subprocess.run(
                [python.executable, str(SCRIPT), module, str(progress), str(seconds), device],
                cwd=scratch,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                timeout=seconds + GRACE_SECONDS,
                check=False,
            ).returncode
        log.seek(max(log.seek(0, os.SEEK_END) - LONGEST_OUTPUT, 0))
        output = log.read().decode(errors="replace")
        stage = progress.read_text()
    if stage == "done":
        return LibraryRun(module, "ok", stage)
    if status is None or "Timeout (" in output:
        return LibraryRun(module, "hung", stage, f"{seconds:g} s", output)
    if status == 1 and "Traceback (most recent call last)" in output:
        return LibraryRun(module, "raised", stage, output=output)
    ending = signal.Signals(-status).name if status < 0 else f"exit {status:#x}"
    return LibraryRun(module, "crashed", stage, ending, output)
