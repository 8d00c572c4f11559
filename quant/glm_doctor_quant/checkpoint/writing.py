"""Merge, quantize and convert. Each gives a checkpoint whose weights are worked out only as `write_model` writes them.

This needs torch.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ..common.families import NATIVE_TYPES, families_by_code
from ..common.text import DoctorError, Text
from .adapter.reader import read_adapter
from .converting.adapter import native_adapter
from .converting.compressed import compressed, servable, write_compressed
from .converting.model import native_model
from .files.quantized_config import reads_quantization_bit
from .files.reader import Checkpoint, read_model
from .files.settings import json_bytes, read_settings
from .files.shards import ADAPTER_CONFIG, ADAPTER_FILES, MODEL_FILES, weight_files
from .files.writer import Progress, write_files, write_model
from .merging.model import merged_model
from .merging.survival import Survival
from .quantizing.calibration import calibrate, read_calibration_text
from .quantizing.model import quantize_checkpoint

Finder = Callable[[str], "Path | None"]  # the folder of a model's name, if there is one

ON_THE_HUB = re.compile(r'"([\w.-]+/[\w.-]+)--')  # in `auto_map`, the repository before a module
NEEDS_IMPORT = Text(
    "To load it, `import glm_doctor_quant` before `from_pretrained`.",
    "加载前请先 `import glm_doctor_quant`，再调用 `from_pretrained`。",
)
CODE_ON_THE_HUB = Text(
    "Warning: the model's code is on the Hub, not in its folder, so it is not repaired.",
    "警告：模型代码在 Hub 上而不在其目录中，因此未被修复。",
)
MOVED_SCALES = Text(
    "Warning: AWQ or SmoothQuant has rescaled the layers' inputs, so the result is right only if the adapter was "
    "trained on this quantized model. If it was trained on the float model, merge it into that.",
    "警告：AWQ 或 SmoothQuant 缩放了各层的输入，因此只有在这个量化模型上训练的适配器才能得到正确结果。"
    "如果适配器是在浮点模型上训练的，请合并到浮点模型。",
)
BASE_NOT_RECORDED = Text(
    "Load it onto the converted model with `PeftModel.from_pretrained(model, ...)`, or record that model with --base.",
    "请用 `PeftModel.from_pretrained(model, ...)` 把它加载到转换后的模型上，或用 --base 记录该模型。",
)


def merged(
    base: Path, adapter: Path, bits: int | None, group_size: int | None, dtype: str | None, block: int = 1
) -> tuple[Checkpoint, Survival | None]:
    """Without `bits`, a base from another tool gives floats, which hold the fine-tune and load anywhere."""
    model, changes = read_model(base, keep_codes=bool(bits)), read_adapter(adapter)
    trained_on = Path(str(changes.config.get("base_model_name_or_path"))).name
    if model.origin and model.origin.has_moved_scales and trained_on != base.resolve().name:
        model = model.noting(MOVED_SCALES)
    return merged_model(model, changes, bits, group_size, dtype, block)


def read_floats(folder: Path, keep_codes: bool = False) -> Checkpoint:
    """A model to quantize. Only another tool's may be quantized already, since it is often all that is published."""
    model = read_alone(folder, keep_codes)
    if model.bits and not model.origin:
        raise DoctorError(
            f"{folder} is already quantized to {model.bits} bits; start from its float checkpoint",
            f"{folder} 已经量化为 {model.bits} 位；请从浮点模型开始",
        )
    return model


def converted(folder: Path, dtype: str | None) -> Checkpoint:
    return native_model(read_alone(folder, keep_codes=False), dtype)


def read_servable(folder: Path, dtype: str | None, to_calibrate: bool) -> Checkpoint:
    """For `compressed`."""
    return servable(read_floats(folder) if to_calibrate else read_alone(folder), dtype)


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file() and not weight_files(folder, MODEL_FILES)


def converted_adapter(folder: Path, base: Path | None, find: Finder) -> Checkpoint:
    """For `write_adapter`. `base` is the converted model."""
    adapter = read_adapter(folder)
    sizes = base or find(str(adapter.config.get("base_model_name_or_path")))
    base_config = read_settings(sizes / "config.json") if sizes else {}
    config, weights = native_adapter(adapter, base_config)
    if base and base_config.get("model_type") in NATIVE_TYPES:
        return Checkpoint(folder, config | {"base_model_name_or_path": str(base.resolve())}, weights, {})
    return Checkpoint(folder, config | {"base_model_name_or_path": None}, weights, {}).noting(BASE_NOT_RECORDED)


def write_adapter(adapter: Checkpoint, folder: Path, progress: Progress) -> None:
    write_files({folder / "adapter_model.safetensors": adapter.weights}, progress)
    (folder / ADAPTER_CONFIG).write_bytes(json_bytes(adapter.config))


def with_its_code(model: Checkpoint, find: Finder) -> Checkpoint:
    """A model that transformers 4 saved has only a Hub id, whose code may be in the cache."""
    folders = filter(None, map(find, ON_THE_HUB.findall(json.dumps(model.config.get("auto_map")))))
    cached = {path.name: path for folder in folders for path in folder.glob("*.py")}
    return replace(model, files={**cached, **model.files})


def with_repairs(model: Checkpoint, changed: dict[str, bytes]) -> Checkpoint:
    """With these files changed, and with notes on how to load it. Code that could not load the weights is refused."""
    files = {**model.files, **changed}
    files.pop("config.json", None)
    config = json.loads(changed["config.json"]) if "config.json" in changed else model.config
    model = replace(model, config=config, files=files)
    if model.bits and not reads_quantization_bit(config):
        model = model.noting(NEEDS_IMPORT)
    elif model.bits and not _has_our_layers(files.get("glm_doctor_modeling.py", b"")):
        raise DoctorError(
            f"{model.folder} lacks model code that can load quantized weights; "
            "copy the original model's .py files into it",
            f"{model.folder} 中没有能加载量化权重的模型代码；请把原模型的 .py 文件复制进去",
        )
    if families_by_code(config) and ON_THE_HUB.search(json.dumps(config.get("auto_map"))):
        model = model.noting(CODE_ON_THE_HUB)
    return model


def _has_our_layers(helper: Path | bytes) -> bool:
    return b"def use_own_layers" in (helper.read_bytes() if isinstance(helper, Path) else helper)


def read_alone(folder: Path, keep_codes: bool = True) -> Checkpoint:
    """transformers loads an adapter that lies beside a model's weights, and the output would lack it."""
    has_adapter = (folder / ADAPTER_CONFIG).is_file() and weight_files(folder, ADAPTER_FILES)
    if has_adapter and weight_files(folder, MODEL_FILES):
        raise DoctorError(
            f"{folder} holds both a model and an adapter, and the adapter would be lost. Merge them first with "
            "`glm-doctor merge`; or, if the adapter is merged already, move its two files out of the folder",
            f"{folder} 中同时有模型和适配器，继续操作会丢失适配器。请先用 `glm-doctor merge` 合并；"
            "如果适配器已经合并，请把它的两个文件移出该目录",
        )
    return read_model(folder, keep_codes)
