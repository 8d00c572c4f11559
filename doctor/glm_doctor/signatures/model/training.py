"""Failures of fine-tuning that lie in a model's code."""

from collections.abc import Iterator, Mapping

from glm_doctor_quant.common.text import Text, verbatim

from ...facts.environment import Environment
from ...facts.live import LiveModel
from ...facts.target import Target
from ...knowledge.rules import SUMS_GRADIENTS
from .. import needs
from ..signature import Clue, Sighting, UnknownError, clues, error_if, listed, signature_list

SIGNATURES, define = signature_list(in_code="warning")

SIZES_DIFFER = "The size of tensor a ({a}) must match the size of tensor b ({b}) at non-singleton dimension"

define(
    "gradient-checkpointing-old-signature",
    Text("Gradient checkpointing cannot be turned on", "无法开启梯度检查点"),
    Text(
        "transformers 4.35 calls the model's switch with new arguments.",
        "transformers 4.35 用新的参数调用模型的开关方法。",
    ),
    wrong_remedy=Text(
        "Training without checkpointing, which needs far more memory.", "不用梯度检查点训练：显存占用会大得多。"
    ),
    log=(Clue("_set_gradient_checkpointing() got an unexpected keyword argument 'enable'"),),
    affects="==4.35.*",
    repairs=("checkpointing-switch",),
)

define(
    "config-names-missing",
    Text("peft cannot read the model's config", "peft 无法读取模型的配置"),
    Text(
        "This early revision sets no `model_type` or no `vocab_size`.",
        "这个早期版本没有设置 `model_type` 或 `vocab_size`。",
    ),
    log=(Clue("ChatGLMConfig' object has no attribute 'vocab_size'"),),
    repairs=("keep-config-attributes",),
)

define(
    "gradient-checkpointing-ignored",
    Text("Gradient checkpointing silently stays off", "梯度检查点会悄悄保持关闭"),
    Text(
        "The model overrides `gradient_checkpointing_enable` with a method that does nothing.",
        "模型用一个什么也不做的方法覆盖了 `gradient_checkpointing_enable`。",
    ),
    repairs=("checkpointing-switch",),
)

define(
    "checkpointing-empties-cache",
    Text("Gradient checkpointing fails while the cache is on", "开启缓存时梯度检查点会失败"),
    Text(
        "The model turns its cache off only after it has begun one, and then converts the empty cache.",
        "模型在建立缓存之后才把它关闭，随后又去转换这个空缓存。",
    ),
    Text("Set `model.config.use_cache = False` before training.", "训练前设置 `model.config.use_cache = False`。"),
    log=(Clue("tuple index out of range", also=("_convert_cache_to_standard_format",)),),
    in_code="warning",
    repairs=("skip-empty-cache",),
)

define(
    "checkpoint-not-imported",
    Text("Training with gradient checkpointing can fail", "使用梯度检查点训练可能失败"),
    Text(
        "The model calls `torch.utils.checkpoint`, and leaves importing it to others.",
        "模型调用了 `torch.utils.checkpoint`，自己却没有导入它。",
    ),
    log=(Clue("module 'torch.utils' has no attribute 'checkpoint'", also=("modeling_baichuan", "modeling_chatglm")),),
    affects="<4.35",
    repairs=("keep-gradient-path",),
)

define(
    "accumulated-loss-not-averaged",
    Text("Gradient accumulation silently multiplies the loss and gradients", "梯度累积会悄悄放大 loss 和梯度"),
    Text(
        "Trainer leaves the averaging to the model, which does not do it. transformers 4.46 and 4.47 do so for every model, and later releases if `forward` takes `**kwargs`.",
        "Trainer 把求平均交给模型，而模型没有这样做。transformers 4.46 和 4.47 对所有模型都如此，之后的版本则只在 `forward` 接受 `**kwargs` 时如此。",
    ),
    affects={"any-forward": ">=4.46,<4.48", "forward-takes-kwargs": ">=4.48"},
    repairs=("average-accumulated-loss",),
)

define(
    "smoothed-labels-not-shifted",
    Text("Label smoothing silently trains the model to copy its input", "标签平滑会悄悄把模型训练成照抄输入"),
    Text(
        "With `label_smoothing_factor`, Trainer works out the loss itself. It shifts the labels to the next token only for the models that are built into transformers.",
        "设置 `label_smoothing_factor` 后，loss 由 Trainer 自己计算，而它只对 transformers 内置的模型把标签错开到下一个 token。",
    ),
    repairs=("shift-smoothed-labels",),
)


def _trainer_sums_gradients(environment: Environment, target: Target) -> Iterator[Sighting]:
    """For the models whose code `fix` does not change."""
    is_left_alone = target.kind == "model" and (target.unrecognised or not target.code_files)
    if not is_left_alone or not environment.has("transformers", SUMS_GRADIENTS):
        return
    if not environment.has("transformers", "==4.47.0"):  # which gives no model the count of labels
        takes_count = environment.installation.takes_label_count.get(target.model_type or "")
        if takes_count is None or target.unrecognised:
            raise UnknownError("the model's code was not examined", "没有检查该模型的代码")
        # 4.48.0 averages for the models that do not take the count, and gives it to none of the others.
        is_affected = takes_count if environment.has("transformers", "==4.48.0") else not takes_count
        if not is_affected:
            return
    yield Sighting("warning", verbatim(f"{target.model_type}, {environment.stated('transformers')}"))


TRAINER_SUMS_GRADIENTS = define(
    "trainer-sums-accumulated-gradients",
    Text(
        "This release's Trainer silently multiplies the model's gradients by the accumulation steps",
        "这个版本的 Trainer 会悄悄把该模型的梯度乘以累积步数",
    ),
    Text(
        "From transformers 4.46.0 to 4.48.0, Trainer adds up the accumulated batches of some models and does not average them.",
        "在 transformers 4.46.0 至 4.48.0 上，Trainer 对某些模型只把累积的各批次相加，而不求平均。",
    ),
    Text(
        "Install transformers 4.49 or later, or train with `gradient_accumulation_steps=1`.",
        "安装 transformers 4.49 或更高版本，或使用 `gradient_accumulation_steps=1` 训练。",
    ),
    area="libraries",
    in_code=None,
    in_target=_trainer_sums_gradients,
    target_needs=(needs.BUILT_IN, needs.TRANSFORMERS),
)

define(
    "adapter-lost-in-offloaded-layer",
    Text(
        "`load_adapter` silently gives wrong output if layers are offloaded to disk",
        "有层被卸载到磁盘时，`load_adapter` 会悄悄给出错误的输出",
    ),
    Text(
        "transformers 5 leaves the adapter's weights in those layers empty, and the model runs regardless.",
        "transformers 5 不会填入这些层中的适配器权重，而模型照常运行。",
    ),
    Text(
        "Load the adapter with `peft.PeftModel.from_pretrained(model, adapter)`.",
        "改用 `peft.PeftModel.from_pretrained(model, adapter)` 加载适配器。",
    ),
    log=(Clue("load_adapter cannot fill {name} because its layer is offloaded to disk"),),
    affects=">=5",
    repairs=("refuse-lost-adapter",),
)


def _unfrozen_base(model: LiveModel) -> list[Sighting]:
    """Full fine-tuning beside an adapter is a choice, unless the loader has undone the model's own freezing."""
    names = model.tuning.unfrozen_base
    is_unmeant = model.tuning.has_own_prefix and "base-model-unfrozen" in model.unrepaired_code
    severity = error_if(is_unmeant and model.job.trains)
    return listed(severity, names, "trainable beside the adapter or prefix", "与适配器或前缀一起处于可训练状态")


def _unfilled_prefix(model: LiveModel) -> Iterator[Sighting]:
    yield from listed(error_if(model.job.trains), model.values.garbage_prefix, "holds garbage", "含有垃圾值")
    yield from listed("warning", model.values.blank_prefix, "is mostly zeros", "几乎全为零")


define(
    "prefix-uninitialised",
    Text("A new P-tuning prefix is silently garbage", "新的 P-tuning 前缀会悄悄变成垃圾值"),
    Text(
        "From transformers 4.36 the loader skips default initialisation, and the model's `_init_weights` does nothing.",
        "从 transformers 4.36 起，加载时会跳过默认初始化，而模型的 `_init_weights` 什么也不做。",
    ),
    wrong_remedy=Text(
        'Trusting the log\'s "newly initialized", or lowering the learning rate.',
        "相信日志中的“newly initialized”，或调低学习率。",
    ),
    in_live_model=_unfilled_prefix,
    affects=">=4.36",
    repairs=("mend-p-tuning",),
)

define(
    "norm-head-sharded",
    Text("The output layer goes wrong when it is sharded or offloaded", "输出层被分片或卸载后会出错"),
    Text(
        "In eval mode, Baichuan2's output layer normalises its weight only on the first call. ZeRO-3, FSDP and offloading fetch the weight afresh for each call, so evaluation and generation then silently use the raw weight. With LoRA under FSDP 2, accelerate also takes the layer for a norm, and shards it twice.",
        "在 eval 模式下，Baichuan2 的输出层只在第一次调用时归一化权重。而 ZeRO-3、FSDP 和卸载会在每次调用时重新取回权重，因此之后的评估和生成用的都是未归一化的权重，且不会报错。在 FSDP 2 下使用 LoRA 时，accelerate 还会把该层当作归一化层，对它分片两次。",
    ),
    wrong_remedy=Text("Lowering the temperature, or training for longer.", "调低 temperature，或延长训练。"),
    log=(Clue("fully_shard has already been applied to the following module: NormHead"),),
    repairs=("mend-norm-head",),
)

define(
    "base-model-unfrozen",
    Text("P-tuning or LoRA can silently train the whole model", "P-tuning 或 LoRA 可能悄悄训练整个模型"),
    Text(
        "Under P-tuning, the loader replaces the parameters that the model's constructor froze. Under LoRA, the script turned their gradients back on, or added the adapter without freezing them.",
        "P-tuning 时，加载器会替换掉模型构造函数已冻结的参数。LoRA 时，是脚本重新打开了它们的梯度，或添加适配器时没有冻结它们。",
    ),
    Text(
        "For P-tuning, freeze every parameter outside `prefix_encoder` after loading. For LoRA, freeze the base model before adding the adapter, and remove any later `requires_grad_()` on the whole model.",
        "P-tuning：加载后冻结 `prefix_encoder` 之外的所有参数。LoRA：先冻结基座模型再添加适配器，并删掉之后对整个模型调用的 `requires_grad_()`。",
    ),
    wrong_remedy=Text("A larger GPU, for the memory that this takes.", "因为显存不够而换更大的 GPU。"),
    in_live_model=_unfrozen_base,
    affects=">=4.43,<4.50|>=5",
    repairs=("mend-p-tuning",),
)

define(
    "classifier-head-uninitialised",
    Text("A new classification head is silently garbage", "新的分类头会悄悄变成垃圾值"),
    Text(
        "From transformers 4.36 the loader leaves initialising it to `_init_weights`, which does nothing here. The loss is then huge or NaN.",
        "从 transformers 4.36 起，加载器把它的初始化交给 `_init_weights`，而该方法在这里什么也不做。loss 因此极大或为 NaN。",
    ),
    wrong_remedy=Text("Lowering the learning rate, or changing the dtype.", "降低学习率或更换 dtype。"),
    affects=">=4.36",
    repairs=("mend-classifier",),
)

define(
    "classifier-head-not-trained",
    Text("LoRA silently neither trains nor saves a new classification head", "LoRA 悄悄地既不训练也不保存新的分类头"),
    Text(
        "peft knows heads only as `classifier` and `score`, and this one is `classifier_head`. Each load then draws another.",
        "peft 只认识名为 `classifier` 和 `score` 的分类头，而这里叫 `classifier_head`。因此每次加载都会得到另一个随机的分类头。",
    ),
    wrong_remedy=Text(
        "Training for longer, when accuracy falls to chance after a reload.",
        "重新加载后准确率降到随机水平，却去延长训练。",
    ),
    repairs=("mend-classifier",),
)

define(
    "classifier-refuses-peft",
    Text("peft cannot call the classifier", "peft 无法调用分类模型"),
    Text(
        "It passes `output_attentions`, which this `forward` does not take.",
        "peft 会传入 `output_attentions`，而该 `forward` 不接受。",
    ),
    wrong_remedy=Text(
        "Leaving out `task_type`, so that the head is not trained.", "去掉 `task_type`：分类头将得不到训练。"
    ),
    log=(Clue("ChatGLMForSequenceClassification.forward() got an unexpected keyword argument 'output_attentions'"),),
    repairs=("mend-classifier",),
)

define(
    "inputs-embeds-unsupported",
    Text("peft's prompt tuning and P-tuning fail", "peft 的 prompt tuning 和 P-tuning 无法运行"),
    Text(
        "They pass `inputs_embeds` alone, and the model reads `input_ids` regardless.",
        "它们只传入 `inputs_embeds`，而模型总是读取 `input_ids`。",
    ),
    repairs=("accept-inputs-embeds",),
)

define(
    "embedding-accessor-or-resize",
    Text("The embeddings cannot be resized", "无法调整词嵌入的大小"),
    Text(
        "transformers misses ChatGLM's output layer and `padded_vocab_size`, and refuses Baichuan2's head.",
        "transformers 会漏掉 ChatGLM 的输出层和 `padded_vocab_size`，也不支持 Baichuan2 的输出层。",
    ),
    wrong_remedy=Text(
        "`ignore_mismatched_sizes=True`, which discards the embeddings.",
        "`ignore_mismatched_sizes=True`：词嵌入会被丢弃。",
    ),
    log=(
        *clues(
            "in set_input_embeddings {code} NotImplementedError",
            "in get_input_embeddings {code} NotImplementedError",
            "`get_input_embeddings` not auto-handled",
            "`set_input_embeddings` not auto-handled",
            "Old language model head is of type {module}NormHead",
        ),
        *clues(
            "torch.Size([64796, 4096])",
            "torch.Size([64798, 4096])",
            "torch.Size([64794, 4096])",
            "torch.Size([151343, 4096])",
            detail=Text(
                "The embeddings were shrunk to the tokenizer's length, as `AutoPeftModel` does. Load the base model, then `PeftModel.from_pretrained`, and merge again.",
                "词嵌入被缩小到了分词器的长度（`AutoPeftModel` 会这样做）。请先加载基座模型，再用 `PeftModel.from_pretrained`，然后重新合并。",
            ),
        ),
        Clue(
            "srcIndex < srcSelectDimSize",
            wrapper=True,
            detail=Text(
                "A token's id lies beyond the embeddings: after adding tokens, call `resize_token_embeddings`.",
                "某个 token 的 id 超出了词嵌入的范围：添加 token 之后请调用 `resize_token_embeddings`。",
            ),
        ),
    ),
    leads_to=("adapter-shape-mismatch",),
    repairs=("resize-embeddings",),
)


def _surplus(sizes: Mapping[str, str]) -> int:
    are_numbers = all(size.isdecimal() and len(size) < 9 for size in sizes.values())
    return int(sizes["a"]) - int(sizes["b"]) if are_numbers else 0


def _is_longer(sizes: Mapping[str, str]) -> bool:
    """The keys have the prefix's length more than the mask."""
    return _surplus(sizes) in range(2, 1025)


def _is_longer_by_a_usual_prefix(sizes: Mapping[str, str]) -> bool:
    """With no frames, only the sizes tell it from an image model's, where one is often twice the other."""
    return _surplus(sizes) in (4, 8, 16, 32, 64, 128, 256, 512) and _surplus(sizes) != int(sizes["b"])


define(
    "prefix-tuning-mask-mismatch",
    Text("The attention mask does not cover the prefix", "注意力掩码没有覆盖前缀"),
    Text(
        "Early ChatGLM2 code does not extend the mask for a P-tuning prefix. peft's prompt methods also pass embeddings without the `input_ids` that the model reads.",
        "早期的 ChatGLM2 代码不会为 P-tuning 前缀扩展掩码。peft 的 prompt 类方法还只传入嵌入，而模型要读取 `input_ids`。",
    ),
    wrong_remedy=Text("Changing the maximum lengths.", "修改最大长度。"),
    log=(
        Clue(f"{SIZES_DIFFER} 3", also=("modeling_chatglm", "pre_seq_len"), when=_is_longer),
        Clue(f"{SIZES_DIFFER} 3", also=("chatglm",), alone=True, when=_is_longer_by_a_usual_prefix),
        Clue(f"{SIZES_DIFFER} 2", also=("in get_masks",), when=_is_longer),
        Clue(
            "'NoneType' object has no attribute 'shape'",
            also=("batch_size, seq_length = input_ids.shape",),
            unless=("past_key_values[0][0]",),
        ),
        Clue(
            "peft_model.py {frames} modeling_chatglm.py {more} 'NoneType' object has no attribute 'shape'",
            unless=("get_masks",),
        ),
    ),
    repairs=("mask-the-prefix",),
)
