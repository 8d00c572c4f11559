"""Load models' code and tokenizers, and leave no file behind."""

from __future__ import annotations

import sys
import tempfile
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from ...common.families import VOCABULARY_FILES
from ..files.reader import Checkpoint
from ..files.weight import held, small
from ..files.writer import write_other_files
from ..running.streamed import CPU, Streamed

GPU_BYTES = 3 << 29  # for a tile, a batch's activations, and two models' logits
PACKAGE = "transformers_modules"  # where transformers imports a model's code


class Sandbox(ExitStack):
    """Inside it, transformers keeps its copies of models' code in a temporary folder, and prints no warnings."""

    def __init__(self, trust_remote_code: bool) -> None:
        import transformers

        super().__init__()
        self.trust_remote_code = trust_remote_code
        has_room = torch.cuda.is_available() and torch.cuda.mem_get_info()[0] > GPU_BYTES
        self.device = torch.device("cuda") if has_room else CPU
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

    def lay_out(self, model: Checkpoint) -> Path:
        """A folder with all but the weights."""
        folder = Path(tempfile.mkdtemp(prefix="model_", dir=self.home))
        write_other_files(model, folder)
        return folder

    def model(self, code: Path, model: Checkpoint) -> Streamed:
        return Streamed(code, model.weights, self.trust_remote_code, self.device)

    def tokenizer(self, code: Path) -> Any:
        """None if the folder has no vocabulary."""
        import transformers

        if not any(path.name in VOCABULARY_FILES or path.suffix == ".tiktoken" for path in code.iterdir()):
            return None
        return transformers.AutoTokenizer.from_pretrained(
            str(code), trust_remote_code=self.trust_remote_code, local_files_only=True
        )


def _take_models_code() -> dict[str, Any]:
    """A package that is imported already would go on looking in the user's cache."""
    return {name: sys.modules.pop(name) for name in [*sys.modules] if name.partition(".")[0] == PACKAGE}
