"""Load models' code and tokenizers, and leave no file behind."""

from __future__ import annotations

import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from ...common.families import VOCABULARY_FILES
from ...common.text import DoctorError
from ...devices import free_memory, working_device
from ..files.reader import Checkpoint
from ..files.weight import held, small
from ..files.writer import write_other_files
from ..running.streamed import CPU, Streamed
from ..running.tokens import load_tokenizer
from .versions import Version

GPU_BYTES = 3 << 29  # for a tile, a batch's activations, and two models' logits
PACKAGE = "transformers_modules"  # where transformers imports a model's code


class Sandbox(ExitStack):
    """Inside it, transformers keeps its copies of models' code in a temporary folder, and prints no warnings."""

    def __init__(self, trust_remote_code: bool, repair: Callable[[Checkpoint], Checkpoint]) -> None:
        import transformers

        super().__init__()
        self.trust_remote_code, self.repair = trust_remote_code, repair
        self.folders: dict[str, Path] = {}
        kind = working_device()
        self.device = torch.device(kind) if free_memory(kind) > GPU_BYTES else CPU
        self.home = self.enter_context(tempfile.TemporaryDirectory(prefix="glm_doctor_"))
        self.enter_context(mock.patch("transformers.dynamic_module_utils.HF_MODULES_CACHE", self.home))
        self.enter_context(mock.patch("sys.path", [self.home, *sys.path]))
        self.callback(sys.modules.update, _take_models_code())
        self.callback(_take_models_code)
        self.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
        transformers.logging.set_verbosity_error()
        self.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        self.callback(held.cache_clear)
        self.callback(small.cache_clear)

    def model(self, version: Version) -> Streamed:
        with refusing(version.floats.folder):
            return Streamed(self._code(version), version.floats.weights, self.trust_remote_code, self.device)

    def tokenizer(self, version: Version) -> Any:
        """None if the model has no vocabulary."""
        if not any(name in VOCABULARY_FILES or name.endswith(".tiktoken") for name in version.floats.files):
            return None
        with refusing(version.floats.folder):
            return load_tokenizer(self._code(version), self.trust_remote_code)

    def _code(self, version: Version) -> Path:
        """A folder with all but the weights, repaired. Versions that differ only in their weights share one."""
        key = repr((version.floats.config, version.floats.files))
        if key not in self.folders:
            self.folders[key] = Path(tempfile.mkdtemp(prefix="model_", dir=self.home))
            write_other_files(self.repair(version.floats), self.folders[key])
        return self.folders[key]


@contextmanager
def refusing(folder: Path) -> Iterator[None]:
    """A model's code, config and template can fail in any way. That is bad input, and gets one message."""
    try:
        yield
    except DoctorError:
        raise
    except Exception as error:
        why = f"{type(error).__name__}: {error}".strip().splitlines()[0][:300]
        raise DoctorError(
            f"cannot run {folder} ({why}); `glm-doctor check` on it may tell why",
            f"无法运行 {folder}（{why}）；对它运行 `glm-doctor check` 也许能找到原因",
        ) from error


def _take_models_code() -> dict[str, Any]:
    """A package that is imported already would go on looking in the user's cache."""
    return {name: sys.modules.pop(name) for name in [*sys.modules] if name.partition(".")[0] == PACKAGE}
