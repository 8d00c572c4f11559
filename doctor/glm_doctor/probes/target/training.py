"""Read the log that Trainer keeps in trainer_state.json."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any

from glm_doctor_quant.checkpoint.reading import read_settings
from glm_doctor_quant.common.text import DoctorError

from ...facts.training import TrainingRun

STATE = "trainer_state.json"


def state_file(directory: Path) -> Path | None:
    """The latest. An earlier run may have left its own, with more steps, in the same folder."""
    paths = (*directory.glob(STATE), *directory.glob(f"checkpoint-*/{STATE}"))
    files = [path for path in paths if path.is_file()]
    # Copying a folder gives its files much the same time, in any order.
    newest = max((path.stat().st_mtime for path in files), default=0)
    recent = (path for path in files if path.stat().st_mtime > newest - 3600)
    return max(recent, key=lambda path: _steps_by_name(path, directory), default=None)


def _steps_by_name(path: Path, directory: Path) -> float:
    if path.parent == directory:  # written when the run ends
        return math.inf
    return int(re.sub(r"\D", "", path.parent.name) or 0)


def probe_training(directory: Path, is_needed: bool) -> TrainingRun | None:
    """A damaged log is refused only if it `is_needed`, as all that there is to examine."""
    if (path := state_file(directory)) is None:
        return None
    try:
        return _run(path, directory)
    except DoctorError:
        if is_needed:
            raise
        return None


def _run(path: Path, directory: Path) -> TrainingRun:
    state = read_settings(path)
    history, steps, planned = state.get("log_history"), state.get("global_step"), state.get("max_steps")
    if not isinstance(history, list) or type(steps) is not int:
        raise DoctorError(f"{path} is not the state of a Trainer", f"{path} 不是 Trainer 的状态文件")
    entries = [entry for entry in history if isinstance(entry, dict) and type(entry.get("step")) is int]
    names = {name for entry in entries for name in entry}
    is_preference = any(name.startswith(("rewards/chosen", "rewards/rejected", "rewards/margins")) for name in names)
    is_reward = any(re.search(r"reward|^kl$|^objective/|^ppo/", name) for name in names)
    epoch = state.get("epoch")
    is_finished = "train_runtime" in names or (type(planned) is int and 0 < planned <= steps)
    return TrainingRun(
        path.relative_to(directory).as_posix(),
        steps,
        is_finished,
        # A run that was shorter than `logging_steps` has only its mean. That is 0 if it resumed at its very end.
        _series(entries, "loss") or {step: loss for step, loss in _series(entries, "train_loss").items() if loss != 0},
        _series(entries, "grad_norm"),
        _series(entries, "eval_loss"),
        "preference" if is_preference else "reward" if is_reward else "likelihood",
        is_trial=isinstance(epoch, float) and epoch < 0.5,
    )


def _series(entries: list[dict[str, Any]], name: str) -> dict[int, float | None]:
    """A resumed run may log a step again, and the later entry counts."""
    values = {entry["step"]: entry[name] for entry in entries if isinstance(entry.get(name), (int, float))}
    return {step: float(value) if abs(value) < 1e30 else None for step, value in sorted(values.items())}
