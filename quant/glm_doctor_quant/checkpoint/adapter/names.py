"""Find a checkpoint's tensor from the name that it has in a loaded model, which is what an adapter records."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from ...common.families import Layers

ByEssence = dict[tuple[str, ...], list[str]]

# transformers adds, drops and reorders these as it loads.
CONTAINERS = ("model", "language_model", "forget_gate")
RENAMED = {
    "block_sparse_moe": "mlp",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
    "embed_out": Layers().head,
    "gamma": "weight",
    "beta": "bias",
}


def essence_of(name: str) -> tuple[str, ...]:
    """What a name in a checkpoint and the same tensor's in a loaded model have in common."""
    return tuple(RENAMED.get(part, part) for part in name.split(".") if part not in CONTAINERS)


class Names:
    def __init__(self, names: Iterable[str]) -> None:
        self.names = set(names)

    @cached_property
    def _by_essence(self) -> tuple[ByEssence, ByEssence]:
        """Whole, and without the first part. Most adapters use the checkpoint's own names, and never need these."""
        whole: ByEssence = defaultdict(list)
        without_prefix: ByEssence = defaultdict(list)
        for name in self.names:
            essence = essence_of(name)
            whole[essence].append(name)
            if len(essence) > 2:
                without_prefix[essence[1:]].append(name)
        return whole, without_prefix

    def find(self, name: str) -> str | None:
        """Either side may lack the other's first part, as `h.0` and `transformer.h.0` do. Two matches are none."""
        if name in self.names:
            return name
        essence = essence_of(name)
        whole, without_prefix = self._by_essence
        found = whole.get(essence) or whole.get(essence[1:]) or without_prefix.get(essence) or []
        return found[0] if len(found) == 1 else None
