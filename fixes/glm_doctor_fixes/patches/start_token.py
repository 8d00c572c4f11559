"""Give a tokenizer the start and end tokens that its settings ask for, which `fix` writes into tokenizer.json."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..repairs.fast_tokenizer import MARKER_SETTINGS, follows_settings


def honour_marker_settings(tokenizers: Any, on_repair: Callable[[], None]) -> None:
    """Only for a model with its own code. Its tokenizer is built into transformers, so nothing can be staged."""
    backend = tokenizers.TokenizersBackend
    load = backend._from_pretrained.__func__

    @functools.wraps(load)
    def _from_pretrained(cls: type, files: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        path = files.get("tokenizer_config_file")
        tokenizer = load(cls, files, *args, **kwargs)
        config = Path(path).with_name("config.json") if path else None
        if not (path and config and config.exists() and b'"auto_map"' in config.read_bytes()):
            return tokenizer
        settings = json.loads(Path(path).read_bytes()) | kwargs
        # transformers 5 may load another class than the settings name.
        if not any(map(follows_settings, [settings.get("tokenizer_class"), *(base.__name__ for base in cls.__mro__)])):
            return tokenizer
        wanted = {name: settings.get(name, default) for name, default in MARKER_SETTINGS.items()}
        ids = [getattr(tokenizer, f"{name[4:]}_id") for name in wanted if wanted[name]]
        if "add_bos_token" in settings and tokenizer.encode("") != ids:
            for name, value in wanted.items():
                setattr(tokenizer, name, value)
            on_repair()
        return tokenizer

    backend._from_pretrained = classmethod(_from_pretrained)
