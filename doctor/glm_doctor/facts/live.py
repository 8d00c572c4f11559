"""A model in this process. Tuples of names are of its tensors or modules.

No fact has a healthy default. One that was not probed is `Unknown`, and reading it raises `UnknownError`, so a check
that needs it is listed as skipped without having to ask.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from glm_doctor_quant.common.text import Text

from .unknown import UnknownError


@dataclass(frozen=True)
class Unknown:
    why: Text


def unknown(en: str, zh: str) -> Any:
    """A stand-in for a fact of any type."""
    return Unknown(Text(en, zh))


NOT_PROBED = unknown("this part of the model was not examined", "模型的这一部分未被检查")
NO_ARGUMENTS = unknown("no training arguments were given", "没有提供训练参数")
NO_BATCH = unknown("no batch of data was read", "没有读取任何批数据")
NO_TRIAL = unknown("no trial step was made", "没有进行试算")


class Probed:
    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if isinstance(value, Unknown):
            raise UnknownError(value.why.en, value.why.zh)
        return value

    def knows(self, name: str) -> bool:
        return not isinstance(vars(self)[name], Unknown)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({vars(self)})"


@dataclass(frozen=True, eq=False, repr=False)
class Placement(Probed):
    unloaded: tuple[str, ...]
    unloaded_may_be_unused: bool  # they lie in a model that is not the trained one, such as a teacher
    offloaded: tuple[str, ...]
    trainable_offloaded: tuple[str, ...]
    devices: tuple[str, ...]
    is_dispatched: bool
    device_map: Mapping[str, str]
    unknown_map_names: tuple[str, ...]
    unmapped: tuple[str, ...]
    absent_devices: tuple[str, ...]
    visible_gpus: int


@dataclass(frozen=True)
class Precision:
    activation_dtype: str | None
    mismatched_norms: tuple[str, ...]
    mismatched_linears: tuple[str, ...]
    trainable_in_fp16: tuple[str, ...]
    trainable_in_bf16: tuple[str, ...]
    those_may_be_idle: bool  # they lie in a model that is not the trained one, such as a teacher
    lacks_half_matmul: bool
    in_autocast: bool
    card_without_bf16: str | None
    emulates_bf16: bool


@dataclass(frozen=True)
class Values:
    """The numbers in the weights."""

    non_finite: tuple[str, ...]
    buffers_with_nan: tuple[str, ...]
    garbage_prefix: tuple[str, ...]
    blank_prefix: tuple[str, ...]  # zeros, which may be unfilled memory or a choice
    lost_adapters: tuple[str, ...]  # their file's weights did not reach them
    zero_adapters: tuple[str, ...]  # loaded, and they add nothing, which suits a reference


@dataclass(frozen=True)
class Tuning:
    """What is trained, and whether a gradient can reach it."""

    has_trainable: bool
    has_adapter: bool
    in_train_mode: bool
    saves_empty_adapter: bool
    unfrozen_base: tuple[str, ...]  # trainable beside an adapter that usually replaces that
    has_own_prefix: bool  # ChatGLM's, whose constructor freezes the rest
    experts_without_adapter: tuple[str, ...]
    checkpoints_reentrantly: bool  # around something trainable
    cut_off: tuple[str, ...]  # trainable, inside a checkpoint whose inputs need no gradient


@dataclass(frozen=True)
class Packing:
    """Quantized layers."""

    layers: int
    integer_storage: bool
    read_as_matrix: tuple[str, ...]
    merged_into: tuple[str, ...]
    experts_unquantized: tuple[str, ...]
    without_cpm_kernels: tuple[str, ...]
    without_native_library: tuple[str, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Job(Probed):
    """What the training arguments and the launcher ask for."""

    trains: bool  # False if the model may be meant for inference or evaluation
    has_arguments: bool
    has_labels: bool  # in the batch that was given
    mixed_precision: str  # "no", "fp16", "bf16" or "fp8"
    world_size: int
    local_rank: int
    sharding: str | None  # "fsdp" or "deepspeed"
    flattens_all_weights: bool  # as FSDP 1 does
    refuses_split_model: bool
    finds_unused_parameters: bool
    has_own_step: bool  # the script's Trainer does not simply take the model's loss
    has_own_optimizer: bool
    weights_come_later: bool  # from rank 0, or from the checkpoint that the run resumes

    @property
    def scales_gradients(self) -> bool:
        """With torch's scaler. DeepSpeed and FSDP have their own."""
        return self.mixed_precision == "fp16" and self.trains and not self.sharding


@dataclass(frozen=True, eq=False, repr=False)
class Samples(Probed):
    """Token ids and labels, from a batch or from all over a dataset."""

    labelled: int
    all_masked: int
    are_representative: bool  # the batch that was given, a whole dataset, or very much of one
    embedding_rows: int | None
    ids_outside: tuple[int, ...]
    tokenizer_ids_outside: tuple[int, ...]


@dataclass(frozen=True)
class TrialStep:
    """One forward and backward pass."""

    has_loss: bool  # False if the model gave only logits or the like, so that the script makes the loss
    loss_is_finite: bool
    first_non_finite: str | None  # the module whose output first was not


@dataclass(frozen=True)
class Gradients:
    """Of the trial's backward pass."""

    loss_has_graph: bool
    missing: tuple[str, ...]  # the weights that should learn, if none of them got one
    missing_were_used: bool  # by the forward pass
    non_finite: tuple[str, ...]
    any_is_nonzero: bool


@dataclass(frozen=True)
class Lookup:
    """Ids that really reached a table or a loss that has no place for them."""

    rows: int
    ids: tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class LiveModel(Probed):
    placement: Placement = NOT_PROBED
    precision: Precision = NOT_PROBED
    values: Values = NOT_PROBED
    tuning: Tuning = NOT_PROBED
    packing: Packing = NOT_PROBED
    job: Job = NOT_PROBED
    samples: Samples = NO_BATCH
    trial: TrialStep = NO_TRIAL
    gradients: Gradients = NO_TRIAL
    failed_lookup: Lookup = NO_TRIAL
    unrepaired_code: tuple[str, ...] = NOT_PROBED

    def with_facts(self, **facts: Any) -> LiveModel:
        """`dataclasses.replace` would read the unknown ones."""
        return LiveModel(**vars(self) | facts)
