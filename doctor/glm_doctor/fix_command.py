"""The `fix` command for a finding. It is written from facts alone, with the flags that the target needs."""

from __future__ import annotations

from collections.abc import Sequence

from glm_doctor_fixes import RESTORE_SETTINGS
from glm_doctor_quant.common.text import Text

from .facts.environment import Interpreter
from .facts.target import Target
from .shell import shell_word

RUN = Text("Run `{command}`.", "运行 `{command}`。")
RUN_UNSAFE = Text(
    "Run `{command}`, which can change what the run does.", "运行 `{command}`，注意这可能改变程序的行为。"
)
COPY_FIRST = Text(
    "This file is read-only or lies in a download cache, so glm-doctor does not change it. "
    "Copy it to a folder of your own, and run `glm-doctor check` on the copy.",
    "该文件只读或位于下载缓存中，glm-doctor 不会修改它。请把它复制到你自己的目录，再对副本运行 `glm-doctor check`。",
)
MODEL_FIRST = Text(
    "The repair needs the model, which is read-only or lies in a download cache. "
    "Run `glm-doctor check` again with a copy of the model.",
    "这项修复需要用到模型，而模型只读或位于下载缓存中。请改用模型的副本，再次运行 `glm-doctor check`。",
)


def fix_command(targets: Sequence[Target], python: Interpreter, *flags: str) -> str | None:
    """None if `fix` would refuse these targets."""
    if len(targets) > 1:  # a model that a project only names has a command of its own
        targets = [target for target in targets if not target.found_in]
    if any(target.script and (target.cached or target.is_read_only) for target in targets):
        return None
    if any(target.out and any("/" in defect.file for defect in target.defects) for target in targets):
        return None  # --out copies no subfolder
    outs = [target.out for target in targets if target.out]
    if outs and len(targets) > 1:  # --out takes one target
        return None
    words = [
        *(shell_word(str(target.found_in) if target.is_carried else target.name) for target in targets),
        "--apply",
        *flags,
    ]
    if outs:
        words += ["--out", shell_word(outs[0])]
    if python.given:
        words += ["--python", shell_word(python.given)]
    return " ".join(["glm-doctor fix", *words])


def run_fix(target: Target, others: Sequence[Target], python: Interpreter, safe: bool, repair: str = "") -> Text | None:
    """The advice for a finding that has a repair, or None if `fix` cannot write it."""
    targets = [*(other for other in others if other.name == target.repaired_with), target]
    command = fix_command(targets, python) if safe else fix_command(targets, python, "--unsafe")
    if repair == RESTORE_SETTINGS.name and target.comparison:
        command = fix_command([target], python, "--against", shell_word(target.comparison.original))
    if command is None:
        return None
    return (RUN if safe else RUN_UNSAFE).format(command=command)


def why_not_fix(target: Target) -> Text:
    return COPY_FIRST if target.cached or target.is_read_only else MODEL_FIRST
