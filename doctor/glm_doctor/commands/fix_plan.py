"""What `fix` does to one target: its plan, and where that lands."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from glm_doctor_fixes import COPY_WEIGHTS, RENAME_KEYS, WITHOUT_PAIRS, Context, Plan, Repair, plan_repairs
from glm_doctor_fixes.apply import Progress, rename_keys, write_repaired_copy
from glm_doctor_fixes.libraries import Installed, is_among
from glm_doctor_quant.common.text import DoctorError

from ..facts.target import Target
from ..probes.target.probe import project_files, target_files
from ..probes.target.project import model_code_by_folder
from ..probes.target.writable import copy_name
from ..signatures import SIGNATURES
from .restore import files_as_in_original, with_restored


@dataclass(frozen=True)
class TargetFix:
    target: Target
    carried: tuple[Target, ...]  # the models that are repaired with it
    plan: Plan
    copy: Path | None  # where the repaired copy goes; None if the target itself is repaired

    @property
    def repaired_name(self) -> str:
        return str(self.copy or self.target.name)


def plan_fixes(targets: Sequence[Target], unsafe: bool, ignore: frozenset[str], out: Path | None) -> list[TargetFix]:
    """For those that the user named. A model that a project only names is never changed with it."""
    fixes = []
    for target in (target for target in targets if not target.found_in):
        carried = tuple(model for model in targets if model.is_carried and model.found_in == target.name)
        plan = plan_with_contents(target, carried, unsafe, ignore)
        fixes.append(TargetFix(target, carried, plan, _copy_destination(target, plan, out)))
    return fixes


def plan_with_contents(target: Target, carried: Sequence[Target], unsafe: bool, ignore: frozenset[str]) -> Plan:
    """One plan for all that lies in a project, so that one `undo` takes it back."""
    files = project_files(target)
    faulty = {defect.file for defect in target.defects if defect.repair} & files.keys()
    plans = {"": plan_target(target, unsafe, ignore)}
    for folder, code in model_code_by_folder(files):
        faulty -= {posixpath.join(folder, name) for name in code}
        if folder in target.carried_code:
            plans[folder] = plan_repairs(code, unsafe=unsafe, context=Context(target.context.libraries), ignore=ignore)
    for model in carried:
        folder = Path(model.directory).relative_to(Path(target.directory).resolve()).as_posix()
        plans[folder] = plan_target(model, unsafe, ignore)
    scripts = plan_repairs(files, unsafe=unsafe, context=target.context, ignore=ignore, only=faulty)
    parts = [("", scripts), *plans.items()]
    changes = (replace(change, name=posixpath.join(at, change.name)) for at, plan in parts for change in plan.changes)
    return Plan(tuple(changes), tuple(dict.fromkeys(repair for _, plan in parts for repair in plan.repairs)))


def plan_target(target: Target, unsafe: bool = False, ignore: frozenset[str] = frozenset()) -> Plan:
    files = target_files(target)
    if target.has_paired_merges and is_among(Installed(target.context.libraries).version("tokenizers"), WITHOUT_PAIRS):
        files["tokenizer.json"] = Path(target.directory, "tokenizer.json").read_bytes()
    restored = files_as_in_original(target, ignore)
    plan = plan_repairs(files | restored, unsafe=unsafe, context=target.context, ignore=ignore)
    plan = with_restored(plan, restored, Path(target.directory))
    declined = {name for id in ignore for name in SIGNATURES[id].repairs}
    of_weights = [repair for repair in _weights_repairs(target) if repair.name not in declined]
    return replace(plan, repairs=(*plan.repairs, *of_weights))


def _weights_repairs(target: Target) -> Iterator[Repair]:
    if target.adapter and target.adapter.renames:
        yield RENAME_KEYS
    if target.linked_weights:
        yield COPY_WEIGHTS


def _copy_destination(target: Target, plan: Plan, out: Path | None) -> Path | None:
    if target.script and target.cached:
        if plan.changes:
            raise DoctorError(
                f"{target.name} lies in a download cache, which is never edited; copy it elsewhere first",
                f"{target.name} 位于下载缓存中，不会被修改；请先把它复制到别处",
            )
        return None
    if (out or target.cached) and any("/" in change.name for change in plan.changes):
        raise DoctorError(
            f"{target.name} has repairs in its subfolders, which --out does not copy; make a copy, and repair that",
            f"{target.name} 的子目录中有需要修复的文件，而 --out 不会复制子目录；请先自行复制，再修复副本",
        )
    if out or not (target.cached or RENAME_KEYS in plan.repairs):
        return out
    return copy_name(Path(target.directory))


def write_copy(target: Target, plan: Plan, out: Path, progress: Progress) -> None:
    source = Path(target.directory)
    renames = target.adapter.renames if target.adapter and RENAME_KEYS in plan.repairs else {}
    finish = partial(rename_keys, source, names=renames) if renames else None
    write_repaired_copy(source, out, plan, progress, finish)
