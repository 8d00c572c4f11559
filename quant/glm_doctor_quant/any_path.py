"""Let sentencepiece load from any path. On Windows it finds no file whose path has Chinese in it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any


def load_pieces_from_any_path(sentencepiece: Any, on_repair: Callable[[], object] = lambda: None) -> None:
    """Where sentencepiece fails on such a path, hand it the file's bytes. Every other load stays as it was."""
    processor = sentencepiece.SentencePieceProcessor
    if hasattr(processor.LoadFromFile, "takes_any_path"):  # each repaired folder has its own copy of this function
        return
    construct, load = processor.__init__, processor.LoadFromFile

    def is_misread(path: Any) -> bool:
        return bool(path) and not str(path).isascii() and Path(path).is_file()

    def contents(path: Any) -> bytes:
        on_repair()
        return Path(path).read_bytes()

    @functools.wraps(construct)
    def __init__(self: Any, model_file: Any = None, model_proto: Any = None, *args: Any, **kwargs: Any) -> None:
        try:
            return construct(self, model_file, model_proto, *args, **kwargs)
        except (OSError, RuntimeError):
            if not is_misread(model_file):
                raise
        construct(self, None, contents(model_file), *args, **kwargs)

    def load_from_file(self: Any, filename: Any) -> Any:
        try:
            return load(self, filename)
        except (OSError, RuntimeError):
            if not is_misread(filename):
                raise
        return self.LoadFromSerializedProto(contents(filename))

    vars(load_from_file)["takes_any_path"] = True
    processor.__init__ = __init__
    processor.LoadFromFile = processor.load_from_file = load_from_file  # `Load` goes through the first
