"""What belongs to a target, and was not examined."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Kind = Literal[
    "no-target",
    "unknown-code",
    "hub-code",
    "broken-code",
    "unparsable",
    "subfolder",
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
        return self.kind in ("unparsable", "subfolder", "notebook")

    @property
    def is_weights(self) -> bool:
        return "weights" in self.kind
