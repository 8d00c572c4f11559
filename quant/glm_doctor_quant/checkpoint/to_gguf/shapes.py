"""The tensors that llama.cpp looks for, by a file's settings."""

from __future__ import annotations

from .design import Design
from .settings import Settings

Shapes = dict[str, tuple[int, ...]]

EMBEDDINGS, HEAD = "token_embd.weight", "output.weight"


def shapes_of(design: Design, settings: Settings, blocks: int, is_fused: bool) -> Shapes:
    """`is_fused`: one matrix holds the queries, keys and values."""
    hidden = settings["embedding_length"]
    table = (settings["vocab_size"], hidden)
    shapes: Shapes = {EMBEDDINGS: table}
    for number in range(blocks):
        block: Shapes = {f"{norm}.weight": (hidden,) for norm in design.architecture.norms}
        if "attention.kv_lora_rank" in settings:
            block |= _latent_attention(settings, number)
        else:
            block |= _attention(design, settings, is_fused)
        if number < settings.get("leading_dense_block_count", blocks):
            block |= _mlp(design, settings)
        else:
            block |= _experts(settings)
        shapes |= {f"blk.{number}.{name}": shape for name, shape in block.items()}
    return shapes | {"output_norm.weight": (hidden,), HEAD: table}


def _linears(matrices: Shapes, has_bias: object = False) -> Shapes:
    shapes = {f"{name}.weight": shape for name, shape in matrices.items()}
    if has_bias:
        shapes |= {f"{name}.bias": shape[:1] for name, shape in matrices.items()}
    return shapes


def _attention(design: Design, settings: Settings, is_fused: bool) -> Shapes:
    hidden, size = settings["embedding_length"], settings["attention.key_length"]
    query, key = size * settings["attention.head_count"], size * settings["attention.head_count_kv"]
    rows = {"attn_qkv": query + 2 * key} if is_fused else {"attn_q": query, "attn_k": key, "attn_v": key}
    has_bias = design.config.get("attention_bias")
    shapes = _linears({name: (count, hidden) for name, count in rows.items()}, has_bias)
    shapes |= _linears({"attn_output": (hidden, query)}, has_bias and design.architecture.all_biases)
    if design.config.get("use_qk_norm"):
        shapes |= {"attn_q_norm.weight": (size,), "attn_k_norm.weight": (size,)}
    return shapes


def _latent_attention(settings: Settings, block: int) -> Shapes:
    hidden, heads = settings["embedding_length"], settings["attention.head_count"]
    query_rank, rank = settings["attention.q_lora_rank"], settings["attention.kv_lora_rank"]
    key, value = settings["attention.key_length_mla"], settings["attention.value_length_mla"]
    rotated = settings["rope.dimension_count"]
    shapes: Shapes = {"attn_q": (heads * key, hidden)}
    if query_rank:
        shapes = {"attn_q_a": (query_rank, hidden), "attn_q_a_norm": (query_rank,)}
        shapes["attn_q_b"] = (heads * key, query_rank)
    shapes["attn_kv_a_mqa"] = (rank + rotated, hidden)
    shapes["attn_kv_a_norm"] = (rank,)
    shapes["attn_kv_b"] = (heads * (key - rotated + value), rank)
    shapes["attn_output"] = (hidden, heads * value)
    if "attention.indexer.types" not in settings or not settings["attention.indexer.types"][block]:
        return _linears(shapes)
    index_heads, size = settings["attention.indexer.head_count"], settings["attention.indexer.key_length"]
    shapes["indexer.attn_q_b"] = (index_heads * size, query_rank)
    shapes["indexer.attn_k"] = (size, hidden)
    shapes["indexer.proj"] = (index_heads, hidden)
    return _linears(shapes) | _linears({"indexer.k_norm": (size,)}, has_bias=True)


def _mlp(design: Design, settings: Settings) -> Shapes:
    hidden, inner = settings["embedding_length"], settings["feed_forward_length"]
    if design.architecture.fused_mlp:
        return _linears({"ffn_up": (2 * inner, hidden), "ffn_down": (hidden, inner)})
    return _linears(_gated(hidden, inner), design.architecture.all_biases and design.config.get("mlp_bias"))


def _gated(hidden: int, inner: int) -> Shapes:
    return {"ffn_gate": (inner, hidden), "ffn_up": (inner, hidden), "ffn_down": (hidden, inner)}


def _experts(settings: Settings) -> Shapes:
    hidden, inner, count = (
        settings["embedding_length"],
        settings["expert_feed_forward_length"],
        settings["expert_count"],
    )
    shapes = {f"{name}_exps": (count, *shape) for name, shape in _gated(hidden, inner).items()}
    if shared := settings["expert_shared_count"]:
        shapes |= {f"{name}_shexp": shape for name, shape in _gated(hidden, inner * shared).items()}
    return _linears({"ffn_gate_inp": (count, hidden), **shapes}) | {"exp_probs_b.bias": (count,)}
