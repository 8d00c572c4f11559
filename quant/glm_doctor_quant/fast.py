"""Find the fast code, which is not copied into a repaired folder: it comes with an installed glm-doctor."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cache, wraps
from importlib import import_module
from typing import Any

import torch

SHOWING_SCORES = ("output_scores", "output_logits")


def installed_kernels() -> Any:
    """The module that `kernels/v1.py` describes, or None."""
    return _installed("kernels")


def take_shortcuts(model: Any) -> None:
    """Let this quantized model's `generate` use `shortcuts/`. Other models of its class run as before."""
    model_class = type(model)
    if not hasattr(model_class, "generate"):
        return
    model.takes_shortcuts = True
    if hasattr(model_class.generate, "knows_shortcuts"):
        return
    own = vars(model_class).get("generate")

    # On the class, because a method on the instance would keep a deleted model in memory.
    @wraps(model_class.generate)
    def with_shortcuts(self: Any, *args: Any, **options: Any) -> Any:
        generate = own or super(model_class, model_class).generate
        with shortcuts_for(self, options):
            return generate(self, *args, **options)

    vars(with_shortcuts)["knows_shortcuts"] = True
    model_class.generate = with_shortcuts


def shortcuts_for(model: Any, options: Mapping[str, Any]) -> AbstractContextManager[None]:
    """The context in which to run the model, for one generation with these options."""
    is_compiling = hasattr(torch, "compiler") and getattr(torch.compiler, "is_compiling", bool)()
    if is_compiling or not getattr(model, "takes_shortcuts", False) or not (shortcuts := _installed("shortcuts")):
        return nullcontext()
    settings = options.get("generation_config") or getattr(model, "generation_config", None)
    exact_scores = any(options.get(name, getattr(settings, name, False)) for name in SHOWING_SCORES)
    return shortcuts.Shortcuts(model, exact_scores)


def _installed(package: str) -> Any:
    return None if os.environ.get("GLM_DOCTOR_KERNELS") == "off" else _find(package)


@cache
def _find(package: str) -> Any:
    try:
        # By name, or transformers would take glm-doctor for a requirement of the model.
        return import_module(f"glm_doctor_quant.{package}.v1")
    except ImportError:
        return None
