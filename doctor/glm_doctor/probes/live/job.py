"""What the training arguments and the launcher ask for."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import Any

from ...facts.live import NO_ARGUMENTS, Job
from .parts import Parts, is_packed

STEP_METHODS = ("compute_loss", "training_step", "_prepare_inputs", "get_train_dataloader")
OPTIMIZER_METHODS = ("create_optimizer", "create_optimizer_and_scheduler", "training_step")


def probe_job(parts: Parts, args: Any, batch: Any, trainer: Any, is_starting: bool, resumes: bool) -> Job:
    """`is_starting` is for a Trainer whose `train` has been called."""
    sharding = _sharding(args, trainer)
    has_labels = isinstance(batch, Mapping) and "labels" in batch
    if args is None:
        # A model comes out of the loader in eval mode with all its weights trainable, which says nothing of its use.
        floats = sum(not is_packed(weight) for weight in parts.parameters.values())
        trains = has_labels and (parts.model.training or 0 < len(parts.trainable) < floats)
    else:
        trains = is_starting or not _only_evaluates(args, trainer)
    awaits_broadcast = sharding == "fsdp" and int(os.environ.get("RANK") or 0) > 0
    return Job(
        trains=trains,
        has_arguments=args is not None,
        has_labels=has_labels,
        mixed_precision=NO_ARGUMENTS if args is None else _mixed_precision(args),
        world_size=int(os.environ.get("WORLD_SIZE") or 1),
        local_rank=int(os.environ.get("LOCAL_RANK") or 0),
        sharding=sharding,
        flattens_all_weights=_flattens_all_weights(args, trainer, sharding),
        refuses_split_model=args is not None
        and _parallel_mode(args) in (None, "distributed")
        and not _is_on("ACCELERATE_BYPASS_DEVICE_MAP"),
        finds_unused_parameters=NO_ARGUMENTS if args is None else not sharding and _finds_unused(parts, args),
        has_own_step=_overrides(trainer, STEP_METHODS)
        or any(getattr(trainer, name, None) for name in ("compute_loss_func", "label_smoother")),
        has_own_optimizer=_overrides(trainer, OPTIMIZER_METHODS) or getattr(trainer, "optimizer", None) is not None,
        weights_come_later=awaits_broadcast or resumes or bool(getattr(args, "resume_from_checkpoint", None)),
    )


def _only_evaluates(args: Any, trainer: Any) -> bool:
    if trainer is not None and trainer.train_dataset is None:
        return not _overrides(trainer, ("get_train_dataloader",))
    # Evaluation during training turns `do_eval` on by itself, and most scripts never set `do_train`.
    strategy = getattr(args, "eval_strategy", None) or getattr(args, "evaluation_strategy", None) or "no"
    asks = getattr(args, "do_predict", False) or (getattr(args, "do_eval", False) and strategy == "no")
    return bool(asks) and not getattr(args, "do_train", False)


def _mixed_precision(args: Any) -> str:
    """As TrainingArguments decides it: its own flags, or else `accelerate launch --mixed_precision`."""
    for name in ("fp16", "bf16"):
        if getattr(args, name, False):
            return name
    return str(getattr(args, "mixed_precision", None) or os.environ.get("ACCELERATE_MIXED_PRECISION") or "no").lower()


def _sharding(args: Any, trainer: Any) -> str | None:
    if getattr(args, "fsdp", None) or _is_on("ACCELERATE_USE_FSDP") or _fsdp_plugin(trainer):
        return "fsdp"
    return "deepspeed" if getattr(args, "deepspeed", None) or _is_on("ACCELERATE_USE_DEEPSPEED") else None


def _flattens_all_weights(args: Any, trainer: Any, sharding: str | None) -> Any:
    if sharding != "fsdp":
        return NO_ARGUMENTS if args is None else False
    if plugin := _fsdp_plugin(trainer):
        return getattr(plugin, "fsdp_version", 1) == 1 and not plugin.ignored_modules
    asked = getattr(args, "fsdp_plugin_args", None) or {}
    version = asked.get("fsdp_version") or os.environ.get("FSDP_VERSION") or 1
    return int(version) == 1 and not os.environ.get("FSDP_IGNORED_MODULES")


def _fsdp_plugin(trainer: Any) -> Any:
    return trainer.accelerator.state.fsdp_plugin if getattr(trainer, "is_fsdp_enabled", False) else None


def _finds_unused(parts: Parts, args: Any) -> bool:
    """As Trainer decides it, for a model that checkpoints."""
    if _parallel_mode(args) != "distributed":
        return False
    if args.ddp_find_unused_parameters is not None:
        return args.ddp_find_unused_parameters
    return not isinstance(parts.model, sys.modules["transformers"].PreTrainedModel)


def _parallel_mode(args: Any) -> str | None:
    return getattr(getattr(args, "parallel_mode", None), "value", None)


def _overrides(trainer: Any, methods: tuple[str, ...]) -> bool:
    found = (getattr(trainer, name) for name in methods if hasattr(trainer, name))
    return any(getattr(method, "__module__", None) != "transformers.trainer" for method in found)


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() == "true"
