"""Failures of using a quantized model as if it were a plain one."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from glm_doctor_quant.common.text import Text

from ...facts.environment import Environment
from ...facts.live import LiveModel
from ...facts.target import Target
from ...knowledge.rules import broken_rules
from .. import needs
from ..signature import Clue, Sighting, UnknownError, error_if, listed, signature_list

SIGNATURES, define = signature_list()

SMALLEST_PACKED = 2**16  # bytes


def _accelerate_moves_4_bit(environment: Environment) -> Iterator[Sighting]:
    for rule in broken_rules(environment, "quantized-model-moved"):
        words = Text("{versions}: loading in 4 bits fails", "{versions}：4 位加载会失败")
        yield Sighting("warning", words.format(versions=environment.stated(*rule.releases)))


define(
    "quantized-model-moved",
    Text("A quantized model is moved or cast", "量化模型被移动或转换了类型"),
    Text(
        "transformers refuses `.half()`, `.float()` and most moves on it. If the traceback has `dispatch_model`, the caller is accelerate 1.2 or later, which moves 4-bit models that transformers before 4.45 will not let move.",
        "transformers 不允许对它调用 `.half()`、`.float()` 以及大多数移动操作。如果调用栈中有 `dispatch_model`，调用者是 accelerate 1.2 及以上版本：它会移动 4 位模型，而 4.45 之前的 transformers 不允许。",
    ),
    Text(
        "In your script, drop `.cuda()`, `.half()` and `.to()`, and pass `device_map` and `torch_dtype` when loading. If accelerate is the caller, install `accelerate<1.2` or `transformers>=4.45`.",
        "在脚本中去掉 `.cuda()`、`.half()` 和 `.to()`，改为在加载时传入 `device_map` 和 `torch_dtype`。如果调用者是 accelerate，请安装 `accelerate<1.2` 或 `transformers>=4.45`。",
    ),
    Text("Upgrading only bitsandbytes.", "只升级 bitsandbytes。"),
    log=(
        *(
            Clue(f"{call} is not supported for `{bits}-bit`")
            for call in ("`.to`", "Calling `to()`", "Calling `cuda()`")
            for bits in (4, 8)
        ),
        *(
            Clue(f"`.{cast}()` is not supported for {model}")
            for cast in ("half", "float")
            for model in ("quantized model", "`4-bit`", "`8-bit`")
        ),
        Clue("You cannot cast a bitsandbytes model in a new `dtype`"),
    ),
    in_environment=_accelerate_moves_4_bit,
    environment_needs=(needs.BITSANDBYTES, needs.ACCELERATE, needs.TRANSFORMERS),
    repairs=("place-while-loading",),
)


def _four_bit_checkpoint_on_old_peft(environment: Environment, target: Target) -> Iterator[Sighting]:
    if target.is_bitsandbytes and environment.has("peft", "<0.4"):
        words = Text("peft {version} has no 4-bit LoRA layer", "peft {version} 没有 4 位的 LoRA 层")
        yield Sighting("warning", words.format(version=environment.packages["peft"]))


def _is_one_long_row(shapes: Mapping[str, str]) -> bool:
    """bitsandbytes keeps a 4-bit weight as a single column of bytes. Other shapes are ordinary bugs."""
    sides = sorted(map(int, re.findall(r"\d{1,12}", shapes["weight"])))
    return len(sides) == 2 and sides[0] == 1 and sides[1] >= SMALLEST_PACKED


define(
    "packed-4bit-weight-in-matmul",
    Text("Packed weights are used as an ordinary matrix", "打包的量化权重被当作普通矩阵使用"),
    Text(
        "Something reads a quantized layer's `.weight` instead of calling the layer: peft before 0.4, DataParallel over several GPUs, or the model's code with `pretraining_tp` above 1.",
        "有代码直接读取了量化层的 `.weight`，而不是调用该层：0.4 之前的 peft、多卡 DataParallel，或 `pretraining_tp` 大于 1 时的模型代码。",
    ),
    Text(
        "Install `peft>=0.4`, show the process one GPU with CUDA_VISIBLE_DEVICES, and set `config.pretraining_tp = 1`.",
        "安装 `peft>=0.4`，用 CUDA_VISIBLE_DEVICES 让进程只看到一块 GPU，并设置 `config.pretraining_tp = 1`。",
    ),
    Text("Reshaping the inputs, or casting the packed weights to float.", "改变输入的形状，或把打包的权重转成浮点数。"),
    area="run",
    log=(
        Clue("mat1 and mat2 shapes cannot be multiplied ({inputs} and {weight})", when=_is_one_long_row),
        *(Clue(f"must have the same dtype, but got {dtype} and Byte") for dtype in ("Half", "Float", "BFloat16")),
        Clue("!= unsigned char", also=("to have the same dtype",)),
    ),
    in_target=_four_bit_checkpoint_on_old_peft,
    in_live_model=lambda model: listed(
        "error", model.packing.read_as_matrix, "a plain layer holds packed weights", "普通层持有打包的权重"
    ),
    target_needs=(needs.MODEL, needs.USES_BITSANDBYTES, needs.PEFT),
)


def _trains_without_adapter(model: LiveModel) -> Iterator[Sighting]:
    if not model.packing.layers or model.tuning.has_adapter:
        return
    if model.job.trains:
        words = Text("{count} quantized layers, and no adapter", "{count} 个量化层，且没有适配器")
        # Without Trainer's refusal, a head, the norms and the embeddings do train, which may be what is meant.
        is_dead = not (model.tuning.has_trainable or model.job.has_own_optimizer)
        yield Sighting(error_if(is_dead), words.format(count=model.packing.layers))
    elif not model.job.has_arguments:
        raise UnknownError("it is not known whether the model will be trained", "不知道该模型是否会被训练")


define(
    "quantized-without-adapter",
    Text("A quantized model is trained with no adapter", "量化模型在没有适配器的情况下被训练"),
    Text(
        "Quantized weights take no gradient. The adapter was never attached, was merged away, or comes from a copy of peft that Trainer does not recognise. Trainer refuses such a model even for prediction.",
        "量化权重无法接收梯度。适配器从未添加、已被合并，或来自 Trainer 不认识的 peft 副本。即使只做预测，Trainer 也会拒绝这样的模型。",
    ),
    Text(
        "Pass Trainer what `get_peft_model(model, LoraConfig(...))` returns, and merge only after training.",
        "把 `get_peft_model(model, LoraConfig(...))` 的返回值传给 Trainer，并且只在训练结束后合并。",
    ),
    Text(
        "Clearing `is_quantized`: the quantized layers still learn nothing.",
        "清除 `is_quantized` 标志：量化层依然学不到任何东西。",
    ),
    area="run",
    log=(Clue("You cannot perform fine-tuning on purely quantized models"),),
    in_live_model=_trains_without_adapter,
)

define(
    "merge-into-quantized-base",
    Text("An adapter is merged into a quantized model", "适配器被合并进了量化模型"),
    Text(
        "Early peft refuses. Later peft rounds the sum back to 4 or 8 bits, which can wash out a small update.",
        "早期的 peft 会拒绝合并；较新的 peft 会把结果重新舍入为 4 位或 8 位，较小的更新可能因此丢失。",
    ),
    Text(
        "Merge into the 16-bit model with `glm-doctor merge BASE ADAPTER --out DIR [--bits 4]`, or keep the adapter unmerged.",
        "用 `glm-doctor merge BASE ADAPTER --out DIR [--bits 4]` 合并到 16 位模型中，或者不合并、直接带着适配器使用。",
    ),
    Text("Upgrading peft just to lose the error.", "仅仅为了不报错而升级 peft。"),
    log=(
        Clue("Cannot merge LORA layers when the model is loaded in 8-bit mode"),
        Clue("Cannot merge LORA layers when the model is gptq quantized"),
        Clue("linear may get different generations due to rounding errors", fatal=False),
    ),
    in_live_model=lambda model: listed("warning", model.packing.merged_into, "merged", "已合并"),
)
