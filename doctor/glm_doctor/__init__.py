"""Diagnose and repair GLM-family models. In a training script, start with `glm_doctor.preflight()`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from glm_doctor_quant.common.text import DoctorError

if TYPE_CHECKING:
    from .checkpoints import convert, merge, quantize
    from .findings import Finding, Report
    from .guard import PreflightError, preflight
    from .guard.callback import DoctorCallback
    from .guard.watcher import RunWatcher

__all__ = [
    "DoctorCallback",
    "DoctorError",
    "Finding",
    "PreflightError",
    "Report",
    "RunWatcher",
    "convert",
    "merge",
    "preflight",
    "quantize",
]
_HOMES = {
    **dict.fromkeys(("convert", "merge", "quantize"), "checkpoints"),
    "Finding": "findings",
    "Report": "findings",
    "DoctorCallback": "guard.callback",
    "RunWatcher": "guard.watcher",
}


def __getattr__(name: str) -> Any:
    # Imported late, because the callback needs transformers and the watcher needs torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES.get(name, 'guard')}", __name__), name)
