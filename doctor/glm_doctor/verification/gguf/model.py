"""Judge a file's settings and tensors by those of a right file."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from glm_doctor_quant.checkpoint.measuring import Difference, gguf
from glm_doctor_quant.common.text import DoctorError, Text

from ...signatures.signature import Sighting, error_if, listed, some
from .. import against
from ..examination import Request
from ..verdicts import Verdicts
from .failures import CONFIG, MISSING, WEIGHTS_DIFFER

MARGIN = 4  # times what plain rounding loses in the same groups. GPTQ can lose more than twice that.
SHORT_CONTEXT = 2048
SETTINGS = Text(
    "{compared} settings compared with the original's; {changed} differ.",
    "与原模型比较了 {compared} 项设置，其中 {changed} 项不同。",
)
STATED = Text("{name} is {new}, and the original has {old}", "{name} 是 {new}，而原模型是 {old}")
ASSUMED = Text(
    "{name} is not stated, so llama.cpp takes {new}, and the original has {old}",
    "文件中没有 {name}，llama.cpp 会使用 {new}，而原模型是 {old}",
)
ABSENT = Text("{name} is absent, and the original has {old}", "文件中没有 {name}，而原模型是 {old}")
MISSHAPEN = Text("{name} has the shape {new}, and not {old}", "{name} 的形状是 {new}，而应为 {old}")
STRAYS = Text(
    "{tensor} has other values in {rows:,} of its rows, from {first:,} to {last:,}",
    "{tensor} 的第 {first:,} 至 {last:,} 行中有 {rows:,} 行的数值不同",
)
ROTATED = Text(
    "Only queries and keys differ, so the converter probably ordered their rows for another kind of rope.",
    "只有 query 和 key 不同，转换程序很可能按另一种 rope 排列了它们的行。",
)
LIKE_A_TUNE = Text(
    "The two differ as a fine-tune and its base do. If the folder is the fine-tune, the file was made without it. "
    "If the file is, give the merged folder as --against, or add --adapter.",
    "两者的差异像是微调模型与其基座之间的差异。如果目录是微调模型，那么文件中没有这次微调；"
    "如果文件是微调模型，请把合并后的目录传给 --against，或加上 --adapter。",
)
OTHER_CODES = Text(
    "other tensors have exactly the codes that rounding the original gives, and these do not: {names}",
    "其他张量的编码与原模型舍入的结果完全一致，而这些不一致：{names}",
)
UNDER_THE_ROUNDING = Text(
    "A fine-tune that is smaller than the file's rounding can go unseen. `--against BASE --adapter DIR` finds it.",
    "小于文件舍入误差的微调可能无法察觉。使用 `--against 基座 --adapter 目录` 可以确认。",
)


def judge_settings(stated: Mapping[str, Any], wanted: Mapping[str, Any], verdicts: Verdicts) -> None:
    new, old = gguf.settings_in_use(stated), gguf.settings_in_use(wanted)
    changed = [name for name in old if not _are_alike(new.get(name), old[name])]
    if "positions" in changed:  # the rope's settings are then of no account
        changed = [name for name in changed if not name.startswith("rope.")]
    verdicts.note("settings", SETTINGS, compared=len(old), changed=len(changed))
    sightings = []
    for name in changed:
        key, value = f"{stated.get(gguf.ARCHITECTURE)}.{name}", new.get(name)
        words = STATED if key in stated else ASSUMED
        if value is None:
            words = ABSENT
        # Another length changes no number, but llama-server keeps every conversation within it.
        is_mild = name == "context_length" and isinstance(value, int) and value >= min(old[name], SHORT_CONTEXT)
        sightings.append(
            Sighting(error_if(not is_mild), words.format(name=key, new=_shown(value), old=_shown(old[name])))
        )
    verdicts.judge(CONFIG, sightings)


def _are_alike(new: Any, old: Any) -> bool:
    if isinstance(old, float) and isinstance(new, (int, float)):
        return math.isclose(new, old, rel_tol=1e-5)  # a file has it in float32
    return bool(new == old)


def _shown(value: Any) -> str:
    return f"{value:.7g}" if isinstance(value, float) else str(value)[:80]


def judge_tensors(
    comparison: gguf.TensorComparison, not_finite: Collection[str], request: Request, verdicts: Verdicts
) -> None:
    shapes = (MISSHAPEN.format(name=name, new=new, old=old) for name, (new, old) in comparison.misshapen.items())
    verdicts.judge(MISSING, listed("error", comparison.absent, "absent", "不存在"))
    verdicts.judge(MISSING, [Sighting("error", words) for words in shapes])
    verdicts.judge(WEIGHTS_DIFFER, listed("error", comparison.extra, "not in the original", "原模型中没有"))
    every = [one for one in comparison.differences if one.tensor.partition("[")[0] not in not_finite]
    if broken := next((one.tensor for one in every if not math.isfinite(one.length)), None):
        raise DoctorError(
            f"{request.original} has NaN or infinity in the weight for {broken}, so nothing can be compared with it",
            f"{request.original} 中与 {broken} 对应的权重含有 NaN 或无穷大，无法与之比较",
        )
    changed = [one for one in every if against.has_moved(one, MARGIN) or one.strays]
    verdicts.note("tensors", against.COMPARED, compared=len(every), changed=len(changed))
    if request.adapter:
        changed = against.not_by_a_wrong_merge(every, changed, verdicts)
    verdicts.judge(WEIGHTS_DIFFER, _sightings(changed, every))
    if changed or request.adapter or not comparison.is_quantized:
        return
    if names := _rounded_from_other_values(every, comparison.plain_shares):
        verdicts.judge(WEIGHTS_DIFFER, [Sighting("warning", OTHER_CODES.format(names=some(names)), LIKE_A_TUNE)])
    else:
        verdicts.lines.append(UNDER_THE_ROUNDING)


def _rounded_from_other_values(every: list[Difference], shares: Mapping[str, float]) -> list[str]:
    """Plain rounding has one result. If a role has it in every block, the file was made so, and the rest should too."""
    rounded = [one for one in every if one.tensor in shares and one.error > one.cost / 4]  # others kept their codes
    roles = {one.role for one in rounded} - {one.role for one in rounded if shares[one.tensor] < 0.99}
    return [one.tensor for one in rounded if shares[one.tensor] < 0.9] if roles else []


def _sightings(changed: list[Difference], every: list[Difference]) -> Iterator[Sighting]:
    advice = None
    if len(changed) > 1 and against.as_if_tuned(every) >= {*changed}:
        advice = LIKE_A_TUNE
    elif len(changed) > 1 and all(one.tensor.endswith(gguf.ROTATED) for one in changed):
        advice = ROTATED
    for one in against.worst_first(changed):
        if one.strays and (one.strays.share <= 0.25 or not against.has_moved(one, MARGIN)):
            yield Sighting("error", STRAYS.format(tensor=one.tensor, **one.strays._asdict()), advice)
        else:
            yield Sighting("error", against.how_it_differs(one), advice)
