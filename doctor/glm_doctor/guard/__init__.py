"""The pre-flight: check and repair from inside the user's own process."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from .hooks import install_hooks
from .messages import PreflightError, faults_reported
from .subject import Subject

if TYPE_CHECKING:
    from ..findings import Report

__all__ = ["PreflightError", "install_repairs", "preflight"]
_repairs_installed = False


def preflight(
    model: Any = None,
    *,
    args: Any = None,
    tokenizer: Any = None,
    batch: Any = None,
    repair: bool = True,
    raise_on_error: bool = True,
    ignore: Iterable[str] = (),
) -> Report:
    """Check the environment and `model`, and repair in memory what is safe. No file of the user's changes.

    Call it with no model before `from_pretrained`, and models' code is repaired as it loads. Call it again just
    before training, with the Trainer or with the model. Given a `batch`, it makes one trial step and undoes it.
    Raises `PreflightError` if an error remains, unless `raise_on_error` is off. `repair=False` changes nothing.
    """
    from .verdict import verdict

    trainer = model if hasattr(model, "callback_handler") else None
    if trainer is not None:
        model, args = trainer.model, args or trainer.args
        if tokenizer is None:
            tokenizer = vars(trainer).get("processing_class", vars(trainer).get("tokenizer"))
    torch = sys.modules.get("torch")
    if model is not None and not (torch and isinstance(model, torch.nn.Module)):
        raise TypeError(
            f"preflight takes a loaded model or a Trainer, not {type(model).__name__}; "
            "for a folder, run `glm-doctor check`"
        )
    if batch is not None and model is None:
        raise TypeError("preflight needs a model to try the batch on")
    if repair:
        install_repairs()
    return verdict(Subject(model, args, tokenizer, batch, trainer), repair, raise_on_error, ignore)


def install_repairs() -> None:
    global _repairs_installed
    if not _repairs_installed:
        _repairs_installed = True
        with faults_reported("hooks"):
            install_hooks()
