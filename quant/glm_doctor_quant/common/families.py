"""What we know of each family: the names that tell its code from other code, its LoRA targets, and how it shrinks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Family:
    model_type: str
    model_names: tuple[str, ...]
    tokenizer_name: str


CHATGLM = Family("chatglm", ("query_key_value", "dense_h_to_4h", "get_masks"), "glm")
BAICHUAN = Family("baichuan", ("W_pack", "gate_proj"), "baichuan")
FAMILIES = (CHATGLM, BAICHUAN)

# The attention projections of these families, of native GLM and its like, and of GPT-2.
LORA_TARGETS = ("query_key_value", "W_pack", "q_proj", "q_b_proj", "v_proj", "c_attn")
LAYER_COUNTS = ("num_layers", "num_hidden_layers", "n_layer")
# The most that a tiny twin has of each setting. The vocabulary stays, so that the real tokenizer fits.
TWIN_SIZES = {
    **dict.fromkeys(LAYER_COUNTS, 2),
    **dict.fromkeys(("hidden_size", "n_embd"), 64),
    **dict.fromkeys(("num_attention_heads", "n_head"), 4),
    **dict.fromkeys(("num_key_value_heads", "multi_query_group_num", "num_experts_per_tok"), 2),
    **dict.fromkeys(("ffn_hidden_size", "inner_hidden_size", "intermediate_size", "n_inner"), 128),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 64),
    **dict.fromkeys(("n_routed_experts", "num_experts", "num_local_experts"), 4),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace"), 1),
    "kv_channels": 16,
    "seq_length": 2048,
    "num_nextn_predict_layers": 0,
}


def shrunk(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config of a model that has the same code paths, and two narrow layers."""
    layers = next((config[name] for name in LAYER_COUNTS if name in config), None)
    twin = {name: value for name, value in config.items() if name != "quantization_config"}
    for name, value in twin.items():
        if name in TWIN_SIZES and type(value) is int:
            twin[name] = min(value, TWIN_SIZES[name])
        elif "layer" in name and isinstance(value, list) and len(value) == layers:
            twin[name] = value[:1] + value[1:][-1:]
    if "inner_hidden_size" in config and config.get("hidden_size", 0) > 128:
        # ChatGLM-6B calls baddbmm(beta=0) on an empty tensor, which gives NaN on narrower heads in torch 2.0.
        twin |= {"hidden_size": 128, "num_attention_heads": 2}
    if "num_key_value_heads" in config and config["num_key_value_heads"] == config.get("num_attention_heads"):
        twin["num_key_value_heads"] = twin["num_attention_heads"]
    return twin
