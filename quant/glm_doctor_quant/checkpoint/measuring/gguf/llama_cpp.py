"""What llama.cpp knows by name, and what it assumes where a file says nothing."""

from __future__ import annotations

from typing import Any, NamedTuple

from ....common.families import BYTE_LEVEL_KIND, SENTENCEPIECE_KIND

DEFAULT_IDS = {SENTENCEPIECE_KIND: {"bos": 1, "eos": 2, "unknown": 0}, BYTE_LEVEL_KIND: {"bos": 11, "eos": 11}}
ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
ENDING_TOKENS = (  # which end a reply whatever the file says
    *("<|eot_id|>", "<|eot|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>", "<end_of_turn>", "<|endoftext|>"),
    *("</s>", "<|eom_id|>", "<EOT>", "[EOT]", "[EOS]", "<|end_of_text|>", "<eos>", "<｜end▁of▁sentence｜>"),
)


class Cutting(NamedTuple):
    """How a text is cut into words. Each pattern cuts what the one before it left."""

    patterns: tuple[str, ...]
    takes_whole_words: bool = False  # a word that is a token is not merged from its bytes
    adds_bos: bool = False


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_GPT4 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CUTTINGS = {  # by `tokenizer.ggml.pre`
    **dict.fromkeys(("", "default"), Cutting((r"[\p{P}\$\+<=>\^~\|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]"))),
    **dict.fromkeys(("gpt-2", "phi-2", "mpt", "olmo"), Cutting((_GPT2,))),
    **dict.fromkeys(("smollm", "starcoder", "refact", "command-r"), Cutting((r"\p{N}", _GPT2))),
    **dict.fromkeys(("chatglm-bpe", "dbrx", "smaug-bpe"), Cutting((_GPT4,))),
    **dict.fromkeys(("glm4", "glm5"), Cutting((_GPT4,), takes_whole_words=True)),
    **dict.fromkeys(("llama3", "llama-v3", "llama-bpe"), Cutting((_GPT4,), takes_whole_words=True, adds_bos=True)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), Cutting((_GPT4.replace("{1,3}", ""),))),
}

# These compute alike from the same tensors and settings, but for how they tell positions apart.
SAME_ARCHITECTURE = ("llama", "chatglm", "glm4", "baichuan")
ROTATION = "rope"
POSITIONS_BY_DEPTH = {"baichuan": {32: ROTATION, 40: "ALiBi"}}  # with any other number of layers it has none
SETTINGS: dict[str, Any] = {
    **dict.fromkeys(("expert_count", "expert_used_count", "expert_shared_count", "leading_dense_block_count"), 0),
    "attention.causal": True,
    "rope.dimension_sections": 0,
    "expert_weights_norm": False,
    "rope.freq_base": 10000.0,
    "rope.scaling.type": "linear",
    "rope.scaling.attn_factor": 1.0,
}
SOFTMAX, SIGMOID = 1, 2  # how experts are chosen


def own_settings(architecture: str, layers: int, tokens: int, context: int) -> dict[str, Any]:
    """What it assumes for this architecture. It recognises some published models by their sizes."""
    if architecture == "deepseek2":
        return {"expert_gating_func": SIGMOID if layers in (47, 48) and tokens == 154880 else SOFTMAX}
    if architecture == "glm-dsa":
        indexers = [context < 1 << 20 or layer < 2 or layer % 4 == 2 for layer in range(min(layers, 512))]
        return {"expert_gating_func": SIGMOID, "attention.indexer.types": indexers}
    return {"expert_gating_func": SIGMOID} if architecture == "glm4moe" else {}
