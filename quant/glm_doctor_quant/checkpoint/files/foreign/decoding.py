"""Turn another tool's tensors into ordinary weights. Each is understood, or the model is refused."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ....common.families import family_of
from ....common.text import DoctorError, Text
from ..quantized_config import is_ours
from ..settings import read_settings
from ..tensors import is_block_linear
from ..weight import Weight, transposed
from .awq import awq_layers
from .bitsandbytes import bitsandbytes_layers
from .compressed_tensors import compressed_layers
from .fp8 import fp8_layers
from .gptq import gptq_layers
from .layers import Layer, Stored
from .numbers import FLOAT8

DECODERS = {  # by `quant_method`
    "fp8": fp8_layers,
    "fbgemm_fp8": fp8_layers,
    "compressed-tensors": compressed_layers,
    "gptq": gptq_layers,
    "awq": awq_layers,
    "bitsandbytes": bitsandbytes_layers,
}
CONFIG_KEYS = ("quantization_config", "compression_config")
OWN_SETTINGS = {"quantize_config.json": "gptq", "quant_config.json": "awq"}  # once, config.json said nothing
SIDE_FILES = (*OWN_SETTINGS, "quantization_config.json", "hf_quant_config.json", "recipe.yaml", "quant_log.csv")
# These quantize the activations and the cache while the model runs. Float layers have no use for them.
FOR_ACTIVATIONS = re.compile(r"(input|output|activation|q|k|v|kv|prob)_(scale|scale_ub|global_scale|zero_point)")
OF_A_QUANTIZER = re.compile(
    r"qweight|qzeros|scales|g_idx|SCB|absmax|weight_(packed|shape|scale.*|zero_point)|.*_scale_inv"
)
MOVES_SCALES = re.compile(rb"awq|smoothquant", re.IGNORECASE)

DECODED = Text(
    "{count} layers were decoded from {tool}: {stored:,.1f} MiB as stored, {size:,.1f} MiB in {dtype}. "
    "What {tool} rounded away stays lost.",
    "已从 {tool} 解码 {count} 层：存储大小 {stored:,.1f} MiB，转为 {dtype} 后为 {size:,.1f} MiB。"
    "{tool} 舍入掉的精度无法恢复。",
)
KEPT = Text(
    "{count} layers keep their codes from {tool}, unless they are changed, or get fewer bits or larger groups.",
    "{count} 层沿用 {tool} 的量化编码；被修改、位数减少或分组变大的层除外。",
)
DROPPED = Text(
    "Its {count} scales for activations and the cache are left out, since those are no longer quantized.",
    "激活值和缓存不再量化，因此略去了它们的 {count} 个缩放系数。",
)


class Origin(NamedTuple):
    """How another tool had quantized a model."""

    tool: str
    precision: Mapping[str, int]  # of each weight that it quantized, in the bits of integer codes
    has_moved_scales: bool  # from a layer's inputs into the layer before, as AWQ does


class Decoded(NamedTuple):
    config: dict[str, Any]
    weights: dict[str, Weight]
    origin: Origin
    notes: tuple[Text, ...]


def own_weights_files(folder: Path) -> tuple[str, ...]:
    """AutoGPTQ names its file after its settings, as in gptq_model-4bit-128g.safetensors."""
    name = read_settings(folder / "quantize_config.json").get("model_file_base_name")
    stems = {path.stem for path in folder.iterdir() if path.stem == name or path.stem.startswith("gptq_model-")}
    return tuple(f"{stem}{suffix}" for stem in stems for suffix in (".safetensors", ".bin")) if len(stems) == 1 else ()


def decoded(folder: Path, config: dict[str, Any], tensors: dict[str, Weight], keep_codes: bool) -> Decoded | None:
    """None if no other tool has quantized it."""
    if is_ours(config):
        return None
    tool, settings = _settings(folder, config, tensors)
    if not tool:
        if odd := [name for name, tensor in tensors.items() if tensor.dtype in FLOAT8 or name.endswith(".qweight")]:
            raise DoctorError(
                f"{folder}: {odd[0]} is quantized, but config.json has no quantization_config",
                f"{folder}：{odd[0]} 是量化权重，但 config.json 中没有 quantization_config",
            )
        return None
    stored = Stored(folder, tool, config, settings, tensors)
    if tool not in DECODERS:
        known = ", ".join(DECODERS)
        raise stored.refusal(f"glm-doctor decodes only {known}", f"glm-doctor 只能解码 {known}")
    layers = dict(DECODERS[tool](stored))
    dropped = {name for name in stored.tensors if FOR_ACTIVATIONS.fullmatch(name.rpartition(".")[2])}
    plain = {name: tensor for name, tensor in stored.tensors.items() if name not in dropped}
    _require_nothing_left(stored, plain, layers)
    if not layers and not dropped:
        raise DoctorError(
            f"{folder} is quantized by {tool}, its config.json says, but it has no quantized layer. "
            "If it was saved in floats, delete quantization_config from config.json",
            f"config.json 称 {folder} 由 {tool} 量化，但其中没有量化层。"
            "如果它是以浮点保存的，请从 config.json 中删除 quantization_config",
        )

    dtype = _usual_dtype(plain)
    new = {name: _weight(name, layer, dtype, config, keep_codes) for name, layer in layers.items()}
    floats = [weight for weight in new.values() if not weight.bits]
    notes = []
    if floats:
        rest = [*plain.values(), *(weight for weight in new.values() if weight.bits)]
        before, after, others = (sum(one.bytes for one in each) / 2**20 for each in (tensors.values(), floats, rest))
        notes.append(DECODED.format(count=len(floats), tool=tool, stored=before - others, size=after, dtype=dtype))
    if len(floats) < len(new):
        notes.append(KEPT.format(count=len(new) - len(floats), tool=tool))
    if dropped:
        notes.append(DROPPED.format(count=len(dropped)))
    recipe = folder / "recipe.yaml"
    has_moved_scales = tool == "awq" or (recipe.is_file() and bool(MOVES_SCALES.search(recipe.read_bytes())))
    origin = Origin(tool, {name: layer.precision for name, layer in layers.items()}, has_moved_scales)
    return Decoded(_without_settings(config), dict(sorted((plain | new).items())), origin, tuple(notes))


def _settings(folder: Path, config: dict[str, Any], tensors: Mapping[str, Weight]) -> tuple[str, dict[str, Any]]:
    """The tool's name, or none, and its settings."""
    parts = [part for part in (config, config.get("text_config")) if isinstance(part, dict)]
    for settings in (part[key] for part in parts for key in CONFIG_KEYS if part.get(key)):
        if not isinstance(settings, dict):
            return str(settings), {}
        if "quant_method" not in settings and "group_size" in settings and settings == config.get("quantization"):
            return "mlx", settings
        return str(settings.get("quant_method", "bitsandbytes")).lower(), settings
    if (folder / "hf_quant_config.json").is_file() and any(name.endswith(".weight_scale") for name in tensors):
        return "modelopt", {}
    if any(name.endswith(".qweight") for name in tensors):
        for file, tool in OWN_SETTINGS.items():
            if settings := read_settings(folder / file):
                return str(settings.get("quant_method", tool)).lower(), settings
    return "", {}


def _without_settings(config: dict[str, Any]) -> dict[str, Any]:
    config = {key: value for key, value in config.items() if key not in CONFIG_KEYS}
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = _without_settings(config["text_config"])
    if config.get("quantization_bit"):  # its own code would build quantized layers
        config["quantization_bit"] = 0
    return config


def _require_nothing_left(stored: Stored, plain: Mapping[str, Weight], layers: Mapping[str, Layer]) -> None:
    modules = {name.rpartition(".")[0] for name in layers if name.endswith(".weight")}
    for name, tensor in plain.items():
        module, _, part = name.rpartition(".")
        is_beside_codes = module in layers or (module in modules and part != "bias")
        holds_codes = tensor.dtype in FLOAT8 or (part == "weight" and not tensor.is_float)
        if is_beside_codes or holds_codes or OF_A_QUANTIZER.fullmatch(part):
            raise stored.refusal(f"glm-doctor cannot decode its {name}", f"glm-doctor 无法解码其 {name}")


def _usual_dtype(plain: Mapping[str, Weight]) -> str:
    """That of most of the floats, which is the one that the tool computes in."""
    sizes: Counter[str] = Counter()
    for weight in plain.values():
        if weight.is_float:
            sizes[weight.dtype] += weight.bytes
    return sizes.most_common(1)[0][0] if sizes else "float32"


def _weight(name: str, layer: Layer, dtype: str, config: dict[str, Any], keep_codes: bool) -> Weight:
    floats = Weight(dtype, layer.shape, layer.read)
    if name.removesuffix(".weight").rpartition(".")[2] in family_of(config).layers.transposed:
        return transposed(floats)  # the tools make a plain linear layer of it
    if keep_codes and is_block_linear(name):
        return layer.as_ours() or floats
    return floats
