"""Copies of a model that share their weights with the original."""

from __future__ import annotations

from collections.abc import Iterator

from glm_doctor_fixes.repairs.weights import COPY_WEIGHTS
from glm_doctor_quant.common.text import Text

from ...facts.environment import Environment
from ...facts.target import Target
from .. import needs
from ..signature import Sighting, Signature, UnknownError, some

LINK = Text("{names}: a link to {original}", "{names}：链接到 {original}")
HARD_LINK = Text(
    "{names}: the same file as in another folder (a hard link)", "{names}：与另一个目录共用同一文件（硬链接）"
)


def _linked_weights(environment: Environment, target: Target) -> Iterator[Sighting]:
    if target.weights is None:
        raise UnknownError("the target has no weights", "目标中没有权重文件")
    if target.linked_weights:
        original = next(iter(target.linked_weights.values()))
        words = (LINK if original else HARD_LINK).format(names=some([*target.linked_weights]), original=original)
        yield Sighting("warning", words, repair=COPY_WEIGHTS.name)


WEIGHTS_LINKED_TO_ORIGINAL = Signature(
    "weights-linked-to-original",
    "weights",
    Text("Saving into this folder would overwrite another folder's weights", "向此目录保存模型会覆盖另一个目录的权重"),
    Text(
        "Its weights are links, as in the copies that earlier releases of glm-doctor made. `save_pretrained` can write through a link, into the original or the download cache.",
        "它的权重是链接，glm-doctor 早期版本生成的副本就是如此。`save_pretrained` 可能顺着链接写入原目录或下载缓存。",
    ),
    Text(
        "Replace each link with a copy of its file. If you have saved a model here before, download the original again.",
        "把每个链接替换为对应文件的副本。如果曾向此目录保存过模型，请重新下载原模型。",
    ),
    Text(
        "Making the folder read-only, which does not protect the files behind the links.",
        "把目录设为只读，这保护不了链接指向的文件。",
    ),
    in_target=_linked_weights,
    target_needs=(needs.CHECKPOINT, needs.WEIGHTS),
    repairs=(COPY_WEIGHTS.name,),
)


SIGNATURES = (WEIGHTS_LINKED_TO_ORIGINAL,)
