"""Leave out the findings that the user has chosen to live with."""

from __future__ import annotations

import difflib
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from glm_doctor_quant.common.decoding import decode
from glm_doctor_quant.common.text import DoctorError

from .findings import Report
from .signatures import SIGNATURES


def without_ignored(report: Report, ids: Iterable[str] = ()) -> Report:
    """The report without `ids`, or those in `[tool.glm-doctor] ignore` of the nearest pyproject.toml."""
    return without(report, ignored_ids(ids))


def without(report: Report, ids: frozenset[str]) -> Report:
    kept = [found for found in report.findings if found.id not in ids]
    left_out = [found.id for found in report.findings if found.id in ids]
    return replace(report, findings=kept, ignored=[*dict.fromkeys(report.ignored + left_out)])


def ignored_ids(ids: Iterable[str] = ()) -> frozenset[str]:
    ignored = frozenset((*ids, *_configured()))
    if unknown := ignored - SIGNATURES.keys():
        id = min(unknown)
        raise DoctorError(
            f"cannot ignore {id}: no finding has that id{close_id(id)}", f"无法忽略 {id}：没有这个故障 id{close_id(id)}"
        )
    return ignored


def close_id(word: str) -> str:
    """A hint to put after a message about a mistyped id."""
    close = difflib.get_close_matches(word, SIGNATURES, n=1)
    return f" ({close[0]}?)" if close else ""


def _configured() -> list[str]:
    files = (folder / "pyproject.toml" for folder in (Path.cwd(), *Path.cwd().parents))
    path = next((path for path in files if path.is_file()), None)
    if path is None or b"glm-doctor" not in (data := path.read_bytes()).replace(b"\0", b""):
        return []
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        ids = tomllib.loads(decode(data)).get("tool", {}).get("glm-doctor", {}).get("ignore", [])
    except (ValueError, AttributeError) as error:
        raise DoctorError(f"{path} is not valid: {error}", f"{path} 无效：{error}") from None
    if not isinstance(ids, list) or not all(isinstance(id, str) for id in ids):
        raise DoctorError(
            f"{path}: tool.glm-doctor.ignore must be a list of ids", f"{path}：tool.glm-doctor.ignore 应为 id 列表"
        )
    return ids
