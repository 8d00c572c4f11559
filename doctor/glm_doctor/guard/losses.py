"""Tell a run whose loss teaches nothing from one that has a few bad batches. This reads one number a batch."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from glm_doctor_quant.common.text import Text

from ..probes.live.parts import Parts
from ..probes.live.samples import is_all_masked
from ..probes.live.values import spoiled
from ..signatures.live.data import LABELS_ALL_MASKED
from ..signatures.live.precision import NON_FINITE
from ..signatures.signature import Sighting, Signature, error_if, listed

FEWEST_STEPS = 10  # of a pass over the data, since a small dataset's collator may mask at random
NON_FINITE_STEPS = 25  # in a row; a scaler has by then halved its scale as often
MASKED_STEPS = 100  # from the start, where the end of the data is not in sight


class Losses:
    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self.non_finite_steps = self.masked_steps = 0
        self.has_learned = False
        self.last_good_epoch: float | None = None

    def after_step(
        self, batches: Sequence[tuple[float, Any]], epoch: float | None, had_signal: bool
    ) -> Iterator[tuple[Signature, Sighting]]:
        """`batches` has the loss and the labels, if known, of each batch that the step accumulated.

        `had_signal` says that the step had a usable gradient, from another term of the loss if not from this one.
        """
        masked = sum(_is_masked(loss, labels) for loss, labels in batches)
        overflowed = sum(not math.isfinite(loss) and not _is_masked(loss, labels) for loss, labels in batches)
        is_barren = masked + overflowed == len(batches) and not had_signal
        self.has_learned |= not is_barren
        self.non_finite_steps = self.non_finite_steps + 1 if is_barren and overflowed else 0
        self.masked_steps = self.masked_steps + 1 if is_barren and not overflowed else 0
        if not is_barren or self.last_good_epoch is None:
            self.last_good_epoch = epoch
        # Two, since only then has a shuffled loader surely shown every sample.
        saw_all_data = epoch is not None and epoch - (self.last_good_epoch or 0) >= 2
        if overflowed:
            is_dead = self.non_finite_steps >= (FEWEST_STEPS if saw_all_data else NON_FINITE_STEPS)
            yield from self.spoiled_weights() or [self._non_finite(is_dead)]
        if masked:
            never_had_one = self.masked_steps >= MASKED_STEPS and not self.has_learned
            yield self._masked(never_had_one or (saw_all_data and self.masked_steps >= FEWEST_STEPS))

    def at_end(self) -> Iterator[tuple[Signature, Sighting]]:
        if seen := self.spoiled_weights():
            yield from seen
        elif self.non_finite_steps and not self.has_learned:
            yield self._non_finite(is_dead=True)
        elif self.masked_steps and not self.has_learned:
            yield self._masked(is_dead=True)

    def spoiled_weights(self) -> list[tuple[Signature, Sighting]]:
        names = spoiled({name: weight for name, weight in self.parts.parameters.items() if weight.requires_grad})
        sightings = listed("error", names, "weights now hold NaN or infinity", "权重已含有 NaN 或无穷大")
        return [(NON_FINITE, sighting) for sighting in sightings]

    def _non_finite(self, is_dead: bool) -> tuple[Signature, Sighting]:
        words = Text("the loss is not finite, whatever is logged", "无论日志如何显示，loss 都不是有限值")
        return NON_FINITE, Sighting(error_if(is_dead), words)

    def _masked(self, is_dead: bool) -> tuple[Signature, Sighting]:
        if is_dead:
            words = Text("no label in the last {count} steps", "最近 {count} 步没有任何标签")
            if self.masked_steps == 1:
                words = Text("no label in the only step", "仅有的一步没有任何标签")
            return LABELS_ALL_MASKED, Sighting("error", words.format(count=self.masked_steps))
        return LABELS_ALL_MASKED, Sighting("warning", Text("a whole batch has no label", "有一整批数据没有任何标签"))


def _is_masked(loss: float, labels: Any) -> bool:
    return (loss == 0 or not math.isfinite(loss)) and is_all_masked({"labels": labels})
