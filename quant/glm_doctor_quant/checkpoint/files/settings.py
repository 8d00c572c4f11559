"""Read and write a model's JSON files."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...common.decoding import decode
from ...common.text import DoctorError


def read_settings(path: Path) -> dict[str, Any]:
    """The file's object, or an empty one if there is no such file."""
    if not path.is_file():
        return {}
    try:
        settings = json.loads(decode(path.read_bytes()))
    except (ValueError, RecursionError) as error:
        raise DoctorError(f"{path} is not valid JSON: {error}", f"{path} 不是有效的 JSON：{error}") from None
    if not isinstance(settings, dict):
        raise DoctorError(f"{path} does not hold a JSON object", f"{path} 的内容不是 JSON 对象")
    return settings


def setting(settings: dict[str, Any], name: str, kind: type, path: Path) -> Any:
    """One value, or None if it is not set."""
    value = settings.get(name)
    if value is not None and not isinstance(value, kind):
        raise DoctorError(
            f"{path}: {name} must be {kind.__name__}, not {value!r}",
            f"{path}：{name} 应为 {kind.__name__}，实际是 {value!r}",
        )
    return value


def json_bytes(settings: Mapping[str, Any]) -> bytes:
    return (json.dumps(settings, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")
