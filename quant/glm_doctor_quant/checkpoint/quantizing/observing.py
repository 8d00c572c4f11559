"""See what a block's layers are fed in the model that is quantized so far, and how far their results have strayed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from .gptq import Inputs

Run = Callable[[Tensor, Any], Tensor]  # the block, on a state and its other arguments


class Sample(NamedTuple):
    """A piece of text, as it comes to a block."""

    exact: Tensor  # in the float model
    state: Tensor  # in the quantized one
    calls: Any


class Seen(NamedTuple):
    input: Tensor
    output: Tensor


def last_layer(layers: Mapping[str, Any], run: Run, sample: Sample) -> str | None:
    """The layer that runs last, if the block's result is a plain sum that has its output in it."""
    with _watching(layers) as seen:
        before = run(sample.state, sample.calls)
    name = next(reversed(seen), None)
    if name is None or _is_an_expert(name) or seen[name].output.numel() != before.numel():
        return None
    step = float(before.abs().max())
    with layers[name].register_forward_hook(lambda layer, args, output: output + step):
        moved = run(sample.state, sample.calls) - before
    return name if bool(((moved - step).abs() < 1e-3 * step).all()) else None


def observe_layers(
    layers: Mapping[str, Any], run: Run, samples: Sequence[Sample]
) -> tuple[dict[str, Inputs], list[Tensor]]:
    """Each layer's inputs, with what its output lacks; and the float model's next states. The block is in floats."""
    inputs = {name: _no_inputs(layer) for name, layer in layers.items()}
    results = []
    for sample in samples:
        with _watching(layers) as exact:
            results.append(run(sample.exact, sample.calls))
        with _watching(layers) as seen:
            run(sample.state, sample.calls)
        for name, (x, y) in seen.items():
            # The two models may send an expert different tokens.
            is_paired = not _is_an_expert(name) and name in exact and exact[name].output.shape == y.shape
            inputs[name].add(x, exact[name].output - y if is_paired else None)
    return inputs, results


def observe_last(layer: Any, run: Run, samples: Sequence[Sample]) -> Inputs:
    """The last layer's inputs, with all that the block's result lacks: it can make up for any error so far.

    The samples' `exact` states have passed this block already.
    """
    inputs = _no_inputs(layer)
    for sample in samples:
        with _watching({"": layer}) as seen:
            lack = sample.exact - run(sample.state, sample.calls)
        inputs.add(seen[""].input, lack)
    return inputs


def matrix_of(layer: Any) -> Tensor:
    """Its weight as `[outputs, inputs]`, in the same memory."""
    weight: Tensor = layer.weight
    return weight.T if type(layer).__name__ == "Conv1D" else weight


def _no_inputs(layer: Any) -> Inputs:
    return Inputs(matrix_of(layer).shape[1])


def _is_an_expert(name: str) -> bool:
    return ".experts." in name


@contextmanager
def _watching(layers: Mapping[str, Any]) -> Iterator[dict[str, Seen]]:
    """In the order in which they run. Outputs are copied, since a model may change them in place."""
    seen: dict[str, Seen] = {}

    def note(name: str, layer: Any, args: tuple[Tensor, ...], output: Tensor) -> None:
        seen[name] = Seen(args[0], output.clone())

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(note, name)))
        yield seen
