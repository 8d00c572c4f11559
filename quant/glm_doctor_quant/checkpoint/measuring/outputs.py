"""Run some models on the same token ids, and compare each with the first."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...common.families import ALL_SIZES
from ..running.streamed import NOT_FOR_TEXT, Streamed
from ..running.tokens import ROWS_AT_ONCE, divergences

BATCH_TOKENS = 512  # each batch reads the weights once, and its logits are held
SKETCH = 64  # a hidden state is kept as this many random projections, which keep its distances


class Peak(NamedTuple):
    value: float  # infinity stands for NaN too
    module: str
    layer: int | None  # None outside the blocks


@dataclass
class Outputs:
    """The dicts have a list for each sample's index, with an item for each token after its first."""

    layers: int
    vocabulary: int = 0
    losses: dict[int, list[float]] = field(default_factory=dict)  # in nats
    guesses: dict[int, list[int]] = field(default_factory=dict)  # the likeliest token
    confidences: dict[int, list[float]] = field(default_factory=dict)  # its probability
    divergences: dict[int, list[float]] = field(default_factory=dict)  # KL from the first model
    # For each layer and token: the distance from the first model's hidden state, as a share of that state's length.
    drifts: dict[int, list[float]] = field(default_factory=dict)
    peaks: dict[str, Peak] = field(default_factory=dict)  # each module's largest activation, in the order of running

    @property
    def first_not_finite(self) -> str | None:
        return next((name for name, peak in self.peaks.items() if math.isinf(peak.value)), None)


@torch.no_grad()
def run_models(
    models: Sequence[Streamed], samples: Sequence[list[int]], progress: Callable[[int, int], object]
) -> list[Outputs]:
    results = [Outputs(len(model.blocks)) for model in models]
    batches = [*_batches(samples)]
    steps, total = count(1), len(batches) * sum(len(model.blocks) for model in models)
    for batch in batches:
        own = {index: samples[index] for index in batch}
        first = None
        for model, outputs in zip(models, results):
            logits, states = _run(model, [*own.values()], outputs, lambda: progress(next(steps), total))
            _score(own, logits, outputs)
            if first:
                _compare(own, first, (logits, states), outputs)
            else:
                first = logits, states
            del logits
    return results


def _batches(samples: Sequence[list[int]]) -> Iterator[list[int]]:
    batch: list[int] = []
    for index in sorted(range(len(samples)), key=lambda index: len(samples[index])):
        if batch and (len(batch) + 1) * len(samples[index]) > BATCH_TOKENS:
            yield batch
            batch = []
        batch.append(index)
    yield batch


def _run(
    model: Streamed, samples: list[list[int]], outputs: Outputs, step: Callable[[], object]
) -> tuple[Tensor, list[Tensor]]:
    """The logits, and a sketch of each block's result."""
    # No token sees what follows it, so padding needs no mask. The length tells a state's axes apart.
    length = max(*map(len, samples), len(samples) + 1)
    ids = torch.tensor([(ids + ids[len(ids) // 2 :] * length)[:length] for ids in samples])
    rows = model.size(ALL_SIZES.vocabulary)
    states = []

    def keep_state(block: Any, args: Any, output: Any) -> None:
        state = output if isinstance(output, Tensor) else output[0]
        state = (state.transpose(0, 1) if len(state) == length else state).flatten(2).cpu()
        states.append(state @ torch.randn(state.shape[-1], SKETCH, generator=torch.Generator().manual_seed(0)))
        step()

    with ExitStack() as hooks:
        for name, module in model.model.named_modules():
            if (module._parameters or module in model.blocks) and not NOT_FOR_TEXT.search(name):
                inner = name.removeprefix(f"{model.prefix}.")
                layer = int(inner.split(".")[0]) if inner != name else None
                hooks.enter_context(module.register_forward_hook(partial(_note_peak, outputs.peaks, name, layer)))
        for block in model.blocks:
            hooks.enter_context(block.register_forward_hook(keep_state))
        # A base model has no rows for the tokens that its fine-tune added.
        logits = model.forward(ids.clamp(max=rows - 1) if rows else ids).logits
    return logits, states


def _note_peak(peaks: dict[str, Peak], name: str, layer: int | None, module: Any, args: Any, output: Any) -> None:
    for values in (*args[:1], output[0] if isinstance(output, (tuple, list)) else output):
        if isinstance(values, Tensor) and values.is_floating_point() and values.numel():
            value = max(float(values.amax()), -float(values.amin()))
            peak = Peak(math.inf if math.isnan(value) else value, name, layer)
            peaks[name] = max(peaks.get(name, peak), peak)


def _score(samples: dict[int, list[int]], logits: Tensor, outputs: Outputs) -> None:
    outputs.vocabulary = logits.shape[-1]
    for (index, ids), rows in zip(samples.items(), logits):
        targets = torch.tensor(ids[1:], device=rows.device).clamp(max=outputs.vocabulary - 1)
        for part, wanted in zip(rows[: len(targets)].split(ROWS_AT_ONCE), targets.split(ROWS_AT_ONCE)):
            part = part.log_softmax(-1)
            best, guesses = part.max(dim=-1)
            outputs.losses.setdefault(index, []).extend((-part.gather(1, wanted[:, None])[:, 0]).tolist())
            outputs.guesses.setdefault(index, []).extend(guesses.tolist())
            outputs.confidences.setdefault(index, []).extend(best.exp().tolist())


def _compare(
    samples: dict[int, list[int]],
    first: tuple[Tensor, list[Tensor]],
    other: tuple[Tensor, list[Tensor]],
    outputs: Outputs,
) -> None:
    columns = min(first[0].shape[-1], other[0].shape[-1])
    for row, (index, ids) in enumerate(samples.items()):
        outputs.divergences[index] = divergences(
            *(logits[row, : len(ids) - 1, :columns] for logits, _ in (first, other))
        )
        for layer, (exact, state) in enumerate(zip(first[1], other[1])):
            drift = (state[row] - exact[row]).norm(dim=-1) / exact[row].norm(dim=-1).clamp(min=1e-30)
            outputs.drifts.setdefault(layer, []).extend(drift[: len(ids)].nan_to_num(math.inf, math.inf).tolist())
