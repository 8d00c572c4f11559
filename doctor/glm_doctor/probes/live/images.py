"""A made-up image in a model's input, in the form that its `forward` takes. It needs no processor and no image file."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from glm_doctor_quant.common.towers import tower_config, tower_of

Inputs = dict[str, Any]
SIDE = 112  # pixels, for a model that takes images of any size
# The inputs that have an entry for each token, with what pads them.
PADDING = {"input_ids": 0, "attention_mask": 0, "labels": -100, "token_type_ids": 0, "mm_token_type_ids": 0}


def with_image(model: Any, ids: Sequence[int], seed: int) -> Inputs | None:
    """One row: the first id, an image, and the other ids. None if the model takes images in no way that we know."""
    config, takes = model.config.to_dict(), inspect.signature(model.forward).parameters
    if not (tower := tower_of(config, SIDE)):
        return None
    settings, generator = tower_config(config), torch.Generator().manual_seed(seed)
    patch, grid = settings.get("patch_size", 0), round(tower.patches**0.5)

    def pixels(*shape: int) -> Tensor:
        # Noise alone would average out to the same image for each seed.
        values = torch.randn(shape, generator=generator) + torch.randn(shape[-1], generator=generator)
        return values.to(model.device, model.dtype)

    def row(values: Sequence[int]) -> Tensor:
        return torch.tensor([values], device=model.device)

    inputs: Inputs
    image = pixels(1, 3, grid * patch, grid * patch)
    if "image_grid_thw" in takes and "image_token_id" in config:  # built into transformers
        start = config.get("image_start_token_id") or config.get("vision_start_token_id")
        end = config.get("image_end_token_id") or config.get("vision_end_token_id")
        block = [token for token in (start, *[config["image_token_id"]] * tower.tokens, end) if token is not None]
        patches = pixels(tower.patches, 3 * settings.get("temporal_patch_size", 1) * patch**2)
        inputs = {"pixel_values": patches, "image_grid_thw": row([1, grid, grid])}
        if "mm_token_type_ids" in takes:
            inputs["mm_token_type_ids"] = (row([ids[0], *block, *ids[1:]]) == config["image_token_id"]).long()
    elif "images" in takes and config.get("eoi_token_id"):  # as in GLM-4V
        block, inputs = [config["boi_token_id"], 0, config["eoi_token_id"]], {"images": image}
    elif "images" in takes and "pre_image_length" in takes:  # as in VisualGLM
        block, inputs = [0] * tower.tokens, {"images": image, "pre_image_length": 1}
    elif "images" in takes and "token_type_ids" in takes:  # as in CogVLM, whose tower adds two markers
        block = [0] * (tower.tokens + 2)
        inputs = {"images": [[*image]], "token_type_ids": row([0, *[1] * len(block), *[0] * len(ids[1:])])}
    else:
        return None
    input_ids = row([ids[0], *block, *ids[1:]])
    return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids), **inputs}


def padded_batch(rows: Sequence[Inputs], side: str) -> Inputs:
    longest = max(row["input_ids"].shape[1] for row in rows)
    batch: Inputs = {}
    for name, first in rows[0].items():
        values = [row[name] for row in rows]
        if name in PADDING:
            gaps = [longest - value.shape[1] for value in values]
            margins = [(gap, 0) if side == "left" else (0, gap) for gap in gaps]
            values = [nn.functional.pad(value, margin, value=PADDING[name]) for value, margin in zip(values, margins)]
        if isinstance(first, Tensor):
            batch[name] = torch.cat(values)
        elif isinstance(first, list):
            batch[name] = [item for value in values for item in value]
        else:
            batch[name] = first
    return batch
