"""Give a model's weights llama.cpp's names, and its order of rows."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import gguf
import torch

from ...common.text import DoctorError, Text
from ..converting.model import refusal
from ..files.tensors import LAYER
from ..files.weight import Weight, in_floats, transposed
from .design import Design, unservable
from .rows import exactly_in_floats, in_pairs, matrix_of, picked, stacked
from .settings import Settings
from .shapes import EMBEDDINGS, HEAD, shapes_of

Weights = dict[str, Weight]

ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+\.weight)")
STACK = re.compile(r"(.*\.experts)\.(\w+_proj)")
BUFFERS = ("inv_freq", "future_mask")  # models work these out for themselves
NO_DRAFT = Text(
    "The blocks that guess further tokens (MTP) are left out. They do not change the model's answers.",
    "用于预测后续 token 的层（MTP）未写入，它们不影响模型的回答。",
)


def tensors_of(weights: Mapping[str, Weight], design: Design, settings: Settings) -> Weights:
    blocks = design.count("num_hidden_layers")
    if blocks > len(weights):
        raise _misfit(design, f"it has no weights for {blocks} blocks", f"没有 {blocks} 层所需的权重")
    tensors = _renamed(_with_stacks(_in_use(weights, design), design), design)
    is_tied = design.config.get("tie_word_embeddings")
    if is_tied and EMBEDDINGS not in tensors and HEAD in tensors:
        tensors[EMBEDDINGS] = tensors.pop(HEAD)
    shapes = shapes_of(design, settings, blocks, is_fused="blk.0.attn_qkv.weight" in tensors)
    if is_tied and HEAD not in tensors:
        del shapes[HEAD]
    _require_shapes(tensors, shapes, design)
    tensors = {new: part for name in shapes for new, part in _parts(name, tensors[name], design, settings).items()}
    if design.config["rope_type"] == "llama3":
        tensors["rope_freqs.weight"] = _frequency_factors(design, settings)
    first_block = {name: weight for name, weight in tensors.items() if name.startswith("blk.0.")}
    for block in range(blocks, settings["block_count"]):
        tensors |= {name.replace(".0.", f".{block}."): _zeros(weight) for name, weight in first_block.items()}
    return tensors


def _in_use(weights: Mapping[str, Weight], design: Design) -> Weights:
    kept = {name: weight for name, weight in weights.items() if not name.endswith(BUFFERS)}
    blocks = design.count("num_hidden_layers")
    numbers = {name: int(found[0]) for name in kept if (found := LAYER.search(name))}
    drafts = {number for name, number in numbers.items() if ".eh_proj." in name and number >= blocks}
    if drafts:
        design.notes.append(NO_DRAFT)
    return {name: weight for name, weight in kept.items() if numbers.get(name) not in drafts}


def _with_stacks(weights: Weights, design: Design) -> Weights:
    """One stack for each of the experts' three matrices, whether they are stored one by one or as transformers 5's."""
    result: Weights = {}
    experts: dict[str, dict[int, Weight]] = defaultdict(dict)
    for name, weight in weights.items():
        if found := ONE_EXPERT.fullmatch(name):
            experts[f"{found[1]}.{found[3]}"][int(found[2])] = weight
        elif (found := STACK.fullmatch(name)) and len(weight.shape) == 3:
            roles = found[2].split("_")[:-1]  # `gate_up_proj` holds two
            for role, order in zip(roles, torch.arange(weight.shape[1]).chunk(len(roles))):
                matrices = [picked(matrix_of(weight, number), order) for number in range(weight.rows)]
                result[f"{found[1]}.{role}_proj.weight"] = stacked(matrices)
        else:
            result[name] = weight
    for name, by_number in experts.items():
        if max(by_number) >= len(by_number) or len({matrix.shape for matrix in by_number.values()}) > 1:
            raise _misfit(design, f"the experts of {name} are not all there and alike", f"{name} 的专家不全或形状不一")
        result[name] = stacked([by_number[number] for number in range(len(by_number))])
    return result


def _renamed(weights: Weights, design: Design) -> Weights:
    wanted = design.architecture.name
    architecture = next((key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == wanted), None)
    if architecture is None:
        raise DoctorError(
            f"the installed gguf package does not know {wanted}; upgrade it: pip install -U gguf",
            f"已安装的 gguf 不支持 {wanted}；请升级：pip install -U gguf",
        )
    names = gguf.get_tensor_name_map(architecture, design.count("num_hidden_layers"))
    tensors: Weights = {}
    for name, weight in weights.items():
        module, _, part = (
            name.removeprefix("transformer.").replace("correction_bias", "correction.bias").rpartition(".")
        )
        new = names.get_name(module)
        if not new and (module.rpartition(".")[2],) == design.family.layers.attention and (block := LAYER.search(name)):
            new = f"blk.{block[0]}.attn_qkv"
        if not new or f"{new}.{part}" in tensors or not weight.is_float:
            raise _no_place(design, name)
        tensors[f"{new}.{part}"] = weight
    return tensors


def _require_shapes(tensors: Weights, shapes: Mapping[str, tuple[int, ...]], design: Design) -> None:
    for name in [*shapes, *tensors]:
        if name not in shapes:
            raise _no_place(design, name)
        if name not in tensors:
            raise _misfit(design, f"it has no weight for {name}", f"缺少与 {name} 对应的权重")
        if (found := tensors[name].shape) != (wanted := shapes[name]):
            raise _misfit(design, f"{name} would be {found}, not {wanted}", f"{name} 将是 {found}，而应为 {wanted}")


def _no_place(design: Design, name: str) -> DoctorError:
    return unservable(design.folder, f"llama.cpp has no place for {name}", f"llama.cpp 中没有与 {name} 对应的权重")


def _misfit(design: Design, en: str, zh: str) -> DoctorError:
    return refusal(design.folder, f"its weights do not fit its config.json: {en}", f"权重与 config.json 不符：{zh}")


def _parts(name: str, weight: Weight, design: Design, settings: Settings) -> Weights:
    """What the file holds for one weight."""
    if name == HEAD and design.has_unit_head:
        return {name: replace(in_floats(weight), read=lambda rows: torch.nn.functional.normalize(weight.stored(rows)))}
    if ".attn_kv_b." in name:
        keys, values = _keys_and_values(weight, settings)
        return {name.replace("kv_b", "k_b"): keys, name.replace("kv_b", "v_b"): values}
    if not design.architecture.pairs_rows:
        return {name: weight}
    size = settings["attention.key_length"]
    parts = {name: weight}
    if ".attn_qkv." in name:
        query, key = size * settings["attention.head_count"], size * settings["attention.head_count_kv"]
        orders = torch.arange(weight.rows).split([query, key, key])
        parts = {name.replace("qkv", letter): picked(weight, order) for letter, order in zip("qkv", orders)}
    return {new: in_pairs(part, size) if re.search(r"\.attn_[qk]\.", new) else part for new, part in parts.items()}


def _keys_and_values(weight: Weight, settings: Settings) -> tuple[Weight, Weight]:
    """A matrix for each head. llama.cpp wants the keys' transposed, which codes cannot be."""
    heads = torch.arange(weight.rows).chunk(settings["attention.head_count"])
    value = settings["attention.value_length_mla"]
    floats = exactly_in_floats(weight) if weight.bits else weight
    keys = stacked([transposed(picked(floats, rows[:-value])) for rows in heads])
    return keys, stacked([picked(weight, rows[-value:]) for rows in heads])


def _frequency_factors(design: Design, settings: Settings) -> Weight:
    """What Llama 3 divides each frequency by: 1 for the fast ones, its `factor` for the slow, and a blend between."""
    size = settings["rope.dimension_count"]
    wavelengths = 2 * math.pi * settings["rope.freq_base"] ** (torch.arange(0, size, 2).double() / size)
    turns = design.count("original_max_position_embeddings") / wavelengths
    low, high = design.number("low_freq_factor"), design.number("high_freq_factor")
    fast = ((turns - low) / (high - low)).clamp(0, 1)
    factors = (1 / ((1 - fast) / design.number("factor") + fast)).float()
    return Weight("float32", (size // 2,), lambda rows: factors[rows].clone())


def _zeros(like: Weight) -> Weight:
    return Weight(like.dtype, like.shape, lambda rows: torch.zeros(rows.stop - rows.start, *like.shape[1:]))
