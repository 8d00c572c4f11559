"""The page of each failure, and the reference that holds them all."""

from __future__ import annotations

from collections.abc import Iterator

import click

from glm_doctor_fixes import SUMMARIES
from glm_doctor_quant.common.text import Language, Text

from ..signatures import SIGNATURES
from ..signatures.signature import GAP, Signature
from .markup import code, padded, wrapped
from .text import CAUSE, NEXT

AFFECTS = Text("Affects", "影响范围")
REPAIR = Text("Repair", "自动修复")
WRONG = Text("Does not help", "无效做法")
IN_LOGS = Text("In a log", "日志特征")
WITH_RELEASES = Text(
    "Model code with this defect, on transformers {ranges}.", "带有此缺陷的模型代码，transformers {ranges}。"
)
BY_FORM = Text(
    "Model code with this defect. The transformers releases depend on the form of the code: {ranges}.",
    "带有此缺陷的模型代码。受影响的 transformers 版本取决于代码的写法：{ranges}。",
)
ANY_RELEASE = Text("any release", "任何版本")
OR = Text(" or ", " 或 ")
HEADING = Text(
    "# Failures\n\nWritten by `glm-doctor explain --all --format markdown`. `glm-doctor explain ID` shows one page.",
    "# 故障参考\n\n由 `glm-doctor explain --all --format markdown --lang zh` 生成。"
    "用 `glm-doctor explain ID` 可查看单个条目。",
)
MOST_CLUES = 4


def page_lines(signature: Signature, language: Language, markdown: bool = False) -> Iterator[str]:
    title = signature.message(language)
    if markdown:
        yield from (f"## {signature.id}", "", title, "")
    else:
        yield f"{click.style(signature.id, bold=True)}: {title}"
    for label, text in _rows(signature, language, markdown):
        yield f"- **{label(language)}**: {text}" if markdown else f"  {padded(label(language), 14)}{wrapped(text, 16)}"


def _rows(signature: Signature, language: Language, markdown: bool) -> Iterator[tuple[Text, str]]:
    yield CAUSE, signature.cause(language)
    if signature.affects:
        ranges = dict.fromkeys(_in_words(releases, language) for releases in signature.ranges)
        yield AFFECTS, (BY_FORM if len(ranges) > 1 else WITH_RELEASES).format(ranges="; ".join(ranges))(language)
    yield NEXT, signature.remedy_without_facts()(language)
    for name in signature.repairs:
        yield REPAIR, f"`{name}`: {SUMMARIES[name](language)}"
    if signature.wrong_remedy:
        yield WRONG, signature.wrong_remedy(language)
    for text in [*dict.fromkeys(GAP.sub("...", clue.text) for clue in signature.log)][:MOST_CLUES]:
        yield IN_LOGS, code(text) if markdown else text


def _in_words(releases: str, language: Language) -> str:
    if not releases:
        return ANY_RELEASE(language)
    return OR(language).join(f"`{choice}`" for choice in releases.split("|"))


def reference_lines(language: Language, markdown: bool = False) -> Iterator[str]:
    if markdown:
        yield HEADING(language)
    for id in sorted(SIGNATURES):
        yield from ("", *page_lines(SIGNATURES[id], language, markdown))
