"""Failures that lie in the token ids and labels of a job."""

from __future__ import annotations

from collections.abc import Iterator

from glm_doctor_quant.common.text import Text

from ...facts.live import LiveModel, Lookup
from ...findings import Severity
from ..signature import Clue, Sighting, all_of, error_if, listed, signature_list

SIGNATURES, define = signature_list(area="run")


def looked_up(lookup: Lookup, severity: Severity) -> list[Sighting]:
    return listed(
        severity,
        [*map(str, lookup.ids)],
        f"the model has {lookup.rows} tokens, and the batch has ids",
        f"模型有 {lookup.rows} 个词元，而批数据中有 id",
    )


def _ids_in_batch(model: LiveModel) -> list[Sighting]:
    if model.knows("failed_lookup"):
        return looked_up(model.failed_lookup, error_if(not model.job.has_own_step))
    # A trial on those ids that ran shows that the model maps them to others first.
    if not model.samples.ids_outside or model.knows("trial"):
        return []
    return looked_up(Lookup(model.samples.embedding_rows or 0, model.samples.ids_outside), "warning")


def _ids_in_tokenizer(model: LiveModel) -> Iterator[Sighting]:
    rows = model.samples.embedding_rows
    yield from listed(
        "warning",
        [*map(str, model.samples.tokenizer_ids_outside)],
        f"the model has {rows} tokens, and the tokenizer has ids",
        f"模型有 {rows} 个词元，而分词器中有 id",
    )


ID_OUT_OF_RANGE = define(
    "token-id-out-of-range",
    Text("Token ids lie beyond the model's vocabulary", "词元 id 超出了模型的词表"),
    Text(
        "Tokens were added without resizing the embeddings, the data was tokenized for another model, or -100 got into `input_ids`. On a GPU this shows only as a device-side assert.",
        "添加词元后没有调整词嵌入的大小、数据是用另一个模型的分词器处理的，或者 -100 混入了 `input_ids`。在 GPU 上它只表现为 device-side assert。",
    ),
    Text(
        "Tokenize with this model's own tokenizer, and clear cached datasets. After adding tokens, call `model.resize_token_embeddings(len(tokenizer))` if that is larger than the table.",
        "用该模型自己的分词器处理数据，并清除数据集缓存。添加词元后，如果 `len(tokenizer)` 大于词嵌入的行数，请调用 `model.resize_token_embeddings(len(tokenizer))`。",
    ),
    Text("Clamping the ids, which trains on the wrong tokens.", "把 id 截断到范围内：训练的会是错误的词元。"),
    log=(Clue("index out of range in self", also=("in embedding", "torch.embedding")),),
    in_live_model=all_of(_ids_in_batch, _ids_in_tokenizer),
)


def _masked_samples(model: LiveModel) -> Iterator[Sighting]:
    masked = model.samples.all_masked
    labelled = model.samples.labelled
    if masked:
        words = Text(
            "{masked} of {labelled} samples have no label to learn from",
            "{labelled} 条样本中有 {masked} 条没有可学习的标签",
        )
        has_other_loss = model.job.has_own_step or (model.knows("gradients") and model.gradients.any_is_nonzero)
        is_dead = masked == labelled and model.samples.are_representative and not has_other_loss
        yield Sighting(error_if(is_dead), words.format(masked=masked, labelled=labelled))


LABELS_ALL_MASKED = define(
    "labels-all-masked",
    Text("Every label of a sample is masked", "样本的标签全部被屏蔽"),
    Text(
        "Truncation cut off the answer, or the marker that starts the answer does not match the chat template. With every label at -100 the loss is 0 or NaN.",
        "截断去掉了回答部分，或者标记回答开头的字符串与对话模板不一致。标签全为 -100 时，loss 是 0 或 NaN。",
    ),
    Text(
        "Raise the maximum length or correct the marker, and drop samples with no answer. Decode the labels of one batch to see what is learned.",
        "调大最大长度或改正该标记，并丢弃没有回答的样本。可以解码一个批次的标签，看看实际学习的内容。",
    ),
    Text("Changing the precision or the learning rate.", "调整精度或学习率。"),
    log=(
        Clue("All labels in your dataset are -100"),
        Clue("Could not find response key", fatal=False),
        Clue("'loss': 0.0, 'grad_norm': 0.0, 'learning_rate'", fatal=False),
        Clue("'loss': '0', 'grad_norm': '0', 'learning_rate'", fatal=False),
    ),
    in_live_model=_masked_samples,
)
