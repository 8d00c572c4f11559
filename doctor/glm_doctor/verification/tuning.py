"""What a fine-tune did to a model: nothing, what it was meant to, or harm."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import fmean

from glm_doctor_quant.checkpoint.measuring import Outputs
from glm_doctor_quant.common.text import Text

from ..signatures.model.measured import DAMAGED, HARDLY_CHANGED
from ..signatures.signature import Sighting, error_if
from .exam import Exam
from .verdicts import Verdicts

UNMOVED = 0.002  # KL, in nats a token
LEARNT = 0.9  # of the loss on the data

ON_TEXT = Text(
    "The fine-tune moves the predictions on general text by a KL of {kl:.2g} nats a token.",
    "在通用文本上，微调使预测偏移了每个 token {kl:.2g} nats（KL 散度）。",
)
TEXT_LOSS = Text(
    "the loss on general text went from {before:.3f} to {after:.3f}",
    "通用文本上的 loss 从 {before:.3f} 变为 {after:.3f}",
)
DATA_LOSS = Text(
    "the loss on the data went from {before:.3f} to {after:.3f}", "数据上的 loss 从 {before:.3f} 变为 {after:.3f}"
)
MOVED = Text(
    "on general text, the KL from the base model is only {kl:.2g}", "在通用文本上，与基座模型的 KL 散度只有 {kl:.2g}"
)
STOPS_NO_MORE = Text(
    "after a complete answer, the chance of the end token fell from {before:.0%} to {after:.2%}",
    "在完整的回答之后，出现结束符的概率从 {before:.0%} 降到了 {after:.2%}",
)
NOT_ITS_FORM = Text(
    "Check that this is its data, and that training used the prompt format of the sample in this report.",
    "请确认这就是它的训练数据，并且训练时使用的正是本报告中样本的提示词格式。",
)
VERDICTS = {
    "damaged": Text("The fine-tune damaged the model: {why}.", "微调损坏了模型：{why}。"),
    "learnt": Text("The fine-tune learnt the data: {why}.", "微调学会了这些数据：{why}。"),
    "unchanged": Text("The fine-tune hardly changed the model: {why}.", "微调几乎没有改变模型：{why}。"),
    "not_learnt": Text(
        "The fine-tune changed the model, but did not learn this data: {why}.",
        "微调改变了模型，但没有学会这些数据：{why}。",
    ),
    "changed": Text(
        "The fine-tune changed the model, and no harm was seen. Add --data FILE to see whether it learnt its data.",
        "微调改变了模型，未发现损害。加上 --data 文件，可以知道它是否学会了训练数据。",
    ),
}
NOT_FLUENT = Text("the base model predicts no general text to begin with", "基座模型本来就不会预测通用文本")


def judge_tuning(exam: Exam, base: Outputs, tuned: Outputs, kl: dict[int, list[float]], verdicts: Verdicts) -> None:
    """`kl` is between the two."""
    general_kl = fmean(exam.scored(kl, *exam.general))
    verdicts.note("tuning", ON_TEXT, kl=general_kl)
    if language := exam.best_language(base):
        verdicts.measurements["tuning"]["text_loss"] = [exam.loss(outputs, language) for outputs in (base, tuned)]
    else:
        verdicts.skip(DAMAGED, NOT_FLUENT)
    harm = [*_harm(exam, base, tuned)]
    if exam.parts["data"]:
        before, after = verdicts.measurements["tuning"]["data_loss"] = [exam.loss(one, "data") for one in (base, tuned)]
        why = DATA_LOSS.format(before=before, after=after)
        if after < LEARNT * before:
            verdict = "learnt"
        else:
            verdict = "unchanged" if fmean(exam.scored(kl, "data")) < (1 - LEARNT) * before else "not_learnt"
        if _is_much_worse(before, after):
            harm.append(Sighting("warning", why, NOT_ITS_FORM))
    else:
        why = MOVED.format(kl=general_kl)
        verdict = "unchanged" if general_kl < UNMOVED else "changed"
    if verdict == "learnt" or not harm:
        verdicts.note("tuning", VERDICTS[verdict], verdict=verdict, why=why)
    if harm:
        verdicts.note("tuning", VERDICTS["damaged"], verdict="damaged", why=harm[0].evidence)
    verdicts.judge(DAMAGED, harm)
    is_idle = verdict in ("unchanged", "not_learnt") and not harm
    advice = NOT_ITS_FORM if exam.parts["data"] else None
    verdicts.judge(HARDLY_CHANGED, [Sighting("warning", why, advice)] if is_idle else [])


def _is_much_worse(loss_before: float, loss_after: float) -> bool:
    return loss_after > max(1.5 * loss_before, loss_before + 0.5)


def _harm(exam: Exam, base: Outputs, tuned: Outputs) -> Iterator[Sighting]:
    if not (language := exam.best_language(base)):
        return
    before, after = (exam.loss(outputs, language) for outputs in (base, tuned))
    if _is_much_worse(before, after):
        yield Sighting(error_if(not exam.best_language(tuned)), TEXT_LOSS.format(before=before, after=after))
    if "chat" in exam.parts:
        before, after = map(exam.chance_of_ending, (base, tuned))
        if before > 0.3 and after < 0.003:
            yield Sighting("warning", STOPS_NO_MORE.format(before=before, after=after))
