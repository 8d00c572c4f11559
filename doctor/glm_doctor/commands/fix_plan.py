"""What `fix` does to one target: its plan, and where that lands."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path

from glm_doctor_fixes.apply.adapter_copy import RENAME_KEYS, rename_keys
from glm_doctor_fixes.apply.local_copy import COPY_WEIGHTS, Progress, write_repaired_copy
from glm_doctor_fixes.libraries.installed import Installed
from glm_doctor_fixes.libraries.versions import is_among
from glm_doctor_fixes.plan import Plan, plan_repairs
from glm_doctor_fixes.repairs.settings import WITHOUT_PAIRS
from glm_doctor_quant.common.text import DoctorError

from ..facts.target import Target
from ..probes.target.probe import target_files
from ..probes.target.writable import copy_name


def plan_target(target: Target, unsafe: bool = False, ignore: frozenset[str] = frozenset()) -> Plan:
    files = target_files(target)
    if target.has_paired_merges and is_among(Installed(target.context.libraries).version("tokenizers"), WITHOUT_PAIRS):
        files["tokenizer.json"] = Path(target.directory, "tokenizer.json").read_bytes()
    plan = plan_repairs(files, unsafe=unsafe, context=target.context, ignore=ignore)
    if target.adapter and target.adapter.renames and "adapter-loads-as-no-op" not in ignore:
        plan = replace(plan, repairs=(*plan.repairs, RENAME_KEYS))
    if target.linked_weights and "weights-linked-to-original" not in ignore:
        plan = replace(plan, repairs=(*plan.repairs, COPY_WEIGHTS))
    return plan


def copy_destination(target: Target, plan: Plan, out: Path | None) -> Path | None:
    """Where the repaired copy goes, or None if the target itself is repaired."""
    if target.script and target.cached:
        if plan.changes:
            raise DoctorError(
                f"{target.name} lies in a download cache, which is never edited; copy it elsewhere first",
                f"{target.name} 位于下载缓存中，不会被修改；请先把它复制到别处",
            )
        return None
    if out or not (target.cached or RENAME_KEYS in plan.repairs):
        return out
    return copy_name(Path(target.directory))


def write_copy(target: Target, plan: Plan, out: Path, progress: Progress) -> None:
    source = Path(target.directory)
    renames = target.adapter.renames if target.adapter and RENAME_KEYS in plan.repairs else {}
    finish = partial(rename_keys, source, names=renames) if renames else None
    write_repaired_copy(source, out, plan, progress, finish)
