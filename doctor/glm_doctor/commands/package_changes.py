"""The packages' part of `fix`."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import Any

from glm_doctor_fixes.apply import journal
from glm_doctor_quant.common.text import Text

from ..facts import Facts
from ..facts.target import Target
from ..packages.plan import PackagePlan
from ..packages.records import Place, apply_packages
from ..report.markup import plain
from ..shell import shell_command, shell_word, user_path
from .output import Output

PLANNED = Text("Packages: these changes would repair {ids}.", "软件包：以下改动可以解决 {ids}。")
CHANGING = Text("Packages: making these changes for {ids}.", "软件包：正在执行以下改动，以解决 {ids}。")
HOW = Text(
    "No package was changed. Run the command yourself, or add --apply --packages{unsafe}.",
    "尚未改动任何软件包。可以自行运行上面的命令，或加上 --apply --packages{unsafe}。",
)
CHANGED = Text(
    "Packages changed. `glm-doctor undo{word}` restores their versions.",
    "软件包已改动。可用 `glm-doctor undo{word}` 恢复原来的版本。",
)
REINSTALLED = Text(
    "Reinstalled. No version changed, so there is nothing to undo.", "已重装。版本没有变化，因此无需撤销。"
)
NO_VERSION = Text("none", "无")
AGAIN = Text("reinstall", "重装")
NEW = Text("install", "安装")


def preview_packages(output: Output, plan: PackagePlan, facts: Facts) -> None:
    if plan:
        _show(output, PLANNED, plan, facts)
        output.say(HOW.format(unsafe=" --unsafe" if plan.unsafe else ""))


def change_packages(output: Output, plan: PackagePlan, facts: Facts, named: bool, repaired: Collection[str]) -> None:
    """`repaired` names the targets whose files the same `fix` has changed."""
    _show(output, CHANGING, plan, facts)
    places = {
        str(_path(target)): Place(journal.latest_fix(Path(target.directory), target.script), target.name in repaired)
        for target in facts.targets
    }
    apply_packages(facts.environment.python, plan, places or {str(Path.cwd().resolve()): Place(0, was_repaired=False)})
    if plan.moves or not all(install.again for install in plan.installs):
        output.say(CHANGED.format(word=f" {shell_word(str(_typed(facts.targets[0])))}" if named else ""))
    else:
        output.say(REINSTALLED)


def packages_as_data(plan: PackagePlan, facts: Facts, applied: bool) -> dict[str, Any]:
    environment = facts.environment
    return {
        "moves": [
            {"package": name, "from": environment.packages.get(name), "to": to} for name, to in plan.moves.items()
        ],
        "commands": [*map(shell_command, plan.commands(environment.python))],
        "mends": plan.resolves,
        "unsafe": plan.unsafe,
        "applied": applied,
    }


def _show(output: Output, heading: Text, plan: PackagePlan, facts: Facts) -> None:
    environment = facts.environment
    none = NO_VERSION(output.language)
    output.say(heading.format(ids=", ".join(plan.resolves)))
    lines = [f"  {name}: {environment.packages.get(name, none)} -> {to or none}" for name, to in plan.moves.items()]
    lines += [f"  {new.name}{new.releases}: {(AGAIN if new.again else NEW)(output.language)}" for new in plan.installs]
    commands = [f"    {shell_command(command)}" for command in plan.commands(environment.python)]
    output.lines(map(plain, [*lines, "", *commands, ""]))


def _path(target: Target) -> Path:
    return Path(target.directory).resolve() / (target.script or "")


def _typed(target: Target) -> str | Path:
    return target.name if user_path(target.name).resolve() == _path(target) else _path(target)
