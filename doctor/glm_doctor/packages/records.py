"""Change packages, and take the change back.

The records lie in the user's own application folder and never beside a model, so that nothing downloaded can make
`undo` run a command.
"""

from __future__ import annotations

import json
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import click

from glm_doctor_fixes.apply import exclusive, replace_file, require_writable
from glm_doctor_fixes.libraries import Installed
from glm_doctor_quant.common.text import DoctorError

from ..facts.environment import Interpreter
from ..probes.environment.interpreter import probe_interpreter
from .installer import Command, commands, require_installer, run
from .plan import PackagePlan

FORMAT = 1
WORD = re.compile(r"[A-Za-z0-9][\w.!+]*")


@dataclass(frozen=True)
class Place:
    """A target of the same `fix`."""

    latest_fix: int  # the number of its newest journal entry then, or 0
    was_repaired: bool


@dataclass(frozen=True)
class Record:
    python: str
    places: Mapping[str, Place]
    before: Mapping[str, str | None]
    after: Mapping[str, str | None] | None  # None while the installer runs


def folder() -> Path:
    # From the home folder, because an empty XDG_CONFIG_HOME would make it the working folder.
    return Path.home() / click.get_app_dir("glm-doctor") / "package-changes"


def apply_packages(python: Interpreter, plan: PackagePlan, places: Mapping[str, Place]) -> None:
    folder().mkdir(parents=True, exist_ok=True)
    require_writable(folder())
    with exclusive(folder()):
        before = _versions(python)
        path = folder() / f"{time.time_ns()}.json"
        record = Record(python.executable, places, {name: before.get(name) for name in plan.moves}, None)
        _write(path, record)
        try:
            keep = [f"torch=={before['torch']}"] if "torch" in before and "torch" not in plan.moves else []
            for command in plan.commands(python):
                run(command, keep)
        finally:  # also what a failed installer did, and what it changed besides the plan
            after = _versions(python)
            changed = sorted(name for name in {*before, *after} if before.get(name) != after.get(name))
            if changed:
                old = {name: before.get(name) for name in changed}
                _write(path, replace(record, before=old, after={name: after.get(name) for name in changed}))
            else:
                path.unlink()


def recorded() -> dict[Path, Record]:
    """Oldest first, without those whose environment is gone."""
    records = {path: _read(path) for path in sorted(folder().glob("*.json"))}
    return {path: record for path, record in records.items() if Path(record.python).exists()}


def undo_commands(path: Path, record: Record) -> list[Command]:
    """Refuses if a package was changed since."""
    python = probe_interpreter(record.python)
    now = _versions(python)
    for name, version in (record.after or {}).items():
        if now.get(name) not in (version, record.before[name]):
            raise DoctorError(
                f"{name} was changed after the fix, so nothing was restored; to keep it so, delete {path}",
                f"{name} 在修复之后又被改动过，因此未恢复任何内容；如要保留现在的包，请删除 {path}",
            )
    require_installer(python)
    moved = {name: version for name, version in record.before.items() if now.get(name) != version}
    return commands(
        python,
        exactly=[f"{name}=={version}" for name, version in moved.items() if version],
        remove=[name for name, version in moved.items() if not version],
    )


def undo_packages(path: Path, steps: Sequence[Command]) -> None:
    require_writable(folder())
    with exclusive(folder()):
        for command in steps:
            run(command)
        path.unlink()


def _versions(python: Interpreter) -> dict[str, str]:
    installed = Installed(python.path)
    versions = {name: installed.version(name) or "" for name in installed.distributions}
    return {name: version for name, version in versions.items() if WORD.fullmatch(name) and WORD.fullmatch(version)}


def _write(path: Path, record: Record) -> None:
    replace_file(path, json.dumps({"format": FORMAT, **asdict(record)}, indent=2).encode())


def _read(path: Path) -> Record:
    try:
        data = json.loads(path.read_bytes())
        if data["format"] > FORMAT:
            raise DoctorError(
                f"{path} is from a later glm-doctor; upgrade it", f"{path} 来自更新版本的 glm-doctor，请先升级"
            )
        places = {name: Place(**place) for name, place in data["places"].items()}
        record = Record(str(data["python"]), places, dict(data["before"]), data["after"])
        words = [*record.before, *filter(None, record.before.values())]
        if not all(map(WORD.fullmatch, words)) or (record.after or record.before).keys() != record.before.keys():
            raise ValueError("bad package")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DoctorError(
            f"the record at {path} is damaged ({error}); delete it", f"记录 {path} 已损坏（{error}），请删除它"
        ) from None
    return record
