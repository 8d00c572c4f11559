"""Failures that show only in a model's numbers. `verify` finds them."""

from __future__ import annotations

from glm_doctor_quant.common.text import Text

from ..signature import signature_list

SIGNATURES, define = signature_list(area="weights")

MISSING = define(
    "weights-missing",
    Text("The checkpoint lacks weights that the model needs", "权重文件中缺少模型需要的权重"),
    Text(
        "An export left them out or renamed them, or the config is another model's. transformers fills a missing weight with random numbers, and only warns.",
        "导出时漏掉或改名了这些权重，或者配置属于另一个模型。transformers 会用随机数填充缺少的权重，只给出一条警告。",
    ),
    Text("Export or download the model again, with its own config.", "重新导出或下载模型，并使用它自己的配置。"),
    Text("`ignore_mismatched_sizes=True`.", "`ignore_mismatched_sizes=True`。"),
)

NOT_FINITE = define(
    "weights-not-finite",
    Text("Some weights are NaN or infinite", "部分权重是 NaN 或无穷大"),
    Text(
        "Training diverged before this model or its adapter was saved, or a cast to fp16 overflowed. The model then prints `!!!!` or nothing, or sampling fails.",
        "保存该模型或其适配器之前训练已经发散，或者转换为 fp16 时发生了溢出。模型会输出 `!!!!` 或空内容，或者在采样时报错。",
    ),
    Text(
        "These weights cannot be repaired. Use a checkpoint from before the loss became NaN or 0, or train again in bf16 or with a lower learning rate.",
        "这些权重无法修复。请使用 loss 变成 NaN 或 0 之前的检查点，或改用 bf16、降低学习率后重新训练。",
    ),
    Text(
        "`do_sample=False` or `nan_to_num`, which hide the error.",
        "`do_sample=False` 或 `nan_to_num`：它们只是掩盖了错误。",
    ),
)

ZEROED = define(
    "weights-zeroed",
    Text("A stretch of the weights is all zeros", "有一段权重全是零"),
    Text(
        "A download or a copy reserved the whole file and did not fill it, so its size is right and it loads. Whole rows of zeros can also come from pruning.",
        "下载或复制时预留了整个文件却没有写满，所以文件大小正确，也能加载。整行的零也可能来自剪枝。",
    ),
    Text(
        "Unless you pruned the model, delete the weights files and download or copy them again. Compare their SHA-256 with the source's.",
        "如果没有做过剪枝，请删除权重文件后重新下载或复制，并与来源核对 SHA-256。",
    ),
    Text("Resuming the download, which sees a complete file.", "断点续传：它会认为文件已经完整。"),
)

TOKENIZER_DIFFERS = define(
    "tokenizer-behaves-differently",
    Text("The same text gives other tokens than with the original", "同样的文本得到的 token 与原模型不同"),
    Text(
        "An export changed the tokenizer's files, its class, the tokens that start a text, or the chat template.",
        "导出时改变了分词器的文件、类、文本开头的特殊 token 或对话模板。",
    ),
    Text(
        "Unless you trained with this change, copy the tokenizer's files from the original.",
        "如果训练时没有使用这项改动，请从原模型复制分词器文件。",
    ),
    area="model",
)

WRONG_MERGE = define(
    "adapter-merged-wrongly",
    Text("The model does not hold the adapter exactly once", "模型中的适配器改动不是恰好一份"),
    Text(
        "The base was saved in place of the merge, the adapter was merged twice or with another `lora_alpha`, or rounding removed it.",
        "保存的是基座而不是合并结果，适配器被合并了两次或使用了不同的 `lora_alpha`，或者改动被舍入掉了。",
    ),
    Text(
        "Merge again from the float base model: `glm-doctor merge BASE ADAPTER --out DIR`.",
        "从浮点基座模型重新合并：`glm-doctor merge 基座 适配器 --out 目录`。",
    ),
)

WEIGHTS_DIFFER = define(
    "weights-differ-from-original",
    Text("Some weights differ from the original's by more than rounding", "部分权重与原模型的差异超出了舍入误差"),
    Text(
        "A conversion swapped, reordered or rescaled them, a file is damaged, or the model was made from another base.",
        "转换时交换、重排或缩放了这些权重，文件已损坏，或者该模型来自另一个基座。",
    ),
    Text(
        "Make the model again from this original. If it is a merged fine-tune, add `--adapter DIR`, so that the adapter's change is expected.",
        "从该原模型重新生成这个模型。如果它是合并后的微调模型，请加上 `--adapter 目录`，这样适配器的改动就不会被当作异常。",
    ),
)

OUTPUTS_DIFFER = define(
    "outputs-differ-from-original",
    Text("The model computes otherwise than its original", "模型的计算结果与原模型不同"),
    Text(
        "The difference is much larger than its dtype or its bits explain. If no weight is named above, the cause is in the config or the code.",
        "差异远大于其数据类型或量化位数所能解释的程度。如果上面没有指出任何权重，原因就在配置或代码中。",
    ),
    Text(
        "Put right what is reported above. If nothing is, compare config.json and the modeling file with the original's.",
        "先处理上面报告的问题。如果没有，请把 config.json 和 modeling 文件与原模型的逐项比较。",
    ),
    area="model",
)

FP16_OVERFLOW = define(
    "activations-overflow-fp16",
    Text("The model's activations are too large for fp16", "模型的激活值对 fp16 来说太大"),
    Text(
        "fp16 ends at 65,504, and a model that was trained in bf16 can go far beyond that. In fp16 it then computes NaN, and prints token 0 over and over, which is often `!`.",
        "fp16 的上限是 65,504，而以 bf16 训练的模型可能远超这个值。在 fp16 下它会算出 NaN，并反复输出 0 号 token（通常是 `!`）。",
    ),
    Text(
        "Load it in bfloat16, or in float32 on a GPU that has no bf16. Do not use `.half()`, `torch.float16` or `--dtype half`.",
        "请以 bfloat16 加载；GPU 不支持 bf16 时用 float32。不要使用 `.half()`、`torch.float16` 或 `--dtype half`。",
    ),
    Text("Changing the sampling settings.", "调整采样参数。"),
    area="model",
)

POOR = define(
    "model-predicts-poorly",
    Text("The model does not predict simple text as a trained model does", "模型不能像训练好的模型那样预测简单文本"),
    Text(
        "Its weights are random or damaged, or its config or tokenizer is not the one that it was trained with. A model for another language or for one narrow task can also look so.",
        "它的权重是随机的或已损坏，或者配置、分词器与训练时不同。面向其他语言或单一任务的模型也可能如此。",
    ),
    Text(
        "Add `--against ORIGINAL` to find the place, or `--data FILE` to judge it on its own task. If it is a download, download all its files again.",
        "加上 `--against 原模型` 可定位问题，加上 `--data 文件` 可在它自己的任务上评判。如果是下载的模型，请重新下载全部文件。",
    ),
    area="model",
)

HARDLY_CHANGED = define(
    "adapter-hardly-changes-model",
    Text("The adapter hardly changed the model", "适配器几乎没有改变模型"),
    Text(
        "Training had too few steps or too low a learning rate, or the answers were masked or cut off.",
        "训练步数太少或学习率太低，或者回答部分被屏蔽或截断了。",
    ),
    Text(
        "Train for a few hundred steps, with a learning rate of 1e-4 or more for LoRA, and watch the loss fall. `--data FILE` measures it on its own data.",
        "至少训练几百步，LoRA 的学习率用 1e-4 或更高，并确认 loss 在下降。加上 `--data 文件` 可在它自己的数据上测量。",
    ),
    Text("Merging it, or loading it in another way.", "合并它，或换一种方式加载。"),
)

DAMAGED = define(
    "fine-tune-damaged-model",
    Text("The fine-tune damaged the model", "微调损坏了模型"),
    Text(
        "The learning rate or `lora_alpha` was too high, training went on too long on narrow data, the answers had no end token, or the adapter is for another base model.",
        "学习率或 `lora_alpha` 太高，在单一数据上训练得太久，回答没有结束符，或者适配器属于另一个基座模型。",
    ),
    Text(
        "Try an earlier checkpoint. Or train again with a lower learning rate, some general data, and the end token after each answer.",
        "试试更早的检查点。或者降低学习率、混入一些通用数据、在每条回答后加上结束符，然后重新训练。",
    ),
)

EMPTY_SAMPLES = define(
    "samples-empty",
    Text("Some samples have nothing to learn from", "部分样本没有可学习的内容"),
    Text(
        "Their answer is empty or under another key, every label is -100, or the chat template refuses them.",
        "它们的回答为空或使用了其他键名，标签全是 -100，或者对话模板不接受它们。",
    ),
    Text("Correct or remove these samples.", "改正或删除这些样本。"),
    area="run",
)

CUT_SAMPLES = define(
    "samples-cut-off",
    Text("Some samples are longer than the limit", "部分样本超过了长度上限"),
    Text(
        "Training cuts off their end, and the end token with it. The model then learns not to stop, or learns nothing from them.",
        "训练时会截掉它们的末尾，结束符也随之丢失。模型会因此学会不停止，或者从这些样本中学不到东西。",
    ),
    Text("Raise the maximum length, or shorten or remove these samples.", "调大最大长度，或者缩短、删除这些样本。"),
    area="run",
)

NO_END = define(
    "samples-lack-end-token",
    Text("Some samples do not teach the model to stop", "部分样本不会教模型停止"),
    Text(
        "A model stops only if it was trained on the end token. That token is absent here, or is masked because it is also the padding.",
        "模型只有学过结束符才会停止。这些样本中没有结束符，或者它因为同时是填充符而被屏蔽了。",
    ),
    Text(
        "Make sure that your training code ends each answer with the end token, and keeps it in the labels.",
        "确保训练代码在每条回答后加上结束符，并把它保留在标签中。",
    ),
    area="run",
)
