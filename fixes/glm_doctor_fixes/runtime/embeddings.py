"""Resize a model's embeddings, and feed it embeddings in place of ids as peft's prompt methods do."""

from __future__ import annotations

import logging
from typing import Any

import torch
from torch import Tensor, nn

from glm_doctor_quant.partitions import gathered, is_partitioned, partition_like, whole_shape

from .patching import Function, wrap

logger = logging.getLogger("glm_doctor")

MOST_PADDING = 256  # ChatGLM2, 3 and GLM-4 have 209 to 237 rows more than tokens


def make_resizable(base_class: Any) -> None:
    """The library cannot find ChatGLM's output layer or its `padded_vocab_size`, and refuses Baichuan2's head."""
    base_class.resize_token_embeddings = resize_token_embeddings


def expose_embeddings(base_class: Any) -> None:
    """For the revisions that lack these accessors."""
    base_class.get_input_embeddings = lambda self: self.base_model.embedding.word_embeddings
    base_class.set_input_embeddings = lambda self, value: setattr(self.base_model.embedding, "word_embeddings", value)


def resize_token_embeddings(
    self: Any, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, mean_resizing: bool = True
) -> nn.Embedding:
    """Resize the input and output tables together; each new row is the mean of the old ones."""
    embedding, head = self.get_input_embeddings(), self.get_output_embeddings() or self.base_model.output_layer
    rows, multiple = whole_shape(embedding.weight)[0], pad_to_multiple_of or 1
    wanted = -(-(new_num_tokens or rows) // multiple) * multiple
    if hasattr(self.config, "padded_vocab_size") and 0 < rows - wanted < MOST_PADDING:
        # `resize_token_embeddings(len(tokenizer))` asks for this. peft would then save tables that fit no base model.
        logger.warning(
            "The embeddings keep their %d rows: the %d tokens fit, and the rest is padding. "
            "A new token's row is the one at its id, and not one of the last.",
            rows,
            wanted,
        )
    elif wanted != rows:
        if embedding.weight.is_meta or head.weight.is_meta:
            raise ValueError("Offloaded embeddings cannot be resized. Load the model with no `device_map`.")
        is_tied = head.weight is embedding.weight
        embedding.weight = _with_rows(embedding.weight, wanted)
        head.weight = embedding.weight if is_tied else _with_rows(head.weight, wanted)
        embedding.num_embeddings = head.out_features = wanted
        self.config.vocab_size = wanted
        if hasattr(self.config, "padded_vocab_size"):
            self.config.padded_vocab_size = wanted
    return embedding


def _with_rows(table: nn.Parameter, rows: int) -> nn.Parameter:
    with gathered([table]):
        mean = table.detach().mean(dim=0, dtype=torch.float32).to(table.dtype)
        values = torch.cat([table.data[:rows], mean.expand(max(rows - len(table), 0), -1)])
    if not is_partitioned(table):
        table.data, table.grad = values, None
        return table
    resized = nn.Parameter(values, table.requires_grad)  # a partitioned weight keeps its size for good
    partition_like(table, [resized])
    return resized


def accept_embeddings_alone(body_class: type, sequence_first: bool, cache_axis: int) -> None:
    """ChatGLM2 and later read the batch's shape from `input_ids`, even when given `inputs_embeds`."""

    @wrap(body_class, "forward")
    def _(original: Function, self: Any, input_ids: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        embeds = kwargs.get("inputs_embeds")
        if input_ids is None and embeds is not None:
            input_ids = embeds.new_zeros(embeds.shape[:2], dtype=torch.long)
            kwargs["inputs_embeds"] = embeds.transpose(0, 1).contiguous() if sequence_first else embeds
        past = kwargs.get("past_key_values")
        if past and input_ids is not None and not args and kwargs.get("position_ids") is None:
            # peft drops the positions while it generates, and the model would count each new token as the first.
            start = past[0][0].shape[cache_axis] - (getattr(self, "pre_seq_len", None) or 0)
            kwargs["position_ids"] = torch.arange(start, start + input_ids.shape[1]).to(input_ids).expand_as(input_ids)
        return original(self, input_ids, *args, **kwargs)


def locate_markers_in_embeddings(body_class: type) -> None:
    """ChatGLM-6B derives its mask and positions from where its marker tokens stand, which needs `input_ids`."""

    @wrap(body_class, "forward")
    def _(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        embeds, mask = kwargs.get("inputs_embeds"), kwargs.get("attention_mask")
        if embeds is None or kwargs.get("past_key_values") is not None:
            return original(self, *args, **kwargs)
        if mask is None or mask.dim() == 2:
            blocked = self.get_masks(_marker_ids(self, embeds), device=embeds.device)
            kwargs["attention_mask"] = blocked if mask is None else blocked | (mask == 0)[:, None, None, :]
        if kwargs.get("position_ids") is None:
            kwargs["position_ids"] = _positions(self, _marker_ids(self, embeds))
        return original(self, *args, **kwargs)


def generate_after_virtual_tokens(model_class: type) -> None:
    """peft takes ChatGLM-6B's mask for a flat one and drops its positions, so both go past it under another name."""

    @wrap(model_class, "prepare_inputs_for_generation")
    def _(original: Function, self: Any, input_ids: Tensor, *args: Any, **kwargs: Any) -> dict[str, Any]:
        inputs = original(self, input_ids, *args, **kwargs)
        caller = getattr(vars(self).get("prepare_inputs_for_generation"), "__self__", None)
        settings: Any = getattr(caller, "active_peft_config", None)
        virtual = getattr(settings, "num_virtual_tokens", 0)
        if not virtual or settings.peft_type == "PREFIX_TUNING":
            return inputs
        rows, new = nn.functional.pad(input_ids, (virtual, 0), value=-1), inputs["input_ids"].shape[1]
        blocked = self.get_masks(rows, device=rows.device)
        if (given := kwargs.get("model_own_attention_mask", kwargs.get("attention_mask"))) is not None:
            is_padding = given[:, 0, -1] if given.dim() == 4 else given == 0
            blocked[..., virtual : virtual + is_padding.shape[1]] |= is_padding[:, None, None]
        start = 0 if new == input_ids.shape[1] else -new
        own = {"attention_mask": blocked[:, :, start:], "position_ids": _positions(self, rows)[..., start:]}
        return {**inputs, "attention_mask": None, "model_own_inputs": own}

    @wrap(model_class, "forward")
    def _(original: Function, self: Any, *args: Any, model_own_inputs: Any = None, **kwargs: Any) -> Any:
        return original(self, *args, **kwargs | (model_own_inputs or {}))


def _positions(model: Any, rows: Tensor) -> Tensor:
    gmask = model.config.gmask_token_id
    use_gmasks = [gmask in row for row in rows]
    places = [row.index(gmask if gmask in row else model.config.mask_token_id) for row in rows.tolist()]
    return model.get_position_ids(rows, places, device=rows.device, use_gmasks=use_gmasks)


def _marker_ids(body: Any, embeds: Tensor) -> Tensor:
    """The id of each marker whose embedding stands in `embeds`, and -1 elsewhere."""
    ids = embeds.new_full(embeds.shape[:2], -1, dtype=torch.long)
    for marker in (body.config.mask_token_id, body.config.gmask_token_id, body.config.bos_token_id):
        vector = body.get_input_embeddings()(ids.new_tensor([marker]))
        ids[(embeds == vector.to(embeds)).all(dim=-1)] = marker
    return ids
