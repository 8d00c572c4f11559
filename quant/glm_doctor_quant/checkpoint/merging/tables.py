"""What an adapter does to a model's two ends: a head tied to the embeddings, a new vocabulary, a task's own head."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...common.families import ALL_SIZES
from ..adapter.base_model import BaseModel, size_of
from ..adapter.matching import is_task_head
from ..adapter.reader import Adapter
from ..files.reader import Checkpoint
from ..files.tensors import LAYER
from ..files.weight import Weight, are_equal

HEAD_OF_ANOTHER_FORM = re.compile(r"(cls\.predictions|lm_head\.(dense|bias|decoder)|vocab_projector|biogpt)\b")
TASKS = {"SEQ_CLS": "SequenceClassification", "TOKEN_CLS": "TokenClassification", "QUESTION_ANS": "QuestionAnswering"}


class Tie(NamedTuple):
    embedding: str
    head: str
    can_end: bool  # whether the model is the same with `tie_word_embeddings` off and a copy under `head`


def find_tie(model: Checkpoint, outline: BaseModel, adapter: Adapter) -> Tie | None:
    """The embeddings that the loaded model also uses as its head."""
    config, weights = model.config, model.weights
    tables = outline.tied
    kinds = str(config.get("architectures") or "CausalLM")
    has_head = outline.head in weights or re.search("LM|Generation|PreTraining", kinds)
    is_for_another_task = adapter.config.get("task_type") in (*TASKS, "FEATURE_EXTRACTION")
    if not tables or not has_head or is_for_another_task:
        return None
    table = weights[tables[0]]
    heads = (weight for name, weight in weights.items() if weight.shape == table.shape and name not in tables)
    if not all(are_equal(table, head) for head in heads):
        return None
    is_plain = not config.get("is_encoder_decoder") and not any(map(HEAD_OF_ANOTHER_FORM.match, weights))
    return Tie(tables[0], outline.head, is_plain and len(tables) == 1)


def with_settings(config: dict[str, Any], **values: Any) -> dict[str, Any]:
    """Change those of `values` that the config, or that of its text model, has."""
    changed = {name: values.get(name, value) for name, value in config.items()}
    if isinstance(config.get("text_config"), dict):
        changed["text_config"] = with_settings(config["text_config"], **values)
    return changed


def with_new_vocabulary(
    config: dict[str, Any], before: Mapping[str, Weight], after: Mapping[str, Weight], adapter: Adapter
) -> dict[str, Any]:
    old = size_of(config, ALL_SIZES.vocabulary)
    sizes = {name: after[name].rows for name in before if before[name].rows == old and not LAYER.search(name)}
    if not (resized := [name for name, rows in sizes.items() if rows != old]):
        return config
    new = sizes[resized[0]]
    if name := next((name for name, rows in sizes.items() if rows != new), None):
        raise adapter.refusal(
            f"it has a vocabulary of {new:,} in {resized[0]}, but did not save {name} at that size. "
            "Merge it into the resized base model, or save it with save_embedding_layers=True",
            f"{resized[0]} 的词表大小为 {new:,}，但没有按此大小保存 {name}。"
            "请合并到已调整词表的基座模型，或用 save_embedding_layers=True 重新保存",
        )
    return with_settings(config, **dict.fromkeys(ALL_SIZES.vocabulary, new))


def with_task_head(config: dict[str, Any], adapter: Adapter) -> dict[str, Any]:
    heads = [weight for name, weight in adapter.saved.items() if is_task_head(name) and len(weight.shape) == 2]
    if not heads:
        return config
    labels = min(weight.rows for weight in heads)
    if len(config.get("id2label") or "01") != labels:
        names = {str(index): f"LABEL_{index}" for index in range(labels)}
        config = config | {"id2label": names, "label2id": {name: int(index) for index, name in names.items()}}
    if (task := TASKS.get(str(adapter.config.get("task_type")))) and config.get("architectures"):
        family = re.sub(r"(For[A-Z]\w*|(LMHead)?Model)$", "", str(config["architectures"][0]))
        config = config | {"architectures": [f"{family}For{task}"]}
    return config
