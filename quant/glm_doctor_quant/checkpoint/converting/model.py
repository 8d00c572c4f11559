"""ChatGLM2, ChatGLM3 and GLM-4 as transformers' own `GlmForCausalLM`."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...common.families import CONVERTIBLE, FAMILIES, Family, Sizes, families_by_code
from ...common.text import DoctorError, Text
from ..files.quantized_config import layer_pattern
from ..files.reader import Checkpoint
from ..files.settings import json_bytes, read_settings
from ..files.stored_config import has_scaled_positions
from ..files.tensors import LAYER
from ..files.weight import Weight, in_floats, some_rows
from ..quantizing.model import with_dtype
from .rotation import ROPE_BASE, rotation
from .tokenizer import fast_tokenizer

NATIVE_NAMES = {own: native for family in CONVERTIBLE for own, native in family.native_names.items()}
CHAT_SAMPLING = {"do_sample": True, "temperature": 0.8, "top_p": 0.8, "max_length": 8192}  # as their `chat` has it
REMOTE_FILES = (".py", "tokenizer.model", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
DEQUANTIZED = Text(
    "The int{bits} weights are stored in float32, which holds them exactly. --dtype float16 takes half the disk.",
    "int{bits} 权重已精确还原并以 float32 保存。加上 --dtype float16 可节省一半磁盘空间。",
)
NEEDS_LATER = Text(
    "It needs transformers 4.48 or later. Earlier releases would ignore its rope_ratio, so they refuse to load it.",
    "它需要 transformers 4.48 及以上。更早的版本会忽略其 rope_ratio，因此会拒绝加载。",
)
NO_DROPOUT = Text(
    "The native GLM has no hidden_dropout, so further training runs without it.",
    "原生 GLM 没有 hidden_dropout，继续训练时不会使用它。",
)


def refusal(folder: Path, en: str, zh: str) -> DoctorError:
    return DoctorError(f"cannot convert {folder}: {en}", f"无法转换 {folder}：{zh}")


def require_a_native_twin(folder: Path, config: Mapping[str, Any], names: Collection[str]) -> None:
    """Give the reason of a family that is known to have none, if the config or these names of modules are its."""
    for family in FAMILIES:
        has_its_names = family.weight_mark and any(name.startswith(family.weight_mark) for name in names)
        if family.why_not_native and (family.mark in config or has_its_names):
            raise refusal(folder, family.why_not_native.en, family.why_not_native.zh)


def native_modules(module: str) -> list[str]:
    """The native modules that hold a remote module's rows, in order; none if it has no counterpart."""
    pattern = layer_pattern(module)
    number = LAYER.search(module)
    natives = NATIVE_NAMES.get(pattern) or NATIVE_NAMES.get(f"transformer.{pattern}", ())
    return [name.replace("*", number[0]) if number else name for name in natives]


def split_rows(weight: Weight, modules: list[str], query_rows: int) -> dict[str, Weight]:
    if len(modules) == 1:
        return {modules[0]: weight}
    key_rows = (weight.rows - query_rows) // 2
    parts = [(0, query_rows), (query_rows, key_rows), (query_rows + key_rows, key_rows)]
    return {module: some_rows(weight, *part) for module, part in zip(modules, parts)}


def native_model(model: Checkpoint, dtype: str | None, keep_codes: bool = False) -> Checkpoint:
    config = native_config(model)
    query_rows = config["num_attention_heads"] * config["head_dim"]
    weights: dict[str, Weight] = {}
    for name, weight in model.weights.items():
        module, _, part = name.rpartition(".")
        if weight.bits and not keep_codes:  # a code times a scale has more digits than fp16
            weight = replace(in_floats(weight), dtype="float32")
        if modules := native_modules(module):
            weights |= {f"{new}.{part}": rows for new, rows in split_rows(weight, modules, query_rows).items()}
        elif part != "inv_freq":
            raise refusal(
                model.folder, f"the native GLM has no place for {name}", f"原生 GLM 中没有与 {name} 对应的权重"
            )
    _require_shapes(weights, config, model.folder)
    tokenizer = fast_tokenizer(model, config["max_position_embeddings"])
    generation = read_settings(model.folder / "generation_config.json") or CHAT_SAMPLING
    stops = (settings.get("eos_token_id") for settings in (model.config, generation))
    stop_ids = [id for ids in stops for id in (ids if isinstance(ids, list) else [ids]) if isinstance(id, int)]
    ids = {"eos_token_id": [*dict.fromkeys(stop_ids + tokenizer.stop_ids)], "pad_token_id": tokenizer.pad_id}
    files = {name: file for name, file in model.files.items() if not name.endswith(REMOTE_FILES)} | tokenizer.files
    files["generation_config.json"] = json_bytes({k: v for k, v in generation.items() if k[0] != "_"} | ids)
    config |= ids | {"torch_dtype": weights["model.embed_tokens.weight"].dtype}
    native = replace(model, config=config, weights=weights, files=files)
    if model.bits and not (dtype or keep_codes):
        native = native.noting(DEQUANTIZED.format(bits=model.bits))
    if has_scaled_positions(config):
        native = native.noting(NEEDS_LATER)
    if model.config.get("hidden_dropout"):
        native = native.noting(NO_DROPOUT)
    return with_dtype(native, dtype)


def native_config(model: Checkpoint) -> dict[str, Any]:
    remote, folder = model.config, model.folder
    family = next((family for family in families_by_code(remote) if family.native_type), None)
    if family is None:
        kind = remote.get("model_type")
        raise refusal(
            folder,
            f"its type is {kind}, and only ChatGLM2, ChatGLM3 and GLM-4 with their own code need converting",
            f"它的类型是 {kind}，只有自带代码的 ChatGLM2、ChatGLM3 和 GLM-4 需要转换",
        )
    require_a_native_twin(folder, remote, model.weights)
    sizes = {native[0]: own[0] for native, own in zip(Sizes(), family.sizes)}  # the native GLM has Llama's names
    unfit = [name for name, (need, default) in family.native_needs.items() if bool(remote.get(name, default)) != need]
    unfit += [name for name in sizes.values() if type(remote.get(name)) is not int or remote[name] < 1]
    unfit += [name for name in ("rope_ratio", "layernorm_epsilon") if not _is_positive(remote.get(name, 1))]
    if unfit:
        setting = f"{unfit[0]}={remote.get(unfit[0])!r}"
        raise refusal(folder, f"the native GLM cannot do {setting}", f"原生 GLM 不支持 {setting}")
    config = {
        "architectures": ["GlmForCausalLM"],
        "model_type": family.native_type,
        **{native: remote[name] for native, name in sizes.items()},
        "attention_bias": bool(remote.get("add_qkv_bias")),
        "attention_dropout": remote.get("attention_dropout", 0.0),
        "hidden_act": "silu",
        "rms_norm_eps": remote.get("layernorm_epsilon", 1e-5),
        "partial_rotary_factor": 0.5,
        **_rotation(model, family),
        "tie_word_embeddings": False,
        "use_cache": True,
    }
    # llama.cpp's converter reads only ChatGLM's names for these, even from a native GLM, and has wrong defaults.
    return config | {
        "attention_dim": config["head_dim"],
        "layernorm_epsilon": config["rms_norm_eps"],
        "rope_ratio": config["rope_theta"] / ROPE_BASE,
        "seq_length": config["max_position_embeddings"],
    }


def _is_positive(value: object) -> bool:
    return isinstance(value, (int, float)) and 0 < value < math.inf


def modeling_code(model: Checkpoint, family: Family) -> list[bytes]:
    used = re.findall(rf"(\w+)\.{family.model_type}", str(model.config.get("auto_map")), re.I)
    names = {name for name in model.files if re.fullmatch(r"modeling\w*\.py", name)}
    return [model.content(name) for name in names.intersection(f"{name}.py" for name in used) or names]


def _rotation(model: Checkpoint, family: Family) -> dict[str, Any]:
    if settings := rotation(float(model.config.get("rope_ratio", 1)), modeling_code(model, family)):
        return settings
    raise refusal(
        model.folder,
        "only its modeling_chatglm.py can say what rope_ratio does, and that file is missing or uses it in an "
        "unknown way; copy the original file into the folder",
        "rope_ratio 的含义取决于 modeling_chatglm.py，但该文件不存在，或其用法无法识别；请把原始文件复制到该目录",
    )


def _require_shapes(weights: Mapping[str, Weight], config: Mapping[str, Any], folder: Path) -> None:
    """transformers would fill a missing weight with random numbers."""
    size, inner, table = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    query, key = (config["head_dim"] * config[heads] for heads in ("num_attention_heads", "num_key_value_heads"))
    block: dict[str, tuple[int, ...]] = {
        "input_layernorm.weight": (size,),
        "post_attention_layernorm.weight": (size,),
        "self_attn.o_proj.weight": (size, query),
        "mlp.gate_up_proj.weight": (2 * inner, size),
        "mlp.down_proj.weight": (size, inner),
    }
    for letter, rows in zip("qkv", (query, key, key)):
        block[f"self_attn.{letter}_proj.weight"] = (rows, size)
        if config["attention_bias"]:
            block[f"self_attn.{letter}_proj.bias"] = (rows,)
    layers = range(min(config["num_hidden_layers"], len(weights)))
    shapes = {f"model.layers.{layer}.{name}": shape for layer in layers for name, shape in block.items()}
    shapes["model.embed_tokens.weight"] = shapes["lm_head.weight"] = (table, size)
    shapes["model.norm.weight"] = (size,)
    for name in sorted(shapes.keys() | weights.keys()):
        if (found := weights[name].shape if name in weights else None) != (wanted := shapes.get(name)):
            raise refusal(
                folder,
                f"its weights do not fit its config.json: {name} would be {found}, not {wanted}",
                f"权重与 config.json 不符：{name} 将是 {found}，而应为 {wanted}",
            )
