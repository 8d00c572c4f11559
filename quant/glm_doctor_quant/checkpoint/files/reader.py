"""Open a model's folder. Only headers are read; the weights wait on disk."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...common.text import DoctorError, Text
from .foreign.decoding import SIDE_FILES, Origin, decoded, own_weights_files
from .foreign.numbers import FLOAT8, look_up
from .headers import data_offset, read_header
from .quantized_config import quantized_bits
from .settings import json_bytes, read_settings
from .shards import ADAPTER_CONFIG, MODEL_FILES, weight_files, weight_map
from .stored_config import LATER_CONFIG, read_config
from .tensors import ITEM_BYTES, DamagedError, TensorInfo, span
from .weight import Weight, from_packed, held

LEFT_BEHIND = (
    *(".bin", ".safetensors", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".ot", ".gguf", ".onnx", ".tflite"),
    *(".index.json", ADAPTER_CONFIG, "trainer_state.json"),
)
LARGEST_COPIED_FILE = 256 << 20


@dataclass(frozen=True)
class Checkpoint:
    folder: Path  # where it came from
    config: dict[str, Any]
    weights: dict[str, Weight]
    files: dict[str, Path | bytes]  # all the rest: tokenizer, code, licences
    notes: tuple[Text, ...] = ()  # what the user should know of how it was made
    origin: Origin | None = None  # if it was decoded from another tool's files

    @property
    def bits(self) -> int:
        return max((weight.bits for weight in self.weights.values()), default=0)

    @property
    def group_size(self) -> int:
        """The size that gives each layer the groups that it has."""
        sizes = {weight.group_size for weight in self.weights.values()} - {0}
        return math.lcm(*sizes) if sizes else 0

    @property
    def size(self) -> int:
        """In bytes, once it is written."""
        files = (len(file) if isinstance(file, bytes) else file.stat().st_size for file in self.files.values())
        return sum(weight.bytes for weight in self.weights.values()) + sum(files)

    def noting(self, *notes: Text) -> Checkpoint:
        return replace(self, notes=(*self.notes, *notes))

    def content(self, name: str) -> bytes:
        if name == "config.json":
            return json_bytes(self.config)
        file = self.files.get(name, b"")
        return file if isinstance(file, bytes) else file.read_bytes()

    def settings(self, name: str) -> dict[str, Any]:
        """A JSON file's object, or an empty one. After a merge, it need not be the one in `folder`."""
        file = self.files.get(name, b"{}")
        return json.loads(file) if isinstance(file, bytes) else read_settings(file)


def read_model(folder: Path, keep_codes: bool = True) -> Checkpoint:
    """Another tool's layers come as floats; or, with `keep_codes`, in our format where that holds them exactly."""
    if not (config := read_config(folder)):
        if (folder / ADAPTER_CONFIG).is_file():
            raise DoctorError(
                f"{folder} holds an adapter, not a model; `glm-doctor merge` makes a model of it",
                f"{folder} 是适配器，不是模型；可以用 `glm-doctor merge` 把它合并成模型",
            )
        raise DoctorError(
            f"{folder} has no config.json, so it is not a model", f"{folder} 中没有 config.json，不是模型目录"
        )
    for name in ("tokenizer_config.json", "generation_config.json"):
        read_settings(folder / name)  # to refuse a damaged one
    for path in folder.iterdir():
        if not path.exists() and not path.name.endswith(LEFT_BEHIND):
            raise DoctorError(
                f"{path} is a link to a missing file; download it again", f"{path} 链接到的文件不存在，请重新下载"
            )
    bits = quantized_bits(config, folder)
    config.pop("transformers_weights", None)
    tensors, files = read_weights(folder, (*MODEL_FILES, *own_weights_files(folder))), other_files(folder)
    if foreign := decoded(folder, config, tensors, keep_codes):
        files = {name: file for name, file in files.items() if name not in SIDE_FILES}
        return Checkpoint(folder, foreign.config, foreign.weights, files, foreign.notes, foreign.origin)
    return Checkpoint(folder, config, _join_scales(tensors, bits, folder), files)


def other_files(folder: Path) -> dict[str, Path | bytes]:
    return {
        path.relative_to(folder).as_posix(): path
        for path in sorted([*folder.iterdir(), *folder.glob("additional_chat_templates/*")])
        if path.is_file() and path.stat().st_size <= LARGEST_COPIED_FILE
        if not path.name.startswith(".") and not path.name.endswith(LEFT_BEHIND)
        if path.name not in ("config.json", LATER_CONFIG)
    }


def read_weights(folder: Path, checkpoints: tuple[str, ...]) -> dict[str, Weight]:
    kind = next((kind for kind in checkpoints if weight_files(folder, (kind,))), None)
    if kind is None:
        names = " or ".join(checkpoints)
        raise DoctorError(f"{folder} has no weights: no {names}", f"{folder} 中没有权重文件（{names}）")
    index = {} if (folder / kind).is_file() else weight_map(folder, kind)
    weights: dict[str, Weight] = {}
    for shard in weight_files(folder, (kind,)):
        found = read_file(folder / shard)
        weights |= {name: weight for name, weight in found.items() if index.get(name) == shard or name not in weights}
    if missing := sorted(index.keys() - weights.keys()):
        name = missing[0]
        path = folder / index[name]
        raise DoctorError(f"{path} lacks {name}, which the index lists", f"{path} 缺少索引中列出的 {name}")
    if not weights:
        raise DoctorError(f"{folder / kind} holds no tensors", f"{folder / kind} 中没有任何张量")
    return weights


def read_file(path: Path) -> dict[str, Weight]:
    if not path.is_file():
        raise DoctorError(f"{path} is missing; download it again", f"缺少 {path}，请重新下载")
    try:
        return {name: _on_disk(path, name, info) for name, info in read_header(path).items()}
    except DamagedError as error:
        raise DoctorError(f"{path}: {error.text.en}", f"{path}：{error.text.zh}") from None


def _on_disk(path: Path, name: str, info: TensorInfo) -> Weight:
    if info.dtype in FLOAT8:
        codes = _on_disk(path, name, info._replace(dtype="uint8"))
        return Weight(info.dtype, info.shape, lambda rows: look_up(FLOAT8[info.dtype], codes.read(rows)))
    if info.dtype not in ITEM_BYTES or not hasattr(torch, info.dtype):
        raise DoctorError(
            f"{path}: {name} is {info.dtype}, which cannot be read here", f"{path}：无法读取 {name} 的类型 {info.dtype}"
        )
    offset = data_offset(path, info)
    dtype = getattr(torch, info.dtype)
    item = ITEM_BYTES[info.dtype]

    def plain(shape: tuple[int, ...]) -> Weight:
        row_bytes = item * math.prod(shape[1:])

        def read(rows: slice) -> Tensor:
            # Not mapped: the pages of a mapped file count as the process's memory, and Windows commits them all.
            values = torch.empty((rows.stop - rows.start, *shape[1:]), dtype=dtype)
            buffer = values.view(-1).view(torch.uint8).numpy().data
            with path.open("rb") as file:
                file.seek(offset + rows.start * row_bytes)
                if file.readinto(buffer) != len(buffer):
                    raise DoctorError(f"{path} changed while it was being read", f"{path} 在读取过程中被修改")
            return values

        return Weight(info.dtype, shape, read)

    if (strides := info.strides) is None:
        return plain(info.shape)
    storage = plain((span(info.shape, strides),))
    return Weight(
        info.dtype, info.shape, lambda rows: held(storage).as_strided(info.shape, strides)[rows].clone().contiguous()
    )


def _join_scales(weights: dict[str, Weight], bits: int, folder: Path) -> dict[str, Weight]:
    """Make one weight of each `weight` and `weight_scale`. The other layers are in floats, whatever the config says."""
    packed = [name for name, weight in weights.items() if weight.dtype == "int8" and name.endswith(".weight")]
    if packed and not bits:
        raise DoctorError(
            f"{folder}: {packed[0]} is quantized, but config.json has no quantization_bit",
            f"{folder}：{packed[0]} 是量化权重，但 config.json 中没有 quantization_bit",
        )
    for name in packed:
        codes, scales = weights[name], weights.pop(f"{name}_scale", None)
        if scales is None or not _fit_each_other(codes.shape, scales.shape):
            raise DoctorError(
                f"{folder}: {name} is not in ChatGLM's quantized format", f"{folder}：{name} 不是 ChatGLM 的量化格式"
            )
        weights[name] = joined(codes, scales, bits)
    return weights


def _fit_each_other(codes: tuple[int, ...], scales: tuple[int, ...]) -> bool:
    if len(codes) != 2 or scales[:1] != codes[:1]:
        return False
    return len(scales) == 1 or (len(scales) == 2 and scales[1] > 0 and codes[1] % scales[1] == 0)


def joined(codes: Weight, scales: Weight, bits: int) -> Weight:
    shape = (codes.rows, codes.shape[1] * 8 // bits)
    group_size = shape[1] // scales.shape[1] if len(scales.shape) == 2 else 0
    return from_packed(scales.dtype, shape, bits, lambda rows: (codes.read(rows), scales.read(rows)), group_size)
