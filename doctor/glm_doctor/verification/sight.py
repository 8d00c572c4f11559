"""Whether a model that takes images sees them. All else in `verify` runs on text, which never reaches the tower."""

from __future__ import annotations

from typing import Any

import torch

from glm_doctor_fixes.patches import free_memory
from glm_doctor_quant.common.text import Text
from glm_doctor_quant.common.towers import tower_of

from ..probes.live.images import SIDE, with_image
from ..signatures.model.vision import IMAGE_IGNORED
from ..signatures.signature import Sighting, listed
from .verdicts import Verdicts

MOST_PATCHES = 1024  # without a roomy GPU. GLM-4V has 6,400, which a CPU would need many minutes for.
ROOMY = 8 << 30
NO_CHANGE = 1e-5  # of the largest logit

CHANGES = Text(
    "Another image changes the logits by up to {change:.3g}.", "换一张图像，logits 的最大变化为 {change:.3g}。"
)
SAME = Text("two different images give the same prediction", "两张不同的图像给出了相同的预测")
NOT_FINITE = Text("with an image, the logits are not finite", "输入图像后 logits 不是有限值")
NEEDS_GPU = Text("its images are too large to run without a GPU of 8 GiB", "其图像太大，需要 8 GiB 显存的 GPU 才能运行")
UNKNOWN_FORM = Text("glm-doctor does not know how this model takes an image", "不知道该模型如何接收图像")


@torch.no_grad()
def judge_sight(streamed: Any, ids: list[int], verdicts: Verdicts) -> None:
    model = streamed.model
    if not (tower := tower_of(model.config.to_dict(), SIDE)):
        return
    if absent := [name for name, _ in model.named_parameters() if name not in streamed.stored]:
        verdicts.judge(IMAGE_IGNORED, listed("error", absent, "absent, or of another shape", "不存在或形状不同"))
        return
    has_room = free_memory(streamed.device.type) > ROOMY
    if tower.patches > MOST_PATCHES and not has_room:
        verdicts.skip(IMAGE_IGNORED, NEEDS_GPU)
        return
    predictions = []
    for seed in range(2):
        if not (inputs := with_image(model, ids, seed)):
            verdicts.skip(IMAGE_IGNORED, UNKNOWN_FORM)
            return
        predictions.append(model(**inputs, use_cache=False, return_dict=True).logits[0, -1].clone())
    change = (predictions[0] - predictions[1]).abs().max()
    if not change.isfinite():
        verdicts.judge(IMAGE_IGNORED, [Sighting("error", NOT_FINITE)])
        return
    verdicts.note("image", CHANGES, change=float(change))
    is_blind = change <= NO_CHANGE * predictions[0].abs().max()
    verdicts.judge(IMAGE_IGNORED, [Sighting("error", SAME)] if is_blind else [])
