"""A checkpoint as floats, with or without an adapter, and how it is stored."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from ...common.families import family_of
from ..adapter.base_model import leaf_of, setting_of_text_model
from ..adapter.reader import read_adapter
from ..files.quantized_config import without_quantization
from ..files.reader import Checkpoint, read_model
from ..files.weight import Weight, in_floats, transposed
from ..merging.model import with_its_tokenizer
from ..merging.weights import Merge


@dataclass(frozen=True)
class Version:
    floats: Checkpoint  # whose config asks for no quantized layers
    bits: dict[str, int]  # of the weights that are stored quantized

    @property
    def dtype(self) -> str:
        """The one that its config asks to be run in."""
        config = self.floats.config
        return str(setting_of_text_model(config, "dtype") or setting_of_text_model(config, "torch_dtype") or "float32")

    def with_weights(self, weights: dict[str, Weight]) -> Version:
        return replace(self, floats=replace(self.floats, weights=weights))

    def is_transposed(self, name: str) -> bool:
        """Whether the model has it as `[in, out]`, as GPT-2 has. Quantized weights are never stored so."""
        return leaf_of(name) in family_of(self.floats.config).layers.transposed


def read_version(folder: Path) -> Version:
    model = read_model(folder, keep_codes=False)
    if model.origin:
        return Version(model, dict(model.origin.precision))
    bits = {name: weight.bits for name, weight in model.weights.items() if weight.bits}
    version = Version(replace(model, config=without_quantization(model.config)), bits)
    weights = dict(model.weights)
    for name in bits:
        weights[name] = transposed(weights[name]) if version.is_transposed(name) else in_floats(weights[name])
    return version.with_weights(weights)


def with_adapter(base: Version, adapter: Path) -> Version:
    """Its weights are not rounded, so it computes what peft does."""
    merge = Merge(base.floats, read_adapter(adapter))
    return Version(with_its_tokenizer(replace(merge.result, weights=merge.weights), adapter), {})
