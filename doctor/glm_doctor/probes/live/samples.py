"""The token ids and labels that a model is given."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...facts.live import NO_BATCH, Samples, unknown
from .parts import Parts
from .state import random_state_kept

IGNORED_LABEL = -100
BATCHES = 16
SECONDS_TO_READ = 1.0
SECONDS_TO_FIND_A_LABEL = 10.0
VERY_MANY_SAMPLES = 1000
NO_LABELS = unknown("the batch has no labels for its tokens", "批数据中没有词元级别的标签")
NO_IDS = unknown(
    "the batch has no `input_ids`, or the model no table of tokens", "批数据中没有 `input_ids`，或模型没有词嵌入表"
)


def probe_samples(parts: Parts, batches: Sequence[Any], tokenizer: Any = None, dataset: Any = None) -> Samples:
    """`dataset` is the one that the batches were drawn from, if they were."""
    rows = table_rows(parts.embedding) if parts.embedding is not None else None
    labelled = masked = 0
    has_ids = False
    outside: set[int] = set()
    for batch in batches:
        given = batch if isinstance(batch, Mapping) else {"input_ids": batch}
        ids, labels = _integers(given.get("input_ids")), _integers(given.get("labels"))
        if labels is not None and labels.dim() == 2:
            labelled += len(labels)
            masked += int((labels == IGNORED_LABEL).all(1).sum())
        if rows and ids is not None:
            has_ids = True
            # Other negative ids mark where some models put images.
            outside.update(ids[(ids >= rows) | (ids == IGNORED_LABEL)].tolist())
            if labels is not None and labels.shape == ids.shape:
                outside.update(labels[labels >= rows].tolist())
    known = set()
    if hasattr(tokenizer, "get_added_vocab"):
        known = {len(tokenizer) - 1, *tokenizer.get_added_vocab().values()}
    placeholders = _placeholder_ids(parts)
    no_labels = NO_LABELS if batches else NO_BATCH
    no_ids = NO_IDS if batches else NO_BATCH
    return Samples(
        labelled=labelled or no_labels,
        all_masked=masked if labelled else no_labels,
        are_representative=dataset is None or labelled >= min(len(dataset), VERY_MANY_SAMPLES),
        embedding_rows=rows,
        ids_outside=tuple(sorted(outside - placeholders)) if has_ids else no_ids,
        tokenizer_ids_outside=tuple(sorted(id for id in known - placeholders if rows and id >= rows)),
    )


def table_rows(table: Any) -> int:
    """A script that swaps in a larger weight leaves `num_embeddings` behind, and a shard is smaller than the table."""
    weight = getattr(table, "weight", None)
    return max(table.num_embeddings, len(weight) if isinstance(weight, Tensor) and weight.dim() == 2 else 0)


def is_all_masked(batch: Any) -> bool:
    labels = _integers(batch.get("labels")) if isinstance(batch, Mapping) else None
    return labels is not None and bool((labels == IGNORED_LABEL).all())


def trainer_batches(trainer: Any) -> list[Any]:
    """Small batches from all over the dataset. A stream is left alone, since reading it uses it up."""
    dataset = trainer.train_dataset
    if isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__len__"):
        return []
    collate = trainer._get_collator_with_removed_columns(trainer.data_collator)
    began = time.monotonic()
    batches = []
    has_label = False
    # Two samples, since a batch norm or a contrastive loss fails on one.
    size = min(2, trainer.args.per_device_train_batch_size)
    with random_state_kept():
        for indices in _spread(len(dataset), size):
            batches.append(collate([dataset[index] for index in indices]))
            has_label = has_label or not is_all_masked(batches[-1])
            most_batches = BATCHES if has_label else VERY_MANY_SAMPLES
            seconds = SECONDS_TO_READ if has_label else SECONDS_TO_FIND_A_LABEL
            if len(batches) >= most_batches or time.monotonic() - began > seconds:
                break
    return batches


def _spread(length: int, size: int) -> Iterator[range]:
    """The indices of every batch, in an order in which the first few span the dataset."""
    stride = -(-length // (BATCHES * size)) * size or size
    for offset in range(0, stride, size):
        for start in range(offset, length, stride):
            yield range(max(0, min(start, length - size)), min(start + size, length))


def _integers(value: Any) -> Tensor | None:
    return value if isinstance(value, Tensor) and not value.is_floating_point() else None


def _placeholder_ids(parts: Parts) -> set[int]:
    """Ids that the model replaces before it looks them up."""
    names = (f"{kind}_token_{word}" for kind in ("image", "video", "audio") for word in ("id", "index"))
    return {id for name in names if isinstance(id := getattr(parts.config, name, None), int)}
