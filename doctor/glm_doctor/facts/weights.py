"""The tensors of a model or an adapter on disk."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from glm_doctor_quant.checkpoint.reading import Fault
from glm_doctor_quant.common.text import Text
from glm_doctor_quant.common.towers import Tower


@dataclass(frozen=True)
class Size:
    """What decides a language model's need for memory."""

    block_weights: int  # in the matrices of its blocks, which quantizing shrinks
    other_weights: int
    largest_matrix: int
    layers: int
    hidden: int
    widest: int  # the most outputs of a block's layer
    heads: int
    vocabulary: int
    bits: int  # of the block weights as they are stored
    cache_width: int  # the keys and values of one token in one layer
    expert_weights: int  # among the block weights
    holds_scores: bool  # attention's whole matrix, as old code does
    holds_all_logits: bool  # of a prompt, when it generates
    tower: Tower | None


@dataclass(frozen=True)
class Quantization:
    """By a tool other than ours."""

    method: str  # as `quant_method` in config.json names it
    bits: int  # 0 if that is not known
    variant: str = ""  # such as Q4_K

    def described(self, name: str) -> str:
        detail = self.variant or (self.bits and f"{self.bits}-bit")
        return f"{name} ({detail})" if detail else name

    @property
    def short_name(self) -> str:
        return f"{self.bits}-bit" if self.bits else "as stored"


@dataclass(frozen=True)
class Prefix:
    """A P-tuning prefix, with the settings that its tensors imply."""

    length: int
    has_projection: bool
    is_alone: bool
    contradicts_config: bool
    is_finite: bool


@dataclass(frozen=True)
class Weights:
    files: tuple[str, ...]
    tensors: int
    bytes_by_dtype: Mapping[str, int]
    absent: tuple[str, ...]
    damaged: Mapping[str, Text]
    mismatches: tuple[Text, ...] = ()  # with the config
    has_peft_names: bool = False
    size: Size | None = None
    prefix: Prefix | None = None
    has_scaled_positions: bool = False  # a native GLM with linear `rope_scaling`


@dataclass(frozen=True)
class AdapterFacts:
    """Tuples of names are of its tensors."""

    has_config: bool
    has_base: bool = True
    not_compared: Text | None = None  # why some of it could not be held against its base model
    empty: tuple[str, ...] = ()
    not_finite: tuple[str, ...] = ()
    faults: tuple[Fault, ...] = ()  # the same that `merge` finds
    resized: tuple[Text, ...] = ()  # whole tables for another vocabulary
    misnamed: tuple[str, ...] = ()  # they have a place, but peft looks for them under other names
    still_named: tuple[str, ...] = ()  # as in a state dict: `lora_A.default.weight`
    renames: Mapping[str, str] = field(default_factory=dict)
    unmatched_targets: tuple[str, ...] = ()
    on_stacked_experts: tuple[str, ...] = ()
