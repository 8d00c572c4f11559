"""Notice an autocast block around the whole loop, which hides every update from the forward pass."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import nn

from glm_doctor_fixes.patches import Canary, drops_casts
from glm_doctor_quant.common.text import Text

from ..probes.live.parts import Parts
from ..signatures.live.precision import WHOLE_LOOP_AUTOCAST
from ..signatures.signature import Sighting, Signature


class StaleCasts:
    def __init__(self, parts: Parts) -> None:
        self.canary = Canary()
        # Only the casts of fp32 weights are kept, and only matrix products cast.
        weights = (module.weight for module in parts.modules.values() if isinstance(module, nn.Linear))
        is_at_risk = any(weight.requires_grad and weight.dtype == torch.float32 for weight in weights)
        self.steps_left = 2 if is_at_risk else 0

    def after_step(self) -> Iterator[tuple[Signature, Sighting]]:
        if self.steps_left and not drops_casts():
            self.steps_left -= 1
            if self.canary.is_stale():
                words = Text("a cast from before the last update is still in use", "上一次更新之前的转换结果仍在使用")
                yield WHOLE_LOOP_AUTOCAST, Sighting("error", words)
            self.canary.renew()
