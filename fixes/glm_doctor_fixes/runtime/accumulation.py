"""Average the loss over accumulated batches, on the releases whose Trainer adds their gradients up."""

from __future__ import annotations

import inspect
import sys
import threading
import traceback
import warnings
from typing import Any

import transformers

from .patching import Function, wrap
from .smoothing import correct_smoother

# By number, because Trainer is slow to import, and nothing short of training shows what it does.
RELEASE = transformers.__version__
NOT_AVERAGED = (
    "Trainer in transformers {release} does not average a loss that it or your own compute_loss works out, so with "
    "gradient_accumulation_steps={steps} the loss and the gradients are {steps} times too large, unless compute_loss "
    "divides them itself. Install transformers 4.49 or later.\n"
    "transformers {release} 的 Trainer 不会对它自己或你的 compute_loss 算出的 loss 求平均，因此 "
    "gradient_accumulation_steps={steps} 时 loss 和梯度会放大 {steps} 倍，除非 compute_loss 自己做了除法。"
    "请安装 transformers 4.49 或更高版本。"
)


def average_over_batches(model_class: Any) -> None:
    """transformers 4.46 and 4.47 leave the averaging to the model. Divide by the steps, as all other releases do."""
    if not RELEASE.startswith(("4.46.", "4.47.")):
        return
    signature = inspect.signature(model_class.forward)

    @wrap(model_class, "forward")
    def _(original: Function, self: Any, *args: Any, num_items_in_batch: Any = None, **kwargs: Any) -> Any:
        output = original(self, *args, **kwargs)
        calls = _trainer_calls(self)
        if not calls:
            return output
        if "compute_loss" in calls and _smoother_averages(calls["compute_loss"]):
            return output
        if "compute_loss" not in calls or kwargs.get("labels") is None:
            _warn_of_another_loss(calls.get("training_step"))
            return output
        if isinstance(output, tuple):
            return (_averaged(output[0], calls), *output[1:])
        output["loss"] = _averaged(output["loss"], calls)
        return output

    # This name says that the model averages. Trainer then logs the right loss, and trainers that divide it stop.
    named = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
    rest = inspect.Parameter("loss_kwargs", inspect.Parameter.VAR_KEYWORD)
    model_class.forward.__signature__ = signature.replace(parameters=[*named, rest])


def _smoother_averages(trainer: Any) -> bool:
    """Under label smoothing the loss is the smoother's. Make it average, and say whether it now does."""
    correct_smoother(trainer)
    if not hasattr(trainer.label_smoother, "average"):
        return False
    trainer.label_smoother.average = _averaged_for_trainer
    return True


def _averaged_for_trainer(loss: Any) -> Any:
    calls = _trainer_calls()
    return _averaged(loss, calls) if "compute_loss" in calls else loss


def _trainer_calls(model: Any = None) -> dict[str, Any]:
    """Trainer's own methods that are waiting for this forward pass, each with the trainer.

    The count of labels that Trainer passes cannot serve: 4.47.0 drops it, and 4.46.0 miscounts a classifier's.
    """
    frame = sys._getframe()
    if getattr(model, "_is_replica", False):  # DataParallel runs each GPU's copy in a thread
        frame = sys._current_frames()[threading.main_thread().ident or 0]
    return {
        caller.f_code.co_name: caller.f_locals["self"]
        for caller, _ in traceback.walk_stack(frame)
        if caller.f_code.co_name in ("training_step", "compute_loss")
        and caller.f_globals.get("__name__") == "transformers.trainer"
    }


def _averaged(loss: Any, calls: dict[str, Any]) -> Any:
    trainer = calls["compute_loss"]
    if getattr(trainer.args, "average_tokens_across_devices", False):
        loss = loss / trainer.accelerator.num_processes  # Trainer is about to multiply by it
    if "training_step" not in calls:
        return loss
    share = loss / trainer.args.gradient_accumulation_steps
    if trainer.is_deepspeed_enabled and RELEASE not in ("4.46.0", "4.46.1"):
        return loss + (share - loss).detach()  # DeepSpeed divides the gradient, but not the loss that is logged
    return share


def _warn_of_another_loss(trainer: Any) -> None:
    """A `compute_loss_func` is given the count of labels, and is meant to divide by it."""
    if trainer and trainer.args.gradient_accumulation_steps > 1 and not trainer.compute_loss_func:
        warnings.warn(
            NOT_AVERAGED.format(release=RELEASE, steps=trainer.args.gradient_accumulation_steps), stacklevel=1
        )
