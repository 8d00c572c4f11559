"""What a config says of a model's tower: the part that turns an image into tokens."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from .families import TOWER_CONFIGS, TOWER_SIZES, TOWERS, family_of

USUAL_SIDE = 1120  # pixels, for a model that takes images of any size


class Tower(NamedTuple):
    """Sizes for one square image. One that the config does not give is 0."""

    tokens: int  # that the image adds to the text, without its markers
    patches: int  # the length of the sequence inside the tower
    layers: int
    hidden: int
    mlp: int
    heads: int


def tower_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Empty for a model that takes no images."""
    return next((config[name] for name in TOWER_CONFIGS if isinstance(config.get(name), Mapping)), {})


def tower_of(config: Mapping[str, Any], side: int = USUAL_SIDE) -> Tower | None:
    """`side` counts only for the models that take images of any size."""
    if not (settings := tower_config(config)):
        return None
    patch = _size(settings, "patch_size") or 1
    if merge := _size(settings, "spatial_merge_size"):
        grid = side // (patch * merge) * merge
    else:
        grid, merge = _size(settings, "image_size") // patch, family_of(config).patch_merge
    tokens = _size(config, "image_length") or (grid // merge) ** 2
    names = TOWER_SIZES.layers, TOWER_SIZES.hidden, TOWER_SIZES.mlp, TOWER_SIZES.heads
    return Tower(tokens, grid**2, *(_size(settings, *choices) for choices in names))


def is_in_tower(name: str) -> bool:
    """Of a module or a tensor, by its full name."""
    return not set(TOWERS).isdisjoint(name.split("."))


def _size(settings: Mapping[str, Any], *names: str) -> int:
    value = next((settings[name] for name in names if name in settings), 0)
    if isinstance(value, (list, tuple)) and value:  # a height and a width
        value = value[0]
    return value if type(value) is int else 0
