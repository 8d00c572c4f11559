"""A base model as an adapter meets it: a config, and the names and shapes of weights. Nothing here needs torch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import count, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from ...common.families import ALL_SIZES, EMBEDDINGS, TRANSPOSED, family_of, of_all
from .names import Names

Shape = tuple[int, ...]

BODIES = ("transformer.", "model.")  # what a model with a head calls the rest
FUSED_AND_TRANSPOSED = of_all(lambda family: family.layers.attention if family.layers.transposed else ())
STACKED_PARTS = {"gate_up_proj": ("gate_proj", "up_proj")}


class Stack(NamedTuple):
    """A parameter `[experts, rows, columns]`. transformers 5 stacks the experts as it loads."""

    parameter: str
    shape: Shape
    name: str | None  # in the checkpoint, if it is stacked there
    matrices: list[list[str]]  # or else each expert's matrices, which lie one above the other


def setting_of_text_model(config: Mapping[str, Any], name: str) -> Any:
    inner = config.get("text_config")
    return config.get(name, inner.get(name) if isinstance(inner, dict) else None)


def size_of(config: Mapping[str, Any], names: Iterable[str]) -> Any:
    """By the first of these names that the config has."""
    return next(filter(None, (setting_of_text_model(config, name) for name in names)), None)


def leaf_of(name: str) -> str:
    """`c` for `a.b.c.weight`, and "" for a tensor that is no weight."""
    module, _, part = name.rpartition(".")
    return module.rpartition(".")[2] if part == "weight" else ""


def is_plain_decoder(config: Mapping[str, Any]) -> bool:
    """Whether the config's top level describes the weights, as it does not for a model made of several."""
    return not config.get("is_encoder_decoder") and not config.keys() & {"text_config", "llm_config"}


def transposed_weights(floats: Mapping[str, Shape]) -> set[str]:
    """The weights of GPT-2's kind, which are `[in, out]` while they are floats."""
    names = {name for name, shape in floats.items() if len(shape) == 2 and leaf_of(name) in TRANSPOSED}
    fused = (floats[name] for name in names if leaf_of(name) in FUSED_AND_TRANSPOSED)
    return names if any(rows < columns for rows, columns in fused) else set()


class BaseModel:
    def __init__(
        self, name: str, folder: Path, config: Mapping[str, Any], shapes: Mapping[str, Shape], packed: Iterable[str]
    ) -> None:
        """`shapes` are those of the float weights, even if they are `packed`, and empty where they are not known."""
        self.name, self.folder, self.config, self.packed = name, folder, config, set(packed)
        self.head = f"{family_of(config).layers.head}.weight"
        self.vocabulary = size_of(config, ALL_SIZES.vocabulary)
        tables = [name for name, shape in shapes.items() if self.is_table(shape) and leaf_of(name) in EMBEDDINGS]
        # The embeddings that the loaded model may also use as its head, which a checkpoint then leaves out.
        self.tied = [] if setting_of_text_model(config, "tie_word_embeddings") is False else tables
        self.shapes = {self.head: shapes[self.tied[0]], **shapes} if self.tied else shapes
        self.names = Names(self.shapes)
        self.has_body = any(name.startswith(BODIES) for name in shapes)

    @cached_property
    def transposed(self) -> set[str]:
        return transposed_weights({name: shape for name, shape in self.shapes.items() if name not in self.packed})

    def is_table(self, shape: Shape) -> bool:
        return bool(shape) and shape[0] == self.vocabulary

    def find(self, name: str) -> str | None:
        """A tensor's name in the checkpoint, from its name in training, which may be inside a class of the user's."""
        if (
            name == self.head and "embed_out.weight" in self.shapes
        ):  # transformers 5 renames GPT-NeoX's head as it loads
            return "embed_out.weight"
        parts = name.split(".")
        inner = (".".join(parts[start:]) for start in range(1, len(parts) - 1))
        return self.names.find(name) or next((other for other in inner if other in self.shapes), None)

    def loaded_name(self, name: str, found: str, task: object) -> str:
        """What the loaded model calls the tensor that training called `name`, and the checkpoint `found`."""
        if not is_plain_decoder(self.config):  # transformers renames the parts of these as it loads
            return name
        if name.endswith(f".{found}"):
            # GPT-2 and the like were saved without their head, and so without the body's prefix.
            body = name.removesuffix(f".{found}").rpartition(".")[2]
            return found if self.has_body or found == self.head else f"{body}.{found}"
        # Any other task may be meant for the model without its head.
        return found if found.endswith(f".{name}") and task == "CAUSAL_LM" else name

    def stack(self, module: str, parameter: str) -> Stack | None:
        if name := self.names.find(f"{module}.{parameter}"):
            return Stack(parameter, self.shapes[name], name, []) if len(self.shapes[name]) == 3 else None
        parts = STACKED_PARTS.get(parameter, (parameter,))
        found = ([self.names.find(f"{module}.{expert}.{part}.weight") or "" for part in parts] for expert in count())
        matrices = list(takewhile(all, found))
        if not matrices or not all(first := [self.shapes[name] for name in matrices[0]]):
            return None
        return Stack(parameter, (len(matrices), sum(shape[0] for shape in first), first[0][-1]), None, matrices)
