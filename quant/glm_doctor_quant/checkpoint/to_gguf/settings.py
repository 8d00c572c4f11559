"""The values that llama.cpp reads from a file, each under its key without the architecture's name."""

from __future__ import annotations

from typing import Any

from gguf import ExpertGatingFuncType

from ...common.families import ALIBI_BLOCKS
from ...common.text import Text
from ..converting.rotation import ROPE_BASE
from .design import Design

Settings = dict[str, Any]

# llama.cpp has these of YaRN built in.
YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale_all_dim": None}
BLOCKS_WITHOUT_QUERY_RANK = (26, 27)  # llama.cpp takes a model with latent attention of this depth for DeepSeek-V2-Lite
WINDOW = Text(
    "llama.cpp has no sliding window for this model, so the file's context length is the window's {tokens} tokens.",
    "llama.cpp 对该模型不支持滑动窗口，因此文件的上下文长度设为窗口大小 {tokens} 个 token。",
)
SPARSE = Text(
    "Beyond {tokens} tokens, this model needs a llama.cpp with sparse attention. Early releases attend to all.",
    "超过 {tokens} 个 token 时，该模型需要支持稀疏注意力的 llama.cpp。早期版本会关注所有 token。",
)


def settings_of(design: Design) -> Settings:
    if design.config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise design.cannot("hidden_act")
    settings = {
        "vocab_size": design.count("vocab_size"),
        "context_length": _context_length(design),
        "embedding_length": design.count("hidden_size"),
        "feed_forward_length": design.count("intermediate_size"),
        "block_count": ALIBI_BLOCKS if design.has_alibi else design.count("num_hidden_layers"),
        "attention.head_count": design.count("num_attention_heads"),
        "attention.layer_norm_rms_epsilon": design.number("rms_norm_eps", 1e-6),
    }
    settings |= _latent_attention(design) if "kv_lora_rank" in design.config else _attention(design)
    settings |= _rope(design)
    if "n_shared_experts" in design.architecture.defaults:
        settings |= _experts(design)
    if "index_topk" in design.config:
        settings |= _indexer(design)
    return settings


def _context_length(design: Design) -> int:
    length = design.count("max_position_embeddings")
    if design.config["rope_type"] == "yarn":  # people add it to a config and leave the length as it was
        length = max(length, int(design.number("factor") * design.count("original_max_position_embeddings", length)))
    if design.config.get("use_sliding_window", True) and (window := design.count("sliding_window", length)) < length:
        design.notes.append(WINDOW.format(tokens=window))
        return window
    return length


def _attention(design: Design) -> Settings:
    hidden, heads = design.count("hidden_size"), design.count("num_attention_heads")
    size = design.count("head_dim", hidden // heads)
    if design.architecture.square_attention and heads * size != hidden:
        raise design.cannot("head_dim")
    rotated = size
    if "partial_rotary_factor" in design.architecture.defaults:
        rotated = int(size * design.number("partial_rotary_factor"))
    if rotated % 2 or not 0 < rotated <= size:
        raise design.cannot("partial_rotary_factor" if rotated != size else "num_attention_heads")
    return {
        "attention.head_count_kv": design.count("num_key_value_heads", heads),
        "attention.key_length": size,
        "attention.value_length": size,
        "rope.dimension_count": rotated,
    }


def _latent_attention(design: Design) -> Settings:
    """llama.cpp attends to the compressed keys and values, as to one wide head."""
    rank, rotated = design.count("kv_lora_rank"), design.count("qk_rope_head_dim")
    query_rank = design.count("q_lora_rank", 0, least=0)
    if not design.config.get("rope_interleave", True):
        raise design.cannot("rope_interleave")
    if design.config["rope_type"] not in ("default", "linear"):
        raise design.cannot("rope_type")
    if design.number("partial_rotary_factor", 1) != 1:
        raise design.cannot("partial_rotary_factor")
    if query_rank and design.count("num_hidden_layers") in BLOCKS_WITHOUT_QUERY_RANK:
        raise design.cannot("num_hidden_layers")
    return {
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": query_rank,
        "attention.kv_lora_rank": rank,
        "attention.key_length": rank + rotated,
        "attention.value_length": rank,
        "attention.key_length_mla": design.count("qk_nope_head_dim") + rotated,
        "attention.value_length_mla": design.count("v_head_dim"),
        "rope.dimension_count": rotated,
    }


def _rope(design: Design) -> Settings:
    kind = design.config["rope_type"]
    settings: Settings = {"rope.freq_base": design.number("rope_theta", ROPE_BASE)}
    if kind in ("default", "dynamic"):  # dynamic scaling starts only beyond the context length
        return settings
    if kind == "llama3" and design.architecture.frequency_factors:  # a tensor holds it
        return settings
    if kind not in ("linear", "yarn"):
        raise design.cannot("rope_type")
    if kind == "yarn":
        for name, value in YARN.items():
            if design.config.get(name) not in (value, None):
                raise design.cannot(name)
        trained = design.count("original_max_position_embeddings", design.count("max_position_embeddings"))
        settings["rope.scaling.original_context_length"] = trained
    return settings | {"rope.scaling.type": kind, "rope.scaling.factor": design.number("factor")}


def _experts(design: Design) -> Settings:
    dense = design.count("first_k_dense_replace", least=0)
    if isinstance(kinds := design.config.get("mlp_layer_types"), list):
        dense = kinds.count("dense")
        if "sparse" in kinds[:dense]:
            raise design.cannot("mlp_layer_types")
    settings = {
        "leading_dense_block_count": dense,
        "expert_count": design.count("n_routed_experts"),
        "expert_used_count": design.count("num_experts_per_tok"),
        "expert_shared_count": design.count("n_shared_experts", least=0),
        "expert_feed_forward_length": design.count("moe_intermediate_size"),
        "expert_gating_func": int(ExpertGatingFuncType.SIGMOID),
        "expert_weights_scale": design.number("routed_scaling_factor"),
        "expert_weights_norm": bool(design.config["norm_topk_prob"]),
    }
    groups, used = design.count("n_group"), design.count("topk_group")
    if used < groups:  # llama.cpp aborts on groups that are all used
        settings |= {"expert_group_count": groups, "expert_group_used_count": used}
    return settings


def _indexer(design: Design) -> Settings:
    design.notes.append(SPARSE.format(tokens=design.count("index_topk")))
    return {
        "attention.indexer.head_count": design.count("index_n_heads"),
        "attention.indexer.key_length": design.count("index_head_dim"),
        "attention.indexer.top_k": design.count("index_topk"),
        "attention.indexer.types": _blocks_with_an_indexer(design),
    }


def _blocks_with_an_indexer(design: Design) -> list[bool]:
    """The others use the choice of the last block that has one. A config can say it in three ways."""
    blocks = design.count("num_hidden_layers")
    name = "indexer_types" if design.config.get("indexer_types") else "index_topk_pattern"
    if kinds := design.config.get(name):
        if not isinstance(kinds, (list, str)) or len(kinds) < blocks:
            raise design.cannot(name)
        return [kind in ("full", "F") for kind in kinds[:blocks]]
    period, offset = design.count("index_topk_freq", 1), design.count("index_skip_topk_offset", 2, least=0)
    return [max(block - offset + 1, 0) % period == 0 for block in range(blocks)]
