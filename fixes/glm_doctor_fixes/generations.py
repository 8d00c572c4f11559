"""Tell from the code and the config whether a tokenizer's code is of another generation or family than its model."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from glm_doctor_quant.common.families import BAICHUAN, Family

from .editing.source import Source, constant, mentions, method, nodes

GLM_1, GLM_2, GLM_3, GLM_4, BAICHUANS = "ChatGLM-6B", "ChatGLM2", "ChatGLM3", "GLM-4", "Baichuan"
# What the model's `chat` calls, and only its own generation's tokenizer has.
PROMPT_BUILDERS = {"build_prompt": GLM_2, "build_chat_input": GLM_3}


@dataclass(frozen=True)
class Published:
    generations: tuple[str, ...]
    pieces: int  # in the vocabulary file
    rows: tuple[int, ...]  # of the embeddings


PUBLISHED = (
    Published((GLM_1,), 130344, (130528, 150528)),
    Published((GLM_2, GLM_3), 64789, (65024,)),
    Published((GLM_4,), 151329, (151552,)),
    Published((BAICHUANS,), 64000, (64000,)),
    Published((BAICHUANS,), 125696, (125696,)),
)


def embedding_rows(config: Mapping[str, Any]) -> int | None:
    """ChatGLM2 and later read `padded_vocab_size`, whatever `vocab_size` says."""
    is_chatglm = config.get("model_type") in ("chatglm", None)
    rows = config["padded_vocab_size"] if is_chatglm and "padded_vocab_size" in config else config.get("vocab_size")
    return rows if type(rows) is int and rows > 0 else None


def published_with(rows: int | None) -> Published | None:
    return next((model for model in PUBLISHED if rows in model.rows), None)


def model_generations(source: Source, family: Family, config: Mapping[str, Any]) -> tuple[str, ...]:
    """Those whose tokenizer fits. The rows come first: a model may be trained with another family's tokenizer."""
    if published := published_with(embedding_rows(config)):
        fitting = published.generations
    elif family is BAICHUAN:
        fitting = (BAICHUANS,)
    elif "position_encoding_2d" in config or mentions(source.tree, "position_encoding_2d"):
        fitting = (GLM_1,)
    elif "padded_vocab_size" in config or mentions(source.tree, "padded_vocab_size"):
        fitting = (GLM_2, GLM_3, GLM_4)
    else:
        fitting = ()
    if fitting != (GLM_2, GLM_3):  # which have one vocabulary file, and differ in their code alone
        return fitting
    called = [generation for name, generation in PROMPT_BUILDERS.items() if mentions(source.tree, name)]
    if not called:
        return fitting
    # People also run ChatGLM2's weights with ChatGLM3's modeling file, and then the config still has their name.
    named = [generation for generation in fitting if generation.lower() in str(config.get("_name_or_path")).lower()]
    return tuple(generation for generation in fitting if generation in (*called, *named)) or fitting


def tokenizer_generations(source: Source, tokenizer: ast.ClassDef, family: Family) -> tuple[str, ...]:
    """Those that it may be of. Empty if it has no mark that we know."""
    if family is BAICHUAN:
        return (BAICHUANS,)
    if mentions(source.tree, "tiktoken", "mergeable_ranks"):
        return (GLM_4,)
    if mentions(source.tree, "num_image_tokens") or "ice_text.model" in map(constant, nodes(source.tree, ast.Constant)):
        return (GLM_1,)
    own = tuple(generation for name, generation in PROMPT_BUILDERS.items() if method(tokenizer, name))
    return own or ((GLM_2, GLM_3) if method(tokenizer, "get_command") else ())
