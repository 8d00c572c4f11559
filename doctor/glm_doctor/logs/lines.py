"""What a log's ordinary lines say about the program: that it only warns, that it goes on, or that it ends well."""

from __future__ import annotations

import re
from collections.abc import Iterator

from .text import INFO_MARK, WARNING_MARK

WARNING = re.compile(
    rf"\bWARN(?:ING)?\b|Warning:|\bwarning(?::|\])|\bW\d{{4}} |\[W[ \]]|Exception ignored|警告|{WARNING_MARK}"
)
INFO = re.compile(rf"\b(?:INFO|DEBUG)\b|\[info *\]|\bI\d{{4}} |{INFO_MARK}")
WORK = re.compile(
    r"""loss['"]?(?: ?[:=] ?| )['"]?(?:\d+\.\d|nan)|\b(?:step|epoch|iter|iteration|batch)[ :=\[]{1,3}\d+(?![.\d])"""
    r"|100%\||Loading checkpoint shards|\b(?:Running|running) on (?:local URL|http)",
    re.I,
)
RECOVERY = re.compile(
    r"\b(?:retrying|trying again|f[ae]ll(?:ing)? back|continuing|carrying on|going on|skipping|ignoring|resuming"
    r"|recovered|will retry|retry \d+|attempt \d+|fallback to|reducing)\b"
    r"|重试中|正在重试|已跳过|回退到|改用|继续(?:训练|运行|执行)",
    re.I,
)
SUCCESS = re.compile(
    r"\b(?:done|finished|completed?|succe(?:ss|ssful|ssfully|eded)|saved|wrote|train_runtime)\b"
    r"|exit (?:code|status):? 0\b|完成|成功|已保存",
    re.I,
)
# What is still printed after a program has failed.
AFTERMATH = re.compile(
    r"^\s*(?:wandb|swanlab):|NCCL|launch\.py|elastic|shut(?:ting)? ?down|clean(?:ing|ed)? ?up|server process|kill"
    r"|exiting|abort|\bfail|error|unsuccess|\bnot\b|HTTP/\d|失败|未完成|(?:exit|return) ?(?:code|status)\W{1,4}[1-9]",
    re.I,
)
# A log is often pasted with what its reporter says around it.
PROSE = re.compile(r"\bI(?:'ve|'m)? [a-z]|\b(?:[Mm]y|[Tt]hanks)\b|\?\s*$|[我？]|请问|谢谢|环境[:：]")
LONGEST_PREFIX = 300
LAST_LINES = 3


def line_start(log: str, position: int) -> int:
    """In a log that was joined into one line, no further back than a line could begin."""
    earliest = max(position - LONGEST_PREFIX, 0)
    return max(log.rfind("\n", earliest, position) + 1, log.rfind("\r", earliest, position) + 1, earliest)


def line_before(log: str, position: int) -> str:
    return log[line_start(log, position) : position]


def is_notice(line: str) -> bool:
    return bool(WARNING.search(line) or INFO.search(line))


def without_prose(text: str) -> str:
    return "\n".join(line for line in text.partition("```")[0].splitlines() if not PROSE.search(line))


def _ordinary(text: str) -> Iterator[str]:
    return (line for line in text.splitlines() if line.strip() and not AFTERMATH.search(line))


def shows_work(text: str) -> bool:
    return any(WORK.search(line) for line in _ordinary(text))


def goes_on(text: str) -> bool:
    return bool(RECOVERY.search(text)) or any(WORK.search(line) or INFO.search(line) for line in _ordinary(text))


def successes(text: str) -> int:
    return sum(bool(SUCCESS.search(line)) for line in _ordinary(text))


def ends_well(text: str) -> bool:
    return successes("\n".join(text.rstrip().splitlines()[-LAST_LINES:])) > 0
