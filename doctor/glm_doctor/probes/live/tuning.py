"""What a model trains, and whether a gradient can reach it."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

from torch import Tensor

from glm_doctor_fixes.patches import whole_shape
from glm_doctor_quant.common.families import PREFIX_ENCODER

from ...facts.live import Tuning
from .parts import PREFIXES, Parts


def probe_tuning(parts: Parts, args: Any) -> Tuning:
    has_prefix = any(part in name for name in parts.parameters for part in PREFIXES)
    lora = tuple(name for name in parts.trainable if "lora_" in name)
    reentrant = tuple(_reentrant_modules(parts, args))
    # Repaired code asks for its inputs' gradient itself.
    cutting = tuple(name for name in reentrant if "requires_grad_(" not in _source(type(parts.modules[name]).forward))
    # A prefix needs a gradient itself, which keeps each checkpoint's graph alive.
    is_cut = cutting and lora and not has_prefix and not _inputs_need_gradient(parts, args)
    return Tuning(
        has_trainable=bool(parts.trainable),
        has_adapter=any(map(parts.is_added, parts.parameters)) or bool(getattr(parts.model, "peft_config", None)),
        in_train_mode=parts.model.training,
        saves_empty_adapter=saves_empty_adapter(parts.model),
        unfrozen_base=_unfrozen_base(parts) if has_prefix or lora else (),
        has_own_prefix=any(PREFIX_ENCODER in name for name in parts.trainable),
        experts_without_adapter=tuple(_experts_without_adapter(parts)) if lora else (),
        checkpoints_reentrantly=any(name.startswith(reentrant) for name in parts.trainable),
        cut_off=tuple(name for name in lora if name.startswith(cutting)) if is_cut else (),
    )


def saves_empty_adapter(model: Any) -> bool:
    """Only a script that replaces `state_dict` can make it so."""
    if "state_dict" not in vars(model) or not hasattr(model, "peft_config"):
        return False
    return not sys.modules["peft"].get_peft_model_state_dict(model, adapter_name=next(iter(model.peft_config)))


def fused_experts(parts: Parts) -> Iterator[str]:
    return (
        name
        for name, weight in parts.parameters.items()
        if "experts." in name
        and len(whole_shape(weight)) == 3
        and weight.is_floating_point()
        and not parts.is_added(name)
    )


def _experts_without_adapter(parts: Parts) -> Iterator[str]:
    """LoRA on attention alone is a choice. LoRA on the other feed-forward layers was meant for the experts too."""
    if any("lora_" in name and ".mlp." in name for name in parts.trainable):
        # peft wraps the experts' module, as `base_layer`, to reach its parameters.
        yield from (name for name in fused_experts(parts) if "base_layer" not in name and name not in parts.trainable)


def _unfrozen_base(parts: Parts) -> tuple[str, ...]:
    """Training the norms, the head or a few layers beside an adapter is usual. Training every matrix is not."""
    layers = {
        name: weight
        for name, module in parts.modules.items()
        if isinstance(weight := getattr(module, "weight", None), Tensor) and len(whole_shape(weight)) == 2
        if not parts.is_added(name) and any(part.isdigit() for part in name.split("."))
    }
    return tuple(f"{name}.weight" for name in layers) if all(weight.requires_grad for weight in layers.values()) else ()


def _reentrant_modules(parts: Parts, args: Any) -> Iterator[str]:
    """Those that checkpoint in torch's older way, or will once Trainer has switched them on."""
    pending = getattr(args, "gradient_checkpointing", False)
    asked = getattr(args, "gradient_checkpointing_kwargs", None) or {"use_reentrant": not _is_transformers_5()}
    for name, module in parts.modules.items():
        is_on = vars(module).get("gradient_checkpointing", getattr(type(module), "gradient_checkpointing", None))
        if is_on or (pending and is_on is not None):
            source = _source(type(module).forward)
            if "checkpoint(" in source:  # it calls torch itself, whatever it is asked
                options = {"use_reentrant": "use_reentrant=False" not in source}
            elif pending:
                options = asked
            else:
                options = getattr(vars(module).get("_gradient_checkpointing_func"), "keywords", {})
            if options.get("use_reentrant", True):
                yield name


@cache
def _source(function: Any) -> str:
    try:
        return inspect.getsource(function).replace(" ", "")
    except OSError:  # defined at a prompt
        return ""


def _inputs_need_gradient(parts: Parts, args: Any) -> bool:
    table = parts.embedding
    if table is None or parts.is_sharded:
        return True
    if any(weight.is_meta or weight.requires_grad for weight in table.parameters()):
        return True
    switching_on_sees_to_it = _is_transformers_5() or getattr(parts.model, "_hf_peft_config_loaded", False)
    if switching_on_sees_to_it and getattr(args, "gradient_checkpointing", False):
        return True
    # `enable_input_require_grads` and its copies hook the table or a module around it.
    return any(module._forward_hooks for module in parts.modules.values() if table in (module, *module.children()))


def _is_transformers_5() -> bool:
    return int(getattr(sys.modules.get("transformers"), "__version__", "0").split(".")[0]) >= 5
