"""The table of what fits."""

from __future__ import annotations

from collections.abc import Iterator

from glm_doctor_quant.common.text import Language, Text

from ..findings import Report
from ..fit import Fit, estimate_fit
from ..signatures.model.memory import STREAMING_NEEDS
from ..signatures.signature import gibibytes
from .markup import code, padded, plain, wrapped

IN_RAM = Text("GiB that {name} needs, with {free} of RAM free:", "{name} 所需的内存（GiB），可用内存 {free}：")
ON_GPU = Text("GiB that {name} needs, with {free} free on the GPU:", "{name} 所需的显存（GiB），可用显存 {free}：")
COLUMNS = (
    Text("Precision", "精度"),
    Text("Inference", "推理"),
    Text("LoRA/QLoRA", "LoRA/QLoRA"),
    Text("peft merge (RAM)", "peft 合并（内存）"),
)
ADVICE = Text(
    "! does not fit. Take a row that does: `glm-doctor quantize` writes int8 or int4, "
    "and `glm-doctor merge` needs {memory}.",
    "! 表示放不下。请选用放得下的精度：`glm-doctor quantize` 可生成 int8 或 int4 权重，`glm-doctor merge` {memory}。",
).format(memory=STREAMING_NEEDS)
UNKNOWN_AMOUNT = Text("an unknown amount", "未知")


def fits(report: Report) -> list[Fit]:
    facts = report.facts
    return [fit for target in facts.targets if (fit := estimate_fit(facts.environment, target))] if facts else []


def fit_lines(fit: Fit, language: Language) -> Iterator[str]:
    rows = _rows(fit, language)
    yield wrapped(plain(_title(fit)(language)), 0)
    yield from (f"  {''.join(padded(text, 13) for text in row)}".rstrip() for row in rows)
    if _lacks_room(rows):
        yield f"  {wrapped(ADVICE(language), 2)}"


def fit_markdown(fit: Fit, language: Language) -> Iterator[str]:
    heading, *rows = _rows(fit, language)
    yield from (code(_title(fit)(language)), "")
    yield from (f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *rows))
    if _lacks_room(rows):
        yield from ("", ADVICE(language))


def _title(fit: Fit) -> Text:
    free = UNKNOWN_AMOUNT if fit.free is None else gibibytes(fit.free)
    return (IN_RAM if fit.gpu_free is None else ON_GPU).format(name=fit.target, free=free)


def _rows(fit: Fit, language: Language) -> list[list[str]]:
    def cell(need: int, free: int | None) -> str:
        return f"{need / 2**30:.1f}" + (" !" if free is not None and need > free else "")

    rows = [[label(language) for label in COLUMNS]]
    for need in fit.needs:
        inference, training = cell(need.inference, fit.free), cell(need.training, fit.free)
        rows.append([need.precision, inference, training, cell(need.merging, fit.ram_free)])
    return rows


def _lacks_room(rows: list[list[str]]) -> bool:
    return any("!" in text for row in rows for text in row)
