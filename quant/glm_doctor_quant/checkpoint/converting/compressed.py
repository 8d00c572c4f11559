"""Our codes as compressed-tensors' `pack-quantized`, which vLLM, SGLang and transformers load with no code of ours."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...common.families import FUSED_IN_VLLM, families_by_code, family_of
from ...common.text import DoctorError, Text
from ..adapter.base_model import STACKED_PARTS, leaf_of, setting_of_text_model
from ..files.quantized_config import without_quantization
from ..files.reader import Checkpoint
from ..files.tensors import is_block_linear
from ..files.weight import Weight, in_floats, quantized
from ..files.writer import Progress, write_model
from ..quantizing.model import quantize_checkpoint, with_dtype
from .model import native_model, refusal

FORMAT = "pack-quantized"
SERVED_GROUP_SIZES = (0, 32, 64, 128)  # by vLLM's Marlin kernels
EXPERT = re.compile(r"(.*\.experts)\.\d+\.\w+\.weight")
NOT_FOR_TEXT = re.compile(r"\w*(?:vision|visual|audio|projector)\w*")

HOW_TO_LOAD = Text(
    "Serve it with vLLM, or load it in transformers after `pip install compressed-tensors`.",
    "可以用 vLLM 部署；或先 `pip install compressed-tensors`，再用 transformers 加载。",
)
OWN_CODE = Text(
    "The model has its own code, so vLLM serves it only in a release that knows {name}, with --trust-remote-code.",
    "该模型自带代码，因此只有支持 {name} 的 vLLM 版本才能部署它，并且需要加上 --trust-remote-code。",
)
ODD_GROUPS = Text(
    "Warning: {name} has groups of {size}, and vLLM's usual kernels take only 32, 64, 128 or whole rows.",
    "警告：{name} 的分组大小是 {size}，而 vLLM 常用的内核只支持 32、64、128 或整行。",
)
LEFT_IN_FLOATS = Text(
    "{count} layers, such as {name}, are stored in floats, because vLLM joins them with layers that are not quantized.",
    "{name} 等 {count} 层以浮点保存，因为 vLLM 会把它们与未量化的层合并。",
)
OR_QUANTIZE = Text(
    "{cause}. `glm-doctor quantize` makes an int4 or int8 copy that transformers loads",
    "{cause}。`glm-doctor quantize` 可以生成 transformers 能加载的 int4 或 int8 副本",
)


@dataclass(frozen=True, eq=False)
class PackedInWords(Weight):
    """Its name ends in `weight_packed`."""

    def layout(self, name: str) -> dict[str, tuple[str, tuple[int, ...]]]:
        rows, columns = self.shape
        return {
            name: ("int32", (rows, math.ceil(columns * self.bits / 32))),
            name.removesuffix("packed") + "scale": (self.dtype, (rows, columns // (self.group_size or columns))),
        }


def servable(model: Checkpoint, dtype: str | None) -> Checkpoint:
    """The model with the names that vLLM knows. Quantized weights stay as they are."""
    if family_of(model.config).layers.transposed:
        error = refusal(
            model.folder,
            "compressed-tensors cannot hold its Conv1D layers",
            "compressed-tensors 无法保存它的 Conv1D 层",
        )
    elif not any(family.native_type for family in families_by_code(model.config)):
        return with_dtype(replace(model, config=without_quantization(model.config)), dtype)
    else:
        try:
            return native_model(model, dtype, keep_codes=True)
        except DoctorError as cause:
            error = cause
    advice = OR_QUANTIZE.format(cause=error.text)
    raise DoctorError(advice.en, advice.zh)


def compressed(model: Checkpoint, bits: int | None, group_size: int | None) -> Checkpoint:
    """For `write_compressed`. Without `bits`, a float model gets int4, and a quantized one stays as it is."""
    weights = dict(model.weights)
    own_bits = max((weight.bits for name, weight in weights.items() if is_block_linear(name)), default=0)
    if bits or group_size is not None or not own_bits:
        # `merge` leaves a layer in floats where rounding would take the fine-tune away.
        is_ours = own_bits and not model.origin
        keep = {name for name, weight in weights.items() if is_ours and not weight.bits}
        new = quantize_checkpoint(model, bits or own_bits or 4, group_size, keep).weights
        weights |= {name: weight for name, weight in new.items() if is_block_linear(name)}
    for name, weight in weights.items():
        if weight.bits and not is_block_linear(name) and not _is_plain_head(name, model.config):
            weights[name] = in_floats(weight)
    floats = []
    for names in _fused(weights):
        parts = [weights[name] for name in names]
        if len({part.bits for part in parts}) > 1:
            floats += [name for name in names if weights[name].bits]
            # From a float model, they are never rounded.
            weights |= {name: in_floats(model.weights[name]) for name in names}
        elif len({part.group_size for part in parts}) > 1:
            size = math.gcd(*(part.group_size or part.shape[1] for part in parts))
            weights |= {name: quantized(name, weights[name], parts[0].bits, size) for name in names}
    if not any(weight.bits and is_block_linear(name) for name, weight in weights.items()):
        raise refusal(
            model.folder,
            "none of its layers could stay quantized; merge into the float model, and convert the result",
            "没有任何层能保持量化；请合并到浮点模型，再转换合并结果",
        )
    model = replace(model, weights=weights)
    if floats:
        model = model.noting(LEFT_IN_FLOATS.format(count=len(floats), name=floats[0]))
    if odd := [name for name, weight in weights.items() if weight.group_size not in SERVED_GROUP_SIZES]:
        model = model.noting(ODD_GROUPS.format(name=odd[0], size=weights[odd[0]].group_size))
    if model.config.get("auto_map"):
        model = model.noting(OWN_CODE.format(name=family_of(model.config).name or model.config.get("model_type")))
    return model.noting(HOW_TO_LOAD)


def write_compressed(model: Checkpoint, folder: Path, progress: Progress) -> None:
    weights: dict[str, Weight] = {}
    for name, weight in model.weights.items():
        if weight.bits:
            weights[f"{name}_packed"], weights[f"{name}_shape"] = _in_words(weight), _shape(weight)
        else:
            weights[name] = weight
    config = without_quantization(model.config) | {"quantization_config": _settings(model)}
    write_model(replace(model, config=config, weights=weights), folder, progress)


def _is_plain_head(name: str, config: Mapping[str, Any]) -> bool:
    """A model's own code may give its head another class, which no reader would quantize."""
    is_tied = setting_of_text_model(config, "tie_word_embeddings") is not False
    return name == f"{family_of(config).layers.head}.weight" and not is_tied and not config.get("auto_map")


def _fused(weights: Mapping[str, Weight]) -> list[list[str]]:
    """The layers that vLLM makes one of, which must be stored alike."""
    sets = defaultdict(list)
    for name in weights:
        if expert := EXPERT.fullmatch(name):
            sets[expert[1], ""].append(name)
        elif parts := next((parts for parts in FUSED_IN_VLLM if leaf_of(name) in parts), None):
            sets[name.rsplit(".", 2)[0], parts[0]].append(name)
    return list(sets.values())


def _in_words(weight: Weight) -> Weight:
    def read_packed(rows: slice) -> tuple[Tensor, Tensor]:
        assert weight.read_packed
        codes, scales = weight.read_packed(rows)
        # They add half of the range to each code, which flips its top bit, and put the even column at the bottom.
        data = codes.view(torch.uint8)
        data = data ^ 0x80 if weight.bits == 8 else (data << 4 | data >> 4) ^ 0x88
        return torch.nn.functional.pad(data, (0, -data.shape[1] % 4)).view(torch.int32), scales

    return PackedInWords(weight.dtype, weight.shape, weight.read, weight.bits, read_packed, weight.group_size)


def _shape(weight: Weight) -> Weight:
    return Weight("int64", (2,), lambda rows: torch.tensor(weight.shape)[rows])


def _settings(model: Checkpoint) -> dict[str, Any]:
    """The usual form is that of every `Linear`, as llm-compressor has it. A layer's own name overrules that."""
    packed = {name: weight for name, weight in model.weights.items() if weight.bits}
    forms = {name.removesuffix(".weight"): (weight.bits, weight.group_size) for name, weight in packed.items()}
    usual = Counter(forms.values()).most_common(1)[0][0]
    targets: dict[tuple[int, int], list[str]] = defaultdict(list)
    for module, form in forms.items():
        if form != usual:
            targets[form] += _spellings(module)
    targets[usual] = ["Linear"]
    groups = {f"group_{number}": _group(*form, names) for number, (form, names) in enumerate(targets.items())}
    settings = {
        "quant_method": "compressed-tensors",
        "format": FORMAT,
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": _ignored(model),
        "kv_cache_scheme": None,
    }
    if "own_bitsandbytes" in family_of(model.config).quirks:
        return settings | {"load_in_4bit": False}  # its code looks this up in any quantization_config
    return settings


def _group(bits: int, group_size: int, targets: list[str]) -> dict[str, Any]:
    weights = {
        "num_bits": bits,
        "type": "int",
        "symmetric": True,
        "strategy": "group" if group_size else "channel",
        "group_size": group_size or None,
        "dynamic": False,
    }
    return {"targets": targets, "weights": weights, "input_activations": None, "format": FORMAT}


def _ignored(model: Checkpoint) -> list[str]:
    head = family_of(model.config).layers.head
    names = [] if f"{head}.weight" in model.weights else [head]
    for name, weight in model.weights.items():
        module = name.rpartition(".")[0]
        if weight.bits or len(weight.shape) < 2:
            continue
        if not any(map(NOT_FOR_TEXT.fullmatch, parts := module.split("."))):
            # A stack of experts is many layers to vLLM.
            names += _spellings(module) if leaf_of(name) else [rf"re:{re.escape(module)}\.\d+\..*"]
        else:  # each reader has its own names for a tower's layers
            names.append(rf"re:(.*\.)?{next(filter(NOT_FOR_TEXT.fullmatch, parts))}(\..*)?$")
    return list(dict.fromkeys(names))


def _spellings(module: str) -> list[str]:
    """vLLM looks a fused layer up by the names of its parts, even where the checkpoint has it fused."""
    parent, _, leaf = module.rpartition(".")
    return [module, *(f"{parent}.{part}" for part in STACKED_PARTS.get(leaf, ()))]
