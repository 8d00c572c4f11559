"""What a model's GGUF file must hold. Nothing is written, and no weight is read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ...common.text import Text
from ..files.reader import Checkpoint
from ..files.weight import Weight
from .design import read_design
from .settings import settings_of
from .tensors import tensors_of
from .vocabulary import Vocabulary, read_vocabulary


@dataclass(frozen=True)
class Description:
    architecture: str
    settings: dict[str, Any]  # by their keys in the file, less the architecture's name: "rope.freq_base"
    tensors: dict[str, Weight]  # by their names in the file, with their rows in its order. Codes are as they were.
    vocabulary: Vocabulary
    notes: tuple[Text, ...]


def describe(model: Checkpoint) -> Description:
    """Raises DoctorError for a model that llama.cpp cannot run with the same numbers."""
    design = read_design(model)
    settings = settings_of(design)
    tensors = tensors_of(model.weights, design, settings)
    vocabulary = read_vocabulary(model, design.count("vocab_size"))
    return Description(design.architecture.name, settings, tensors, vocabulary, (*design.notes, *vocabulary.notes))
