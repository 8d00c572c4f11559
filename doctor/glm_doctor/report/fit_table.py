"""The table of what fits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from glm_doctor_quant.common.text import Language, Text

from ..findings import Report
from ..fit import Fit, MemoryNeed, estimate_fit
from ..signatures.model.memory import STREAMING_NEEDS
from ..signatures.signature import gibibytes
from .markup import code, padded, plain, wrapped

IN_RAM = Text(
    "GiB that {name} needs for {job}, with {free} of RAM free:", "{name} 处理 {job}所需的内存（GiB），可用内存 {free}："
)
ON_GPU = Text(
    "GiB that {name} needs for {job}, with {free} free on the GPU:",
    "{name} 处理 {job}所需的显存（GiB），可用显存 {free}：",
)
SPLIT = Text(
    "On each of {gpus} GPUs that share the weights (ZeRO-3, FSDP or a device map; with DDP, see above):",
    "把权重分到 {gpus} 张显卡上时每张卡所需的显存（ZeRO-3、FSDP 或 device_map；DDP 请看上表）：",
)
TOKENS = Text("{batch} x {length} tokens", "{batch} x {length} 个词元")
WITH_IMAGE = Text("{tokens}, each row with an image of {image} more", "{tokens}（每条另有一张图片，占 {image} 个词元）")
COLUMNS = (
    Text("Precision", "精度"),
    Text("Inference", "推理"),
    Text("LoRA/QLoRA", "LoRA/QLoRA"),
    Text("Full tuning", "全量微调"),
    Text("peft merge (RAM)", "peft 合并（内存）"),
)
NO_ROOM = Text("! does not fit.", "! 表示放不下。")
QUANTIZE = Text(
    "! does not fit. Take a row that does: `glm-doctor quantize` writes int8 or int4, "
    "and `glm-doctor merge` needs {memory}.",
    "! 表示放不下。请选用放得下的精度：`glm-doctor quantize` 可生成 int8 或 int4 权重，`glm-doctor merge` {memory}。",
).format(memory=STREAMING_NEEDS)
EXPERTS = Text(
    "bitsandbytes does not quantize the experts. The rows int8 and int4 hold only for `glm-doctor quantize`.",
    "bitsandbytes 不会量化专家层。int8 和 int4 两行只适用于 `glm-doctor quantize`。",
)
UNKNOWN_AMOUNT = Text("an unknown amount", "未知")


class Table(NamedTuple):
    title: Text
    rows: list[list[str]]


def fits(report: Report) -> list[Fit]:
    if not (facts := report.facts):
        return []
    return [fit for target in facts.targets if (fit := estimate_fit(facts.environment, target, facts.workload))]


def fit_lines(fit: Fit, language: Language) -> Iterator[str]:
    tables = _tables(fit, language)
    for table in tables:
        yield wrapped(plain(table.title(language)), 0)
        yield from (f"  {''.join(padded(text, 13) for text in row)}".rstrip() for row in table.rows)
    yield from (f"  {wrapped(note(language), 2)}" for note in _notes(fit, tables))


def fit_markdown(fit: Fit, language: Language) -> Iterator[str]:
    tables = _tables(fit, language)
    for title, (heading, *rows) in tables:
        yield from (code(title(language)), "")
        yield from (f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *rows))
        yield ""
    yield from (note(language) for note in _notes(fit, tables))


def _tables(fit: Fit, language: Language) -> list[Table]:
    job = TOKENS.format(batch=fit.workload.batch, length=fit.workload.length)
    if fit.image_tokens:
        job = WITH_IMAGE.format(tokens=job, image=fit.image_tokens)
    free = UNKNOWN_AMOUNT if fit.free is None else gibibytes(fit.free)
    title = (IN_RAM if fit.gpu_free is None else ON_GPU).format(name=fit.target, job=job, free=free)
    tables = [Table(title, _rows(fit.needs, fit.free, fit.ram_free, language))]
    if fit.split_needs:
        rows = _rows(fit.split_needs, fit.split_free, None, language)
        tables.append(Table(SPLIT.format(gpus=fit.workload.gpus), [row[:-1] for row in rows]))
    return tables


def _rows(needs: Sequence[MemoryNeed], free: int | None, ram_free: int | None, language: Language) -> list[list[str]]:
    rows = [[label(language) for label in COLUMNS]]
    for need in needs:
        cells = (_cell(amount, free) for amount in (need.inference, need.training, need.full_training))
        rows.append([need.precision, *cells, _cell(need.merging, ram_free)])
    return rows


def _cell(need: int | None, free: int | None) -> str:
    if need is None:
        return "-"
    return f"{need / 2**30:.1f}" + (" !" if free is not None and need > free else "")


def _notes(fit: Fit, tables: Sequence[Table]) -> Iterator[Text]:
    if any("!" in text for table in tables for row in table.rows for text in row):
        yield QUANTIZE if fit.can_be_quantized else NO_ROOM
    if fit.can_be_quantized and any(need.precision == "bitsandbytes" for need in fit.needs):
        yield EXPERTS
