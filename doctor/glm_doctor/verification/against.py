"""Hold a model against its original. The yardstick is a right copy of the original, stored as the model is."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, median, median_low

from glm_doctor_quant.checkpoint.measuring import Comparison, Difference, Outputs
from glm_doctor_quant.common.text import Text

from ..findings import Bars
from ..signatures.model.measured import TOKENIZER_DIFFERS, WEIGHTS_DIFFER, WRONG_MERGE
from ..signatures.model.original import CHAT as TEMPLATE_CHANGED
from ..signatures.model.original import TOKENS as TOKENS_CHANGED
from ..signatures.signature import Sighting, error_if, some
from .chat import Chat, common_start, conversation
from .exam import CHAT, TEXTS
from .verdicts import Verdicts

MARGIN = 2.5  # times what the right copy loses. GPTQ moves weights up to twice as far as plain rounding does.
NOISE = 2e-4  # of a weight or a hidden state: float32's own, and that of a second rounding
ODD_TEXT = "def f(x):\n\treturn  x*1234.5  # <b>Café</b> ＡＢＣ 你好，World!\n\n"
LONG_CHAT = [*conversation("Hello", "Hi! How can I help?"), CHAT[0]]

AGREES = Text(
    "Against the original: KL {kl:.2g} nats a token, and the same next token {agreement:.1%} of the time. "
    "A right copy in this precision gives {expected_kl:.2g} and {expected_agreement:.1%}.",
    "与原模型相比：KL 散度为每个 token {kl:.2g} nats，下一个 token 有 {agreement:.1%} 相同。"
    "同样精度的正确副本为 {expected_kl:.2g} 和 {expected_agreement:.1%}。",
)
DRIFT = Text("How far each layer's result is from the original's:", "各层输出与原模型的相对偏差：")
PARTS_AT = Text(
    "they part at layer {layer}, by {drift:.2g} of the hidden state, where a right copy is off by {expected:.2g}",
    "从第 {layer} 层起出现分歧，偏差为隐藏状态的 {drift:.2g}，而正确副本的偏差为 {expected:.2g}",
)
PARTS_AT_THE_END = Text(
    "the layers agree, so they part at the last norm or the head: the median KL is {kl:.2g}, not {expected:.2g}",
    "各层一致，因此分歧出在最后的归一化层或输出层：KL 散度的中位数为 {kl:.2g}，而不是 {expected:.2g}",
)
OTHER_DEPTH = Text("it has {new} layers, and the original has {old}", "它有 {new} 层，而原模型有 {old} 层")
COMPARED = Text(
    "{compared:,} tensors compared with the original's; {changed:,} differ by more than rounding.",
    "与原模型比较了 {compared:,} 个张量，其中 {changed:,} 个的差异超出舍入误差。",
)
UNMATCHED = Text("No counterpart was found for {names}.", "{names} 没有找到对应的张量。")
NO_PAIRS = Text("the two checkpoints name their tensors differently", "两个检查点的张量命名不同")
THE_SAME = Text(
    "If this model should be a fine-tune, the fine-tune is not in it, or is smaller than its "
    "rounding; --adapter tells which.",
    "如果它应当是微调模型，那么微调结果不在其中，或者小于舍入误差；加上 --adapter 可以分辨。",
)
LIKE_A_TUNE = Text(
    "The weights differ as a fine-tune's do. Without --adapter, a right merge cannot be told from a wrong one, "
    "and only harm can be seen. If you did not fine-tune it, this is not its original.",
    "权重的差异像是微调造成的。不加 --adapter 就无法区分合并是否正确，只能看出有无损害。"
    "如果你没有微调过它，那么这不是它的原模型。",
)
MOVED_SCALES = Text(
    "AWQ or SmoothQuant moved scales between the tensors, so only the outputs can be compared",
    "AWQ 或 SmoothQuant 在张量之间转移了缩放系数，因此只能比较输出",
)
NOT_COMPARABLE = Text("a fine-tune rightly differs from its base", "微调模型本来就与基座不同")
SCALED = Text("{tensor} is {slope:.3g} times the original's", "{tensor} 是原模型的 {slope:.3g} 倍")
UNRELATED = Text(
    "{tensor} keeps only {slope:.0%} of the original's values", "{tensor} 只保留了原模型数值的 {slope:.0%}"
)
OFF = Text(
    "{tensor} is off by {error:.2%}, where rounding costs {cost:.2%}",
    "{tensor} 的偏差为 {error:.2%}，而舍入误差只有 {cost:.2%}",
)
HOLDS = Text("The model holds the adapter's change {times:.2f} times.", "模型中含有 {times:.2f} 份适配器的改动。")
TIMES = Text("it holds the adapter's change {times:.2f} times, in {names}", "{names} 中含有 {times:.2f} 份适配器的改动")
DROWNED = Text(
    "the adapter's change is too small to see under the model's rounding", "适配器的改动太小，被模型的舍入误差掩盖了"
)
OTHER_IDS = Text(
    "{what}: token {place} is {new}, and with the original it is {old}",
    "{what}：第 {place} 个 token 是 {new}，而原模型是 {old}",
)
A_TEXT, A_CHAT = Text("in a text", "文本中"), Text("in a conversation", "对话中")


def judge_tokenizers(new: Chat, old: Chat, verdicts: Verdicts) -> None:
    """What the settings show already is not said again."""
    verdicts.judge(TOKENIZER_DIFFERS, [])
    if verdicts.has_found(TOKENS_CHANGED):
        return
    texts = (text for text in (*TEXTS.values(), ODD_TEXT) if new.can_read(text) and old.can_read(text))
    cases = [(A_TEXT, new.tokenizer(text)["input_ids"], old.tokenizer(text)["input_ids"]) for text in texts]
    if new.has_format and old.has_format and not verdicts.has_found(TEMPLATE_CHANGED):
        cases += [(A_CHAT, new.prompt(messages), old.prompt(messages)) for messages in (CHAT[:1], LONG_CHAT)]
    for what, ours, theirs in cases:
        if ours != theirs:
            evidence = where_ids_part(what, (ours, new), (theirs, old))
            # New tokens, which a fine-tune may add, also cut a text otherwise.
            is_proof = what is A_TEXT and max(ours, default=0) < len(old.tokenizer)
            verdicts.judge(TOKENIZER_DIFFERS, [Sighting(error_if(is_proof), evidence)])
            return


def has_moved_scales(comparison: Comparison) -> bool:
    """AWQ and SmoothQuant divide a norm's weights by what they multiply the next layer's with."""
    norms = (one for one in comparison.differences if not one.is_matrix and one.tensor.endswith("weight"))
    return any(has_moved(one, MARGIN) for one in norms)


def where_ids_part(what: Text, new: tuple[list[int], Chat], old: tuple[list[int], Chat]) -> Text:
    place = common_start(new[0], old[0])
    tokens = (f"{ids[place : place + 1]} {chat.shown(ids[place : place + 1])!r}" for ids, chat in (new, old))
    return OTHER_IDS.format(what=what, place=place + 1, new=next(tokens), old=next(tokens))


def judge_tensors(comparison: Comparison, has_adapter: bool, verdicts: Verdicts) -> bool:
    """Whether the model is a fine-tune that is not known, so that its outputs may rightly differ."""
    every = comparison.differences
    if not every:
        verdicts.skip(WEIGHTS_DIFFER, NO_PAIRS)
        return False
    changed = [one for one in every if has_moved(one, MARGIN)]
    verdicts.note("tensors", COMPARED, compared=len(every), changed=len(changed))
    if comparison.unmatched:
        verdicts.lines.append(UNMATCHED.format(names=some(comparison.unmatched)))
    if has_adapter:
        changed = not_by_a_wrong_merge(every, changed, verdicts)
        verdicts.judge(WEIGHTS_DIFFER, [Sighting("error", how_it_differs(one)) for one in worst_first(changed)])
        return False
    tuned = as_if_tuned(every) & {*changed}
    odd = [one for one in changed if one not in tuned]
    verdicts.judge(
        WEIGHTS_DIFFER, [Sighting(error_if(_is_foreign(one)), how_it_differs(one)) for one in worst_first(odd)]
    )
    return bool(tuned) and not any(map(_is_foreign, odd))


def not_by_a_wrong_merge(
    every: Sequence[Difference], changed: list[Difference], verdicts: Verdicts
) -> list[Difference]:
    """Judge the merge, and return the changed tensors that its verdict does not explain."""
    if _judge_merge([one for one in every if one.adapted], verdicts):
        return [one for one in changed if not one.adapted or not _is_only_the_adapter(one)]
    return changed


def _judge_merge(adapted: Sequence[Difference], verdicts: Verdicts) -> bool:
    """Rounding is noise that points anywhere, so even int4 shows how far the weights moved along the adapter."""
    wrong = [one for one in adapted if abs(one.adapter_slope - 1) > 0.5 + _doubt([one])]
    if not adapted or _doubt(adapted) > 0.5:
        verdicts.skip(WRONG_MERGE, DROWNED)
        return False
    verdicts.note("merge", HOLDS, times=_times(adapted))
    if abs(_times(adapted) - 1) > 0.2 + _doubt(adapted):
        wrong = wrong or [*adapted]
    elif not any(one.error > MARGIN * one.cost or one.adapted > one.cost for one in wrong):
        wrong = []  # rounding took only some of the smallest changes
    if wrong:
        evidence = TIMES.format(times=_times(wrong), names=some([one.tensor for one in wrong]))
    verdicts.judge(WRONG_MERGE, [Sighting("error", evidence)] if wrong else [])
    return bool(wrong)


def _times(adapted: Sequence[Difference]) -> float:
    return sum(one.adapter_slope * one.adapted**2 for one in adapted) / sum(one.adapted**2 for one in adapted)


def _doubt(adapted: Sequence[Difference]) -> float:
    """Four standard errors of `_times`."""
    variance = sum(one.cost**2 / one.values * one.adapted**2 for one in adapted)
    return 4 * math.sqrt(variance) / sum(one.adapted**2 for one in adapted)


def _is_only_the_adapter(one: Difference) -> bool:
    rest = one.error**2 - ((one.adapter_slope - 1) * one.adapted) ** 2
    return rest < (MARGIN * one.cost + 0.01 * one.error) ** 2


def has_moved(one: Difference, margin: float) -> bool:
    if one.error > margin * one.cost + NOISE * one.length:
        return True
    # Even int4's large error hardly shrinks a tensor: by no more than the square of its share.
    is_off = abs(one.slope - 1) * one.length**2 > 0.05 * one.length**2 + 2 * one.cost**2
    # Calibration may clip its largest values, which shrinks it a little more, and does not scale the rest.
    return is_off and _is_foreign(one)


def _is_scaled(one: Difference) -> bool:
    return ((one.slope - 1) * one.length) ** 2 > 0.8 * (one.error**2 - one.cost**2)


def _is_foreign(one: Difference) -> bool:
    """Training adds to a weight, and leaves the old values in it. A fault replaces or rescales them."""
    if one.tensor.endswith("bias"):  # it starts near zero, so training may take it anywhere
        return _is_scaled(one) and abs(one.slope - 1) > 0.25
    return abs(one.slope - 1) > 0.25 or (one.is_matrix and _is_scaled(one))


def as_if_tuned(every: Sequence[Difference]) -> set[Difference]:
    """Training moves the same tensor in several layers, and about as far in each."""
    roles = defaultdict(list)
    for one in every:
        if has_moved(one, 1.2) and not _is_foreign(one):
            roles[one.role].append(one)
    if not any(len(alike) > 1 and alike[0].is_matrix for alike in roles.values()):
        return set()
    tuned: set[Difference] = set()
    for alike in roles.values():
        usual = median_low(one.error for one in alike)
        is_in_one_layer = len(alike) == 1 and alike[0].role != alike[0].tensor
        if not is_in_one_layer:
            tuned.update(one for one in alike if not one.is_matrix or one.error < 10 * usual)
    return tuned


def worst_first(differences: Sequence[Difference]) -> list[Difference]:
    return sorted(differences, key=lambda one: -one.error / (one.length or 1))


def how_it_differs(one: Difference) -> Text:
    if _is_scaled(one):
        return SCALED.format(tensor=one.tensor, slope=one.slope)
    if one.slope < 0.75:
        return UNRELATED.format(tensor=one.tensor, slope=max(one.slope, 0))
    return OFF.format(tensor=one.tensor, error=one.error / (one.length or 1), cost=one.cost / (one.length or 1))


def differences_in_outputs(runs: dict[str, Outputs], verdicts: Verdicts) -> list[Sighting]:
    original, model, copy = runs["original"], runs["model"], runs["copy"]
    kl, expected_kl = ([value for row in one.divergences.values() for value in row] for one in (model, copy))
    agreement, expected = (_agreement(one, original) for one in (model, copy))
    values = {"kl": max(fmean(kl), 0), "expected_kl": max(fmean(expected_kl), 0)}
    verdicts.note("against", AGREES, **values, agreement=agreement, expected_agreement=expected)
    # Medians, because one token that a mixture of experts routes otherwise is no fault.
    drifts, costs = ([median(layer) for layer in one.drifts.values()] for one in (model, copy))
    parted = [layer for layer, drift in enumerate(drifts) if drift > MARGIN * costs[layer] + NOISE]
    verdicts.measurements["against"]["first_layer"] = parted[0] if parted else None
    bars = {str(layer): round(drift, 7) for layer, drift in enumerate(drifts)}
    verdicts.pictures.append(Bars("drift", DRIFT, bars, marked=tuple(map(str, parted[:1]))))
    evidence = []
    if model.layers != original.layers:
        evidence.append(OTHER_DEPTH.format(new=model.layers, old=original.layers))
    if parted:
        evidence.append(PARTS_AT.format(layer=parted[0], drift=drifts[parted[0]], expected=costs[parted[0]]))
    if not evidence and median(kl) > MARGIN**2 * median(expected_kl) + NOISE:  # KL goes with the square of an error
        evidence.append(PARTS_AT_THE_END.format(kl=median(kl), expected=median(expected_kl)))
    matters = fmean(kl) > fmean(expected_kl) + 0.01
    return [Sighting(error_if(matters), words) for words in evidence]


def compute_alike(outputs: Outputs) -> bool:
    """Whether a run gave what the run before it gave."""
    kl = [value for row in outputs.divergences.values() for value in row]
    return max(median(kl), *map(median, outputs.drifts.values())) < NOISE


def _agreement(one: Outputs, other: Outputs) -> float:
    return fmean(
        ours == theirs for index, row in one.guesses.items() for ours, theirs in zip(row, other.guesses[index])
    )
