"""Merge, quantize and convert checkpoints on their files, in fixed memory. See docs/checkpoints.md."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Union

from glm_doctor_fixes import SETTINGS_FILES, plan_repairs
from glm_doctor_fixes.apply import new_folder, require_new
from glm_doctor_quant.common.text import DoctorError, Text

from .probes.target.caches import find_cached
from .shell import user_path

if TYPE_CHECKING:
    from glm_doctor_quant.checkpoint.writing import Checkpoint

PathOrId = Union[str, Path]
StageProgress = Callable[[Text, int, int], object]  # the stage, and how much of how much is done

NEEDED_LIBRARIES = ("torch", "numpy", "sentencepiece", "tiktoken", "transformers", "accelerate")
WRITING, CALIBRATING = Text("Writing", "写入"), Text("Calibrating", "校准")


@dataclass(frozen=True)
class Written:
    out: Path
    bytes: int
    bits: int = 0
    survived: float | None = None  # merge: the share of the adapter's change that is in the stored weights
    noise: float | None = None  # merge: the rounding error of the adapted weights, as a multiple of that change
    kl: float | None = None  # calibration: from the float model, in nats a token of held-out text
    held_out_tokens: int = 0
    notes: tuple[Text, ...] = ()


def silent(stage: Text, done: int, total: int) -> None:
    pass


def merge(
    base: PathOrId,
    adapter: PathOrId,
    out: PathOrId,
    *,
    bits: int | None = None,
    dtype: str | None = None,
    progress: StageProgress = silent,
) -> Written:
    """Write `base` with the LoRA `adapter` in its weights to the new folder `out`."""
    out, (base, adapter) = _places(out, base, adapter)
    with needing_libraries():
        from glm_doctor_quant.checkpoint import writing

        model, survival = writing.merged(base, adapter, bits, dtype)
        written = _write(repaired(model), out, writing.write_model, progress)
    return replace(written, survived=survival.share, noise=survival.noise) if survival else written


def quantize(
    model: PathOrId,
    out: PathOrId,
    *,
    bits: int = 4,
    calibration: PathOrId | None = None,
    trust_remote_code: bool = False,
    progress: StageProgress = silent,
) -> Written:
    """Write `model` in int4 or int8 to the new folder `out`. With a `calibration` text file, this runs the model."""
    out, (folder,) = _places(out, model)
    with needing_libraries():
        from glm_doctor_quant.checkpoint import writing

        floats = writing.read_floats(folder)
        target = repaired(writing.quantize_checkpoint(floats, bits))
        if calibration is None:
            return _write(target, out, writing.write_model, progress)
        text = writing.read_calibration_text(user_path(calibration))
        if floats.config.get("auto_map") and not trust_remote_code:
            raise DoctorError(
                f"calibration runs the code in {folder}; allow that with --trust-remote-code",
                f"校准会运行 {folder} 中的代码；请用 --trust-remote-code 确认",
            )
        codes = sum(weight.bytes for weight in target.weights.values() if weight.bits)
        with new_folder(out, target.size + codes) as draft:
            # transformers 4 caches code by the folder's name, so that must be unique.
            scratch = draft.with_name(f"calibration_{draft.parent.name}")
            show = partial(progress, CALIBRATING)
            found = writing.calibrate(repaired(floats), target, text, scratch, trust_remote_code, show)
            writing.write_model(found.model, draft, partial(progress, WRITING))
    return Written(out, target.size, bits, kl=found.kl, held_out_tokens=found.held_out_tokens, notes=target.notes)


def convert(
    model: PathOrId,
    out: PathOrId,
    *,
    base: PathOrId | None = None,
    dtype: str | None = None,
    progress: StageProgress = silent,
) -> Written:
    """Write `model`, or a LoRA adapter, for transformers' native GLM. `base` is an adapter's converted model."""
    out, (folder, *bases) = _places(out, model, *filter(None, [base]))
    with needing_libraries():
        from glm_doctor_quant.checkpoint import writing

        is_adapter = writing.is_adapter(folder)
        if (dtype if is_adapter else base) is not None:
            raise DoctorError(
                "--base is for adapters, and --dtype for models", "--base 只用于适配器，--dtype 只用于模型"
            )
        if is_adapter:
            adapter = writing.converted_adapter(folder, next(iter(bases), None), _find)
            return _write(adapter, out, writing.write_adapter, progress)
        return _write(writing.converted(folder, dtype), out, writing.write_model, progress)


def _find(name: str) -> Path | None:
    return user_path(name) if os.path.isdir(user_path(name)) else find_cached(name)  # noqa: PTH112 - any text is safe there


def folder_of(name: PathOrId) -> Path:
    if not str(name) or (folder := _find(str(name))) is None:
        raise DoctorError(
            f"{name} is not a folder, nor a model in the Hugging Face or ModelScope cache",
            f"{name} 不是目录，也不是 Hugging Face 或 ModelScope 缓存中的模型",
        )
    return folder


def _places(out: PathOrId, *inputs: PathOrId) -> tuple[Path, list[Path]]:
    folders = [*map(folder_of, inputs)]
    require_new(user_path(out), folders)
    return user_path(out), folders


@contextmanager
def needing_libraries() -> Iterator[None]:
    try:
        import numpy  # noqa: F401  torch imports without it, and fails later

        yield
    except ModuleNotFoundError as error:
        if error.name not in NEEDED_LIBRARIES:
            raise
        raise DoctorError(
            f"this needs {error.name}, which is not installed beside glm-doctor. Install glm-doctor in the environment "
            f"that runs your models, or add it here: pip install {error.name} (pipx inject glm-doctor {error.name})",
            f"此操作需要 {error.name}，但 glm-doctor 所在环境中没有安装。请把 glm-doctor 装到运行模型的环境中，"
            f"或在此环境中安装：pip install {error.name}（pipx inject glm-doctor {error.name}）",
        ) from None


def repaired(model: Checkpoint) -> Checkpoint:
    from glm_doctor_quant.checkpoint import writing

    model = writing.with_its_code(model, find_cached)
    names = [name for name in model.files if name.endswith(".py") or name in SETTINGS_FILES]
    plan = plan_repairs({name: model.content(name) for name in (*names, "config.json")})
    return writing.with_repairs(model, {change.name: change.after for change in plan.changes})


def _write(model: Checkpoint, out: Path, write: Callable[..., None], progress: StageProgress) -> Written:
    with new_folder(out, model.size) as draft:
        write(model, draft, partial(progress, WRITING))
    return Written(out, model.size, model.bits, notes=model.notes)
