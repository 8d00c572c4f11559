"""Make `save_pretrained` write a folder that stands alone, with this repaired code in it."""

from __future__ import annotations

import copy
import json
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import get_relative_import_files

from .patching import Function, wrap


def save_code_too(cls: type, settings_file: str) -> None:
    """Some releases leave the code behind, and others point `auto_map` back at the unrepaired code on the Hub."""
    entry = Path(str(sys.modules[cls.__module__].__file__))

    def stand_alone(saved: Any, folder: Path, settings: dict[str, Any]) -> None:
        for source in [entry, *map(Path, get_relative_import_files(entry))]:
            with suppress(shutil.SameFileError):
                shutil.copyfile(source, folder / source.name)

        def local(reference: str | None) -> str | None:
            name = reference and reference.rpartition("--")[2]
            return name if name and (folder / f"{name.partition('.')[0]}.py").exists() else reference

        for auto_class, target in settings.get("auto_map", {}).items():
            settings["auto_map"][auto_class] = local(target) if isinstance(target, str) else [*map(local, target)]
        _use_names_that_every_release_reads(saved, settings)
        if "added_tokens_decoder" in settings:
            _record_current_tokens(saved, settings)

    after_saving(cls, settings_file, stand_alone)
    if settings_file == "config.json":
        _save_any_generation_settings(cls)
    # Baichuan2 passes the Hub token on to this file. It may be a secret, and transformers 4.30 then ignores the file.
    after_saving(cls, "generation_config.json", lambda saved, folder, settings: settings.pop("token", None))


def _save_any_generation_settings(base_class: type) -> None:
    """Saving refuses a `top_p` with no `do_sample`, which models publish for the caller who turns sampling on."""

    @wrap(base_class, "save_pretrained")
    def _(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        settings = getattr(self, "generation_config", None)
        if settings is None:
            return original(self, *args, **kwargs)
        settings.validate()  # as loading does, which raises only for what cannot work
        own_class = type(settings)
        settings.__class__ = type(own_class.__name__, (own_class,), {"validate": lambda *_, **__: None})
        try:
            return original(self, *args, **kwargs)
        finally:
            settings.__class__ = own_class


def _use_names_that_every_release_reads(saved: Any, settings: dict[str, Any]) -> None:
    if "dtype" in settings:
        settings["torch_dtype"] = settings.pop("dtype")
    if isinstance(settings.get("extra_special_tokens"), list):  # transformers 4 takes only a dict under this name
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if isinstance(template := getattr(saved, "chat_template", None), str):
        settings["chat_template"] = template


def _record_current_tokens(tokenizer: Any, settings: dict[str, Any]) -> None:
    """Before 4.34, transformers saves these settings as it loaded them. Later releases then read no other file."""
    if isinstance(getattr(type(tokenizer), "added_tokens_decoder", None), property):
        return
    settings.update(tokenizer.special_tokens_map)
    for token, index in tokenizer.get_added_vocab().items():
        entry = {"content": token, "special": token in tokenizer.all_special_tokens}
        settings["added_tokens_decoder"].setdefault(str(index), entry)


def after_saving(cls: type, settings_file: str, finish: Callable[[Any, Path, dict[str, Any]], object]) -> None:
    """Call `finish(instance, folder, settings)` after `save_pretrained`, and keep its changes to the settings."""

    @wrap(cls, "save_pretrained")
    def _(original: Function, self: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, save_directory, *args, **kwargs)
        path = Path(save_directory, settings_file)
        if not kwargs.get("is_main_process", True):
            return result
        try:
            settings = json.loads(path.read_bytes())
        except (FileNotFoundError, json.JSONDecodeError):  # another rank is the one that writes
            return result
        before = copy.deepcopy(settings)
        finish(self, path.parent, settings)
        if settings != before:
            path.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
        return result
