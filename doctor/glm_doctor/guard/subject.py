"""What the pre-flight is asked to examine."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Subject:
    model: Any = None
    args: Any = None
    tokenizer: Any = None
    batch: Any = None
    trainer: Any = None
    is_unasked: bool = False  # by `glm-doctor run`, which must not call the script's dataset
    resumes: bool = False
