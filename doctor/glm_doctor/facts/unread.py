"""What belongs to a target, and was not examined."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Kind = Literal[
    "no-target",
    "too-large",
    "unknown-code",
    "hub-code",
    "broken-code",
    "unparsable",
    "subfolder",
    "data",
    "closed",
    "large-file",
    "no-model",
    "more-models",
    "imported",
    "several-models",
    "no-base",
    "no-library",
    "notebook",
    "shell-script",
    "large-arguments",
    "arguments-beside-model",
    "weights-format",
    "weights-absent",
    "weights-damaged",
    "real-weights",
]


@dataclass(frozen=True)
class Unread:
    kind: Kind
    name: str  # of a file or a folder inside the target, or of a Hub repository
    target: str | None = None

    @property
    def is_model_code(self) -> bool:
        return self.kind in ("unknown-code", "hub-code", "broken-code")

    @property
    def is_script(self) -> bool:
        return self.kind in ("unparsable", "subfolder", "closed", "large-file", "imported", "notebook", "no-library")

    @property
    def is_weights(self) -> bool:
        return "weights" in self.kind

    @property
    def is_code(self) -> bool:
        """Not a file that was read, and only lacked a model to be compared with."""
        return not self.is_weights and self.kind not in ("several-models", "no-base", "no-model", "more-models", "data")
