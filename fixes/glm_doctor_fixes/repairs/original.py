"""Give a model back the settings of its original. Only `fix --against` does that, since a change may be meant."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from glm_doctor_quant.common.text import Text

from ..editing.document import Document
from ..repair import Repair

RESTORE_SETTINGS = Repair("restore-settings", Text("restore the original's settings", "恢复原模型的设置"))


class Setting(NamedTuple):
    file: str
    keys: tuple[str, ...]  # that lead to it in a JSON file; none if it is the whole text of the file
    value: Any


def restored_files(directory: Path, settings: Iterable[Setting]) -> dict[str, bytes]:
    """The new bytes of the files that hold these settings."""
    files: dict[str, bytes] = {}
    for file, keys, value in settings:
        if not keys:
            files[file] = value.encode()
            continue
        if file not in files:
            files[file] = (directory / file).read_bytes() if (directory / file).is_file() else b"{}"
        files[file] = _with_value(Document(file, files[file]), keys, value)
    return files


def _with_value(document: Document, keys: tuple[str, ...], value: Any) -> bytes:
    key, *inner = keys
    if inner:
        value = (document.settings.get(key) or {}) | {inner[0]: value}
    if not document.tables[0]:
        return json.dumps({key: value}, indent=2, ensure_ascii=False).encode()
    return document.edited([document.assign(key, value)])
