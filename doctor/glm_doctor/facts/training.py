"""What a training run logged."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class TrainingRun:
    """The mappings go by step. None is a value that is not finite."""

    source: str
    steps: int
    is_finished: bool
    losses: Mapping[int, float | None]
    gradient_norms: Mapping[int, float | None] = field(default_factory=dict)
    eval_losses: Mapping[int, float | None] = field(default_factory=dict)
    # The loss of a preference starts at log 2, and that of a reward has no reason to fall.
    objective: Literal["likelihood", "preference", "reward"] = "likelihood"
    is_trial: bool = False  # the user cut it short, to see whether it runs
