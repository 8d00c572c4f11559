"""What a model's GGUF file must hold. Nothing is written, and no weight is read."""

from __future__ import annotations

from collections import Counter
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

    @property
    def usual_matrix(self) -> Weight:
        """One that is stored as most of the blocks' matrices are."""
        matrices = [weight for name, weight in self.tensors.items() if name.startswith("blk.") and weight.shape[1:]]
        forms = Counter(weight.bits or weight.dtype for weight in matrices)
        return max(matrices, key=lambda weight: forms[weight.bits or weight.dtype])


def describe(model: Checkpoint, vocabulary: Vocabulary | None = None) -> Description:
    """Raises DoctorError for a model that llama.cpp cannot run with the same numbers.

    Its `vocabulary` is read unless it is given.
    """
    design = read_design(model)
    settings = settings_of(design)
    tensors = tensors_of(model.weights, design, settings)
    vocabulary = vocabulary or read_vocabulary(model, design.count("vocab_size"))
    return Description(design.architecture.name, settings, tensors, vocabulary, (*design.notes, *vocabulary.notes))
