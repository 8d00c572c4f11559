"""How a merged, quantized, converted or exported model differs from the one that it was made from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from glm_doctor_fixes import Setting, Severity
from glm_doctor_quant.common.text import Text

Part = Literal["config", "tokenizer", "chat"]


@dataclass(frozen=True)
class Difference:
    part: Part
    severity: Severity
    evidence: Text
    restored_by: tuple[Setting, ...] = ()


@dataclass(frozen=True)
class Comparison:
    original: str  # its name
    differences: tuple[Difference, ...]  # the likeliest cause of a fault first
    has_tokenizers: bool  # both have one, so that the tokens and templates were compared
    is_same_shape: bool  # or else the two are different models, and nothing may be restored
    is_asked_for: bool = False  # with `--against`, without which `fix` restores nothing
