"""See that the weights change. Weights that stand still prove nothing, so a run is stopped only for the reason why."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from glm_doctor_quant.common.text import Text

from ..findings import Severity
from ..probes.live.parts import Parts, local_values
from ..probes.live.tuning import probe_tuning
from ..probes.live.values import is_finite
from ..signatures.live.learning import NO_GRADIENT_PATH, WEIGHTS_NOT_CHANGING
from ..signatures.signature import Sighting, Signature, error_if, some

IDLE_UPDATES = 5
SKIPPED_STEPS = 100  # which outlasts the warm-up of a scaler that starts at 2**32
SKIPS_BEFORE_LOOKING = 10
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Other optimizers may carry what rounding loses over to the next step, or clear the gradients as they step.
PLAIN_OPTIMIZERS = ("torch.optim", "transformers", "bitsandbytes")


class Obstacle(Enum):
    """What keeps an update from the weights. No later batch or learning rate can remove one of these."""

    CUT_OFF = Text("no gradient can pass the checkpoint around {names}", "梯度无法穿过 {names} 外层的检查点")
    NO_GRADIENT = Text("no gradient reached {names}", "梯度没有到达 {names}")
    NOT_HELD = Text("the optimizer holds none of {names}", "优化器不持有 {names} 中的任何一个")
    ROUNDED_AWAY = Text(
        "updates at the highest learning rate are too small for the dtype of {names}",
        "即使在最高学习率下，更新量对 {names} 的数据类型来说也太小",
    )


class Updates:
    """Compares checksums until the weights that are meant to learn first change."""

    def __init__(self, parts: Parts, optimizer: Any, is_resumed: bool) -> None:
        self.parts = parts
        self.is_resumed = is_resumed
        self.checksums: dict[str, int] = {}
        self._changed()
        self.has_had_gradient: dict[int, bool] = {}  # by id, of the weights that decay
        self.is_watching = bool(self.checksums) or not parts.trainable
        self.something_learns = self.has_no_rate = False
        self.steps = self.updates = 0
        self.rate = self.previous_rate = math.nan
        self.highest_rate = 0.0
        self.obstacles: deque[Obstacle | None] = deque(maxlen=IDLE_UPDATES)
        self.was_stepped = self.had_signal = False
        self._obstacle: Obstacle | None = None
        self._fault: Exception | None = None
        while hasattr(optimizer, "optimizer"):  # accelerate's and DeepSpeed's wrappers
            optimizer = optimizer.optimizer
        is_torch = hasattr(optimizer, "_optimizer_step_post_hooks")
        self.hook = optimizer.register_step_post_hook(self._stepped) if is_torch else None

    def take_step(self) -> tuple[bool, bool]:
        """Whether the optimizer was stepped since the last call, and whether it had a finite, nonzero gradient."""
        if self._fault:
            raise self._fault
        step = self.was_stepped, self.had_signal
        self.was_stepped = self.had_signal = False
        return step

    def after_step(self, was_stepped: bool, had_loss: bool) -> Iterator[tuple[Signature, Sighting]]:
        """`had_loss` says that the step's loss is known, and is not zero."""
        if not self.is_watching:
            return
        self.steps += 1
        # Decay alone changes a weight, and teaches it nothing.
        changed = {name for name in self._changed() if self.has_had_gradient.get(id(self.parts.parameters[name]), True)}
        self.something_learns |= bool(changed)
        if changed & self.parts.learners.keys() or (self.something_learns and not self.parts.learners):
            self.is_watching = False
            return
        if was_stepped:
            self.updates += 1
            # A step with nothing to learn from may leave out its backward pass.
            is_excused = self._obstacle is Obstacle.NO_GRADIENT and not had_loss
            self.obstacles.append(None if is_excused else self._obstacle)
        obstacle = self.obstacles[0] if len(self.obstacles) == IDLE_UPDATES and len({*self.obstacles}) == 1 else None
        if obstacle is Obstacle.CUT_OFF or (obstacle and not self.something_learns):
            yield self._idle("error", obstacle)
        elif (self.updates >= IDLE_UPDATES and not self._is_warming_up()) or self.steps >= SKIPPED_STEPS:
            yield self._idle("warning")
            self.is_watching = not self.something_learns

    def at_end(self) -> Iterator[tuple[Signature, Sighting]]:
        if not self.is_watching or not self.steps:
            return
        obstacle = self.obstacles[-1] if self.obstacles else None
        had_its_chance = self.steps >= SKIPPED_STEPS or (self.updates > 1 and not self._is_warming_up())
        is_dead = had_its_chance or self.has_no_rate or (obstacle is not None and len({*self.obstacles}) == 1)
        # A resumed run has learnt before, and an error here would keep the script from saving that.
        yield self._idle(error_if(is_dead and not (self.something_learns or self.is_resumed)), obstacle)

    def _is_warming_up(self) -> bool:
        return self.rate > self.previous_rate

    def _stepped(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        try:
            self._read(optimizer)
        except Exception as error:  # it is raised in the watcher, and not in the script's own call
            self._fault = error

    def _read(self, optimizer: Any) -> None:
        if getattr(optimizer, "found_inf", False):  # a fused optimizer is called even when the scaler skips the step
            return
        held = [weight for group in optimizer.param_groups for weight in group["params"]]
        self.was_stepped = True
        self.had_signal = any(map(_has_signal, sorted(held, key=torch.numel)))  # as a rule, the smallest will tell
        if self.is_watching:
            self.previous_rate, self.rate = self.rate, _largest(optimizer, "lr")
            self.highest_rate = max(self.highest_rate, self.rate)
            self.has_no_rate = not self.highest_rate and all(g.get("initial_lr") == 0 for g in optimizer.param_groups)
            # With no checksum: a layer that was just unfrozen, a soft prompt outside the model, DeepSpeed's copies.
            summed = {id(self.parts.parameters[name]) for name in self.checksums}
            self.something_learns |= self.rate > 0 and any(_has_signal(w) for w in held if id(w) not in summed)
            for weight in _decayed(optimizer):
                self.has_had_gradient[id(weight)] = self.has_had_gradient.get(id(weight)) or _has_signal(weight)
            # Of a sharded model, this rank may hold only what is idle.
            self._obstacle = None if self.parts.is_sharded else self._find_obstacle(optimizer, held)

    def _find_obstacle(self, optimizer: Any, held: Sequence[Tensor]) -> Obstacle | None:
        learners = [weight for weight in self.parts.learners.values() if weight.requires_grad]
        learners_are_held = not set(map(id, held)).isdisjoint(map(id, learners))
        reached = [weight for weight in held if weight.grad is not None]
        if all(weight.grad is None for weight in learners):
            if not learners_are_held:  # frozen for now, or stepped during the backward pass
                return None
            if probe_tuning(self.parts, None).cut_off:
                return Obstacle.CUT_OFF
            return Obstacle.NO_GRADIENT if self.rate > 0 and not reached else None
        if not reached:
            return None if learners_are_held else Obstacle.NOT_HELD
        # A scheduler notes the rate that its warm-up leads to.
        is_at_peak = self.highest_rate >= max(_largest(optimizer, "initial_lr"), _largest(optimizer, "max_lr"))
        if self.had_signal and _is_plain(optimizer) and is_at_peak and self.rate > 0 and not self._is_warming_up():
            is_lost = all(_would_not_move(weight, self.highest_rate) for weight in reached)
            return Obstacle.ROUNDED_AWAY if is_lost else None
        return None

    def _idle(self, severity: Severity, obstacle: Obstacle | None = None) -> tuple[Signature, Sighting]:
        words = Text("no gradient has changed {names} so far", "到目前为止，梯度没有改变 {names}")
        names = some(list(self.parts.learners or self.parts.parameters))
        evidence = (obstacle.value if obstacle else words).format(names=names)
        lacks_gradient = obstacle in (Obstacle.CUT_OFF, Obstacle.NO_GRADIENT)
        return NO_GRADIENT_PATH if lacks_gradient else WEIGHTS_NOT_CHANGING, Sighting(severity, evidence)

    def _changed(self) -> list[str]:
        """Since the last call, of all that was trainable. A sum of the bits shows the least change of one value."""
        sums = {}
        for name, weight in self.parts.parameters.items():
            if (weight.requires_grad or name in self.checksums) and not weight.is_meta:
                values = local_values(weight)
                if values.numel():
                    bits = values.view(INTEGERS[values.element_size()])
                    sums[name] = bits.sum(dtype=bits.dtype)
        before, self.checksums = self.checksums, {name: int(total) for name, total in sums.items()}
        return [name for name, checksum in self.checksums.items() if before.get(name, checksum) != checksum]


class Skips:
    """An optimizer that is not stepped may only be waiting for its turn. It is the scaler if the gradients overflow."""

    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self.steps = self.overflows = 0
        self.overflowed = False
        self.hooks = ExitStack()

    def after_step(self, was_stepped: bool) -> Iterator[tuple[Signature, Sighting]]:
        self.steps = 0 if was_stepped else self.steps + 1
        self.overflows = self.overflows + 1 if self.overflowed and not was_stepped else 0
        self.overflowed = False
        if not self.overflows:
            self.hooks.close()
            if self.steps and self.steps % SKIPS_BEFORE_LOOKING == 0:
                for weight in self.parts.parameters.values():
                    if weight.requires_grad:
                        self.hooks.enter_context(weight.register_hook(self._look))
        elif self.overflows + SKIPS_BEFORE_LOOKING >= SKIPPED_STEPS:
            words = Text(
                "the gradients overflow at every scale, and {count} steps in a row were skipped",
                "梯度在任何缩放系数下都会溢出，已连续跳过 {count} 步",
            )
            yield WEIGHTS_NOT_CHANGING, Sighting("error", words.format(count=self.steps))

    def _look(self, gradient: Tensor | None) -> None:
        if not self.overflowed and gradient is not None:
            self.overflowed = not is_finite(_dense(gradient))


def _largest(optimizer: Any, key: str) -> float:
    return max(float(group.get(key) or 0) for group in optimizer.param_groups)


def _is_plain(optimizer: Any) -> bool:
    return type(optimizer).__module__.startswith(PLAIN_OPTIMIZERS)


def _decayed(optimizer: Any) -> list[Tensor]:
    groups = [group for group in optimizer.param_groups if group.get("weight_decay") and _is_plain(optimizer)]
    return [weight for group in groups for weight in group["params"] if weight.grad is not None]


def _dense(gradient: Tensor) -> Tensor:
    return gradient._values() if gradient.is_sparse else local_values(gradient)


def _has_signal(weight: Tensor) -> bool:
    if weight.grad is None:
        return False
    gradient = _dense(weight.grad)
    # This runs at every step, and one sum nearly always settles it.
    return 0 < abs(gradient.sum().item()) < math.inf or (bool(gradient.any()) and is_finite(gradient))


def _would_not_move(weight: Any, rate: float) -> bool:
    """Adam moves a value by about the rate, and SGD by the rate times the gradient."""
    if weight.grad.is_sparse:
        return False
    values, gradient = weight.detach(), weight.grad.float()
    step = rate * gradient.sign() * gradient.abs().clamp(min=1)
    return torch.equal((values - step).to(values.dtype), values)
