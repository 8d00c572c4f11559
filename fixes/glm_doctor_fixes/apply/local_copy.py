"""A repaired copy of a folder that must not change, such as a model in a download cache.

A copy shares no file with its original: `save_pretrained` writes through a link of either kind.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from glm_doctor_quant.common.text import DoctorError

from ..plan import Plan
from . import journal
from .atomic import drafted, require_space, require_writable
from .draft_folder import new_folder, require_new

Progress = Callable[[int, int], object]  # the bytes that are done, of how many

CHUNK_BYTES = 8 << 20


def write_repaired_copy(
    source: Path, out: Path, plan: Plan, progress: Progress, finish: Callable[[Path], None] | None = None
) -> None:
    """Copy the files, repair the copy and call `finish` on it. Only then does it appear as `out`."""
    require_new(out, [source], may_be_empty=True)
    files = [path for path in source.iterdir() if path.is_file()]
    with new_folder(out, _size(files), may_be_empty=True) as draft:
        copy_files(files, draft, progress)
        journal.copy(source, draft)
        if plan.changes:
            journal.apply_plan(draft, plan)
        if finish:
            finish(draft)


def require_room_for_copies(directory: Path, names: Iterable[str]) -> None:
    require_writable(directory)
    try:
        require_space(directory, _size(directory / name for name in names), directory)
    except DoctorError as error:
        raise DoctorError(
            f"{error.text.en}. The space is for copies of its linked weights; "
            "to keep the links, add --ignore weights-linked-to-original",
            f"{error.text.zh}。这些空间用于复制链接的权重；如需保留链接，请加上 --ignore weights-linked-to-original",
        ) from None


def _size(files: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in files)


def copy_files(files: Sequence[Path], folder: Path, progress: Progress) -> None:
    """Copied into its own folder, a link becomes a file with the same bytes."""
    done, total = 0, _size(files)
    for path in files:
        with drafted(folder / path.name) as copy, path.open("rb") as original:
            while chunk := original.read(CHUNK_BYTES):
                done += copy.write(chunk)
                progress(done, total)
