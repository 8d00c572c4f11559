"""Diagnose and repair GLM-family models. In a training script, start with `glm_doctor.preflight()`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from glm_doctor_quant.common.text import DoctorError as DoctorError

    from .checkpoints import convert as convert
    from .checkpoints import merge as merge
    from .checkpoints import quantize as quantize
    from .findings import Finding as Finding
    from .findings import Report as Report
    from .guard import PreflightError as PreflightError
    from .guard import preflight as preflight
    from .guard.callback import DoctorCallback as DoctorCallback
    from .guard.watcher import RunWatcher as RunWatcher
    from .verification import verify as verify

_HOMES = {
    "DoctorCallback": ".guard.callback",
    "DoctorError": "glm_doctor_quant.common.text",
    "Finding": ".findings",
    "PreflightError": ".guard",
    "Report": ".findings",
    "RunWatcher": ".guard.watcher",
    "convert": ".checkpoints",
    "merge": ".checkpoints",
    "preflight": ".guard",
    "quantize": ".checkpoints",
    "verify": ".verification",
}
__all__ = [*_HOMES]


def __getattr__(name: str) -> Any:
    # Imported late: the callback needs transformers, the watcher needs torch, and importing us must change neither.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
