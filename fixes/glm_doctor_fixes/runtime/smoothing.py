"""Correct the loss that Trainer works out by itself under label smoothing.

Trainer shifts the labels only for the class names of its built-in causal models. Borrowing such a name would not be
enough: 4.30 asks for the name of peft's wrapper, and Seq2SeqTrainer never asks when it generates. So the model gives
the one trainer that runs it another smoother.
"""

from __future__ import annotations

import sys
import traceback
from types import FrameType
from typing import Any

import torch
from transformers.trainer_pt_utils import LabelSmoother

from .patching import Function, wrap

TRAINER_METHODS = ("training_step", "evaluation_loop", "prediction_step", "compute_loss")
NO_VIRTUAL_TOKENS = (
    "This release's Trainer cannot use label smoothing with peft's prompt methods on this model: it looks for the "
    "model where LoRA keeps it. Set label_smoothing_factor=0, or use LoRA.\n"
    "这个版本的 Trainer 无法在该模型上同时使用标签平滑和 peft 的提示类方法：它只会到 LoRA 存放模型的位置去找模型。"
    "请设置 label_smoothing_factor=0，或改用 LoRA。"
)

_is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", lambda: False)


class CorrectedSmoother(LabelSmoother):
    average: Function | None = None  # for the releases whose Trainer adds up accumulated batches

    def __call__(self, model_output: Any, labels: Any, shift_labels: bool = False, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1)
        if not _is_trainers_code(caller):  # a script's own loss may have shifted and divided already
            return super().__call__(model_output, labels, shift_labels, *args, **kwargs)
        # The wrappers of peft, FSDP and torch.compile all pass the attribute on.
        if getattr(caller.f_locals["self"].model, "shifts_its_labels", False):
            logits = model_output["logits"] if isinstance(model_output, dict) else model_output[0]
            virtual_tokens = max(logits.shape[-2] - labels.shape[-1], 0)
            labels = torch.nn.functional.pad(labels, (virtual_tokens, 0), value=self.ignore_index)
            shift_labels = True
        loss = super().__call__(model_output, labels, shift_labels, *args, **kwargs)
        return self.average(loss) if self.average else loss


def shift_smoothed_labels(model_class: Any) -> None:
    model_class.shifts_its_labels = True

    def look_for_trainer(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_compiling() and (frame := _smoothing_frame()):
            _refuse_virtual_tokens(self, frame)
            correct_smoother(frame.f_locals["self"])
        return original(self, *args, **kwargs)

    wrap(model_class, "forward")(look_for_trainer)
    wrap(model_class, "train")(look_for_trainer)  # a compiled `forward`, or one in a thread, cannot see its caller


def correct_smoother(trainer: Any) -> None:
    """A smoother of the script's own is left alone."""
    smoother = trainer.label_smoother
    if type(smoother) is LabelSmoother:
        trainer.label_smoother = CorrectedSmoother(smoother.epsilon, smoother.ignore_index)


def _smoothing_frame() -> FrameType | None:
    """The nearest waiting method of a trainer that smooths labels."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name in TRAINER_METHODS and getattr(frame.f_locals.get("self"), "label_smoother", None):
            return frame
    return None


def _is_trainers_code(frame: FrameType) -> bool:
    """Trainer's own, or a project's copy of its `compute_loss`."""
    is_copy = "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES" in frame.f_code.co_names and "self" in frame.f_locals
    return is_copy or frame.f_globals.get("__name__") in ("transformers.trainer", "transformers.trainer_seq2seq")


def _refuse_virtual_tokens(model: Any, frame: FrameType) -> None:
    """Trainer is about to fail on `base_model.model`, with an error that names no cause."""
    if "_is_peft_model" in frame.f_code.co_names and not hasattr(model, "model"):
        wrapper = frame.f_locals["self"].model
        if wrapper is not model and getattr(wrapper, "base_model", None) is model:
            raise ValueError(NO_VIRTUAL_TOKENS)
