"""Faults that have no error message: their likely causes, and the one command that tells those apart."""

from __future__ import annotations

from typing import NamedTuple

from glm_doctor_quant.common.text import Text


class Cause(NamedTuple):
    words: Text
    id: str | None = None  # of the signature, if there is one


class Symptom(NamedTuple):
    message: Text
    command: str
    shows: Text  # what the command does
    causes: tuple[Cause, ...]  # the most likely first


def _cause(en: str, zh: str, id: str | None = None) -> Cause:
    return Cause(Text(en, zh), id)


OVERFLOW = _cause(
    "A model trained in bf16 overflows in fp16. Use bf16 or fp32.",
    "用 bf16 训练的模型在 fp16 下溢出。请改用 bf16 或 fp32。",
    "non-finite-loss-or-logits",
)
TEMPLATE = _cause(
    "The prompt's format is not the one that the model was trained with, as with a wrong `template:`.",
    "提示词格式与模型训练时的不一致，例如 `template:` 选错了。",
    "prompt-template-mismatch",
)
REPLACED_TEMPLATE = _cause(
    "A merge or an export replaced the chat template.", "合并或导出时替换了对话模板。", "chat-template-replaced"
)
STOP_IDS = _cause(
    "The token that ends a turn is not among the stop ids.",
    "结束一轮对话的 token 不在停止 id 中。",
    "runaway-or-garbage-output",
)
NO_END_TOKEN = _cause(
    "The training answers lack the end token, or lose it when they are cut off.",
    "训练数据的回答没有结束符，或者结束符在截断时丢失了。",
)
MASKED = _cause(
    "No answer tokens are trained: the length limit cuts them off, or all labels are masked.",
    "没有任何回答 token 参与训练：它们被长度上限截掉了，或者标签全被屏蔽。",
    "labels-all-masked",
)
TOO_HARD = _cause(
    "Training was too hard: a high learning rate, or many epochs on little data. Try an earlier checkpoint.",
    "训练过度：学习率太高，或在少量数据上训练了太多轮。请试试更早的检查点。",
)
TOO_SOFT = _cause(
    "There were too few steps, or the learning rate is too low. LoRA usually needs about 1e-4.",
    "训练步数太少，或学习率太低。LoRA 通常需要 1e-4 左右。",
)
BASE_MODEL = _cause("It is a base model, and not a chat model.", "这是基座模型，不是对话模型。")
OLD_ENGINE = _cause(
    "The engine is older than the model, or than the repair of a bug in it. Upgrade it.",
    "推理引擎比模型旧，或者还没有包含相关的修复。请升级它。",
    "engine-too-old",
)
OLD_GGUF = _cause(
    "The GGUF file comes from an early converter. Convert it again with `glm-doctor convert FOLDER --out MODEL.gguf`.",
    "GGUF 文件是用早期的转换脚本生成的。请用 `glm-doctor convert FOLDER --out MODEL.gguf` 重新转换。",
)
BAD_WEIGHTS = _cause(
    "The weights hold NaN from a failed training run, or zeros from a broken download.",
    "权重中有训练失败留下的 NaN，或下载损坏留下的一段 0。",
    "weights-file-corrupt",
)

WITH_ADAPTER = "glm-doctor verify MODEL --adapter ADAPTER --data DATA_FILE"
MEASURES_ADAPTER = Text(
    "It measures the loss with and without the adapter, on your data and on general text. For a merged or fully tuned model, put `--against ORIGINAL` in place of `--adapter`.",
    "它会分别测量有无适配器时，模型在你的数据和通用文本上的 loss。对合并后或全量微调的模型，把 `--adapter` 换成 `--against 原模型`。",
)
WITH_DATA = "glm-doctor verify MODEL --data DATA_FILE"
TESTS_ENDING = Text(
    "It tests the stop ids, and shows how a training sample ends. If you did not fine-tune, leave out `--data`.",
    "它会检查停止 id，并显示一条训练样本是如何结束的。如果没有微调过，去掉 `--data`。",
)

SYMPTOMS = {
    "differs": Symptom(
        Text("The merged, quantized or exported model answers differently", "合并、量化或导出后的模型回答不一样"),
        "glm-doctor verify MODEL --against ORIGINAL",
        Text(
            "It compares the settings and the predictions, and finds the first layer where they part. For a merge, add `--adapter ADAPTER`.",
            "它会比较两者的设置和预测，并找出开始出现差异的那一层。对合并后的模型，再加上 `--adapter 适配器`。",
        ),
        (
            REPLACED_TEMPLATE,
            STOP_IDS,
            _cause(
                "The config lost a setting, such as that of rope.", "配置丢失了某项设置，例如 rope。", "config-changed"
            ),
            _cause(
                "The adapter was merged into a quantized base, into another base, twice, or not at all.",
                "适配器被合并到了量化模型或另一个基座上，或者合并了两次、根本没有合并。",
                "merge-into-quantized-base",
            ),
            _cause(
                "Quantizing cost too much, or the other program samples with other settings. Compare with sampling off.",
                "量化损失太大，或者另一个程序的采样参数不同。请关闭采样后再比较。",
            ),
        ),
    ),
    "bad_loss": Symptom(
        Text("The loss is zero, NaN or exploding", "loss 为 0、NaN 或突然暴涨"),
        "glm-doctor verify MODEL --data DATA_FILE --dtype float16",
        Text(
            "Give it the dtype that you train in. It finds the layer that overflows, and counts the samples with nothing to learn.",
            "请传入训练所用的 dtype。它会找出溢出的层，并统计没有可学内容的样本。",
        ),
        (
            OVERFLOW,
            MASKED,
            _cause(
                "The learning rate is too high. Trainer logs a NaN loss as 0, and later checkpoints are useless.",
                "学习率太高。Trainer 会把 NaN 的 loss 记为 0，此后的检查点都不可用。",
            ),
        ),
    ),
    "flat_loss": Symptom(
        Text("The loss does not fall as it should", "loss 没有正常下降"),
        "glm-doctor check OUTPUT_FOLDER",
        Text(
            "It reads trainer_state.json, draws the loss, and tells a flat curve from a short run.",
            "它会读取 trainer_state.json 并画出 loss 曲线，区分是曲线不降还是步数太少。",
        ),
        (
            TOO_SOFT,
            _cause(
                "The weights do not change: they are frozen, or fp16 skips or rounds away each step.",
                "权重没有更新：它们被冻结了，或者每一步都被 fp16 跳过或舍入掉了。",
                "weights-not-changing",
            ),
            MASKED,
            TEMPLATE,
        ),
    ),
    "garbage": Symptom(
        Text("The output is garbage, or plainly wrong", "输出是乱码，或明显不对"),
        "glm-doctor verify MODEL --dtype float16",
        Text(
            "Give it the dtype that you run in, and `--adapter ADAPTER` if you have one. It tests the weights, and finds the layer that overflows.",
            "请传入运行所用的 dtype；有适配器时加上 `--adapter 适配器`。它会检查权重，并找出溢出的层。",
        ),
        (
            OVERFLOW,
            BAD_WEIGHTS,
            _cause("The tokenizer is another model's.", "分词器来自另一个模型。", "tokenizer-of-another-model"),
            TEMPLATE,
            _cause(
                "If the model passes, suspect the engine or the copies between GPUs. Try transformers on one GPU.",
                "如果模型本身没有问题，请怀疑推理引擎或多卡之间的拷贝：试试在单卡上用 transformers 运行。",
            ),
        ),
    ),
    "empty": Symptom(
        Text("The output is empty", "输出为空"),
        "glm-doctor verify MODEL --data DATA_FILE --dtype float16",
        Text(
            "Give it the dtype that you run in. It finds an overflow, and counts the empty training answers. If you did not fine-tune, leave out `--data`.",
            "请传入运行所用的 dtype。它会找出溢出，并统计回答为空的训练样本。如果没有微调过，去掉 `--data`。",
        ),
        (
            OVERFLOW,
            TEMPLATE,
            _cause(
                "The training answers were empty or cut off, so the model learnt to end at once.",
                "训练数据的回答为空或被截掉了，模型学会了立即结束。",
            ),
            _cause("The prompt, or the thinking, uses up the length limit.", "提示词或思考过程用完了长度上限。"),
        ),
    ),
    "talks_to_itself": Symptom(
        Text("The model goes on to write the user's turns", "模型自问自答"),
        WITH_DATA,
        TESTS_ENDING,
        (STOP_IDS, TEMPLATE, NO_END_TOKEN, BASE_MODEL),
    ),
    "never_stops": Symptom(
        Text("The model does not stop", "模型停不下来"),
        WITH_DATA,
        TESTS_ENDING,
        (STOP_IDS, NO_END_TOKEN, TEMPLATE, REPLACED_TEMPLATE, BASE_MODEL),
    ),
    "repeats": Symptom(
        Text("The model repeats itself", "模型不断重复"),
        WITH_DATA,
        TESTS_ENDING,
        (
            STOP_IDS,
            NO_END_TOKEN,
            TEMPLATE,
            TOO_HARD,
            _cause(
                "Greedy decoding loops. Sample with the settings in the model's generation_config.json.",
                "贪心解码容易陷入循环。请按模型 generation_config.json 中的设置采样。",
            ),
        ),
    ),
    "no_effect": Symptom(
        Text("Fine-tuning had no effect", "微调没有效果"),
        WITH_ADAPTER,
        MEASURES_ADAPTER,
        (
            _cause(
                "The adapter is not loaded, or its names do not match the model's layers.",
                "适配器没有被加载，或者其中的名称与模型的层对不上。",
                "adapter-loads-as-no-op",
            ),
            TOO_SOFT,
            TEMPLATE,
            MASKED,
            _cause("The saved adapter is empty.", "保存下来的适配器是空的。", "adapter-weights-empty"),
        ),
    ),
    "worse": Symptom(
        Text("The tuned model answers badly, or forgot what it knew", "微调后的模型回答不好，或忘记了原有的能力"),
        WITH_ADAPTER,
        MEASURES_ADAPTER,
        (
            TOO_HARD,
            TEMPLATE,
            _cause("The data is all of one kind. Mix in general conversations.", "数据过于单一。请混入一些通用对话。"),
            _cause(
                "The wrong tokens are trained, such as the prompt or padding.",
                "训练了不该训练的 token，例如提示词或填充。",
            ),
            _cause(
                "The adapter is on another base model, or is applied twice.",
                "适配器用在了另一个基座上，或被应用了两次。",
                "adapter-wrong-base",
            ),
        ),
    ),
    "memory": Symptom(
        Text("Memory runs out", "显存或内存不足"),
        "glm-doctor check MODEL",
        Text("Its table shows what fits on this machine.", "它的表格会列出这台机器能运行哪些任务。"),
        (
            _cause(
                "The samples are too long, the batch is too large, or the job needs LoRA or QLoRA.",
                "样本太长、batch 太大，或者这个任务需要改用 LoRA 或 QLoRA。",
                "cuda-oom",
            ),
            _cause(
                "Gradient checkpointing is off, or the model ignores it.",
                "梯度检查点没有开启，或被模型忽略了。",
                "gradient-checkpointing-ignored",
            ),
            _cause(
                "The model is loaded in fp32, or once for each process, and RAM runs out.",
                "模型以 fp32 加载，或每个进程各加载一份，导致内存耗尽。",
                "host-ram-exhausted",
            ),
            _cause(
                "Another process holds the GPU's memory. `nvidia-smi` shows it.",
                "显存被其他进程占用，可用 `nvidia-smi` 查看。",
            ),
        ),
    ),
    "hangs": Symptom(
        Text("The program hangs", "程序卡住不动"),
        "glm-doctor check MODEL --deep",
        Text(
            "It tries each library and the GPU under a time limit. If they pass, `py-spy dump --pid PID` shows where your process waits.",
            "它会在限定时间内试运行每个库和 GPU。如果都正常，`py-spy dump --pid PID` 可以显示你的进程卡在哪里。",
        ),
        (
            _cause(
                "The GPUs wait for each other. Try one GPU, and then NCCL_P2P_DISABLE=1.",
                "多张 GPU 在互相等待。先试试单卡，再试试 NCCL_P2P_DISABLE=1。",
            ),
            _cause(
                "It waits for a hub that it cannot reach. Load from a local folder.",
                "程序在等待无法连接的模型仓库。请从本地目录加载。",
                "model-path-or-hub-unreachable",
            ),
            _cause("RAM is full, and the machine swaps.", "内存已满，机器在使用交换空间。", "host-ram-exhausted"),
            _cause(
                "A killed run left a lock in ~/.cache/torch_extensions.",
                "被终止的任务在 ~/.cache/torch_extensions 中留下了锁文件。",
            ),
            STOP_IDS,
        ),
    ),
    "slow": Symptom(
        Text("It is slow", "速度很慢"),
        "glm-doctor check MODEL SCRIPT",
        Text(
            "It tells whether torch can use the GPU, whether the model fits on it, and which kernels run.",
            "它会检查 torch 能否使用 GPU、显存是否放得下模型，以及会使用哪种内核。",
        ),
        (
            _cause("torch runs on the CPU.", "torch 在 CPU 上运行。", "torch-cannot-use-gpu"),
            _cause(
                "The model does not fit on the GPU, so `device_map` or Windows keeps part of it in RAM.",
                "显存放不下模型，`device_map` 或 Windows 把一部分放在了内存中。",
            ),
            _cause("Quantized layers run without fast kernels.", "量化层没有使用快速内核。", "quantized-kernel-path"),
            _cause(
                "`use_cache` is off, so each token computes the whole text again.",
                "`use_cache` 被关闭，每生成一个 token 都要重新计算全文。",
            ),
            STOP_IDS,
        ),
    ),
    "not_served": Symptom(
        Text("The serving engine does not load the model", "推理引擎无法加载模型"),
        "glm-doctor explain ENGINE_LOG",
        Text(
            "The engine's log has the reason. `glm-doctor check MODEL` also tells whether an installed engine lists the model.",
            "原因在引擎的日志中。`glm-doctor check MODEL` 也能判断已安装的引擎是否支持该模型。",
        ),
        (
            OLD_ENGINE,
            _cause("The model and its context do not fit in memory.", "显存或内存放不下模型及其上下文。"),
            _cause(
                "The files are incomplete, or are an adapter and not a whole model.",
                "文件不完整，或者只是适配器而不是完整的模型。",
            ),
        ),
    ),
}

GGUF_TEMPLATE = _cause(
    "The GGUF file or the Modelfile lacks the model's chat template or its stop words.",
    "GGUF 文件或 Modelfile 中缺少模型的对话模板或停止词。",
)
TESTS_SOURCE = Text(
    "FOLDER is what the GGUF file was made from. If the file passes, verify that folder alone, and then suspect the engine.",
    "FOLDER 是生成 GGUF 文件所用的模型目录。如果文件没有问题，请再单独验证该目录，之后才怀疑推理引擎。",
)
GGUF_CAUSES = {
    "garbage": (OLD_ENGINE, OLD_GGUF, GGUF_TEMPLATE, BAD_WEIGHTS),
    **dict.fromkeys(("talks_to_itself", "never_stops", "repeats"), (GGUF_TEMPLATE, NO_END_TOKEN, OLD_ENGINE, OLD_GGUF)),
}

# Where the user names a set-up with causes of its own, its answer replaces that of SYMPTOMS.
IN_SETUP = {
    "gguf": {
        **{
            kind: Symptom(SYMPTOMS[kind].message, "glm-doctor verify MODEL.gguf --against FOLDER", TESTS_SOURCE, causes)
            for kind, causes in GGUF_CAUSES.items()
        },
        "slow": Symptom(
            SYMPTOMS["slow"].message,
            "ollama ps",
            Text(
                "It shows how much of the model is on the GPU. llama.cpp says so in its log, as the layers that it offloaded.",
                "它会显示模型有多少在 GPU 上。llama.cpp 则会在日志中给出放到 GPU 上的层数。",
            ),
            (
                _cause(
                    "Part of the model runs on the CPU. Use a shorter context or a smaller file, or raise `-ngl`.",
                    "模型有一部分在 CPU 上运行。请缩短上下文、换用更小的文件，或调大 `-ngl`。",
                ),
                _cause("This build of the engine cannot use your GPU.", "这个引擎的构建版本无法使用你的 GPU。"),
                OLD_ENGINE,
            ),
        ),
    },
    "quantized_on_cpu": {
        "garbage": Symptom(
            SYMPTOMS["garbage"].message,
            "glm-doctor verify MODEL",
            Text(
                "It does not use the model's CPU kernel. If the model passes, `glm-doctor fix MODEL --apply` replaces that kernel.",
                "它不使用模型自带的 CPU 内核。如果模型没有问题，`glm-doctor fix MODEL --apply` 可以替换该内核。",
            ),
            (
                _cause(
                    "ChatGLM's own CPU kernel is wrong unless you call `.float()` on the model.",
                    "如果没有对模型调用 `.float()`，ChatGLM 自带的 CPU 内核会算错。",
                    "quantized-cpu-scale-misread",
                ),
                _cause(
                    "On ARM Linux, that kernel reads each negative weight as a positive one.",
                    "在 ARM Linux 上，该内核会把负的权重读成正数。",
                ),
                BAD_WEIGHTS,
                TEMPLATE,
            ),
        ),
    },
}
