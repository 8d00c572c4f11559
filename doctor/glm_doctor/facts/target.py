"""A model, an adapter or a script on disk."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Literal

from glm_doctor_fixes import NO_CONTEXT, Context, Defect
from glm_doctor_quant.common.text import Text

from .original import Comparison
from .training import TrainingRun
from .unread import Unread
from .weights import AdapterFacts, Quantization, Weights

TargetKind = Literal["model", "adapter", "code", "scripts", "script", "run", "gguf"]


@dataclass(frozen=True)
class Required:
    """A package that a requirements file lists, or that a training argument turns on."""

    name: str
    place: str
    found: str | None  # the installed release
    releases: str = ""
    is_setting: bool = False
    is_used: bool = False  # by a file of arguments, where a command may be one of several


@dataclass(frozen=True)
class Target:
    name: str  # as the user gave it
    kind: TargetKind
    directory: str
    script: str | None = None
    cached: bool = False
    is_read_only: bool = False
    out: str | None = None  # a free name for `fix --out`, where `fix` would refuse the target without one
    repaired_with: str | None = None  # the model among the targets, if `fix` needs it for this target's repairs
    models: tuple[str, ...] = ()  # the folders of the models that a project names or carries
    found_in: str | None = None  # for such a model, that project
    is_carried: bool = False  # whether it lies inside the project, and is repaired with it
    unread: tuple[Unread, ...] = ()
    model_type: str | None = None
    architectures: tuple[str, ...] = ()
    dtype: str | None = None
    quantization_bit: int = 0
    quantization: Quantization | None = None
    is_bitsandbytes: bool = False
    bitsandbytes_bits: int = 0  # of a checkpoint, or of a load that a script always quantizes
    base_model: str | None = None
    weights: Weights | None = None
    linked_weights: Mapping[str, str | None] = field(default_factory=dict)  # each with its original, if that is known
    is_compared_with_config: bool = False  # the weights' shapes
    code_files: tuple[str, ...] = ()
    has_modeling_code: bool = False
    has_tokenizer_code: bool = False
    scripts: tuple[str, ...] = ()
    imports: tuple[str, ...] = ()
    script_imports: tuple[str, ...] = ()  # the project's own modules included
    required: tuple[Required, ...] = ()
    defects: tuple[Defect, ...] = ()
    unrecognised: tuple[str, ...] = ()
    unproven_code: tuple[str, ...] = ()  # repaired by its shape alone
    native_port: str | None = None  # of that code: the class that the installed transformers has for it
    unknown_classes: tuple[str, ...] = ()  # beside code that is recognised, or among scripts
    unreadable: Mapping[str, Text] = field(default_factory=dict)
    passed_over: Mapping[str, str] = field(default_factory=dict)  # a folder's unreadable scripts, with the cause
    code_elsewhere: tuple[str, ...] = ()
    stale: tuple[str, ...] = ()
    absent_helpers: tuple[str, ...] = ()
    vocabulary_files: tuple[str, ...] = ()
    is_vocabulary_compared: bool = False  # its size with the config's
    foreign_tokenizer: Mapping[str, Text] = field(default_factory=dict)  # another model's files, with what shows it
    vocabulary_faults: Mapping[str, Text] = field(default_factory=dict)
    has_tokenizer_settings: bool = True
    has_paired_merges: bool = False  # tokenizer.json, as tokenizers 0.20 and later write it
    can_rewrite_merges: bool = False  # for the installed tokenizers, which cannot read pairs
    foreign_ids: tuple[Text, ...] = ()  # settings that name a token beyond the vocabulary
    adapter: AdapterFacts | None = None
    training: TrainingRun | None = None
    beside_adapter: Literal["merged", "unknown"] | None = None  # the weights of a model that has one in its folder
    comparison: Comparison | None = None  # with the model that it was made from
    cuda_calls: tuple[str, ...] = ()  # the places where a script moves to a GPU without asking for one
    widens_model: tuple[bool, ...] = ()  # for each load in its scripts, whether the model is cast to fp32 or bf16
    is_widened: bool = False  # whether all the scripts that are examined with this model do that
    carried_code: tuple[str, ...] = ()  # a project's subfolders with a copy of a model's code that is not repaired
    wants: tuple[str, ...] = ()  # the releases of peft that know an adapter's settings
    context: Context = NO_CONTEXT

    @property
    def place_in_project(self) -> str:
        """What stands before the names of a found model's files, so that they lead there from the project."""
        if not self.found_in:
            return ""
        folder = PurePath(self.name)
        is_inside = folder.is_relative_to(self.found_in)
        return f"{(folder.relative_to(self.found_in) if is_inside else folder).as_posix()}/"

    @property
    def path_as_loaded(self) -> str:
        """The shortest path by which the user is known to load it."""
        return self.directory if self.cached else self.place_in_project or self.name

    @property
    def is_project(self) -> bool:
        return self.kind in ("code", "scripts")

    @property
    def has_own_code(self) -> bool:
        return bool(self.code_files or self.code_elsewhere or self.unrecognised or self.unreadable)
