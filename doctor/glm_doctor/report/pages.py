"""The page of each failure, and the reference that holds them all."""

from __future__ import annotations

from collections.abc import Iterator

import click

from glm_doctor_quant.common.text import Language, Text

from ..signatures import SIGNATURES
from ..signatures.signature import GAP, Signature
from .markup import code, padded, wrapped
from .text import CAUSE, NEXT

WRONG, IN_LOGS = Text("Does not help", "无效做法"), Text("In a log", "日志特征")
HEADING = Text(
    "# Failures\n\nWritten by `glm-doctor explain --all --format markdown`. `glm-doctor explain ID` shows one page.",
    "# 故障参考\n\n由 `glm-doctor explain --all --format markdown --lang zh` 生成。"
    "用 `glm-doctor explain ID` 可查看单个条目。",
)
MOST_CLUES = 4


def page_lines(signature: Signature, language: Language, markdown: bool = False) -> Iterator[str]:
    title = signature.message(language)
    yield from (
        (f"## {signature.id}", "", title, "") if markdown else (f"{click.style(signature.id, bold=True)}: {title}",)
    )
    parts = [(CAUSE, signature.cause), (NEXT, signature.remedy_without_facts()), (WRONG, signature.wrong_remedy)]
    rows = [(label(language), text(language)) for label, text in parts if text]
    texts = [*dict.fromkeys(GAP.sub("...", clue.text) for clue in signature.log)][:MOST_CLUES]
    rows += [(IN_LOGS(language), code(text) if markdown else text) for text in texts]
    yield from (
        f"- **{label}**: {text}" if markdown else f"  {padded(label, 14)}{wrapped(text, 16)}" for label, text in rows
    )


def reference_lines(language: Language, markdown: bool = False) -> Iterator[str]:
    if markdown:
        yield HEADING(language)
    for id in sorted(SIGNATURES):
        yield from ("", *page_lines(SIGNATURES[id], language, markdown))
