"""Let transformers read, and write again, the locked config of a model that `glm-doctor quantize` wrote.

Every other config passes through unchanged.
"""

from __future__ import annotations

import json
from functools import wraps
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..checkpoint.files.quantized_config import METHOD, is_ours, require_known_format
from ..checkpoint.files.stored_config import IMPORT_LOCK, locked_if_quantized, unlocked


def register(configuration_utils: Any) -> None:
    base = configuration_utils.PretrainedConfig
    read, read_file, write = base.from_dict.__func__, base.from_json_file.__func__, base.to_json_string

    @wraps(read)
    def from_dict(cls: Any, config_dict: dict[str, Any], **options: Any) -> Any:
        return read(cls, _opened(config_dict) if is_ours(config_dict) else config_dict, **options)

    @wraps(read_file)
    def from_json_file(cls: Any, json_file: Any) -> Any:
        settings = json.loads(Path(json_file).read_text(encoding="utf-8"))
        return cls(**_opened(settings)) if is_ours(settings) else read_file(cls, json_file)

    @wraps(write)
    def to_json_string(self: Any, *args: Any, **options: Any) -> str:
        text = write(self, *args, **options)
        if METHOD not in text or not is_ours(settings := json.loads(text)):
            return text
        return json.dumps(locked_if_quantized(settings), indent=2, sort_keys=True) + "\n"

    base.from_dict, base.from_json_file = classmethod(from_dict), classmethod(from_json_file)  # type: ignore[arg-type]
    base.to_json_string = to_json_string


def _opened(config: dict[str, Any]) -> dict[str, Any]:
    require_known_format(config["quantization_config"].get("format"))
    if find_spec("transformers.quantizers") is None:
        raise ValueError("a model that glm-doctor quantized needs transformers 4.38 or later")
    return unlocked(config, IMPORT_LOCK)
