"""Changes to a loaded model and its arguments, for runs that would otherwise stop at their first step."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


def keep_in_fp32(weights: Iterable[nn.Parameter]) -> None:
    """In place, so that an optimizer that already holds them still does."""
    for weight in weights:
        gradient, weight.grad = weight.grad, None
        weight.data = weight.data.float()
        weight.grad = None if gradient is None else gradient.float()


def stop_finding_unused_parameters(args: Any, trainer: Any) -> None:
    args.ddp_find_unused_parameters = False
    if handler := getattr(getattr(trainer, "accelerator", None), "ddp_handler", None):  # made early by transformers 5
        handler.find_unused_parameters = False


def output_needing_gradient(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    # The copy is no leaf, so the model may still write into it.
    return output.requires_grad_().clone() if torch.is_grad_enabled() else output
