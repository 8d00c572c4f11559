"""`glm-doctor undo`."""

from __future__ import annotations

from pathlib import Path

import click

from glm_doctor_fixes.apply import exclusive, journal
from glm_doctor_quant.common.text import DoctorError, Text

from ..packages.records import Record, recorded, undo_commands, undo_packages
from ..probes.environment.interpreter import probe_interpreter
from ..report.markup import plain
from ..shell import shell_command, shell_word, user_path
from .help import command, option
from .output import ANY_PATH, Output, speaks

UNDONE = Text("{name}: restored to how it was before the last fix.", "{name}：已恢复到上一次修复之前的状态。")
PACKAGES = Text("The packages of {python} are back at their earlier versions.", "{python} 的软件包已恢复到之前的版本。")
EARLIER = Text(
    "Earlier fixes left: {count}. Run undo again for each.", "还有 {count} 次更早的修复，可再次运行 undo 逐个撤销。"
)


@command(
    Text(
        "Restore the exact bytes, and the package versions, from before the last `fix --apply`.",
        "把文件内容和软件包版本恢复到上一次 `fix --apply` 之前。",
    ),
    Text(
        "A file or a package that was changed since then stops it.",
        "如果某个文件或软件包在那之后被改动过，则不会恢复。",
    ),
    examples=("glm-doctor undo ./chatglm2-6b-int4", "glm-doctor undo --python .venv/bin/python"),
)
@click.argument("target", required=False, type=ANY_PATH, metavar="[TARGET]")
@option(
    "--python",
    type=ANY_PATH,
    metavar="PATH",
    help=Text(
        "With no TARGET, take back the last package change of this Python.",
        "不指定 TARGET 时，撤销这个 Python 最近一次的软件包改动。",
    ),
)
@speaks
def undo(output: Output, target: str | None, python: str | None) -> int:
    name = target or "."
    path = user_path(name)
    if not path.exists() and not (path.suffix and journal.fixes(path.parent, path.name)):
        raise DoctorError(f"{name} does not exist", f"{name} 不存在")
    directory, file = (path, None) if path.is_dir() else (path.parent, path.name)
    click.get_current_context().with_resource(exclusive(directory))
    place, latest = str(directory.resolve() / (file or "")), journal.latest_fix(directory, file)
    change = _last_package_change(place, latest, python, anywhere=target is None)
    steps = undo_commands(*change) if change else []
    same_fix = change[1].places.get(place) if change else None
    restored = []
    if not change or (same_fix and same_fix.was_repaired and same_fix.latest_fix == latest):
        _refuse_part_of_a_project(name, directory, file)
        restored = journal.undo(directory, file)
        output.say(UNDONE.format(name=name))
    if change:
        output.lines(f"    {plain(shell_command(step))}" for step in steps)
        undo_packages(change[0], steps)
        output.say(PACKAGES.format(python=change[1].python))
    earlier = len(journal.fixes(directory, file))
    output.data(
        findings=[], restored=restored, packages=dict(change[1].before) if change else {}, earlier_fixes=earlier
    )
    if earlier:
        output.say(EARLIER.format(count=earlier))
    return 0


def _refuse_part_of_a_project(name: str, directory: Path, file: str | None) -> None:
    """What was repaired with a project is taken back with all of it, so the user must name the project."""
    if journal.fixes(directory, file):
        return
    path = directory.resolve() / (file or "")
    for project in directory.resolve().parents:
        if journal.fixes(project, path.relative_to(project).as_posix()):
            command = f"glm-doctor undo {shell_word(str(project))}"
            raise DoctorError(
                f"{name} was repaired with its project; `{command}` restores all of that",
                f"{name} 是随所在项目一起修复的；运行 `{command}` 可整体恢复",
            )


def _last_package_change(place: str, latest_fix: int, python: str | None, anywhere: bool) -> tuple[Path, Record] | None:
    """The newest that was made for this place, unless its files have been repaired since."""
    executable = probe_interpreter(python).executable if python else None
    for path, record in reversed(recorded().items()):
        if executable and Path(record.python).parent != Path(executable).parent:
            continue
        if place in record.places:
            return (path, record) if record.places[place].latest_fix >= latest_fix else None
        if executable and anywhere:
            return path, record
    return None
