"""Scripts that read a pickle of weights, where the libraries now save safetensors."""

from __future__ import annotations

import functools
import os
import sys
from pathlib import Path
from typing import Any

from .callers import catches
from .notes import note

SAVED_AS = {"pytorch_model.bin": "model.safetensors", "adapter_model.bin": "adapter_model.safetensors"}


def read_safetensors_too(torch: Any) -> None:
    original = torch.load

    @functools.wraps(original)
    def load(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        saved = _saved_in_place_of(f)
        if not saved or catches(sys._getframe(1), FileNotFoundError):
            return original(f, map_location, *args, **kwargs)
        from safetensors.torch import load_file

        note(Path(f).name, saved.name)
        device = map_location if isinstance(map_location, (str, torch.device)) else "cpu"
        # Copies, since the script may save over the file.
        return {name: tensor.to(device, copy=True) for name, tensor in load_file(saved).items()}

    torch.load = torch.serialization.load = load


def _saved_in_place_of(file: object) -> Path | None:
    if not isinstance(file, (str, os.PathLike)) or (path := Path(file)).name not in SAVED_AS:
        return None
    saved = path.with_name(SAVED_AS[path.name])
    return saved if saved.is_file() and not os.path.lexists(path) else None
