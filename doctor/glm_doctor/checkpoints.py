"""Merge, quantize and convert checkpoints on their files, in fixed memory. See docs/checkpoints.md."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Union

from glm_doctor_fixes import SETTINGS_FILES, plan_repairs
from glm_doctor_fixes.apply import new_files, new_folder, require_new
from glm_doctor_quant.common.text import DoctorError, Text

from .probes.target.caches import find_cached
from .shell import shell_command, shell_word, user_path

if TYPE_CHECKING:
    from glm_doctor_quant.checkpoint.to_gguf import Storage
    from glm_doctor_quant.checkpoint.writing import Checkpoint

PathOrId = Union[str, Path]
StageProgress = Callable[[Text, int, int], object]  # the stage, and how much of how much is done

FORMS, MERGED_FORMS = ("native", "gguf", "compressed-tensors"), ("folder", "gguf")  # the default first
NEEDED_LIBRARIES = ("torch", "numpy", "sentencepiece", "tiktoken", "transformers", "accelerate", "gguf", "jinja2")
PACKAGES = {name: name for name in NEEDED_LIBRARIES} | {"google": "protobuf", "google.protobuf": "protobuf"}
WRITING, CALIBRATING = Text("Writing", "写入"), Text("Calibrating", "校准")
HOW_TO_SERVE = Text(
    "Serve it with `llama-server -m {file}`, or with `ollama create NAME -f {modelfile}` and `ollama run NAME`.",
    "部署方法：`llama-server -m {file}`，或者先 `ollama create NAME -f {modelfile}` 再 `ollama run NAME`。",
)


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
    group_size: int = 0  # the weights that share a scale; 0 for a whole row


class Calibration(NamedTuple):
    floats: Checkpoint
    text: str
    trust_remote_code: bool


def silent(stage: Text, done: int, total: int) -> None:
    pass


def merge(
    base: PathOrId,
    adapter: PathOrId,
    out: PathOrId,
    *,
    to: str | None = None,
    bits: int | None = None,
    group_size: int | None = None,
    dtype: str | None = None,
    progress: StageProgress = silent,
) -> Written:
    """Write `base` with the LoRA `adapter` in its weights to `out`, a new folder or GGUF file."""
    to = _form(to, out, MERGED_FORMS)
    out, (base, adapter) = _places(out, base, adapter)
    modelfile = _place_for_a_modelfile(out) if to == "gguf" else None
    with needing_libraries():
        from glm_doctor_quant.checkpoint import writing

        if modelfile:
            from glm_doctor_quant.checkpoint import to_gguf

            storage = to_gguf.Storage(bits, group_size, dtype, keeps_floats=True)
            to_gguf.read_design(writing.with_its_code(writing.read_model(base), find_cached))  # to refuse it early
            model, survival = writing.merged(base, adapter, bits, group_size, dtype, to_gguf.BLOCK)
            written = _write_gguf(writing.with_its_code(model, find_cached), storage, out, modelfile, progress)
        else:
            model, survival = writing.merged(base, adapter, bits, group_size, dtype)
            written = _write(repaired(model), out, writing.write_model, progress)
    return replace(written, survived=survival.share, noise=survival.noise) if survival else written


def quantize(
    model: PathOrId,
    out: PathOrId,
    *,
    bits: int = 4,
    group_size: int | None = None,
    calibration: PathOrId | None = None,
    trust_remote_code: bool = False,
    progress: StageProgress = silent,
) -> Written:
    """Write `model` in int4 or int8 to the new folder `out`. With a `calibration` text file, this runs the model."""
    out, (folder,) = _places(out, model)
    with needing_libraries():
        from glm_doctor_quant.checkpoint import writing

        floats = writing.read_floats(folder, keep_codes=calibration is None)
        calibrating = _calibration(floats, calibration, trust_remote_code)
        target = repaired(writing.quantize_checkpoint(floats, bits, group_size))
        return _write(target, out, writing.write_model, progress, calibrating)


def convert(
    model: PathOrId,
    out: PathOrId,
    *,
    to: str | None = None,
    base: PathOrId | None = None,
    bits: int | None = None,
    group_size: int | None = None,
    dtype: str | None = None,
    calibration: PathOrId | None = None,
    trust_remote_code: bool = False,
    progress: StageProgress = silent,
) -> Written:
    """Write `model`, or a LoRA adapter, in the form `to`. `base` is an adapter's converted model."""
    to = _form(to, out, FORMS)
    if base and to != "native":
        raise DoctorError("--base goes only with --to native", "--base 只能与 --to native 一起使用")
    if to == "compressed-tensors":
        return _to_compressed_tensors(model, out, bits, group_size, dtype, calibration, trust_remote_code, progress)
    if bits is None and (group_size is not None or calibration is not None):
        raise DoctorError(
            "--group-size and --calibration need --bits", "--group-size 和 --calibration 需要与 --bits 一起使用"
        )
    if to == "gguf":
        return _to_gguf(model, out, bits, group_size, dtype, calibration, trust_remote_code, progress)
    out, (folder, *bases) = _places(out, model, *filter(None, [base]))
    with needing_libraries():
        from glm_doctor_quant.checkpoint import writing

        is_adapter = writing.is_adapter(folder)
        if (dtype or bits) if is_adapter else base:
            raise DoctorError(
                "--base is for adapters, and --dtype and --bits for models",
                "--base 只用于适配器，--dtype 和 --bits 只用于模型",
            )
        if is_adapter:
            adapter = writing.converted_adapter(folder, next(iter(bases), None), _find)
            return _write(adapter, out, writing.write_adapter, progress)
        native = writing.converted(folder, dtype)
        if bits is None:
            return _write(native, out, writing.write_model, progress)
        target = writing.quantize_checkpoint(native, bits, group_size).noting(writing.NEEDS_IMPORT)
        return _write(target, out, writing.write_model, progress, _calibration(native, calibration, trust_remote_code))


def _form(to: str | None, out: PathOrId, forms: tuple[str, ...]) -> str:
    """Nobody wants a folder whose name ends in .gguf."""
    if to is None:
        return "gguf" if Path(out).suffix.lower() == ".gguf" else forms[0]
    if to not in forms:
        choices = ", ".join(forms)
        raise DoctorError(f"--to must be one of {choices}, not {to!r}", f"--to 只能是 {choices}，不能是 {to!r}")
    return to


def _to_gguf(
    model: PathOrId,
    out: PathOrId,
    bits: int | None,
    group_size: int | None,
    dtype: str | None,
    text_file: PathOrId | None,
    trust_remote_code: bool,
    progress: StageProgress,
) -> Written:
    out, (folder,) = _places(out, model)
    modelfile = _place_for_a_modelfile(out)
    with needing_libraries():
        from glm_doctor_quant.checkpoint import to_gguf, writing

        if writing.is_adapter(folder):
            merging = shell_command(["glm-doctor", "merge", "BASE", str(folder), "--out", str(out)])
            raise DoctorError(
                f"{folder} holds an adapter. Write it together with its model: `{merging}`",
                f"{folder} 是适配器。请把它和基座模型一起写出：`{merging}`",
            )
        source = writing.read_alone(folder) if text_file is None else writing.read_floats(folder)
        source = writing.with_its_code(source, find_cached)
        storage = to_gguf.Storage(bits, group_size, dtype, keeps_floats=bool(source.bits) and not source.origin)
        calibration = _calibration(source, text_file, trust_remote_code)
        return _write_gguf(source, storage, out, modelfile, progress, calibration)


def _write_gguf(
    model: Checkpoint,
    storage: Storage,
    out: Path,
    modelfile: Path,
    progress: StageProgress,
    calibration: Calibration | None = None,
) -> Written:
    from glm_doctor_quant.checkpoint import to_gguf

    plan = to_gguf.stored_as(to_gguf.describe(model), storage)
    text, notes = to_gguf.modelfile(plan.vocabulary, out.name)
    written = Written(out, to_gguf.file_bytes(plan))
    with new_files(out, written.bytes * (2 if calibration else 1)) as draft:
        if storage.bits:  # the slow work, now that nothing is left to refuse
            target = to_gguf.with_codes(model, storage)
            if calibration:
                target, written = _calibrated(target, written, calibration, draft, progress)
            plan = to_gguf.stored_as(to_gguf.describe(target, plan.vocabulary), storage)
        notes += to_gguf.write_gguf(plan, draft / out.name, out.stem, partial(progress, WRITING))
        (draft / modelfile.name).write_bytes(text.encode())
    serving = HOW_TO_SERVE.format(file=shell_word(str(out)), modelfile=shell_word(str(modelfile)))
    usual = plan.usual_matrix
    notes = [*model.notes, *plan.notes, *notes, serving]
    return replace(written, bytes=out.stat().st_size, bits=usual.bits, group_size=usual.group_size, notes=tuple(notes))


def _place_for_a_modelfile(out: Path) -> Path:
    if out.suffix.lower() != ".gguf" or not out.name.isprintable():  # a Modelfile has no escapes
        raise DoctorError(
            f"--out must be a printable name that ends in .gguf, not {out.name!r}",
            f"--out 必须是以 .gguf 结尾、不含控制字符的文件名，不能是 {out.name!r}",
        )
    usual = out.with_name("Modelfile")
    place = out.with_suffix(".Modelfile") if os.path.lexists(usual) else usual
    require_new(place, [])
    return place


def _to_compressed_tensors(
    model: PathOrId,
    out: PathOrId,
    bits: int | None,
    group_size: int | None,
    dtype: str | None,
    calibration: PathOrId | None,
    trust_remote_code: bool,
    progress: StageProgress,
) -> Written:
    out, (folder,) = _places(out, model)
    with needing_libraries():
        from glm_doctor_quant.checkpoint import writing

        source = writing.read_servable(folder, dtype, to_calibrate=calibration is not None)
        files = repaired(replace(source, weights={}))  # no code of ours will load the weights
        calibrating = _calibration(source, calibration, trust_remote_code)
        target = writing.compressed(replace(files, weights=source.weights), bits, group_size)
        return _write(target, out, writing.write_compressed, progress, calibrating)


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
        if not (name := PACKAGES.get(str(error.name))):
            raise
        raise DoctorError(
            f"this needs {name}, which is not installed beside glm-doctor. Install glm-doctor in the environment "
            f"that runs your models, or add it here: pip install {name} (pipx inject glm-doctor {name})",
            f"此操作需要 {name}，但 glm-doctor 所在环境中没有安装。请把 glm-doctor 装到运行模型的环境中，"
            f"或在此环境中安装：pip install {name}（pipx inject glm-doctor {name}）",
        ) from None


def repaired(model: Checkpoint) -> Checkpoint:
    from glm_doctor_quant.checkpoint import writing

    model = writing.with_its_code(model, find_cached)
    names = [name for name in model.files if name.endswith(".py") or name in SETTINGS_FILES]
    plan = plan_repairs({name: model.content(name) for name in (*names, "config.json")})
    return writing.with_repairs(model, {change.name: change.after for change in plan.changes})


def _calibration(floats: Checkpoint, text_file: PathOrId | None, trust_remote_code: bool) -> Calibration | None:
    from glm_doctor_quant.checkpoint import writing

    if text_file is None:
        return None
    text = writing.read_calibration_text(user_path(text_file))
    if floats.config.get("auto_map") and not trust_remote_code:
        raise DoctorError(
            f"calibration runs the code in {floats.folder}; allow that with --trust-remote-code",
            f"校准会运行 {floats.folder} 中的代码；请用 --trust-remote-code 确认",
        )
    return Calibration(repaired(floats), text, trust_remote_code)


def _write(
    model: Checkpoint,
    out: Path,
    write: Callable[..., None],
    progress: StageProgress,
    calibration: Calibration | None = None,
) -> Written:
    written = Written(out, model.size, model.bits, notes=model.notes, group_size=model.group_size)
    set_aside = sum(weight.bytes for weight in model.weights.values() if weight.bits) if calibration else 0
    with new_folder(out, model.size + set_aside) as draft:
        if calibration:
            model, written = _calibrated(model, written, calibration, draft, progress)
        write(model, draft, partial(progress, WRITING))
    return written


def _calibrated(
    model: Checkpoint, written: Written, calibration: Calibration, draft: Path, progress: StageProgress
) -> tuple[Checkpoint, Written]:
    from glm_doctor_quant.checkpoint import writing

    # transformers 4 caches code by the folder's name, so that must be unique.
    scratch = draft.with_name(f"calibration_{draft.parent.name}")
    floats, text, trust_remote_code = calibration
    found = writing.calibrate(floats, model, text, scratch, trust_remote_code, partial(progress, CALIBRATING))
    return found.model, replace(written, kl=found.kl, held_out_tokens=found.held_out_tokens)
