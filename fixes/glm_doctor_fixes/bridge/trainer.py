"""Subclasses, callbacks and batches that were written for an older Trainer."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from ..runtime.patching import Function, after_init, wrap
from .notes import note

# Each gained parameters at its end, which an old override does without.
GROWN = ("compute_loss", "training_step", "log", "_get_train_sampler", "create_optimizer")


def bridge_overrides(trainer_class: Any) -> None:
    def narrow_the_calls(trainer: Any) -> None:
        for name in GROWN:
            override = getattr(trainer, name)
            passed = [*inspect.signature(getattr(trainer_class, name)).parameters][1:]
            taken = inspect.signature(override).parameters
            is_open = any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in taken.values())
            if not is_open and len(taken) < len(passed) and not _would_multiply(trainer_class, trainer, name):
                setattr(trainer, name, _narrowed(trainer, name, len(taken), passed[len(taken) :]))

    after_init(trainer_class, narrow_the_calls)


def _narrowed(trainer: Any, name: str, count: int, lacking: list[str]) -> Function:
    override = getattr(trainer, name)

    @functools.wraps(override)
    def narrowed(*args: Any, **kwargs: Any) -> Any:
        if len(args) > count or kwargs.keys() & {*lacking}:
            note(f"{type(trainer).__name__}.{name}", f"{name}(..., {', '.join(lacking)})")
        if name == "compute_loss":  # its loss is a mean over one batch, which Trainer must divide
            trainer.model_accepts_loss_kwargs = False
        return override(*args[:count], **{key: value for key, value in kwargs.items() if key not in lacking})

    return narrowed


def _would_multiply(trainer_class: Any, trainer: Any, name: str) -> bool:
    """Whether nothing would divide the old override's loss over the accumulated batches. Then its failure is better."""
    steps = trainer.args.gradient_accumulation_steps
    if steps == 1 or name not in ("compute_loss", "training_step"):
        return False
    if "loss.detach() / self.args" in inspect.getsource(trainer_class.training_step):  # 4.46 and 4.47
        return True
    used = inspect.unwrap(getattr(trainer, name)).__code__.co_names
    return {"accelerator", "backward"} <= {*used} and trainer.accelerator.gradient_accumulation_steps != steps


def bridge_callbacks(handler_class: Any) -> None:
    """Callbacks were given `tokenizer`, and are now given `processing_class`."""

    @wrap(handler_class, "add_callback")
    def _(original: Function, self: Any, callback: Any) -> None:
        original(self, callback)
        added = self.callbacks[-1]
        for name, event in inspect.getmembers(type(added), inspect.isfunction):
            words = {*inspect.signature(event).parameters, *event.__code__.co_consts}
            is_old = name.startswith("on_") and "tokenizer" in words and "processing_class" not in words
            if is_old and "tokenizer" not in event.__code__.co_names and name not in vars(added):
                setattr(added, name, functools.partial(_with_tokenizer, getattr(added, name)))


def _with_tokenizer(event: Function, *args: Any, **kwargs: Any) -> Any:
    if "processing_class" in kwargs and "tokenizer" not in kwargs:
        kwargs["tokenizer"] = kwargs.pop("processing_class")
        note("tokenizer", "processing_class")
    return event(*args, **kwargs)


def drop_absent_labels(trainer_class: Any) -> None:
    """DataCollatorForSeq2Seq gives unlabelled rows `labels=None`, and Seq2SeqTrainer then looks for their loss."""

    @wrap(trainer_class, "prediction_step")
    def _(original: Function, self: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self.args.predict_with_generate and "labels" in inputs and inputs["labels"] is None:
            inputs = {name: value for name, value in inputs.items() if name != "labels"}
            note("labels=None", None)
        return original(self, model, inputs, *args, **kwargs)
