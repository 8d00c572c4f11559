"""Write into a user's folder so that each file is always either the old one or the new one."""

from __future__ import annotations

import getpass
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO
from weakref import WeakValueDictionary

from glm_doctor_quant.common.text import DoctorError

LOCK_SECONDS = 30
_locks_in_use: WeakValueDictionary[str, Any] = WeakValueDictionary()  # so that a holder can take its lock again


def digest(data: bytes) -> str:
    import hashlib  # late, as it loads OpenSSL and `check` seldom needs it

    return hashlib.sha256(data).hexdigest()


def read_if_present(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def replace_file(path: Path, data: bytes, mode: int | None = None) -> None:
    with drafted(path, mode) as file:
        file.write(data)


@contextmanager
def drafted(path: Path, mode: int | None = None) -> Iterator[BinaryIO]:
    """A file that then replaces `path` in one step. A link is never written through: others may share its target."""
    with temporary_beside(path) as temporary:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if mode is not None:
            temporary.chmod(mode)


def clear_temporary(path: Path) -> Path:
    """Where the next contents of `path` are drafted. A killed run can leave a file there."""
    temporary = path.with_name(f".{path.name}.glm-doctor-tmp")
    remove_file(temporary)
    return temporary


@contextmanager
def temporary_beside(path: Path) -> Iterator[Path]:
    temporary = clear_temporary(path)
    try:
        yield temporary
        _even_if_read_only(path, partial(temporary.replace, path))
        flush_names(path.parent)
    finally:
        remove_file(temporary)


def remove_file(path: Path) -> None:
    _even_if_read_only(path, partial(path.unlink, missing_ok=True))


def _even_if_read_only(path: Path, change: Callable[[], object]) -> None:
    """Windows neither replaces nor deletes what is marked read-only. Elsewhere only its folder decides that."""
    try:
        change()
    except PermissionError:
        if path.is_symlink() or not path.is_file() or (mode := path.stat().st_mode) & stat.S_IWUSR:
            raise
        path.chmod(mode | stat.S_IWUSR)
        try:
            change()
        except OSError:
            path.chmod(mode)
            raise


def flush_tree(directory: Path) -> None:
    """Wait until all of it is on the disk. Otherwise a power cut can keep a rename and lose the bytes behind it."""
    for path in directory.iterdir():
        if path.is_dir():
            flush_tree(path)
        else:
            with path.open("r+b") as file:  # Windows flushes only what is open for writing
                os.fsync(file.fileno())
    flush_names(directory)


def flush_names(directory: Path) -> None:
    with suppress(OSError):  # Windows and some network drives cannot flush a folder
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def require_space(directory: Path, size: int, result: Path) -> None:
    if (free := shutil.disk_usage(directory).free) < size:
        raise DoctorError(
            f"{result} needs {size / 2**20:,.1f} MiB, but its disk has {free / 2**20:,.1f} MiB free",
            f"{result} 需要 {size / 2**20:,.1f} MiB，但所在磁盘只剩 {free / 2**20:,.1f} MiB",
        )


def require_writable(directory: Path) -> None:
    # Permission bits too, because they do not stop root. On Windows they only mark a folder that has its own icon.
    is_marked = os.name != "nt" and not directory.stat().st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH)
    if is_marked or not os.access(directory, os.W_OK):
        raise DoctorError(
            f"{directory} is read-only; make it writable, or write a repaired copy with `fix --apply --out DIR`",
            f"{directory} 是只读目录；请先赋予写权限，或用 `fix --apply --out DIR` 生成修复后的副本",
        )


@contextmanager
def exclusive(directory: Path) -> Iterator[None]:
    """Hold the folder against other runs. The lock lies outside it, so that an undone folder keeps no trace."""
    from filelock import FileLock, Timeout

    user = ""
    with suppress(KeyError, OSError):  # a container's user may have no name
        user = getpass.getuser()
    name = digest(os.fsencode(f"{user}:{directory.resolve()}"))[:24]
    lock = FileLock(str(Path(tempfile.gettempdir(), f"glm-doctor-{name}.lock")), timeout=LOCK_SECONDS)
    try:
        with _locks_in_use.setdefault(name, lock):
            yield
    except Timeout:
        raise DoctorError(
            f"another glm-doctor is changing {directory}", f"另一个 glm-doctor 正在修改 {directory}"
        ) from None
