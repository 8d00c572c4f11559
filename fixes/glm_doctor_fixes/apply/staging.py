"""Land repairs without touching the user's files: transformers is handed a repaired copy of the code as it loads."""

from __future__ import annotations

import functools
import re
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from glm_doctor_quant.common.text import Text

from ..folder import SETTINGS_FILES, Folder, read_files
from ..plan import plan_repairs
from ..repair import Repair
from .atomic import digest

LOCK_SECONDS = 120
OnRepair = Callable[[str, Repair], None]  # with the model's name
NOT_STAGED = Text(
    "could not repair {model} in memory ({error}), so its code loads as it is; run `glm-doctor check` on it",
    "无法在内存中修复 {model}（{error}），将按原样加载；请对它运行 `glm-doctor check`",
)


def stage_remote_code(dynamic_modules: Any, report: Callable[[Text], None], on_repair: OnRepair) -> None:
    """Wrap the function in `transformers.dynamic_module_utils` that copies a model's code to the modules cache."""
    original = dynamic_modules.get_cached_module_file
    staged_packages: set[str | None] = set()  # Hub models of which a file is staged, so that the rest follow it
    thread = threading.local()

    @functools.wraps(original)
    def get_cached_module_file(pretrained_model_name_or_path: Any, module_file: str, *args: Any, **kwargs: Any) -> str:
        load_as_it_is = functools.partial(original, pretrained_model_name_or_path, module_file, *args, **kwargs)
        if getattr(thread, "is_staging", False):  # transformers is fetching a file that the entry file imports
            return load_as_it_is()
        thread.is_staging = True
        try:
            with _alone_in(Path(dynamic_modules.HF_MODULES_CACHE)):
                return stage(pretrained_model_name_or_path, module_file, load_as_it_is)
        finally:
            thread.is_staging = False

    def stage(model: Any, module_file: str, load_as_it_is: Callable[[], str]) -> str:
        directory = Path(model)
        identity = plan = None
        if not directory.is_dir():
            downloaded = load_as_it_is()
            # A Hub model's files arrive one entry at a time, yet all must land in one package.
            identity = str(Path(downloaded).parent)
            directory = Path(dynamic_modules.HF_MODULES_CACHE, identity)
        try:
            files = {name: data for name, data in read_files(directory).items() if name not in SETTINGS_FILES}
            folder = Folder(files)
            if module_file in files and (folder.model_files or (identity and identity in staged_packages)):
                plan = plan_repairs(reachable(files, folder.model_files | {module_file, *folder.unrecognised}))
        except Exception as error:  # a fault of ours must not take a healthy run down
            report(NOT_STAGED.format(model=model, error=error))
        if plan is None:  # outside the `try`, since transformers asks for files that it expects to be absent
            return load_as_it_is()
        for repair in plan.repairs:
            on_repair(Path(model).name, repair)
        files.update({change.name: change.after for change in plan.changes})
        staged_packages.add(identity)
        # The name becomes a module's, so it has no dot; and it is this code's alone, so that folders do not mix.
        tag = digest(identity.encode() if identity else repr(sorted(files.items())).encode())[:12]
        package = f"{re.sub(r'[^0-9A-Za-z]+', '_', Path(model).absolute().name)}_repaired_{tag}"
        with tempfile.TemporaryDirectory() as scratch:
            staged = Path(scratch, package)
            staged.mkdir()
            for name, data in files.items():
                (staged / name).write_bytes(data)
            return original(str(staged), module_file)

    dynamic_modules.get_cached_module_file = get_cached_module_file


@contextmanager
def _alone_in(cache: Path) -> Iterator[None]:
    """Ranks share the modules cache, and transformers writes there in place: one could import half a file."""
    from filelock import FileLock  # slow to import, and `check` has no use for it

    with ExitStack() as held:
        with suppress(OSError, NotImplementedError):  # the cache is read-only, or its file system has no locks
            cache.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(cache / "glm_doctor.lock", timeout=LOCK_SECONDS))
        yield


def reachable(files: Mapping[str, bytes], entries: set[str]) -> dict[str, bytes]:
    """The entry files and what they import, which leaves out the user's scripts."""
    found, waiting = {}, list(entries)
    while waiting:
        if (name := waiting.pop()) in files and name not in found:
            found[name] = files[name]
            # Searched as bytes, because a file in the wrong encoding cannot be parsed until it is repaired.
            waiting += [f"{module.decode()}.py" for module in re.findall(rb"(?m)^\s*from \.(\w+) import", files[name])]
    return dict(sorted(found.items()))
