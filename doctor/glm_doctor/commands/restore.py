"""What `fix --against` adds to `fix`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from glm_doctor_fixes import RESTORE_SETTINGS, Change, Plan, restored_files
from glm_doctor_quant.common.text import DoctorError

from ..facts import Facts
from ..facts.target import Target
from ..probes.target.original import against
from ..signatures.model.original import OF_PART


def held_against(facts: Facts, original: str | None) -> Facts:
    if original is None:
        return facts
    if [target.kind for target in facts.targets] != ["model"]:
        raise DoctorError("--against takes one model folder as the target", "--against 只能用于单个模型目录")
    target = against(facts.targets[0], original)
    if target.comparison and not target.comparison.is_same_shape:
        raise DoctorError(
            f"{target.name} was not made from {original}: their kinds or the shapes of their weights differ",
            f"{target.name} 不是由 {original} 得到的：两者的类型或权重形状不同",
        )
    return replace(facts, targets=(target,))


def files_as_in_original(target: Target, ignore: frozenset[str]) -> dict[str, bytes]:
    if not (target.comparison and target.comparison.is_asked_for):
        return {}
    wanted = (found for found in target.comparison.differences if OF_PART[found.part].id not in ignore)
    return restored_files(Path(target.directory), (setting for found in wanted for setting in found.restored_by))


def with_restored(plan: Plan, restored: Mapping[str, bytes], directory: Path) -> Plan:
    """`plan` starts from the restored files, and the result from those on disk."""
    if not restored:
        return plan
    after = {**restored, **{change.name: change.after for change in plan.changes}}
    before = {name: (directory / name).read_bytes() for name in after if (directory / name).is_file()}
    changes = tuple(Change(name, before.get(name), data) for name, data in after.items())
    return replace(plan, changes=changes, repairs=(RESTORE_SETTINGS, *plan.repairs))
