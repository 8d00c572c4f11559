"""The watcher as a callback for transformers' Trainer."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback

from ..facts.training import TrainingRun
from ..probes.live.lookups import failed_lookup
from ..probes.live.parts import Parts
from ..probes.live.samples import table_rows
from ..probes.live.tuning import saves_empty_adapter
from ..signatures.live.adapters import STATE_DICT_REPLACED, WEIGHTS_EMPTY
from ..signatures.live.data import ID_OUT_OF_RANGE, looked_up
from ..signatures.model.loss import FEW_STEPS, TOO_FEW_STEPS, too_few_steps
from ..signatures.signature import Sighting, Signature
from .messages import faults_reported, ignored
from .watcher import RunWatcher, empty_adapters


class DoctorCallback(TrainerCallback):
    """Stops a dead run with `PreflightError`, and changes nothing in a live one. Add it on every rank."""

    def __init__(self, ignore: Iterable[str] = ()) -> None:
        self._ignored = ignored(ignore)
        self._watcher: RunWatcher | None = None
        self._tap = _Tap()
        self._hooks = ExitStack()
        self._first_step = ExitStack()
        self._has_saved = False
        self._losses: dict[int, list[Tensor]] = {}  # of each batch, while the run is short

    def on_train_begin(
        self, args: Any, state: Any, control: Any, model: Any = None, optimizer: Any = None, **_: Any
    ) -> None:
        self._hooks.close()  # of a run that was interrupted, as in a notebook
        self._has_saved = False
        self._losses = {}
        self._watcher = watcher = RunWatcher(model, optimizer, ignore=self._ignored, steps_done=state.global_step)
        self._hooks.callback(watcher.close)
        with faults_reported("callback"):
            self._hooks.enter_context(model.register_forward_hook(self._tap, with_kwargs=True))
            self._hooks.callback(self._first_step.close)
            self._check_ids(watcher)
        if args.should_save:
            watcher.judge(lambda: _will_save_nothing(watcher.parts))

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        if self._watcher and self._tap.loss is not None:
            self._watcher.accumulate(self._tap.loss, self._tap.labels)
            if self._watcher.steps < FEW_STEPS:
                self._losses.setdefault(self._watcher.steps, []).append(self._tap.loss)
            self._tap.loss = self._tap.labels = None

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._first_step.close()
        self.on_substep_end()
        if self._watcher:
            self._watcher.step(epoch=state.epoch)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        """Where the script computes the loss itself, the log is all that shows of it."""
        loss = (logs or {}).get("loss")
        if self._watcher and isinstance(loss, float) and (loss == 0 or not math.isfinite(loss)):
            self._watcher.check_weights()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._watcher and args.should_save and not self._has_saved:
            self._has_saved = True
            self._watcher.judge(lambda: empty_adapters(Path(args.output_dir, f"checkpoint-{state.global_step}")))

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        watcher, self._watcher = self._watcher, None
        with self._hooks:
            if watcher:
                watcher.finish()
                if args.should_save and args.max_steps <= 0:  # or else the user chose the number of steps
                    watcher.judge(lambda: _too_short(state.global_step, self._losses), in_loop=False)

    def _check_ids(self, watcher: RunWatcher) -> None:
        """At the table itself, since a model may map its inputs first, and before a GPU's assert that names nothing."""
        table = watcher.parts.embedding
        if table is None or type(table).forward is not nn.Embedding.forward:
            return

        def ids_outside(module: Any, ids: Tensor) -> list[tuple[Signature, Sighting]]:
            lookup = failed_lookup(ids, table_rows(module))
            return [(ID_OUT_OF_RANGE, sighting) for sighting in looked_up(lookup, "error")] if lookup else []

        def check(module: Any, inputs: tuple[Any, ...]) -> None:
            if inputs and watcher.steps == first_step:  # a copy of the model keeps its hooks
                watcher.judge(lambda: ids_outside(module, inputs[0]), in_loop=False)

        first_step = watcher.steps
        self._first_step.enter_context(table.register_forward_pre_hook(check))


def _too_short(steps: int, batches: Mapping[int, list[Tensor]]) -> list[tuple[Signature, Sighting]]:
    """Only whole steps compare, since Trainer divides the loss of some models by the batches in a step."""
    whole = max(map(len, batches.values()), default=0)
    losses = {step: sum(map(float, losses)) for step, losses in batches.items() if len(losses) == whole}
    if len(losses) < 2 or not all(map(math.isfinite, losses.values())):
        return []
    return [(TOO_FEW_STEPS, sighting) for sighting in too_few_steps(TrainingRun("Trainer", steps, True, losses))]


def _will_save_nothing(parts: Parts) -> list[tuple[Signature, Sighting]]:
    """Only one rank asks, and a sharded model's `state_dict` would wait for the others."""
    if parts.is_sharded or not saves_empty_adapter(parts.model):
        return []
    return [(WEIGHTS_EMPTY, Sighting("warning", STATE_DICT_REPLACED))]


class _Tap:
    """Keeps the last loss, which Trainer shows to no callback. It holds nothing else, so the model can be pickled."""

    loss: Tensor | None = None
    labels: Any = None

    def __call__(self, model: Any, args: Any, batch: Mapping[str, Any], output: Any) -> None:
        first = output[0] if isinstance(output, tuple) and output else output
        loss = output.get("loss") if isinstance(output, Mapping) else first
        if not (model.training and torch.is_grad_enabled() and isinstance(loss, Tensor) and loss.dim() == 0):
            return
        value, labels = loss.detach().clone(), batch.get("labels")

        def keep(_: Any = None) -> None:
            self.loss, self.labels = value, labels

        # A script may compute its own loss and drop the model's. Only one that is trained on gets a gradient.
        if loss.requires_grad:
            loss.register_hook(keep)
        else:
            keep()
