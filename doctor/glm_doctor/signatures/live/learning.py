"""Failures of a run that goes on and learns nothing."""

from __future__ import annotations

from glm_doctor_quant.common.text import Text

from ...facts.live import LiveModel
from ..signature import Clue, Sighting, error_if, listed, signature_list

SIGNATURES, define = signature_list(area="run")


def _no_gradient(model: LiveModel) -> list[Sighting]:
    job = model.job
    tuning = model.tuning
    if not tuning.has_trainable:
        if not (job.trains or job.has_labels or tuning.in_train_mode):
            return []
        # The script's own optimizer can hold weights that are unfrozen later, or that lie outside the model.
        words = Text("no parameter is trainable", "没有任何可训练的参数")
        return [Sighting(error_if(job.trains and not job.has_own_optimizer), words)]
    is_disproved = model.knows("gradients") and not model.gradients.missing and not job.has_arguments
    if tuning.cut_off and not is_disproved:
        return listed(
            error_if(job.trains),
            tuning.cut_off,
            "behind a checkpoint whose inputs need no gradient",
            "位于输入不需要梯度的检查点之内",
        )
    gradients = model.gradients
    is_the_real_loss = model.trial.has_loss and not job.has_own_step
    if not gradients.loss_has_graph:
        words = Text("the trial step's loss depends on no trainable parameter", "试算的 loss 与任何可训练参数都无关")
        return [Sighting(error_if(is_the_real_loss), words)]
    severity = error_if(is_the_real_loss and gradients.missing_were_used)
    return listed(severity, gradients.missing, "the trial step gave no gradient to", "试算中没有得到梯度")


NO_GRADIENT_PATH = define(
    "no-gradient-path",
    Text("No gradient reaches the weights that should train", "梯度无法到达应当训练的权重"),
    Text(
        "Re-entrant gradient checkpointing cuts the graph above frozen embeddings, or nothing is trainable. Baichuan2-13B checkpoints even when told not to.",
        "可重入的梯度检查点会在冻结的词嵌入之上切断计算图，或者根本没有可训练的参数。Baichuan2-13B 即使未被要求也会开启检查点。",
    ),
    Text(
        "Call `model.enable_input_require_grads()`, and look for a `detach()` or `no_grad()` on the way to the loss. If nothing is trainable, load a saved adapter with `is_trainable=True`.",
        "调用 `model.enable_input_require_grads()`，并检查计算 loss 的路径上有没有 `detach()` 或 `no_grad()`。如果没有可训练的参数，加载已保存的适配器时请传入 `is_trainable=True`。",
    ),
    Text(
        "Setting `requires_grad` on the loss: it runs, and learns nothing.",
        "给 loss 设置 `requires_grad`：能运行，但什么也学不到。",
    ),
    area="code",
    log=(
        Clue("element 0 of tensors does not require grad and does not have a grad_fn"),
        Clue("none of output has requires_grad=True"),
        Clue("optimizer got an empty parameter list"),
        Clue("No inf checks were recorded for this optimizer"),
        Clue("DistributedDataParallel is not needed when a module doesn't have any parameter that requires a gradient"),
        Clue("None of the inputs have requires_grad=True", fatal=False),
    ),
    in_code="warning",
    in_live_model=_no_gradient,
    affects="<5",
    repairs=("keep-gradient-path",),
)

WEIGHTS_NOT_CHANGING = define(
    "weights-not-changing",
    Text("Training steps leave the weights as they were", "训练了若干步，权重却没有变化"),
    Text(
        "The optimizer holds other parameters than the model's, the learning rate is zero or too small for 16-bit weights, their gradient is missing or zero, or the gradient scaler skips every step.",
        "优化器持有的不是模型的参数、学习率为零或对 16 位权重来说太小、梯度缺失或为零，或者梯度缩放器跳过了每一步。",
    ),
    Text(
        "Build the optimizer after adding adapters, and keep trainable weights in fp32. `glm_doctor.preflight(model, batch=batch)` shows whether gradients arrive.",
        "在添加适配器之后再创建优化器，并让可训练权重保持 fp32。`glm_doctor.preflight(model, batch=batch)` 可以检查梯度是否到达。",
    ),
    Text("Training for longer.", "延长训练时间。"),
)

STEP_FAILED = define(
    "step-failed",
    Text("A trial step raised an error that no signature knows", "试运行抛出了一个没有对应特征的错误"),
    Text("The model's code, the libraries and the inputs do not fit together.", "模型代码、依赖库和输入之间互不匹配。"),
    Text(
        "Start from the line that the evidence names; the real job would stop there too.",
        "请从依据中指出的那一行查起；真正的任务也会在那里出错。",
    ),
    Text("Catching the exception.", "捕获并忽略该异常。"),
)

WRONG_RESULT = define(
    "silent-wrong-result",
    Text("The model runs, and its results are wrong", "模型能够运行，但结果是错的"),
    Text(
        "Two ways to compute the same thing disagree on a tiny twin, so the fault is in the model's code or the libraries, not in its weights.",
        "在微型副本上，两种本应等价的计算结果不一致，因此问题出在模型代码或依赖库，而不在权重。",
    ),
    Text(
        "`glm-doctor check` on the model's folder shows the known defects. If it finds none, compare its code with the publisher's, or use the transformers release named in its config.json.",
        "对模型目录运行 `glm-doctor check` 可以查看已知缺陷。如果没有发现，请把它的代码与发布者的版本比对，或改用其 config.json 中注明的 transformers 版本。",
    ),
    Text("Downloading the weights again.", "重新下载权重。"),
)

define(
    "process-crashed",
    Text("The process crashed in native code", "进程在原生代码中崩溃"),
    Text(
        "A compiled library does not suit this torch, driver or CPU (torch, bitsandbytes, flash-attn, or the C kernel of an int4 ChatGLM), or memory ran out while loading.",
        "某个编译好的库与当前的 torch、驱动或 CPU 不匹配（torch、bitsandbytes、flash-attn，或 int4 ChatGLM 的 C 内核），也可能是加载时内存耗尽。",
    ),
    Text(
        "The Python frames printed last show which library it was in. `glm-doctor check --deep` tries each library in a process of its own.",
        "最后打印的 Python 调用栈显示了崩溃所在的库。`glm-doctor check --deep` 会在单独的进程中逐个测试这些库。",
    ),
    Text("`try` and `except`, which cannot catch a signal.", "`try` 和 `except`：它们捕获不到信号。"),
)
