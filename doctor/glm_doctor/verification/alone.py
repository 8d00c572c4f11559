"""What a model's numbers say without another model to compare it with."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from statistics import fmean

from glm_doctor_quant.checkpoint.measuring import Damage, Outputs, Peak
from glm_doctor_quant.common.text import Text

from ..findings import Bars, Severity
from ..signatures import SIGNATURES
from ..signatures.model.measured import FP16_OVERFLOW, NOT_FINITE, POOR, ZEROED
from ..signatures.signature import Sighting, error_if
from .exam import Exam
from .verdicts import Verdicts

NAN_OUTPUT = SIGNATURES["non-finite-loss-or-logits"]
RUNAWAY = SIGNATURES["runaway-or-garbage-output"]
FP16_LIMIT = 65504
GARBLED = 1.8  # bits a byte; about what word frequencies alone give
TOO_SMALL = 10_000_000  # weights in the blocks of a model that need not know any language

ROWS = Text("{tensor}, rows {first_row:,} to {last_row:,}", "{tensor} 的第 {first_row:,} 至 {last_row:,} 行")
WHOLE = Text(
    "Weights: {tensors:,} tensors read; {damaged:,} damaged.",
    "权重：读取了 {tensors:,} 个张量，其中 {damaged:,} 个损坏。",
)
PEAK = Text(
    "Largest activation: {peak:,.0f}, which is {share:.1%} of fp16's limit, at {module}.",
    "最大激活值：{peak:,.0f}，为 fp16 上限的 {share:.1%}，位于 {module}。",
)
HEADROOM = Text(
    "Largest activation in each layer; a full bar is fp16's limit:", "各层的最大激活值（满格为 fp16 的上限）："
)
REACHES = Text("{module} reaches {value:,.0f}; the dtype is {dtype}", "{module} 达到 {value:,.0f}；数据类型为 {dtype}")
NEAR = Text(
    "{module} reaches {value:,.0f} on a short text; another text may overflow",
    "{module} 在短文本上已达到 {value:,.0f}；换一段文本就可能溢出",
)
STARTS = Text("even in float32; it starts at {module}", "即使在 float32 下也是如此；始于 {module}")
BITS = {
    "english": Text("English text: {english:.2f} bits a byte.", "英文文本：每字节 {english:.2f} 比特。"),
    "chinese": Text("Chinese text: {chinese:.2f} bits a byte.", "中文文本：每字节 {chinese:.2f} 比特。"),
}
DATA_LOSS = Text("Loss on the data: {loss:.3f}, on {run} samples.", "在数据上的 loss：{loss:.3f}（{run} 条样本）。")
NEEDS_BITS = Text(
    "it needs {bits:.2f} bits a byte in its better language, where a trained model needs about 1 or less",
    "在它较擅长的语言上每字节也需要 {bits:.2f} 比特，而训练好的模型约为 1 或更低",
)
GUESSES = Text(
    "it is never sure of a token, as if it had not been trained", "它对任何 token 都没有把握，就像从未训练过"
)
COPIES = Text(
    "it does continue a repeated text, so its layers work; its tokenizer may be another model's",
    "它能续写重复的文本，说明各层工作正常；分词器可能属于另一个模型",
)
NO_TOKENIZER = Text("it has no tokenizer for English or Chinese", "它没有能处理英文或中文的分词器")
SMALL = Text(
    "so small a model may know only its own task; give that with --data",
    "这么小的模型可能只会自己的任务；请用 --data 提供该任务的数据",
)
AS_THE_ORIGINAL = Text("the model that it is compared with is no better", "与之比较的模型也不比它好")
NO_CHAT = Text("the model has no chat format", "模型没有对话格式")
NOT_A_CHAT_MODEL = Text(
    "the model does not end a turn, so it may be a base model", "模型不会结束一轮对话，可能是基座模型"
)
ENDS = Text(
    "It ends a turn with {token} (id {id}); its stop ids are {stops}.",
    "它以 {token}（id {id}）结束一轮对话；停止 id 为 {stops}。",
)
NOT_A_STOP = Text(
    "a turn ends with {token} (id {id}), and the stop ids are {stops}",
    "一轮对话以 {token}（id {id}）结束，而停止 id 是 {stops}",
)
ADD_IT = Text(
    "Add {id} to `eos_token_id` in generation_config.json.", "把 {id} 加入 generation_config.json 的 `eos_token_id`。"
)


def judge_weights(damage: Sequence[Damage], tensors: int, verdicts: Verdicts) -> None:
    def seen(kind: str, severity: Severity) -> list[Sighting]:
        return [Sighting(severity, ROWS.format(**found._asdict())) for found in damage if found.kind == kind]

    verdicts.judge(NOT_FINITE, seen("not_finite", "error"))
    verdicts.judge(ZEROED, seen("cut", "error") + seen("empty_rows", "warning"))
    verdicts.note("weights", WHOLE, tensors=tensors, damaged=len({found.tensor for found in damage}))


def judge_activations(outputs: Outputs, dtype: str, verdicts: Verdicts) -> bool:
    """Whether they are finite. If not, nothing else can be measured."""
    peaks = [*outputs.peaks.values()]
    if broken := outputs.first_not_finite:
        if not verdicts.has_found(NOT_FINITE):
            verdicts.judge(NAN_OUTPUT, [Sighting("error", STARTS.format(module=broken))])
        return False
    verdicts.judge(NAN_OUTPUT, [])
    largest = max(peaks, key=lambda peak: peak.value)
    verdicts.note("activations", PEAK, peak=largest.value, share=largest.value / FP16_LIMIT, module=largest.module)
    verdicts.judge(FP16_OVERFLOW, _overflows(peaks, largest, dtype))
    return True


def draw_headroom(outputs: Outputs, verdicts: Verdicts) -> None:
    layers: dict[str, float] = {}
    for value, _, layer in outputs.peaks.values():
        if layer is not None:
            layers[str(layer)] = max(value, layers.get(str(layer), 0))
    verdicts.pictures.append(Bars("headroom", HEADROOM, layers, limit=FP16_LIMIT))


def _overflows(peaks: list[Peak], largest: Peak, dtype: str) -> Iterator[Sighting]:
    if first := next((peak for peak in peaks if peak.value > FP16_LIMIT), None):
        yield Sighting(error_if(dtype == "float16"), REACHES.format(**first._asdict(), dtype=dtype))
    elif largest.value > FP16_LIMIT / 2:
        yield Sighting("warning" if dtype == "float16" else "info", NEAR.format(**largest._asdict()))


def judge_prediction(exam: Exam, outputs: Outputs, other: Outputs | None, size: int, verdicts: Verdicts) -> None:
    """`other` is the original or the base model, and `size` the number of weights in the blocks."""
    bits = exam.bits_a_byte(outputs)
    for name, value in bits.items():
        verdicts.note("bits_a_byte", BITS[name], **{name: value})
    knows_the_data = False
    if exam.parts["data"]:
        loss = exam.loss(outputs, "data")
        verdicts.note("data", DATA_LOSS, loss=loss, run=len(exam.parts["data"]))
        knows_the_data = loss < math.log(outputs.vocabulary) / 4
    if exam.best_language(outputs) or knows_the_data:
        verdicts.judge(POOR, [])
    elif not bits:
        verdicts.skip(POOR, NO_TOKENIZER)
    elif other and not exam.best_language(other) and size < TOO_SMALL:
        verdicts.skip(POOR, AS_THE_ORIGINAL)
    else:
        evidence = [NEEDS_BITS.format(bits=min(bits.values()))]
        if fmean(exam.scored(outputs.confidences, *bits)) < 0.02:
            evidence.append(GUESSES)
        elif size < TOO_SMALL:
            verdicts.skip(POOR, SMALL)
            return
        elif "english" in bits and exam.copies(outputs):
            evidence.append(COPIES)
        is_proof = size >= TOO_SMALL and min(bits.values()) > GARBLED and COPIES not in evidence
        verdicts.judge(POOR, [Sighting(error_if(is_proof), words) for words in evidence])


def judge_stopping(exam: Exam, outputs: Outputs, stops: set[int], verdicts: Verdicts) -> None:
    """By what the model says after a complete answer. If it is too weak to say, by its chat format."""
    if exam.chat is None or "chat" not in exam.parts or exam.chat.end is None:
        verdicts.skip(RUNAWAY, NO_CHAT)
        return
    index = exam.parts["chat"][0]
    guess = outputs.guesses[index][-1]
    is_sure = guess in exam.chat.special and outputs.confidences[index][-1] > 0.3
    end = guess if is_sure else exam.chat.end
    if not is_sure and end not in stops and exam.best_language(outputs) and exam.chance_of_ending(outputs) < 0.01:
        verdicts.skip(RUNAWAY, NOT_A_CHAT_MODEL)
        return
    values = {"token": exam.chat.shown([end]), "id": end, "stops": sorted(stops)}
    verdicts.note("stopping", ENDS, **values)
    sighting = Sighting(error_if(is_sure), NOT_A_STOP.format(**values), ADD_IT.format(id=end))
    verdicts.judge(RUNAWAY, [] if end in stops else [sighting])
