"""What training would make of a user's data."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import groupby
from statistics import median
from typing import Any, NamedTuple

from glm_doctor_quant.common.text import DoctorError, Text

from ..findings import Severity
from ..signatures import SIGNATURES
from ..signatures.model.measured import CUT_SAMPLES, EMPTY_SAMPLES, NO_END
from ..signatures.signature import Sighting, some
from .chat import Chat, Sample
from .data_file import Record
from .verdicts import Verdicts

BEYOND_THE_TABLE = SIGNATURES["token-id-out-of-range"]
MOST_EXAMINED = 20_000
TOKENS_TO_RUN = 1024
LONGEST_RUN = 512
LONGEST_SHOWN = 400  # characters of each part of a sample

COUNTED = Text(
    "Data: {examined:,} of {samples:,} samples examined. The median has {median:,.0f} tokens, and the longest "
    "{longest:,}. Empty: {empty:,}. Cut off: {cut_off:,}. Without the end token: {no_end:,}.",
    "数据：检查了 {samples:,} 条样本中的 {examined:,} 条，长度中位数为 {median:,.0f} 个 token，最长 {longest:,} 个。"
    "空样本 {empty:,} 条，被截断 {cut_off:,} 条，缺少结束符 {no_end:,} 条。",
)
SHOWN = Text("Sample {number}, as the model sees it:", "第 {number} 条样本在模型眼中的样子：")
JOINED = Text(
    "The model has no chat format that this transformers can apply, so the turns are only joined.",
    "模型没有当前 transformers 能应用的对话格式，因此各轮内容只是简单拼接。",
)
PARTS = {True: Text("  trained | {text}", "  训练   | {text}"), False: Text("  masked  | {text}", "  屏蔽   | {text}")}
WHICH = Text(
    "{count:,} of {total:,} {fault}: number {numbers}", "{total:,} 条中有 {count:,} 条{fault}：第 {numbers} 条"
)
FAULTS = {
    "empty": Text("have no answer", "没有回答"),
    "unreadable": Text("are in a form that cannot be used", "的格式无法使用"),
    "cut_off": Text("have more than {length:,} tokens", "超过 {length:,} 个 token"),
    "all_cut": Text("lose their whole answer at {length:,} tokens", "在 {length:,} 个 token 处截断后回答全部丢失"),
    "beyond": Text("have an id beyond the model's {rows:,} tokens", "含有超出模型词表（{rows:,}）的 id"),
    "no_end": Text("do not end with a trained {end}", "没有以参与训练的 {end} 结尾"),
}
LEFT_TO_TRAINING = Text(
    "Neither the data nor a chat template ends the last answer with {end}. It was added here, as most trainers do.",
    "数据和对话模板都不会在最后一条回答后写上 {end}；这里像多数训练框架那样补上了它。",
)


class Limits(NamedTuple):
    length: int  # where training cuts a sample
    rows: int  # of the embeddings
    stops: set[int]


def examine_data(
    records: Sequence[Record],
    chat: Chat | None,
    limits: Limits,
    verdicts: Verdicts,
    progress: Callable[[int, int], object],
) -> list[Sample]:
    """Count what is wrong with the samples, show one, and return a few for the model to run."""
    length, rows, stops = limits
    numbers = _spread(range(1, len(records) + 1), MOST_EXAMINED)
    faults: dict[str, list[int]] = defaultdict(list)
    usable: dict[int, Sample] = {}
    lengths = []
    ends = stops | {chat.end} if chat else stops
    for done, number in enumerate(numbers, 1):
        sample = _sample(records[number - 1], chat)
        progress(done, len(numbers))
        if sample is None or not any(sample.scored[1:]):
            faults["empty" if sample else "unreadable"].append(number)
            continue
        lengths.append(len(sample.ids))
        if max(sample.ids) >= rows:
            faults["beyond"].append(number)
            continue
        if len(sample.ids) > length:
            faults["cut_off"].append(number)
            sample = Sample(sample.ids[:length], sample.scored[:length])
        trained = [id for id, is_scored in zip(sample.ids[1:], sample.scored[1:]) if is_scored]
        if trained:
            usable[number] = sample
        else:
            faults["all_cut"].append(number)
        if ends.isdisjoint(trained[-2:]):  # a line end may follow it
            faults["no_end"].append(number)

    end = chat.shown([chat.end]) if chat and chat.end is not None else "eos"

    def seen(fault: str, severity: Severity = "warning") -> list[Sighting]:
        found = faults[fault]
        words = FAULTS[fault].format(length=length, rows=rows, end=end)
        evidence = WHICH.format(count=len(found), total=len(numbers), fault=words, numbers=some([*map(str, found)], 5))
        return [Sighting(severity, evidence)] if found else []

    worst: Severity = "warning" if usable else "error"
    verdicts.judge(EMPTY_SAMPLES, seen("empty", worst) + seen("unreadable", worst))
    verdicts.judge(CUT_SAMPLES, seen("cut_off") + seen("all_cut", worst))
    verdicts.judge(BEYOND_THE_TABLE, seen("beyond", "error"))
    verdicts.judge(NO_END, seen("no_end"))
    if chat and not chat.writes_the_end and any(_is_left_open(records[number - 1], end) for number in usable):
        verdicts.lines.append(LEFT_TO_TRAINING.format(end=end))
    counts = {fault: len(faults[fault]) for fault in ("cut_off", "no_end")}
    counts |= {"samples": len(records), "examined": len(numbers), "empty": len(numbers) - len(lengths)}
    verdicts.note("data", COUNTED, **counts, median=median(lengths or [0]), longest=max(lengths, default=0))
    if usable and chat:
        number, sample = next(iter(usable.items()))
        if isinstance(records[number - 1], list) and not chat.has_format:
            verdicts.lines.append(JOINED)
        _show(number, sample, chat, verdicts)
    return _few([*usable.values()])


def _sample(record: Record, chat: Chat | None) -> Sample | None:
    if record is None or isinstance(record, Sample):
        return record
    if chat is None:
        raise DoctorError("the model has no tokenizer to read the data with", "模型没有分词器，无法读取数据")
    if isinstance(record, str):
        ids = list(chat.tokenizer(record)["input_ids"]) if record.strip() else []
        return Sample(ids, [True] * len(ids))
    answers = [turn for turn, message in enumerate(record) if turn and message["role"] == "assistant"]
    if not any(record[turn]["content"].strip() or record[turn].get("tool_calls") for turn in answers):
        return Sample([], [])
    try:
        return chat.sample(record[: answers[-1] + 1])
    except Exception:  # a template or a model's code refuses a role in any way it likes
        return None


def _is_left_open(record: Record, end: str) -> bool:
    return isinstance(record, list) and not record[-1]["content"].rstrip().endswith(end)


def _show(number: int, sample: Sample, chat: Chat, verdicts: Verdicts) -> None:
    verdicts.lines.append(SHOWN.format(number=number))
    parts = []
    for is_trained, run in groupby(zip(*sample), lambda token: token[1]):
        text = chat.shown([id for id, _ in run])
        parts.append({"trained": is_trained, "text": text})
        if len(text) > LONGEST_SHOWN:
            text = f"{text[: LONGEST_SHOWN // 2]} ... {text[-LONGEST_SHOWN // 2 :]}"
        verdicts.lines.append(PARTS[is_trained].format(text=text))
    verdicts.measurements["data"]["sample"] = parts


def _spread(items: Sequence[Any], count: int) -> list[Any]:
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def _few(samples: list[Sample]) -> list[Sample]:
    short = [*map(_shortened, _spread(samples, 64))]
    tokens = sum(len(sample.ids) for sample in short)
    return _spread(short, TOKENS_TO_RUN * len(short) // max(tokens, 1))


def _shortened(sample: Sample) -> Sample:
    """A long sample keeps its start, which has the marks, and the start of its answer."""
    stop = max(LONGEST_RUN, min(len(sample.ids), sample.scored.index(True, 1) + LONGEST_RUN // 2))
    head = LONGEST_RUN // 4
    rest = slice(stop - LONGEST_RUN + head, stop)
    return Sample(sample.ids[:head] + sample.ids[rest], sample.scored[:head] + sample.scored[rest])
