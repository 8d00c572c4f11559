"""What a right GGUF file of a model holds. It is what `convert` would write, but each part may fail by itself."""

from __future__ import annotations

from typing import Any

from ....common.families import embedding_rows
from ...files.weight import Weight
from ...to_gguf.design import read_design
from ...to_gguf.settings import settings_of
from ...to_gguf.tensors import tensors_of
from ...to_gguf.vocabulary import read_vocabulary
from ...to_gguf.writer import tokenizer_settings
from ..versions import Version
from .settings import ARCHITECTURE
from .tokenizer import PREFIX, GgufTokenizer


def wanted_model(original: Version) -> tuple[dict[str, Any], dict[str, Weight]]:
    """The settings by their keys in a file, and the tensors."""
    design = read_design(original.floats)
    name, settings = design.architecture.name, settings_of(design)
    stated = {ARCHITECTURE: name} | {f"{name}.{key}": value for key, value in settings.items()}
    return stated, tensors_of(original.floats.weights, design, settings)


def wanted_tokenizer(original: Version) -> GgufTokenizer:
    vocabulary = read_vocabulary(original.floats, embedding_rows(original.floats.config) or 0)
    stated = {PREFIX + key: value for key, value in tokenizer_settings(vocabulary).items()}
    return GgufTokenizer(stated | {"tokenizer.chat_template": vocabulary.template})
