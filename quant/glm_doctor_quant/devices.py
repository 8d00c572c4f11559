"""The machine's cards, whoever made them. torch has a module for each kind, and they share CUDA's names."""

from __future__ import annotations

import torch

OTHER_KINDS = ("npu", "xpu", "mlu", "musa", "sdaa", "hpu")  # most exist only once their plug-in is imported


def accelerator() -> str | None:
    """The kind of device, other than the CPU, that a model can be moved to. Asking does not start CUDA."""
    if torch.cuda.device_count():
        return "cuda"
    for kind in OTHER_KINDS:
        if hasattr(torch, kind) and getattr(torch, kind).is_available():
            return kind
    return "mps" if torch.backends.mps.is_available() else None


def working_device() -> str:
    """Where to compute. torch counts NVIDIA's cards even if the driver cannot run them."""
    kind = accelerator()
    if kind is None or (kind == "cuda" and not torch.cuda.is_available()):
        return "cpu"
    return kind


def card_count(kind: str) -> int | None:
    """None if torch cannot count this kind, or it is no card."""
    module = getattr(torch, kind, None)
    if kind == "cpu" or module is None or not hasattr(module, "device_count"):
        return None
    return module.device_count()


def free_memory(kind: str) -> int:
    """The bytes that are free on the current card, or 0 if torch cannot tell."""
    try:
        return getattr(torch, kind).mem_get_info()[0]
    except (AttributeError, RuntimeError):  # the CPU, Apple's GPUs and some of Intel's
        return 0
