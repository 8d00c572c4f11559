"""Failures of dtypes and mixed precision."""

from __future__ import annotations

from collections.abc import Iterator

from glm_doctor_quant.common.text import Text, verbatim

from ...facts.environment import FIRST_WITH, Environment
from ...facts.live import LiveModel
from ...facts.target import Target
from .. import needs
from ..model.adapters import non_finite_adapter
from ..signature import Clue, Sighting, UnknownError, all_of, error_if, listed, signature_list

SIGNATURES, define = signature_list()


def _half_checkpoint_on_cpu(environment: Environment, target: Target) -> Iterator[Sighting]:
    runs_in_half = target.dtype == "float16" and not target.is_widened
    if runs_in_half and environment.is_cpu_only and environment.has("torch", "<2.2"):
        words = Text(
            "the model is float16, no GPU is usable, and torch is {torch}",
            "模型是 float16，没有可用的 GPU，torch 版本为 {torch}",
        )
        yield Sighting("warning", words.format(torch=environment.packages["torch"]))


def _half_model_on_cpu(model: LiveModel) -> Iterator[Sighting]:
    if model.precision.lacks_half_matmul:
        yield Sighting("error", Text("the model is float16 on the CPU", "模型以 float16 位于 CPU 上"))


define(
    "half-on-cpu",
    Text("This torch cannot compute in fp16 on a CPU", "当前 torch 无法在 CPU 上进行 fp16 计算"),
    Text("Before 2.2, torch has no fp16 matrix product for CPUs.", "torch 2.2 之前没有 CPU 上的 fp16 矩阵乘法。"),
    Text(
        "Call `.float()` on the model after loading; int4 and int8 weights stay packed. A quantized native model takes `.to(torch.float32)` instead.",
        "加载后对模型调用 `.float()`；int4 和 int8 权重仍保持打包状态。已量化的原生模型请改用 `.to(torch.float32)`。",
    ),
    Text(
        "`.float()` on a machine whose GPU should be working: repair that instead.",
        "在 GPU 本应可用的机器上使用 `.float()`：应当先修好 GPU。",
    ),
    area="model",
    log=(
        Clue(
            "mixed dtype (CPU): expect",
            detail=Text(
                "On a CPU, no torch mixes 16-bit norms with other inputs.",
                "在 CPU 上，任何版本的 torch 都不能让 16 位的归一化层处理其他类型的输入。",
            ),
        ),
        Clue("_cpu\" not implemented for 'Half'"),  # most CPU kernels are named so
        *(
            Clue(f"\"{kernel}\" not implemented for 'Half'")
            for kernel in (
                "addmm_impl_cpu_",
                "LayerNormKernelImpl",
                "baddbmm_with_gemm",
                "bmm",
                "softmax_lastdim_kernel_impl",
                "log_softmax_lastdim_kernel_impl",
            )
        ),
    ),
    in_target=_half_checkpoint_on_cpu,
    in_live_model=_half_model_on_cpu,
    target_needs=(needs.MODEL, needs.TORCH, needs.DTYPE, needs.DEVICE),
)


def _mixed_dtypes(model: LiveModel) -> Iterator[Sighting]:
    job = model.job
    if job.has_arguments and job.mixed_precision != "no":
        return
    dtype = model.precision.activation_dtype
    words = f"not {dtype} like the rest", f"与其余部分的 {dtype} 不一致"
    # A script's own loop or step may turn autocast on, and DeepSpeed and FSDP cast the model themselves.
    stays_mixed = job.has_arguments and not (job.has_own_step or job.sharding)
    yield from listed(error_if(stays_mixed), model.precision.mismatched_norms, *words)
    yield from listed("warning", model.precision.mismatched_linears, *words)


HALF_FLOAT_MISMATCH = define(
    "half-float-mismatch",
    Text("fp32 layers fail on 16-bit activations", "fp32 的层无法处理 16 位的激活值"),
    Text(
        "Training frameworks upcast the norms or the head to fp32, and without mixed precision nothing casts at their boundary.",
        "训练框架会把归一化层或输出层升为 fp32，而不开混合精度时，没有代码在它们的边界上转换类型。",
    ),
    Text(
        "Call `glm_doctor.preflight(model)` before training, which casts at each norm's boundary, or set `fp16=True` or `bf16=True` in the Trainer's arguments.",
        "训练前调用 `glm_doctor.preflight(model)`，它会在每个归一化层的边界转换类型；或在 Trainer 参数中设置 `fp16=True` 或 `bf16=True`。",
    ),
    Text(
        "`with torch.autocast(...): trainer.train()`: see whole-loop-autocast.",
        "`with torch.autocast(...): trainer.train()`：参见 whole-loop-autocast。",
    ),
    log=(
        *(
            Clue(wording.format(*pair), unless=("Float8_e",))
            for wording in ("expected scalar type {} but found {}", "mat2 must have the same dtype, but got {} and {}")
            for half in ("Half", "BFloat16")
            for pair in ((half, "Float"), ("Float", half))
        ),
        Clue(
            "to have the same dtype, but got:",
            also=("c10::Half", "c10::BFloat16"),
            unless=("signed char", "Float8_e"),
        ),
        Clue("mat1 and mat2 must have the same dtype", unless=("but got",)),
        Clue("Expected query, key, and value to have the same dtype"),
    ),
    in_code="warning",
    in_live_model=_mixed_dtypes,
    repairs=("cast-at-norms",),
)


def _scaled_16_bit_weights(model: LiveModel) -> Iterator[Sighting]:
    if model.job.scales_gradients:
        severity = error_if(not model.precision.those_may_be_idle)
        yield from listed(severity, model.precision.trainable_in_fp16, "trainable in fp16", "以 fp16 参与训练")
        yield from listed(severity, model.precision.trainable_in_bf16, "trainable in bf16", "以 bf16 参与训练")


define(
    "grad-scaler-dtype",
    Text("Trainable weights are 16-bit under `fp16=True`", "`fp16=True` 时可训练权重却是 16 位"),
    Text(
        "torch's gradient scaler works only on fp32 weights. (DeepSpeed keeps its own fp32 copies.)",
        "torch 的梯度缩放器只支持 fp32 权重。（DeepSpeed 会自行保留 fp32 副本。）",
    ),
    Text(
        "Cast the trainable parameters alone to fp32, as `glm_doctor.preflight(model, args=args)` does for an adapter; or train with `bf16=True`. For full fine-tuning, load the model in fp32.",
        "只把可训练参数转成 fp32（对适配器，`glm_doctor.preflight(model, args=args)` 会自动完成），或改用 `bf16=True` 训练。全量微调请以 fp32 加载模型。",
    ),
    Text("Forcing the scaler to accept fp16.", "强行让缩放器接受 fp16。"),
    area="run",
    log=(
        Clue("Attempting to unscale FP16 gradients"),
        Clue("\"_amp_foreach_non_finite_check_and_unscale_cuda\" not implemented for 'BFloat16'"),
    ),
    in_live_model=_scaled_16_bit_weights,
)


def _inside_autocast(model: LiveModel) -> Iterator[Sighting]:
    if model.precision.in_autocast:
        yield Sighting(
            "warning", Text("autocast is already on before training starts", "训练开始之前 autocast 就已开启")
        )


WHOLE_LOOP_AUTOCAST = define(
    "whole-loop-autocast",
    Text(
        "Autocast around the whole training loop silently stops learning",
        "把整个训练循环包在 autocast 中会让模型悄悄停止学习",
    ),
    Text(
        "Autocast keeps its first cast of each fp32 weight until the block ends, so no update is ever seen.",
        "autocast 会一直沿用每个 fp32 权重的首次转换结果直到代码块结束，因此任何更新都不会生效。",
    ),
    Text(
        "Remove the block and set `fp16=True` or `bf16=True` in the Trainer's arguments; fp16 also needs the loss scaling that this brings.",
        "去掉该代码块，改在 Trainer 参数中设置 `fp16=True` 或 `bf16=True`；fp16 还需要由此带来的损失缩放。",
    ),
    Text("A higher learning rate.", "调高学习率。"),
    in_code="error",
    in_live_model=_inside_autocast,
    code_needs=needs.SCRIPT_CODE,
    repairs=("autocast-each-step",),
)


def _bf16_model_on_old_cards(environment: Environment, target: Target) -> Iterator[Sighting]:
    cards = environment.nvidia.gpus if environment.can_use_cuda else ()
    if (
        target.dtype == "bfloat16"
        and cards
        and all(card.capability and card.capability < FIRST_WITH["bf16"] for card in cards)
    ):
        words = Text("the model is bfloat16, and the card is {card}", "模型是 bfloat16，而显卡是 {card}")
        yield Sighting("warning", words.format(card=cards[0].name))


def _bf16_asked_of_old_card(model: LiveModel) -> Iterator[Sighting]:
    if model.job.mixed_precision == "bf16" and (card := model.precision.card_without_bf16):
        yield Sighting(error_if(not model.precision.emulates_bf16), verbatim(f"bf16=True; {card}"))


def _bf16_weights_on_old_card(model: LiveModel) -> Iterator[Sighting]:
    if model.precision.activation_dtype == "bfloat16" and (card := model.precision.card_without_bf16):
        yield Sighting("warning", verbatim(f"bfloat16; {card}"))


define(
    "bf16-unsupported",
    Text("bf16 is asked of a GPU that lacks it", "当前 GPU 不支持所要求的 bf16"),
    Text(
        "Cards before Ampere (V100, T4, RTX 20) have no bf16 or tf32: older torch refuses bf16, and newer torch emulates it slowly. On a newer card, the message means that torch sees no GPU: see torch-cannot-use-gpu.",
        "Ampere 之前的显卡（V100、T4、RTX 20 系）没有 bf16 和 tf32：旧版 torch 会拒绝 bf16，新版则缓慢地模拟。若显卡较新，这条报错说明 torch 看不到 GPU：参见 torch-cannot-use-gpu。",
    ),
    Text(
        "Set `bf16=False` and `tf32=False`, in the DeepSpeed file too, and use `fp16=True` with fp32 adapters. A model trained in bf16 can overflow in fp16, which `glm_doctor.DoctorCallback` catches.",
        "设置 `bf16=False` 和 `tf32=False`（DeepSpeed 配置文件中也要改），改用 `fp16=True` 并让适配器保持 fp32。以 bf16 训练的模型在 fp16 下可能溢出，`glm_doctor.DoctorCallback` 能发现这种情况。",
    ),
    Text("Editing only the DeepSpeed file, or reinstalling CUDA.", "只修改 DeepSpeed 配置文件，或重装 CUDA。"),
    area="gpu",
    log=(
        Clue("Your setup doesn't support bf16"),
        Clue("Current CUDA Device does not support bfloat16"),
        Clue("bf16 mixed precision requires PyTorch >= 1.10 and a supported device"),
        Clue("tf32 requires Ampere or a newer GPU arch"),
        Clue("Bfloat16 is only supported on GPUs with compute capability of at least 8.0"),
        Clue("Feature '.bf16' requires .target sm_80 or higher"),
        Clue("bgemm<at::BFloat16> is not supported"),
        Clue("CUDA BFloat16 bgemm requires CUDA 11 or later"),
    ),
    in_target=_bf16_model_on_old_cards,
    in_live_model=all_of(_bf16_asked_of_old_card, _bf16_weights_on_old_card),
    target_needs=(needs.MODEL, needs.CUDA, needs.CAPABILITY, needs.DTYPE),
)


def _non_finite_weights(model: LiveModel) -> Iterator[Sighting]:
    yield from listed("error", model.values.non_finite, "weights hold NaN or infinity", "权重含有 NaN 或无穷大")
    yield from listed("warning", model.values.buffers_with_nan, "buffers hold NaN", "缓冲区含有 NaN")


def _non_finite_trial(model: LiveModel) -> Iterator[Sighting]:
    trial = model.trial
    samples = model.samples
    job = model.job
    if not trial.loss_is_finite:
        if samples.knows("labelled") and samples.labelled == samples.all_masked:
            raise UnknownError("with every label masked, the loss is NaN anyway", "标签全部被屏蔽时，loss 本来就是 NaN")
        words = Text(
            "the trial step's result is not finite, first in {module}", "试算结果不是有限值，最早出现在 {module}"
        )
        yield Sighting(error_if(not job.has_own_step), words.format(module=trial.first_non_finite or "loss"))
    elif model.knows("gradients"):
        # A scaler lowers its scale until the gradients fit.
        may_recover = job.has_own_step or not trial.has_loss or (job.has_arguments and job.mixed_precision == "fp16")
        yield from listed(
            error_if(not may_recover),
            model.gradients.non_finite,
            "the trial step's gradient is not finite",
            "试算的梯度不是有限值",
        )


NON_FINITE = define(
    "non-finite-loss-or-logits",
    Text("The model computes NaN or infinity", "模型算出了 NaN 或无穷大"),
    Text(
        "Usually a model trained in bf16 overflows in fp16. Otherwise its weights or adapter already hold NaN, the learning rate is too high, or copies between GPUs are faulty. Trainer logs such a loss as 0.0.",
        "通常是以 bf16 训练的模型在 fp16 下溢出；也可能是权重或适配器已含有 NaN、学习率过高，或 GPU 之间的数据拷贝出错。Trainer 会把这样的 loss 记成 0.0。",
    ),
    Text(
        "Try, in order: bf16 or fp32, one GPU, a batch of one, and no adapter. `glm_doctor.preflight(model, batch=batch)` names the weight or layer where it starts. Checkpoints saved after it are lost.",
        "依次尝试：改用 bf16 或 fp32、只用一块 GPU、批大小为 1、不加载适配器。`glm_doctor.preflight(model, batch=batch)` 能指出最早出问题的权重或层。此后保存的检查点都已无法使用。",
    ),
    Text(
        "`do_sample=False` or `nan_to_num`, which give garbage instead of an error; taking a loss of 0 for convergence.",
        "`do_sample=False` 或 `nan_to_num`：不再报错，但输出是乱码；或把 loss 为 0 当作已经收敛。",
    ),
    area="run",
    log=(
        Clue("probability tensor contains either `inf`, `nan` or element < 0"),
        # The same test on a GPU, where some builds of torch lose its message.
        Clue("TensorCompare.cu:{thread} Assertion `input[0] != 0` failed"),
        Clue("Current loss scale already at minimum"),
        # A NaN norm beside a real loss is the scaler's warm-up. transformers 5 prints the numbers as strings.
        Clue("'loss': 0.0, 'grad_norm': nan"),
        Clue("'loss': '0', 'grad_norm': 'nan'"),
        Clue("'loss': nan,"),
        Clue("'loss': 0.0, 'learning_rate'", fatal=False),
        Clue("'eval_loss': nan", fatal=False),
    ),
    in_target=non_finite_adapter,
    in_live_model=all_of(_non_finite_weights, _non_finite_trial),
    target_needs=(needs.TUNED, needs.WEIGHTS),
)
