"""Failures in the steps that follow training in old demos: evaluating, loading the checkpoint, and serving it."""

from __future__ import annotations

import re

from glm_doctor_quant.common.text import Text

from . import needs
from .signature import Clue, clues, signature_list

SIGNATURES, define = signature_list()

TRAINED_FILE = re.compile(r"checkpoint-\d+[/\\]+pytorch_model\.bin$|adapter_model\.bin$")

define(
    "eval-returns-no-loss",
    Text("Evaluation asks for a loss that the model did not compute", "评估时要读取 loss，但模型没有计算它"),
    Text(
        "In recent transformers, `DataCollatorForSeq2Seq` adds `labels=None` to rows that have no labels. `Seq2SeqTrainer` sees the key, and expects a loss.",
        "在较新的 transformers 中，`DataCollatorForSeq2Seq` 会给没有标签的样本加上 `labels=None`。`Seq2SeqTrainer` 看到这个键，就认为会有 loss。",
    ),
    Text(
        'Drop that key before `prediction_step`: in your trainer\'s own `prediction_step`, begin with `if inputs.get("labels") is None: inputs.pop("labels", None)`. Or give the evaluation rows their labels.',
        '在 `prediction_step` 之前去掉这个键：在你的 trainer 的 `prediction_step` 开头写上 `if inputs.get("labels") is None: inputs.pop("labels", None)`。或者给评估样本加上标签。',
    ),
    log=(
        Clue("KeyError: 'loss'", also=("prediction_step", "trainer_seq2seq"), unless=("in on_log",)),
        # A pasted traceback often lacks the middle, and shows only that the script fine-tunes.
        Clue(
            "KeyError: 'loss'",
            also=("finetune.py", "finetune_hf.py"),
            unless=("compute_loss", "training_step", "in on_log", "log_history"),
        ),
    ),
    code_needs=needs.SCRIPT_CODE,
    repairs=("drop-absent-labels",),
)

define(
    "checkpoint-is-safetensors",
    Text("The script reads a .bin file that the checkpoint does not have", "脚本要读取的 .bin 文件在检查点中不存在"),
    Text(
        "Trainer saves model.safetensors, not pytorch_model.bin: by default from transformers 4.35, and always from 5. peft likewise saves adapter_model.safetensors.",
        "Trainer 保存的是 model.safetensors 而不是 pytorch_model.bin：从 transformers 4.35 起默认如此，从 5 起总是如此。peft 同样保存为 adapter_model.safetensors。",
    ),
    Text(
        'In place of `torch.load`, write `from safetensors.torch import load_file` and `load_file(os.path.join(checkpoint, "model.safetensors"))`. If the folder has no such file either, its path is wrong.',
        '把 `torch.load` 换成 `from safetensors.torch import load_file` 和 `load_file(os.path.join(checkpoint, "model.safetensors"))`。如果目录中也没有这个文件，说明路径写错了。',
    ),
    Text("Renaming the file to .bin.", "把文件改名为 .bin。"),
    log=(
        Clue("No such file or directory: '{file}'", when=lambda values: bool(TRAINED_FILE.search(values["file"]))),
        Clue(
            "Provided path ({path}) does not contain a LoRA weight",
            detail=Text(
                "This old LLaMA-Factory looks only for adapter_model.bin. `glm-doctor merge BASE ADAPTER --out DIR` reads either file.",
                "这个旧版 LLaMA-Factory 只查找 adapter_model.bin。`glm-doctor merge BASE ADAPTER --out DIR` 两种文件都能读取。",
            ),
        ),
    ),
    repairs=("read-safetensors",),
)

define(
    "pydantic-json-arguments",
    Text("The code calls pydantic 1's `.json()`", "代码使用了 pydantic 1 的 `.json()`"),
    Text(
        "In pydantic 2, `.json(ensure_ascii=False)` and the other arguments of `json.dumps` are refused.",
        "pydantic 2 不再接受 `.json(ensure_ascii=False)` 以及 `json.dumps` 的其他参数。",
    ),
    Text(
        "Write `.model_dump_json()`, and keep arguments such as `exclude_unset`. Leave `ensure_ascii` out: Chinese stays readable without it.",
        "改写为 `.model_dump_json()`，保留 `exclude_unset` 等参数，去掉 `ensure_ascii`：不加它中文也不会被转义。",
    ),
    Text("Going back to pydantic 1, which gradio and vLLM refuse.", "降级到 pydantic 1：gradio 和 vLLM 不支持它。"),
    log=clues(
        "`dumps_kwargs` keyword arguments are no longer supported",
        "model_dump_json() got an unexpected keyword argument 'ensure_ascii'",
    ),
)
