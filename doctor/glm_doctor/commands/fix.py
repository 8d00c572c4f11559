"""`glm-doctor fix`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from glm_doctor_fixes import COPY_WEIGHTS, Plan
from glm_doctor_fixes.apply import (
    copy_files,
    exclusive,
    journal,
    require_new,
    require_room_for_copies,
    require_writable,
)
from glm_doctor_quant.common.text import DoctorError, Text

from ..diagnose import diagnose
from ..facts import Facts
from ..facts.target import Target
from ..findings import Finding, Report
from ..fix_command import fix_command
from ..ignore import ignored_ids, without_ignored
from ..packages.advice import with_package_plan
from ..packages.installer import require_installer
from ..packages.plan import plan_packages
from ..probes.environment.probe import probe_environment
from ..probes.target.probe import probe_targets
from ..report.diff import diff_lines, unified_diff
from ..report.groups import groups
from ..report.markup import wrapped
from ..shell import shell_word
from ..signatures.model.files import REFRESH
from ..signatures.signature import some
from .check import gather_facts, python_option, targets_argument
from .fix_plan import TargetFix, plan_fixes, plan_with_contents, write_copy
from .help import command, option
from .output import ANY_PATH, Output, ignore_option, speaks
from .package_changes import change_packages, packages_as_data, preview_packages
from .progress import progress_of
from .restore import held_against

OF_FILES = ("model", "weights", "code")  # areas
NOTHING = Text("{name}: nothing to repair.", "{name}：没有需要修复的内容。")
NO_REPAIR = Text("{name}: nothing was changed.", "{name}：没有做任何修改。")
ERRORS_LEFT = Text("These errors are left: {ids}.", "仍有以下错误：{ids}。")
WARNINGS_LEFT = Text("These warnings are left: {ids}.", "仍有以下警告：{ids}。")
PARTS_LEFT = Text("Parts of it were not examined; the last line names them.", "其中有些部分未做检查，见最后一行。")
NO_TARGET = Text("This folder has no model or script to repair.", "当前目录中没有可修复的模型或脚本。")
NO_PACKAGES = Text("No package was changed.", "没有改动任何软件包。")
PLANNED = Text(
    "{name}: these repairs would be made. Files to change or add: {count}.",
    "{name}：以下修复将修改或新增 {count} 个文件。",
)
APPLIED = Text("{name}: repaired.", "{name}：已修复。")
APPLIED_IN_PART = Text("{name}: the changes below were made.", "{name}：已做下列修改。")
UNDO = Text("`glm-doctor undo {word}` restores it.", "可用 `glm-doctor undo {word}` 恢复。")
COPIED = Text("{name}: unchanged. Load the repaired copy, {out}.", "{name}：未改动。请加载修复后的副本 {out}。")
COPIED_IN_PART = Text("{name}: unchanged. A copy is in {out}.", "{name}：未改动。副本位于 {out}。")
COPYING = Text("Copying", "复制")
OWN_WEIGHTS = Text(
    "{name}: it now has its own weights, so saving into it changes no other folder.",
    "{name}：现在拥有自己的权重文件，向其中保存模型不会再改动其他目录。",
)
DRY_RUN = Text(
    "Nothing was written. Add {flags} to make the changes below.", "尚未写入任何内容。加上 {flags} 即可执行下列修改。"
)
HELPERS = Text("Helper files (-v shows them): {names}", "辅助文件（用 -v 查看内容）：{names}")
OUTSIDE = Text(
    "{name}: this model is not repaired with the project that uses it. To repair it, run `{command}`.",
    "{name}：该模型不会随使用它的项目一起修复。要修复它，请运行 `{command}`。",
)
RECOVERED = Text("{name}: an interrupted run was rolled back first.", "{name}：已先回滚一次被中断的操作。")


@command(
    Text("Show the repairs as a diff; with --apply, make them.", "以 diff 形式显示修复内容；加上 --apply 才会执行。"),
    Text(
        "A repaired folder works on every supported stack, without glm-doctor. A model in a download cache is "
        "never edited: its repaired copy goes to --out, by default ./NAME-fixed. A project is repaired with the "
        "models that lie inside it; one that lies elsewhere is repaired only if you name it.",
        "修复后的目录无需 glm-doctor，在所有受支持的库版本上都能使用。下载缓存中的模型不会被修改：修复后的副本写入 "
        "--out，默认为 ./NAME-fixed。项目内部的模型会随项目一起修复；位于别处的模型，只有指定了才会修复。",
    ),
    examples=(
        "glm-doctor fix . --apply",
        "glm-doctor fix ./chatglm2-6b-int4",
        "glm-doctor fix ./chatglm2-6b-int4 merge.py --apply",
        "glm-doctor fix ./merged --against ./glm-4-9b-chat --apply",
        "glm-doctor fix --apply --packages",
    ),
)
@targets_argument
@option(
    "--apply",
    is_flag=True,
    help=Text(
        "Write the changes, record them for `undo`, and check again.",
        "写入修改，留下供 `undo` 使用的记录，然后重新检查。",
    ),
)
@option(
    "--packages",
    is_flag=True,
    help=Text(
        "With --apply, also change packages, with pip or uv.", "与 --apply 一起使用，同时用 pip 或 uv 调整软件包。"
    ),
)
@option(
    "--unsafe",
    is_flag=True,
    help=Text(
        "Also make changes that can alter what a run does, or that change torch.",
        "同时执行可能改变程序行为或改动 torch 的修改。",
    ),
)
@option(
    "--out",
    type=click.Path(path_type=Path),
    help=Text("Write a repaired copy here, weights included.", "把修复后的副本（含权重）写到这里。"),
)
@option(
    "--against",
    metavar="ORIGINAL",
    type=ANY_PATH,
    help=Text("Also restore the settings that this model has.", "同时按这个原始模型恢复丢失的设置。"),
)
@option(
    "--trust-remote-code",
    is_flag=True,
    help=Text(
        "After --apply, rehearse each model, which runs its code.", "在 --apply 之后演练每个模型，这会运行模型的代码。"
    ),
)
@python_option
@ignore_option
@option(
    "-v",
    "--verbose",
    is_flag=True,
    help=Text("Show the whole diff, helper files included.", "显示完整的 diff，包括辅助文件。"),
)
@speaks
def fix(
    output: Output,
    targets: Sequence[str],
    apply: bool,
    packages: bool,
    unsafe: bool,
    out: Path | None,
    against: str | None,
    trust_remote_code: bool,
    python: str | None,
    verbose: bool,
) -> int:
    if trust_remote_code and not apply:
        raise DoctorError("--trust-remote-code needs --apply", "--trust-remote-code 需要与 --apply 一起使用")
    facts = held_against(gather_facts(targets, python), against)
    if apply and not out and _recover(output, facts):
        facts = held_against(gather_facts(targets, python), against)
    if out and (sum(not target.found_in for target in facts.targets) != 1 or facts.targets[0].script):
        raise DoctorError("--out takes one model folder as the target", "--out 只能用于单个模型目录")
    fixes = plan_fixes(facts.targets, unsafe, ignored_ids(output.ignore), out)
    if not apply:
        return _dry_run(output, facts, fixes, verbose, has_out=bool(out))
    for planned in fixes:  # before the first write, so that a refusal changes nothing
        _require_room(planned)
    if packages and plan_packages(facts, _examine(output, facts).findings, unsafe):
        require_installer(facts.environment.python)
    if not facts.targets and not packages:
        output.say(NO_TARGET)
    fixes = [_apply(output, planned, unsafe) for planned in fixes]
    names = [done.repaired_name for done in fixes]
    report = _examine(output, held_against(_probe_again(facts, names), against))
    assert report.facts
    for done in fixes:
        _say_what_was_done(output, done, _what_is_left(report, done.repaired_name, report.findings))
    _name_outside_models(output, report)
    change = plan_packages(report.facts, report.findings, unsafe or not packages)
    extra: dict[str, Any] = {
        "fixes": [*map(_target_data, fixes)] if output.format == "json" else [],
        "packages": packages_as_data(change, facts, packages and bool(change)),
    }
    if packages and change:
        repaired = [done.target.name for done in fixes if done.plan.changes and not done.copy]
        change_packages(output, change, report.facts, bool(targets), repaired)
        report = _examine(output, held_against(_probe_again(facts, names), against))
    elif packages:
        output.say(NO_PACKAGES)
    if trust_remote_code:
        from .rehearse import with_rehearsals

        report, extra["rehearsals"] = with_rehearsals(output, report)
    output.lines([" "])
    return output.report(report, verbose, applied=True, **extra)


def _recover(output: Output, facts: Facts) -> bool:
    """Roll back the interrupted runs. Returns whether there was one."""
    in_place = (target for target in facts.targets if not (target.found_in or target.cached))
    recovered = [target for target in in_place if journal.recover(Path(target.directory))]
    for target in recovered:
        output.say(RECOVERED.format(name=target.name))
    return bool(recovered)


def _name_outside_models(output: Output, report: Report) -> None:
    assert report.facts
    for model in report.facts.targets:
        has_repairs = any(found.repair and found.target == model.name for found in report.findings)
        if model.found_in and not model.is_carried and has_repairs:
            command = fix_command([model], report.facts.environment.python)
            output.say(OUTSIDE.format(name=model.name, command=command))


def _require_room(planned: TargetFix) -> None:
    directory = Path(planned.target.directory)
    if planned.copy:
        require_new(planned.copy, [directory], may_be_empty=True)
        return
    for change in planned.plan.changes:
        require_writable((directory / change.name).parent)
    if COPY_WEIGHTS in planned.plan.repairs:
        require_room_for_copies(directory, planned.target.linked_weights)


def _examine(output: Output, facts: Facts) -> Report:
    return with_package_plan(without_ignored(diagnose(facts, output.language), output.ignore), output.language)


def _probe_again(facts: Facts, names: Sequence[str]) -> Facts:
    python = facts.environment.python
    targets = probe_targets(names, python.path)
    return Facts(probe_environment(python, targets), targets, unread=facts.unread)


def _dry_run(output: Output, facts: Facts, fixes: Sequence[TargetFix], verbose: bool, has_out: bool) -> int:
    report = _examine(output, facts)
    change = plan_packages(facts, report.findings, unsafe=True)
    if output.format == "json":
        packages = packages_as_data(change, facts, applied=False)
        return output.report(report, verbose, applied=False, fixes=[*map(_target_data, fixes)], packages=packages)
    output.answer(report)
    if not facts.targets and not change:
        output.say(NO_TARGET)
    # The diff and the package plan stand for the findings that they repair.
    plans = [planned.plan for planned in fixes]
    repairs = {REFRESH, *(repair.name for plan in plans for repair in plan.repairs)}
    outside = {target.name for target in facts.targets if target.found_in and not target.is_carried}
    standing = [found for found in report.findings if found.repair not in repairs and not change.covers(found)]
    standing = [found for found in standing if not (found.repair and found.target in outside)]
    if any(plan.changes or plan.repairs for plan in plans):
        outs = [planned.target.out for planned in fixes if planned.target.out and not has_out]
        output.say(DRY_RUN.format(flags=f"--apply --out {shell_word(outs[0])}" if outs else "--apply"))
    output.lines([" "])
    for planned in fixes:
        _preview(output, planned.target, planned.plan, _what_is_left(report, planned.target.name, standing), verbose)
    _name_outside_models(output, report)
    preview_packages(output, change, facts)
    output.details(report, [*groups(replace(report, findings=standing), (), output.language, verbose=False)])
    return 1 if report.errors else 0


def _what_is_left(report: Report, name: str, findings: Sequence[Finding]) -> list[Text]:
    """Why the target may not be called sound."""
    assert report.facts
    names = {name, *(target.name for target in report.facts.targets if target.found_in == name)}
    left = []
    for severity, words in (("error", ERRORS_LEFT), ("warning", WARNINGS_LEFT)):
        # A warning about the machine, such as too little memory, is no fault of the target's files.
        ids = [
            found.id
            for found in findings
            if found.target in names and found.severity == severity and (severity == "error" or found.area in OF_FILES)
        ]
        if ids:
            left.append(words.format(ids=some([*dict.fromkeys(ids)], shown=3)))
    if any(item.target == name for item in report.unread):
        left.append(PARTS_LEFT)
    return left


def _say(output: Output, *sentences: Text) -> None:
    output.say(Text(" ".join(text.en for text in sentences), "".join(text.zh for text in sentences)))


def _say_what_was_done(output: Output, done: TargetFix, left: Sequence[Text]) -> None:
    name = done.target.name
    if done.copy:
        _say(output, (COPIED_IN_PART if left else COPIED).format(name=name, out=done.copy), *left)
    elif done.plan.changes:
        applied = (APPLIED_IN_PART if left else APPLIED).format(name=name)
        _say(output, applied, *left, UNDO.format(word=shell_word(name)))
    elif not done.plan.repairs:
        _say(output, (NO_REPAIR if left else NOTHING).format(name=name), *left)
    _list_repairs(output, done.plan)


def _apply(output: Output, planned: TargetFix, unsafe: bool) -> TargetFix:
    target = planned.target
    directory = Path(target.directory)
    progress = partial(progress_of(output), COPYING)
    with exclusive(directory):
        # Again: an earlier target, or another run, may have changed its files.
        plan = plan_with_contents(target, planned.carried, unsafe, ignored_ids(output.ignore))
        if planned.copy:
            write_copy(target, plan, planned.copy, progress)
        else:
            if plan.changes:
                journal.apply_plan(directory, plan)
            if COPY_WEIGHTS in plan.repairs:
                copy_files([directory / name for name in target.linked_weights], directory, progress)
                output.say(OWN_WEIGHTS.format(name=target.name))
    return replace(planned, plan=plan)


def _list_repairs(output: Output, plan: Plan) -> None:
    output.lines(wrapped(f"  {repair.name}: {repair.summary(output.language)}", 4) for repair in plan.repairs)


def _preview(output: Output, target: Target, plan: Plan, left: Sequence[Text], verbose: bool) -> None:
    if plan.changes or plan.repairs:
        output.say(PLANNED.format(name=target.name, count=len(plan.changes)))
    else:
        _say(output, (NO_REPAIR if left else NOTHING).format(name=target.name), *left)
    _list_repairs(output, plan)
    helpers = [] if verbose else [change.name for change in plan.changes if change.is_helper]
    shown = [change for change in plan.changes if change.name not in helpers]
    output.lines(diff_lines(shown, whole=verbose, markdown=output.format == "markdown"))
    if helpers:
        output.say(HELPERS.format(names=", ".join(helpers)))


def _target_data(planned: TargetFix) -> dict[str, Any]:
    files = [
        {"name": change.name, "added": change.before is None, "diff": "\n".join(unified_diff(change, whole=False))}
        for change in planned.plan.changes
    ]
    return {
        "target": planned.target.name,
        "out": planned.copy and str(planned.copy),
        "repairs": [repair.name for repair in planned.plan.repairs],
        "files": files,
    }
