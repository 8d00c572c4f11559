"""Land a plan on disk, and take it back.

Each `fix --apply` is a numbered folder under `.glm-doctor/`, with the old bytes of each file under their digest.
Its record is `pending.json` while files are being replaced or restored, and `applied.json` in between.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import stat
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from glm_doctor_quant.common.text import DoctorError

from ..plan import Change, Plan
from .atomic import (
    clear_temporary,
    digest,
    exclusive,
    read_if_present,
    remove_file,
    replace_file,
    require_writable,
    temporary_beside,
)

FORMAT = 2  # 2 has names in subfolders. A fix without one is recorded as 1, which the first release can undo too.
DIRECTORY = ".glm-doctor"
PENDING = "pending.json"
APPLIED = "applied.json"
IGNORE_FILE = ".gitignore"


@dataclass(frozen=True)
class FileRecord:
    name: str
    before: str | None  # digests; None if the fix added the file
    after: str
    mode: int | None
    link: str | None


def apply_plan(directory: Path, plan: Plan) -> None:
    require_writable(directory)
    with exclusive(directory):
        for change in plan.changes:
            path = directory / change.name
            if not (_is_inside(path, directory) and _is_plain(change.name.split("/"))):
                raise DoctorError(
                    f"a change to {path} could not be undone; rename it", f"对 {path} 的修改将无法撤销，请先给它改名"
                )
            if read_if_present(path) != change.before:
                raise DoctorError(
                    f"{path} changed while the fix was planned; run it again",
                    f"{path} 在生成修复方案期间被修改，请重新运行",
                )
        entry = directory / DIRECTORY / f"{max((int(entry.name) for entry in _entries(directory)), default=0) + 1:04}"
        # Helpers first, so that no file ever imports one that is not there yet.
        changes = sorted(plan.changes, key=lambda change: not change.is_helper)
        records = [_record(directory, change) for change in changes]
        try:
            _make_entry(entry)
            for change in changes:
                if change.before is not None:
                    replace_file(entry / digest(change.before), change.before)
            repairs = [repair.name for repair in plan.repairs]
            format = FORMAT if any("/" in record.name for record in records) else 1
            journal = {"format": format, "repairs": repairs, "files": [*map(asdict, records)]}
            replace_file(entry / PENDING, json.dumps(journal, indent=2).encode())
            for change, record in zip(changes, records):
                replace_file(directory / change.name, change.after, record.mode)
            (entry / PENDING).replace(entry / APPLIED)
        except BaseException:
            with suppress(OSError):  # whatever is left, the next run rolls back
                _roll_back_unfinished(directory)
            raise


def copy(directory: Path, to: Path) -> None:
    """Give a copy of the folder its fixes to undo. There, `undo` writes files and no link back to the original."""
    for entry in fixes(directory):
        new = to / DIRECTORY / entry.name
        records = _read(entry)
        _make_entry(new)
        for old in filter(None, (record.before for record in records)):
            if (data := read_if_present(entry / old)) is not None and digest(data) == old:
                replace_file(new / old, data)
        record_file = _record_file(entry)
        files = [asdict(record) | {"link": None} for record in records]
        journal = json.loads(record_file.read_bytes()) | {"files": files}
        replace_file(new / record_file.name, json.dumps(journal, indent=2).encode())


def recover(directory: Path) -> bool:
    """Take back a fix, or finish an undo, that was cut short. Returns whether there was one."""
    with exclusive(directory):
        if all((entry / APPLIED).exists() for entry in _entries(directory)):
            return False
        require_writable(directory)
        _roll_back_unfinished(directory)
        return True


def undo(directory: Path, script: str | None = None) -> list[str]:
    """Take back the latest fix, or the latest one that changed `script`. Returns the names of the files."""
    with exclusive(directory):
        _remove_unrecorded(directory)
        if not (entries := fixes(directory, script)):
            target = directory / (script or "")
            raise DoctorError(f"{target} has no fix to undo", f"{target} 没有可撤销的修复")
        require_writable(directory)
        return _restore(directory, entries[-1])


def fixes(directory: Path, script: str | None = None) -> list[Path]:
    """The entries that `undo` can take back, oldest first. `script` may also be a subfolder."""
    entries = [entry for entry in _entries(directory) if _record_file(entry).is_file()]
    if script is None:
        return entries
    # As paths, which Windows compares without regard to case.
    return [entry for entry in entries if any(Path(file.name).is_relative_to(script) for file in _read(entry))]


def latest_fix(directory: Path, script: str | None = None) -> int:
    """The number of the entry that `undo` would take back, or 0."""
    return max((int(entry.name) for entry in fixes(directory, script)), default=0)


def _entries(directory: Path) -> list[Path]:
    root = directory / DIRECTORY
    entries = [entry for entry in root.glob("*") if re.fullmatch("[0-9]+", entry.name)]
    for path in (root, *entries):
        if path.is_symlink() or path.is_file():
            raise _damaged(path, "not a folder")
    return sorted(entries, key=lambda entry: int(entry.name))


def _make_entry(entry: Path) -> None:
    """The first one hides the journal from git. A later one does not, so that its `undo` leaves what was there."""
    is_first = not _entries(entry.parents[1])
    entry.mkdir(parents=True)
    if is_first:
        replace_file(entry.parent / IGNORE_FILE, b"*\n")


def _is_plain(parts: list[str]) -> bool:
    return all(re.fullmatch(r"[^/\\:\0]*[^/\\:\0.]", part) for part in parts)


def _is_inside(path: Path, directory: Path) -> bool:
    """Not through a link, and not in a hidden folder such as .git, where `fix` never writes."""
    folder = path.parent.relative_to(directory)
    is_hidden = any(part.startswith(".") for part in folder.parts)
    return not is_hidden and Path(os.path.realpath(path.parent)) == directory.resolve() / folder


def _record_file(entry: Path) -> Path:
    return entry / (APPLIED if (entry / APPLIED).is_file() else PENDING)


def _record(directory: Path, change: Change) -> FileRecord:
    path = directory / change.name
    if change.before is None:
        return FileRecord(change.name, None, digest(change.after), None, None)
    link = str(path.readlink()) if path.is_symlink() else None
    return FileRecord(
        change.name, digest(change.before), digest(change.after), stat.S_IMODE(path.stat().st_mode) & 0o777, link
    )


def _read(entry: Path) -> list[FileRecord]:
    """A journal can arrive inside a downloaded folder, so nothing in it may reach outside."""
    path = _record_file(entry)
    try:
        journal = json.loads(path.read_bytes())
        if journal["format"] > FORMAT:
            raise DoctorError(
                f"{path} is from a later glm-doctor; upgrade it", f"{path} 来自更新版本的 glm-doctor，请先升级"
            )
        records = [FileRecord(**record) for record in journal["files"]]
        for record in records:
            parts = record.name.split("/") if journal["format"] > 1 else [record.name]
            if not _is_plain(parts) or not re.fullmatch("[0-9a-f]{64}", record.before or record.after):
                raise ValueError(f"bad entry for {record.name!r}")
            os.fsencode(record.name + (record.link or ""))  # raises for what no path can hold
            if not isinstance(record.mode, (int, type(None))) or not 0 <= (record.mode or 0) <= 0o777:
                raise ValueError(f"bad mode for {record.name!r}")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise _damaged(path, error) from None
    return records


def _restore(directory: Path, entry: Path) -> list[str]:
    records = _read(entry)
    originals = {}
    for record in records:
        path = directory / record.name
        if not _is_inside(path, directory):
            raise _damaged(entry, f"{record.name} is not a file of the project")
        now = read_if_present(path)
        if now is not None and digest(now) not in (record.before, record.after):
            raise DoctorError(
                f"{path} was edited after the fix, so nothing was restored; move your version away and run undo again",
                f"{path} 在修复之后被编辑过，因此未恢复任何文件；请先移走你的版本，再运行 undo",
            )
        if record.before is not None:
            originals[record] = read_if_present(entry / record.before) or b""
            if digest(originals[record]) != record.before:
                raise _damaged(entry / record.before, f"not the old {record.name}")
    if (entry / APPLIED).exists():
        (entry / APPLIED).replace(entry / PENDING)
    for record in reversed(records):
        path = directory / record.name
        clear_temporary(path)
        if record.before is None:
            remove_file(path)
        elif read_if_present(path) == originals[record]:
            continue
        elif not _link_again(path, record.link, originals[record]):
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, originals[record], record.mode)
    remove_file(entry / PENDING)
    _remove_unrecorded(directory)
    return [record.name for record in records]


def _link_again(path: Path, link: str | None, original: bytes) -> bool:
    if link and read_if_present(path.parent / link) == original:
        with suppress(OSError), temporary_beside(path) as temporary:  # on Windows, links take a privilege
            temporary.symlink_to(link)
        return path.is_symlink()
    return False


def _roll_back_unfinished(directory: Path) -> None:
    for entry in reversed(_entries(directory)):
        if (entry / PENDING).exists():
            _restore(directory, entry)
    _remove_unrecorded(directory)


def _remove_unrecorded(directory: Path) -> None:
    """An entry with no record has changed no file yet, or has put them all back."""
    for entry in _entries(directory):
        if not _record_file(entry).is_file():
            for file in filter(Path.is_file, entry.iterdir()):  # which may be marked read-only
                remove_file(file)
            shutil.rmtree(entry)
    with suppress(OSError):
        if not _entries(directory):
            clear_temporary(directory / DIRECTORY / IGNORE_FILE)
            remove_file(directory / DIRECTORY / IGNORE_FILE)
        (directory / DIRECTORY).rmdir()


def _damaged(path: Path, cause: object) -> DoctorError:
    return DoctorError(f"the journal at {path} is damaged ({cause})", f"修复记录 {path} 已损坏（{cause}）")
