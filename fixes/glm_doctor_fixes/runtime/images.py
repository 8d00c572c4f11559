"""Keep an image in step with its row's mask and labels.

GLM-4V's input has three tokens for an image: a start marker, a placeholder and an end marker. The model puts many
patches in the placeholder's place, so whatever else has an entry for each token must grow in the same way.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .generation import inherit_generation
from .patching import Function, after_loading, wrap

NO_LABEL = -100
IMAGES_DO_NOT_MATCH = (
    "This batch has {images} image(s) for {rows} row(s) with image markers. Check that truncation keeps the markers, "
    "and that the collator passes `images`. For a row of text alone, pass None, zeros, or no image.\n"
    "这个批次有 {images} 张图像，但有 {rows} 行带图像标记。请确认截断没有去掉标记，且 collator 传入了 `images`。"
    "纯文本的行请传 None、全零图像，或不传图像。"
)


def mask_image_patches(body_class: Any) -> None:
    """Give the model a finished mask, so that it skips its own way to one, which drops the image or raises."""
    takes_embeddings = "input_ids" not in inspect.signature(body_class.get_masks).parameters

    @_wrap_with_named_inputs(body_class, "forward")
    def _(original: Function, self: Any, inputs: dict[str, Any]) -> Any:
        ids, mask, past = inputs.get("input_ids"), inputs.get("attention_mask"), inputs.get("past_key_values")
        if ids is None or inputs.get("full_attention_mask") is not None:
            return original(self, **inputs)
        prefix = getattr(self, "pre_seq_len", None) or 0
        is_padded = mask is not None and not mask.all()
        if not is_padded and (ids.shape[1] == 1 or not (past or prefix)):
            return original(self, **inputs)
        mask = mask if is_padded else None
        if past is None and _given_images(inputs):
            mask = None if mask is None else _over_patches(self.config, ids, mask)
            ids = _over_patches(self.config, ids, ids)
        sized = ids[..., None] if takes_embeddings else ids  # only the shape and the device are read
        if past:
            mask = None if mask is None else nn.functional.pad(mask, (prefix, 0), value=1)
            blocked = self.get_masks(sized, past, padding_mask=mask)
        else:
            blocked = nn.functional.pad(self.get_masks(sized, None, padding_mask=mask), (prefix, 0), value=False)
        return original(self, **{**inputs, "full_attention_mask": blocked})


def accept_rows_without_images(model_class: Any) -> None:
    """The model grows the labels, and the mask of `generate`, as if every row had an image."""

    @_wrap_with_named_inputs(model_class, "forward")
    def _(original: Function, self: Any, inputs: dict[str, Any]) -> Any:
        is_first_step = inputs.get("past_key_values") is None
        if is_first_step:
            inputs = _with_an_image_in_each_row(self.config, inputs)
        ids, labels = inputs.get("input_ids"), inputs.pop("labels", None)
        if labels is not None and ids is not None and (marked := int(_marked_rows(self.config, ids).sum())):
            if not (is_first_step and _given_images(inputs)):  # the model would learn from the placeholder
                raise ValueError(IMAGES_DO_NOT_MATCH.format(images=0, rows=marked))
            labels = _over_patches(self.config, ids, labels, NO_LABEL)
        output = original(self, **inputs)
        if labels is None:
            return output
        logits = output[0]
        targets = labels[:, 1:].flatten().to(logits.device)
        loss = nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), targets).to(logits.dtype)
        return (loss, *output) if isinstance(output, tuple) else type(output)(loss=loss, **output)

    @_wrap_with_named_inputs(model_class, "prepare_inputs_for_generation")
    def _(original: Function, self: Any, inputs: dict[str, Any]) -> Any:
        inputs = _with_an_image_in_each_row(self.config, inputs)
        mask = inputs.get("attention_mask")
        if mask is not None and _given_images(inputs):
            mask = _over_patches(self.config, inputs["input_ids"], mask)
        return {**original(self, **inputs), "attention_mask": mask}


def place_images_after_padding(model_class: Any, tower: str) -> None:
    """VisualGLM puts the image at one column in every row, which overwrites the text of a row padded on the left."""

    @_wrap_with_named_inputs(model_class, "forward")
    def _(original: Function, self: Any, inputs: dict[str, Any]) -> Any:
        mask = inputs.get("attention_mask")
        is_first_step = inputs.get("past_key_values") is None and inputs.get("inputs_embeds") is None
        if is_first_step and _given_images(inputs) and mask is not None and not mask[:, 0].all():
            ids, patches = inputs["input_ids"], getattr(self, tower)(inputs["images"])
            embeds, width = self.get_input_embeddings()(ids).clone(), patches.shape[1]
            for row, padding in enumerate(mask.long().argmax(1).tolist()):
                start = int(inputs["pre_image_length"])
                # The caller may have counted the padding already. The placeholders then stand there.
                if start < padding or (ids[row, start : start + width] != ids[row, start]).any():
                    start += padding
                embeds[row, start : start + width] = patches[row].to(embeds)
            inputs["inputs_embeds"] = embeds
        return original(self, **inputs)

    def flatten_mask(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        """ChatGLM-6B's tokenizer pads with a square mask of what is blocked, and VisualGLM reads only flat ones."""
        for name in ("attention_mask", "model_own_attention_mask"):  # its name on the way through `generate`
            if getattr(kwargs.get(name), "ndim", 0) == 4:
                kwargs["attention_mask"] = (~kwargs.pop(name)[:, 0, -1]).long()
        return original(self, *args, **kwargs)

    inherit_generation(model_class)
    wrap(model_class, "forward")(flatten_mask)
    wrap(model_class, "generate")(flatten_mask)


def freeze_tower_under_prefix(model_class: type, tower: str) -> None:
    """The constructor freezes the language model for P-tuning before the image encoder exists."""

    def freeze(model: Any, missing_keys: set[str]) -> None:
        if getattr(model.config, "pre_seq_len", None):
            getattr(model, tower).requires_grad_(False)

    after_loading(model_class, freeze)


def _wrap_with_named_inputs(cls: type, name: str) -> Callable[[Function], None]:
    """As `wrap`, for `function(original, self, inputs)`, where `inputs` has every argument by its name."""
    names = list(inspect.signature(getattr(cls, name)).parameters)[1:]

    def install(function: Function) -> None:
        @wrap(cls, name)
        def _(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
            return function(original, self, dict(zip(names, args), **kwargs))

    return install


def _given_images(inputs: dict[str, Any]) -> list[Tensor]:
    images = inputs.get("images")
    return [] if images is None else [image for image in images if image is not None]


def _marked_rows(config: Any, ids: Tensor) -> Tensor:
    return ((ids[:, :-2] == config.boi_token_id) & (ids[:, 2:] == config.eoi_token_id)).any(1)


def _over_patches(config: Any, ids: Tensor, values: Tensor, filler: int | None = None) -> Tensor:
    """`values` with an entry for each patch: the placeholder's own, or `filler`. They may have grown already."""
    if values.shape[1] != ids.shape[1]:
        return values
    patches = (config.vision_config["image_size"] // config.vision_config["patch_size"] // 2) ** 2
    placeholder = (ids == config.boi_token_id).long().argmax(1, keepdim=True).to(values.device) + 1
    columns = torch.arange(ids.shape[1] + patches - 1, device=values.device)
    sources = columns - (columns - placeholder).clamp(0, patches - 1)
    grown = values.gather(1, sources)
    return grown if filler is None else grown.masked_fill(sources == placeholder, filler)


def _with_an_image_in_each_row(config: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """The model takes an image in every row or in none. So a row of text gets a blank one, inside its padding."""
    if not (images := _given_images(inputs)):
        return inputs
    ids = inputs["input_ids"]
    marked = _marked_rows(config, ids)
    count = int(marked.sum())
    if len(images) == len(ids):
        images = [image for image, is_marked in zip(images, marked) if is_marked or image.any()]
    if len(images) != count:
        raise ValueError(IMAGES_DO_NOT_MATCH.format(images=len(images), rows=count))
    if not count:
        return {**inputs, "images": None}
    batch = images[0].new_zeros(len(ids), *images[0].shape)
    batch[marked.to(batch.device)] = torch.stack(images)
    inputs = {**inputs, "images": batch}
    if count == len(ids):
        return inputs
    markers = ids.new_tensor([config.boi_token_id, 0, config.eoi_token_id]).masked_fill(marked[:, None], 0)
    inputs["input_ids"] = torch.cat([markers, ids], 1)
    mask = inputs.get("attention_mask")
    inputs["attention_mask"] = nn.functional.pad(torch.ones_like(ids) if mask is None else mask, (3, 0))
    if inputs.get("position_ids") is not None:
        inputs["position_ids"] = nn.functional.pad(inputs["position_ids"].expand_as(ids), (3, 0))
    if inputs.get("labels") is not None:  # no token predicted the first one before, and none may now
        inputs["labels"] = nn.functional.pad(inputs["labels"][:, 1:], (4, 0), value=NO_LABEL)
    return inputs
