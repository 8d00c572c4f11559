"""Stop a dead run, from any training loop."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from glm_doctor_quant.checkpoint.reading import DamagedError, read_header
from glm_doctor_quant.common.text import Text

from ..diagnose import finding
from ..findings import Finding, Report
from ..probes.live.parts import Parts
from ..signatures.live.adapters import WEIGHTS_EMPTY
from ..signatures.signature import Sighting, Signature, error_if
from .losses import Losses
from .messages import PreflightError, faults_reported, ignored, language, say_findings, say_once_a_job
from .ranks import StopOrder, job_store
from .stale_casts import StaleCasts
from .updates import Skips, Updates

AT_STEP = Text("step {step}: {what}", "第 {step} 步：{what}")
UNSEEN = Text(
    "skipped [weights-not-changing]: the trained weights are sharded or offloaded, and cannot be watched",
    "已跳过 [weights-not-changing]：被训练的权重已被分片或卸载，无法监视",
)


class RunWatcher:
    """Raises `PreflightError` when a run is dead, and changes nothing in a live one.

    watcher = RunWatcher(model, optimizer)
    for batch in batches:
        ...
        optimizer.step()
        watcher.step(loss)
    model.save_pretrained(folder)
    watcher.check_saved(folder)
    """

    def __init__(self, model: Any, optimizer: Any, *, ignore: Iterable[str] = (), steps_done: int = 0) -> None:
        self.steps = steps_done
        self._ignored = ignored(ignore)
        self._warned: set[str] = set()
        self._batches: list[tuple[Any, Any]] = []
        self._order: StopOrder | None = None
        self._faults: dict[str, str] = {}
        self._hooks = ExitStack()
        with faults_reported("watcher", self._faults):
            self.parts = Parts(model)
            self._losses = Losses(self.parts)
            self._casts = StaleCasts(self.parts)
            self._updates = Updates(self.parts, optimizer, is_resumed=steps_done > 0)
            self._skips = Skips(self.parts)
            self._hooks.callback(self._skips.hooks.close)
            if self._updates.hook:
                self._hooks.enter_context(self._updates.hook)
            if not self._updates.is_watching:
                say_once_a_job(UNSEEN)
            if store := job_store():
                self._order = StopOrder(store)

    def accumulate(self, loss: Any, labels: Any = None) -> None:
        """Note the loss of a batch that is not the last of its step."""
        self._batches.append((loss.detach() if hasattr(loss, "detach") else loss, labels))

    def step(self, loss: Any = None, labels: Any = None, *, epoch: float | None = None) -> None:
        """Call this after each optimizer step, on every rank.

        With `labels`, masked ones are told from overflow. With `epoch`, data that has none is known sooner.
        """
        if loss is not None:
            self.accumulate(loss, labels)
        self.steps += 1
        batches, self._batches = self._batches, []

        def checks() -> Iterator[tuple[Signature, Sighting]]:
            was_stepped, had_signal = self._updates.take_step()
            losses = [(float(loss), labels) for loss, labels in batches]
            if losses:
                # Among many ranks the gradient is their mean, which says nothing of this rank's data.
                yield from self._losses.after_step(losses, epoch, had_signal and not self._order)
            yield from self._casts.after_step()
            yield from self._skips.after_step(was_stepped)
            # A step with no usable loss has no reason to change a weight, and has its own finding.
            if not (self._losses.masked_steps or self._losses.non_finite_steps):
                yield from self._updates.after_step(was_stepped, had_loss=any(loss for loss, _ in losses))

        self.judge(checks)
        self._obey(self.steps)

    def check_weights(self) -> None:
        """Look for NaN in the trainable weights, which costs a pass over them."""
        self.judge(lambda: self._losses.spoiled_weights())

    def check_saved(self, folder: str | os.PathLike[str]) -> None:
        """Look at the adapters that were just saved in or below `folder`."""
        self.judge(lambda: empty_adapters(Path(folder)), in_loop=False)

    def finish(self) -> None:
        """Raise if the run has learnt nothing, and let go of the optimizer."""
        with self._hooks:
            self._obey(math.inf)
            self.judge(lambda: [*self._losses.at_end()] or self._updates.at_end(), in_loop=False)

    def close(self) -> None:
        self._hooks.close()

    def judge(self, checks: Callable[[], Iterable[tuple[Signature, Sighting]]], in_loop: bool = True) -> None:
        """Log each kind of warning once, and stop at an error. After a fault of ours, do nothing more."""
        if self._faults:
            return
        with faults_reported("watcher", self._faults):
            findings = [self._finding(*seen) for seen in checks() if seen[0].id not in self._ignored]
            errors = [found for found in findings if found.severity == "error"]
            if not errors:
                say_findings(found for found in findings if found.id not in self._warned)
                self._warned.update(found.id for found in findings)
            elif self._order and in_loop:
                self._order.give(self.steps, errors)
            else:
                raise PreflightError(Report(errors))

    def _obey(self, step: float) -> None:
        if self._order and "ranks" not in self._faults:
            with faults_reported("ranks", self._faults):
                self._order.obey(step)

    def _finding(self, signature: Signature, sighting: Sighting) -> Finding:
        sighting = replace(sighting, evidence=AT_STEP.format(step=self.steps, what=sighting.evidence))
        return finding(signature, [sighting], language(), "confirmed")


def empty_adapters(folder: Path) -> Iterator[tuple[Signature, Sighting]]:
    patterns = (f"{level}adapter_model.{suffix}" for level in ("", "*/") for suffix in ("safetensors", "bin"))
    for path in (path for pattern in patterns for path in folder.glob(pattern)):
        if _is_empty(path):
            words = Text("{path} has no tensors, or empty ones", "{path} 中没有张量，或张量为空")
            has_deepspeed_state = any(path.parent.glob("global_step*"))  # from which the weights can be gathered
            yield WEIGHTS_EMPTY, Sighting(error_if(not has_deepspeed_state), words.format(path=path))


def _is_empty(adapter: Path) -> bool:
    try:
        shapes = [tuple(tensor.shape) for tensor in read_header(adapter).values()]
    except DamagedError:  # an empty safetensors file from some releases cannot be read back
        return adapter.stat().st_size < 1024
    # ZeRO-3 leaves vectors of no length. AdaLoRA prunes some matrices to rank 0, and that is healthy.
    return (0,) in shapes or all(0 in shape for shape in shapes)
