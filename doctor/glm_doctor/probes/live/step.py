"""One forward and backward pass that leaves no trace."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...facts.live import Gradients, Job, TrialStep, unknown
from .parts import Parts
from .state import model_state_kept
from .values import is_finite, non_finite

NO_BACKWARD_PASS = unknown("the trial step made no backward pass", "试算没有进行反向传播")


def probe_trial_step(parts: Parts, batch: Any, job: Job) -> tuple[TrialStep, Gradients]:
    learns = job.trains or (job.has_labels and not job.has_arguments)
    # A hook on a gradient can be an optimizer, as in GaLore and LOMO.
    hooked = any(
        weight._backward_hooks or getattr(weight, "_post_accumulate_grad_hooks", None)
        for weight in parts.trainable.values()
    )
    has_meta_weights = any(weight.is_meta for weight in parts.parameters.values())
    backward = learns and bool(parts.trainable) and not hooked and (job.trains or not has_meta_weights)
    with model_state_kept(parts), warnings.catch_warnings(), torch.set_grad_enabled(backward):
        warnings.simplefilter("ignore")  # the real step will give them
        if learns:
            parts.model.train()
        with _calls_noted(parts) as called:
            result = _forward(parts, batch, job)
        # Models may give impossible tokens a logit of minus infinity.
        loss = result.float().nan_to_num(nan=torch.nan, posinf=torch.inf, neginf=0).mean()
        finite = is_finite(loss)
        gradients = _backward(parts, loss, called) if backward else NO_BACKWARD_PASS
        first_non_finite = None if finite else _first_non_finite(parts, batch, job)
    return TrialStep(result.numel() == 1, finite, first_non_finite), gradients


def _backward(parts: Parts, loss: Tensor, called: set[nn.Module]) -> Gradients:
    if loss.requires_grad:
        loss.backward()
    arrived = {name: weight.grad for name, weight in parts.trainable.items() if weight.grad is not None}
    dense = {name: gradient for name, gradient in arrived.items() if not gradient.is_sparse}
    # Some weights are idle on any one batch: an expert, or a vision tower.
    missing = tuple(parts.learners) if arrived.keys().isdisjoint(parts.learners) else ()
    return Gradients(
        loss_has_graph=loss.requires_grad,
        missing=missing,
        missing_were_used=any(_user_of(parts, name) in called for name in missing),
        non_finite=non_finite(dense),
        any_is_nonzero=any(is_finite(gradient) and gradient.any() for gradient in dense.values()),
    )


@contextmanager
def _calls_noted(parts: Parts) -> Iterator[set[nn.Module]]:
    called: set[nn.Module] = set()
    with ExitStack() as hooks:
        for module in {_user_of(parts, name) for name in parts.learners}:
            hooks.enter_context(module.register_forward_pre_hook(lambda module, _: called.add(module)))
        yield called


def _user_of(parts: Parts, weight: str) -> nn.Module:
    name = weight.rpartition(".")[0]
    if isinstance(parts.modules[name], (nn.ParameterDict, nn.ParameterList)):
        name = name.rpartition(".")[0]
    return parts.modules[name]


def _forward(parts: Parts, batch: Any, job: Job) -> Tensor:
    """The model's loss, or else its first output."""
    weights = (*(parts.embedding.parameters() if parts.embedding is not None else ()), *parts.parameters.values())
    device = next((weight.device for weight in weights if not weight.is_meta), torch.device("cpu"))

    def placed(value: Any) -> Any:
        return value.to(device, copy=True) if isinstance(value, Tensor) else value

    precision = job.mixed_precision if job.has_arguments else "no"
    dtype = {"bf16": torch.bfloat16, "fp8": torch.bfloat16, "fp16": torch.float16}.get(precision)
    with torch.autocast(device.type, dtype) if dtype else nullcontext():
        if isinstance(batch, Mapping):
            output = parts.model(**{name: placed(value) for name, value in batch.items()})
        else:
            output = parts.model(placed(batch))
    result = _first_tensor(output)
    if result is None:
        raise TypeError(f"the model returned no tensor, but {type(output).__name__}")
    return result


def _first_tensor(output: Any) -> Tensor | None:
    if isinstance(output, Mapping):
        output = [output.get("loss"), *output.values()]
    elif hasattr(output, "__dataclass_fields__"):
        output = [getattr(output, "loss", None), *vars(output).values()]
    if isinstance(output, (tuple, list)):
        return next((found for found in map(_first_tensor, output) if found is not None), None)
    return output if isinstance(output, Tensor) and output.is_floating_point() else None


def _first_non_finite(parts: Parts, batch: Any, job: Job) -> str | None:
    found: list[str] = []

    def look(name: str, module: Any, inputs: Any, output: Any) -> None:
        if not found and name and (values := _first_tensor(output)) is not None and not is_finite(values):
            found.append(name)

    with ExitStack() as hooks, torch.no_grad():
        for name, module in parts.modules.items():
            hooks.enter_context(module.register_forward_hook(partial(look, name)))
        _forward(parts, batch, job)
    return next(iter(found), None)
