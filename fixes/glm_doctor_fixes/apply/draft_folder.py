"""Write a folder, or files, that appear under their names only when they are complete."""

from __future__ import annotations

import errno
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from glm_doctor_quant.common.text import DoctorError

from .atomic import flush_names, flush_tree, require_space


def require_new(out: Path, inputs: Iterable[Path], may_be_empty: bool = False) -> None:
    if out.is_symlink() or (out.exists() and not (may_be_empty and out.is_dir() and not any(out.iterdir()))):
        if out.is_file():
            raise DoctorError(
                f"{out} exists already; choose another name with --out", f"{out} 已存在，请用 --out 另选名称"
            )
        raise DoctorError(f"{out} exists already; name a new folder with --out", f"{out} 已存在，请用 --out 指定新目录")
    for source in inputs:
        if out.resolve().is_relative_to(source.resolve()):
            raise DoctorError(
                f"{out} lies inside {source}; name another folder with --out",
                f"{out} 位于 {source} 之内，请用 --out 指定其他目录",
            )


@contextmanager
def new_folder(out: Path, size: int = 0, may_be_empty: bool = False) -> Iterator[Path]:
    """Yield an empty folder that becomes `out`. Whatever is put beside it is thrown away."""
    out = out.resolve()
    with _draft(out, size, may_be_empty) as draft:
        yield draft
        flush_tree(draft)
        require_new(out, [], may_be_empty)
        if out.exists():
            out.rmdir()
        draft.rename(out)


@contextmanager
def new_files(out: Path, size: int) -> Iterator[Path]:
    """Yield an empty folder. Its file with the name of `out` becomes `out`, and its other files go beside that."""
    out = out.resolve()
    with _draft(out, size, False) as draft:
        yield draft
        flush_tree(draft)
        files = sorted(draft.iterdir(), key=lambda path: path.name != out.name)  # the others may refer to `out`
        for file in files:
            require_new(out.with_name(file.name), [])
        for file in files:
            file.rename(out.with_name(file.name))


@contextmanager
def _draft(out: Path, size: int, may_be_empty: bool) -> Iterator[Path]:
    try:
        with _workshop(out) as workshop:
            require_new(out, [], may_be_empty)
            require_space(workshop, size, out)
            draft = Path(tempfile.mkdtemp(dir=workshop), "draft")
            draft.mkdir()
            yield draft
            flush_names(out.parent)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise DoctorError(
            f"the disk cannot take all of {out} ({error.strerror}); nothing was kept",
            f"磁盘无法容纳 {out}（{error.strerror}），未保留任何内容",
        ) from None


@contextmanager
def _workshop(out: Path) -> Iterator[Path]:
    """A hidden folder beside `out`. Its lock ends with the process, which tells a running job from a killed one."""
    from filelock import FileLock, Timeout

    workshop = out.with_name(f".{out.name}.glm-doctor-partial")
    lock = workshop / "lock"
    is_ours = False
    if workshop.is_symlink() or lock.is_symlink():  # what it points at would be cleared
        raise DoctorError(f"{workshop} is in the way; remove it", f"{workshop} 占用了工作目录的位置，请删除它")
    try:
        workshop.mkdir(parents=True, exist_ok=True)
        with FileLock(str(lock), timeout=0):
            is_ours = True
            try:
                _clear(workshop)
                yield workshop
            finally:
                _clear(workshop)
    except Timeout:
        raise DoctorError(f"another glm-doctor is writing {out}", f"另一个 glm-doctor 正在写入 {out}") from None
    finally:
        with suppress(OSError):  # another run may be in there
            if is_ours:
                lock.unlink(missing_ok=True)
            workshop.rmdir()


def _clear(workshop: Path) -> None:
    for path in workshop.glob("*/"):
        shutil.rmtree(path, ignore_errors=True)
