"""What the guard does when a script generates. It says each thing once, and never stops the script."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

from glm_doctor_fixes.patches import stop_ids, watch_generation
from glm_doctor_quant.common.text import Text

from .messages import faults_reported, ignored, language, say_findings, say_repaired

RUNAWAY, NON_FINITE = "runaway-or-garbage-output", "non-finite-loss-or-logits"
STOPS_AT = Text(
    "{model} has lost stop ids, so `generate` now also stops at {tokens}; `glm-doctor fix` repairs its files",
    "{model} 丢失了停止 id，现在 `generate` 也会在 {tokens} 处停止；可用 `glm-doctor fix` 修复其文件",
)
WENT_ON = Text(
    "`generate` went on after {token}, since `eos_token_id` lacks {id}",
    "`eos_token_id` 中缺少 {id}，因此 `generate` 在 {token} 之后仍继续生成",
)
GARBAGE = Text(
    "{model} gives logits that are not finite in {dtype}, so its output is garbage",
    "{model} 在 {dtype} 下算出的 logits 不是有限值，因此输出是乱码",
)
VERIFY = Text(
    "`glm-doctor verify` on its folder finds the weight or layer.",
    "对其目录运行 `glm-doctor verify` 可以找出是哪个权重或层。",
)
WIDER = Text("Load it in bfloat16 or float32. {verify}", "请以 bfloat16 或 float32 加载它。{verify}").format(
    verify=VERIFY
)


def guard_generation(generation: Any) -> None:
    watch_generation(generation.GenerationMixin, lambda model: _lost_ids(_name(model)), _Watcher)


class _Watcher:
    """A logits processor that changes nothing. `generate` waits for the GPU at each token anyway."""

    def __init__(self, model: Any, settings: Any) -> None:
        self.model, self.prompt_length = model, math.inf
        stops, padding = stop_ids(settings), getattr(settings, "pad_token_id", None)
        ends = _stops(_name(model))[0] if stops else {}
        self.passed_ends = {id: token for token, id in ends.items() if id not in stops and id != padding}

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        if not math.isfinite(scores.max().item()):  # which is NaN if any of them is
            dtype = str(self.model.dtype).removeprefix("torch.")
            _warn(
                NON_FINITE,
                GARBAGE.format(model=_name(self.model), dtype=dtype),
                WIDER if dtype == "float16" else VERIFY,
            )
        self.prompt_length = min(self.prompt_length, input_ids.shape[-1])
        if self.passed_ends and input_ids.shape[-1] > self.prompt_length:
            for id in self.passed_ends.keys() & input_ids[:, -1].tolist():
                _warn(RUNAWAY, WENT_ON.format(token=self.passed_ends[id], id=id))
        return scores


def _name(model: Any) -> str:
    return str(getattr(getattr(model, "config", None), "_name_or_path", "") or "")


@cache
def _stops(name: str) -> tuple[dict[str, int], dict[str, int]]:
    """The tokens that end this model's replies, and those of them that its files do not stop at."""
    with faults_reported("generate"):
        from glm_doctor_fixes import reply_ends

        from ..probes.target.model_folder import ModelFolder

        if name and RUNAWAY not in ignored() and (folder := ModelFolder.find(name)):
            return reply_ends(folder.settings)
    return {}, {}


@cache
def _lost_ids(name: str) -> list[int]:
    _, lost = _stops(name)
    if lost:
        say_repaired(RUNAWAY, STOPS_AT.format(model=name, tokens=", ".join(lost)))
    return [*lost.values()]


@cache
def _warn(id: str, evidence: Text, remedy: Text | None = None) -> None:
    with faults_reported("generate"):
        from ..diagnose import finding
        from ..signatures import SIGNATURES
        from ..signatures.signature import Sighting

        if id not in ignored():
            sightings = [Sighting("warning", evidence)]
            say_findings([finding(SIGNATURES[id], sightings, language(), "confirmed", remedy=remedy)])
