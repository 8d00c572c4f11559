"""What `glm-doctor run` does inside each Python process that uses an ML library."""

from __future__ import annotations

import faulthandler
import os
import sys
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..guard import install_repairs
from ..guard.hooks import on_import
from ..guard.messages import faults_reported, ignored, say_findings, settings
from ..guard.subject import Subject


def guard_this_process() -> None:
    settings.language = "zh" if os.environ.get("GLM_DOCTOR_LANG") == "zh" else "en"
    settings.ignored = frozenset(os.environ.get("GLM_DOCTOR_IGNORE", "").split())
    if not os.environ.get("GLM_DOCTOR_VERBOSE"):
        settings.summary = Path(os.environ["GLM_DOCTOR_NOTES"], "summary")
    # So that a crash in native code leaves its Python frames. On Windows it also prints faults that are handled.
    if os.name != "nt" and not faulthandler.is_enabled():
        faulthandler.enable(2)
    if _is_first_of_its_python():
        _log_environment()
    install_repairs()
    on_import("transformers.trainer", _examine_before_training)
    on_import("transformers.trainer_callback", _watch_training)


def _is_first_of_its_python() -> bool:
    with suppress(OSError):
        Path(os.environ["GLM_DOCTOR_NOTES"], f"{zlib.crc32(os.fsencode(sys.prefix))}.checked").touch(exist_ok=False)
        return True
    return False


@faults_reported("environment")
def _log_environment() -> None:
    """It stops nothing, since this process may never use what is broken."""
    from ..guard.examine import examine

    say_findings(examine(Subject(), ignored(), repair=False)[0].findings)


def _examine_before_training(trainers: Any) -> None:
    from glm_doctor_fixes import Function, wrap

    @wrap(trainers.Trainer, "train")
    def _(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        with faults_reported("preflight"):
            from ..guard.verdict import verdict

            resumes = bool(args[0] if args else kwargs.get("resume_from_checkpoint"))
            subject = Subject(self.model, self.args, trainer=self, is_unasked=True, resumes=resumes)
            verdict(subject, repair=True, raise_on_error=True)
        return original(self, *args, **kwargs)


def _watch_training(callbacks: Any) -> None:
    """On the handler and not on Trainer, of which ChatGLM's P-tuning scripts carry their own copy."""
    from glm_doctor_fixes import Function, wrap

    @wrap(callbacks.CallbackHandler, "on_train_begin")
    def _(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        with faults_reported("callback"):
            from ..guard.callback import DoctorCallback

            if not any(isinstance(callback, DoctorCallback) for callback in self.callbacks):
                self.add_callback(DoctorCallback())
        return original(self, *args, **kwargs)
