"""What decides a model's need for memory, from its config, its code and the headers of its weights."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from glm_doctor_fixes.libraries import read_if_possible
from glm_doctor_quant.checkpoint.reading import ITEM_BYTES, TensorInfo, size_of
from glm_doctor_quant.common.families import ALL_SIZES
from glm_doctor_quant.common.towers import is_in_tower, tower_of

from ...facts.weights import Size
from .quantization import probe_quantization

BLOCK_NUMBER = re.compile(r"\.(\d+)\.")


def probe_size(
    directory: Path,
    config: dict[str, Any],
    tensors: Iterable[tuple[str, str, TensorInfo]],
    embeddings: TensorInfo,
    stored_layers: int,
    packed_bits: int,
) -> Size | None:
    """`tensors` has each one's name, that name with its numbers as 0, and its header."""
    layers = _number(config, *ALL_SIZES.layers) or stored_layers
    hidden = _number(config, *ALL_SIZES.hidden) or embeddings.shape[1]
    stored: Counter[str] = Counter()
    samples = {}
    has_draft = _number(config, "num_nextn_predict_layers")
    for name, pattern, info in tensors:
        if has_draft and (block := BLOCK_NUMBER.search(name)) and int(block[1]) >= layers and not is_in_tower(name):
            continue  # transformers does not load a draft layer
        stored[pattern] += info.bytes
        samples[pattern] = info
    in_blocks = [pattern for pattern in samples if ".0." in pattern and not is_in_tower(pattern)]
    matrices = [pattern for pattern in in_blocks if len(samples[pattern].shape) > 1]
    if not (matrices and layers and hidden):
        return None
    others = samples.keys() - in_blocks
    largest = max((samples[pattern] for pattern in matrices), key=lambda info: info.bytes)
    quantization = probe_quantization(directory, config)
    if quantization:  # its scales and zero points are a part of its true size
        bits, matrices = quantization.bits or 8, in_blocks
    else:
        bits = packed_bits or 8 * ITEM_BYTES[largest.dtype]
    largest_matrix = largest.bytes * 8 // bits // math.prod(largest.shape[:-2])  # of a stack, one expert
    heads = _number(config, *ALL_SIZES.heads) or max(hidden // 128, 1)
    code = "".join(map(read_if_possible, directory.glob("modeling*.py")))
    tower = tower_of(config)
    return Size(
        block_weights=sum(stored[pattern] for pattern in matrices) * 8 // bits,
        other_weights=sum(stored[pattern] // ITEM_BYTES[samples[pattern].dtype] for pattern in others),
        largest_matrix=largest_matrix,
        layers=layers,
        hidden=hidden,
        widest=min(largest_matrix // hidden, 8 * hidden),
        heads=heads,
        vocabulary=embeddings.shape[0],
        bits=bits,
        cache_width=_cache_width(config, hidden, heads),
        expert_weights=sum(stored[pattern] for pattern in matrices if ".experts." in pattern) * 8 // bits,
        holds_scores=bool(code) and "scaled_dot_product_attention" not in code,
        holds_all_logits=bool(code) and not re.search("last_logit|logits_to_keep", code),
        tower=tower,
    )


def _cache_width(config: Mapping[str, Any], hidden: int, heads: int) -> int:
    """The keys and values of one token in one layer."""
    if value := _number(config, "v_head_dim"):  # latent attention, which transformers expands before it caches
        return heads * (_number(config, "qk_nope_head_dim") + _number(config, "qk_rope_head_dim") + value)
    key_heads = _number(config, *ALL_SIZES.key_heads) or heads
    return 2 * key_heads * (_number(config, *ALL_SIZES.head_size) or hidden // heads)


def _number(config: Mapping[str, Any], *names: str) -> int:
    value = size_of(config, names)
    return value if type(value) is int and 0 < value < 2**40 else 0
