"""Merge, quantize and convert checkpoints on their files, in fixed memory. See docs/checkpoints.md."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Union

from glm_doctor_fixes.apply.new_folder import new_folder, require_new
from glm_doctor_fixes.folder import SETTINGS_FILES
from glm_doctor_fixes.plan import plan_repairs
from glm_doctor_quant.checkpoint.files.settings import read_settings
from glm_doctor_quant.checkpoint.files.shards import ADAPTER_FILES, MODEL_FILES, weight_files
from glm_doctor_quant.checkpoint.files.stored_config import config_files
from glm_doctor_quant.common.text import DoctorError, Text

from .probes.target.caches import find_cached
from .shell import user_path

if TYPE_CHECKING:
    from glm_doctor_quant.checkpoint.files.reader import Checkpoint

Place = Union[str, Path]
Progress = Callable[[Text, int, int], object]  # the stage, and how much of how much is done

NEEDED_LIBRARIES = ("torch", "numpy", "sentencepiece", "tiktoken", "transformers", "accelerate")
WRITING, CALIBRATING = Text("Writing", "写入"), Text("Calibrating", "校准")
NEEDS_IMPORT = Text(
    "To load it, `import glm_doctor_quant` before `from_pretrained`.",
    "加载前请先 `import glm_doctor_quant`，再调用 `from_pretrained`。",
)
CODE_ON_THE_HUB = Text(
    "Warning: the model's code is on the Hub, not in its folder, so it is not repaired.",
    "警告：模型代码在 Hub 上而不在其目录中，因此未被修复。",
)
NO_BASE = Text(
    "Load it onto the converted model with `PeftModel.from_pretrained(model, ...)`, or record that model with --base.",
    "请用 `PeftModel.from_pretrained(model, ...)` 把它加载到转换后的模型上，或用 --base 记录该模型。",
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


def _silent(stage: Text, done: int, total: int) -> None:
    pass


def merge(
    base: Place,
    adapter: Place,
    out: Place,
    *,
    bits: int | None = None,
    dtype: str | None = None,
    progress: Progress = _silent,
) -> Written:
    """Write `base` with the LoRA `adapter` in its weights to the new folder `out`."""
    out, (base, adapter) = _places(out, base, adapter)
    with _libraries():
        from glm_doctor_quant.checkpoint.adapter.reader import read_adapter
        from glm_doctor_quant.checkpoint.files.reader import read_model
        from glm_doctor_quant.checkpoint.merging.model import merged_model

        model, survival = merged_model(read_model(base), read_adapter(adapter), bits, dtype)
        model = _repaired(model)
        with new_folder(out, _size(model)) as draft:
            written = _write(model, draft, out, progress)
    return replace(written, survived=survival.share, noise=survival.noise) if survival else written


def quantize(
    model: Place,
    out: Place,
    *,
    bits: int = 4,
    calibration: Place | None = None,
    trust_remote_code: bool = False,
    progress: Progress = _silent,
) -> Written:
    """Write `model` in int4 or int8 to the new folder `out`. With a `calibration` text file, this runs the model."""
    out, (folder,) = _places(out, model)
    with _libraries():
        from glm_doctor_quant.checkpoint.files.reader import read_model
        from glm_doctor_quant.checkpoint.quantizing.calibration import calibrate, read_calibration_text
        from glm_doctor_quant.checkpoint.quantizing.model import quantize_checkpoint, require_floats

        floats = require_floats(read_model(_without_an_adapter(folder)))
        target = _repaired(quantize_checkpoint(floats, bits))
        if calibration is None:
            with new_folder(out, _size(target)) as draft:
                return _write(target, draft, out, progress)
        text = read_calibration_text(user_path(calibration))
        if floats.config.get("auto_map") and not trust_remote_code:
            raise DoctorError(
                f"calibration runs the code in {folder}; allow that with --trust-remote-code",
                f"校准会运行 {folder} 中的代码；请用 --trust-remote-code 确认",
            )
        codes = sum(weight.bytes for weight in target.weights.values() if weight.bits)
        with new_folder(out, _size(target) + codes) as draft:
            # transformers 4 caches code by the folder's name, so that must be unique.
            (scratch := draft.with_name(f"calibration_{draft.parent.name}")).mkdir()
            _write_files(_repaired(floats), scratch)
            found = calibrate(floats, target, text, scratch, trust_remote_code, partial(progress, CALIBRATING))
            return replace(
                _write(found.model, draft, out, progress), kl=found.kl, held_out_tokens=found.held_out_tokens
            )


def convert(
    model: Place, out: Place, *, base: Place | None = None, dtype: str | None = None, progress: Progress = _silent
) -> Written:
    """Write `model`, or a LoRA adapter, for transformers' native GLM. `base` is an adapter's converted model."""
    out, (folder, *bases) = _places(out, model, *filter(None, [base]))
    with _libraries():
        from glm_doctor_quant.checkpoint.converting.model import native_model
        from glm_doctor_quant.checkpoint.files.reader import read_model

        is_adapter = (folder / "adapter_config.json").is_file() and not weight_files(folder, MODEL_FILES)
        if (dtype if is_adapter else base) is not None:
            raise DoctorError(
                "--base is for adapters, and --dtype for models", "--base 只用于适配器，--dtype 只用于模型"
            )
        if is_adapter:
            return _convert_adapter(folder, next(iter(bases), None), out, progress)
        native = native_model(read_model(_without_an_adapter(folder)), dtype)
        with new_folder(out, _size(native)) as draft:
            return _write(native, draft, out, progress)


def _convert_adapter(folder: Path, base: Path | None, out: Path, progress: Progress) -> Written:
    from glm_doctor_quant.checkpoint.adapter.reader import read_adapter
    from glm_doctor_quant.checkpoint.adapter.settings import CONFIG
    from glm_doctor_quant.checkpoint.converting.adapter import native_adapter
    from glm_doctor_quant.checkpoint.files.writer import json_bytes, write_files

    adapter = read_adapter(folder)
    sizes = base or _find(str(adapter.config.get("base_model_name_or_path")))
    base_config = read_settings(sizes / "config.json") if sizes else {}
    config, weights = native_adapter(adapter, base_config)
    is_native = base and base_config.get("model_type") == "glm"
    config["base_model_name_or_path"] = str(base.resolve()) if base and is_native else None
    size = sum(weight.bytes for weight in weights.values())
    with new_folder(out, size) as draft:
        write_files({draft / "adapter_model.safetensors": weights}, partial(progress, WRITING))
        (draft / CONFIG).write_bytes(json_bytes(config))
    return Written(out, size, notes=() if is_native else (NO_BASE,))


def _without_an_adapter(folder: Path) -> Path:
    """transformers loads an adapter that lies beside a model's weights, and the output would lack it."""
    has_adapter = (folder / "adapter_config.json").is_file() and weight_files(folder, ADAPTER_FILES)
    if has_adapter and weight_files(folder, MODEL_FILES):
        raise DoctorError(
            f"{folder} holds both a model and an adapter, and the adapter would be lost. Merge them first with "
            "`glm-doctor merge`; or, if the adapter is merged already, move its two files out of the folder",
            f"{folder} 中同时有模型和适配器，继续操作会丢失适配器。请先用 `glm-doctor merge` 合并；"
            "如果适配器已经合并，请把它的两个文件移出该目录",
        )
    return folder


def _find(name: str) -> Path | None:
    return user_path(name) if os.path.isdir(user_path(name)) else find_cached(name)  # noqa: PTH112 - any text is safe there


def _places(out: Place, *inputs: Place) -> tuple[Path, list[Path]]:
    folders = []
    for name in map(str, inputs):
        if not name or (folder := _find(name)) is None:
            raise DoctorError(
                f"{name} is not a folder, nor a model in the Hugging Face or ModelScope cache",
                f"{name} 不是目录，也不是 Hugging Face 或 ModelScope 缓存中的模型",
            )
        folders.append(folder)
    require_new(user_path(out), folders)
    return user_path(out), folders


@contextmanager
def _libraries() -> Iterator[None]:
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


def _repaired(model: Checkpoint) -> Checkpoint:
    """With its code repaired. A model that transformers 4 saved has only a Hub id, whose code may be in the cache."""
    from glm_doctor_quant.checkpoint.files.quantized_config import has_own_code
    from glm_doctor_quant.checkpoint.files.writer import json_bytes

    repositories = re.findall(r'"([\w.-]+/[\w.-]+)--', json.dumps(model.config.get("auto_map")))
    cached = {
        path.name: path for folder in filter(None, map(find_cached, repositories)) for path in folder.glob("*.py")
    }
    model = replace(model, files={**cached, **model.files})
    files = {name: model.content(name) for name in model.files if name.endswith(".py") or name in SETTINGS_FILES}
    files["config.json"] = json_bytes(model.config)
    files |= {change.name: change.after for change in plan_repairs(files).changes}
    config, notes = json.loads(files.pop("config.json")), []
    if model.bits and not has_own_code(config):
        notes.append(NEEDS_IMPORT)
    elif model.bits and "glm_doctor_quantization.py" not in files:
        raise DoctorError(
            f"{model.folder} lacks model code that can load quantized weights; "
            "copy the original model's .py files into it",
            f"{model.folder} 中没有能加载量化权重的模型代码；请把原模型的 .py 文件复制进去",
        )
    if has_own_code(config) and re.search(r"/[\w.-]+--", json.dumps(config.get("auto_map"))):
        notes.append(CODE_ON_THE_HUB)
    return replace(model, config=config, files={**model.files, **files}).noting(*notes)


def _size(model: Checkpoint) -> int:
    files = (len(file) if isinstance(file, bytes) else file.stat().st_size for file in model.files.values())
    return sum(weight.bytes for weight in model.weights.values()) + sum(files)


def _write(model: Checkpoint, draft: Path, out: Path, progress: Progress) -> Written:
    from glm_doctor_quant.checkpoint.files.writer import write_model_weights

    write_model_weights(draft, model.weights, partial(progress, WRITING))
    _write_files(model, draft)
    return Written(out, _size(model), model.bits, notes=model.notes)


def _write_files(model: Checkpoint, folder: Path) -> None:
    from glm_doctor_quant.checkpoint.files.writer import json_bytes

    # config.json last: it is what makes a folder a model.
    configs = {name: json_bytes(config) for name, config in config_files(model.config).items()}
    for name, file in {**model.files, **configs}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        if isinstance(file, bytes):
            (folder / name).write_bytes(file)
        else:
            shutil.copyfile(file, folder / name)
