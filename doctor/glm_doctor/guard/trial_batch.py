"""Choose the batch for the trial step, and judge what it raises."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from glm_doctor_fixes.patches import accelerator
from glm_doctor_quant.common.text import Text

from ..diagnose import finding
from ..facts.live import LiveModel, Unknown
from ..findings import Finding, as_warning
from ..probes.live.lookups import CheckedLookups, OutOfRangeError
from ..probes.live.parts import Parts
from ..probes.live.samples import is_all_masked, probe_samples
from ..probes.live.step import probe_trial_step
from ..signatures.live.precision import HALF_FLOAT_MISMATCH, NON_FINITE
from ..signatures.signature import Sighting
from .messages import language

MOST_TRIALS = 4
CANNOT_TRY = Text("the model is sharded, or its weights are not loaded yet", "模型已被分片，或其权重尚未加载")
RAISED = Text(
    "the trial step raised {error}, which the real step may not", "试算抛出了 {error}，真正的训练步骤未必如此"
)
SOME_BATCHES = Text("some batches give NaN or infinity, and others do not", "部分批次算出了 NaN 或无穷大，其他批次正常")


def with_trial(
    parts: Parts, live: LiveModel, batches: Sequence[Any], skipped: dict[str, str]
) -> tuple[LiveModel, list[Finding]]:
    """The facts with a trial step's, and the findings that those facts do not hold."""

    def not_tried(why: Text, **facts: Any) -> tuple[LiveModel, list[Finding]]:
        skipped["trial"] = why(language())
        return live.with_facts(trial=Unknown(why), gradients=Unknown(why), **facts), []

    job, placement = live.job, live.placement
    if parts.is_sharded or job.sharding or job.weights_come_later or not parts.devices:
        return not_tried(CANNOT_TRY)
    if placement.unloaded and not placement.unloaded_may_be_unused:
        return not_tried(CANNOT_TRY)
    try:
        return _first_finite(parts, live, batches)
    except OutOfRangeError as error:
        return not_tried(RAISED.format(error="IndexError"), failed_lookup=error.lookup)
    except Exception as error:
        # The real step may have what the trial lacks: Trainer's checkpointing, the script's own loss, or a GPU.
        is_yet_to_move = parts.devices == ("cpu",) and accelerator() and not isinstance(error, TypeError)
        if "out of memory" in str(error) or job.has_own_step or is_yet_to_move:
            return not_tried(RAISED.format(error=f"{type(error).__name__}: {error}"))
        from ..logs.exceptions import explain_exception  # which a healthy job does not wait for

        findings = explain_exception(traceback.format_exc(), language())
        may_autocast = not job.has_arguments and any(found.id == HALF_FLOAT_MISMATCH.id for found in findings)
        return live, [*map(as_warning, findings)] if may_autocast else findings


def _first_finite(parts: Parts, live: LiveModel, batches: Sequence[Any]) -> tuple[LiveModel, list[Finding]]:
    """One bad batch does not condemn a dataset."""
    suspects = [batch for batch in batches if _has_ids_outside(parts, batch)]
    chosen = [*suspects[:1], *(batch for batch in batches if not is_all_masked(batch))] or [batches[0]]
    for number, batch in enumerate(chosen[:MOST_TRIALS]):
        with CheckedLookups() if suspects else nullcontext():
            trial, gradients = probe_trial_step(parts, batch, live.job)
        live = live.with_facts(trial=trial, gradients=gradients)
        if trial.loss_is_finite and not (live.knows("gradients") and gradients.non_finite):
            return live, [finding(NON_FINITE, [Sighting("warning", SOME_BATCHES)], language())] if number else []
    return live, []


def _has_ids_outside(parts: Parts, batch: Any) -> bool:
    samples = probe_samples(parts, [batch])
    return samples.knows("ids_outside") and bool(samples.ids_outside)
