"""Failures of adapters that are saved, loaded or attached to no effect."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from glm_doctor_quant.common.text import Text

from ...facts.environment import Environment
from ...facts.live import LiveModel
from ...facts.target import Target
from ...findings import Severity
from .. import needs
from ..model.adapters import empty_adapter, idle_adapter
from ..signature import Clue, Sighting, error_if, gibibytes, listed, signature_list

SIGNATURES, define = signature_list()

STATE_DICT_REPLACED = Text(
    "`model.state_dict` is replaced, and `save_pretrained` would write nothing",
    "`model.state_dict` 已被替换，`save_pretrained` 将写不出任何权重",
)


def _will_save_nothing(model: LiveModel) -> Iterator[Sighting]:
    if model.tuning.saves_empty_adapter:
        yield Sighting(error_if(model.job.trains), STATE_DICT_REPLACED)


WEIGHTS_EMPTY = define(
    "adapter-weights-empty",
    Text("The saved adapter holds no weights", "保存的适配器中没有权重"),
    Text(
        "The script overrides `model.state_dict` with `get_peft_model_state_dict`, so that peft filters the names twice and keeps none; or ZeRO-3 shards were not gathered.",
        "脚本用 `get_peft_model_state_dict` 覆盖了 `model.state_dict`，peft 因此把名称过滤了两次，结果一个不剩；或者 ZeRO-3 的分片没有被收集。",
    ),
    Text(
        "Delete the override, or set `stage3_gather_16bit_weights_on_model_save`. The empty file cannot be repaired: look for a `pytorch_model.bin` or DeepSpeed state in a checkpoint folder, or train again.",
        "删除该覆盖，或设置 `stage3_gather_16bit_weights_on_model_save`。空文件无法修复：请在检查点目录中寻找 `pytorch_model.bin` 或 DeepSpeed 状态，否则只能重新训练。",
    ),
    Text(
        "Saving as `.bin`: the error goes, and the file is still empty.", "改存为 `.bin`：不再报错，但文件仍然是空的。"
    ),
    area="weights",
    log=(
        Clue("InvalidHeaderDeserialization", also=("peft", "adapter")),
        Clue("copying a param with shape torch.Size([0])", also=("lora_", "PeftModel")),
    ),
    in_target=empty_adapter,
    in_live_model=_will_save_nothing,
    target_needs=(needs.ADAPTER, needs.WEIGHTS, needs.LORA),
    repairs=("save-the-adapter",),
)


def loaded_as_zero(adapters: Sequence[str], severity: Severity) -> list[Sighting]:
    return listed(severity, adapters, "loaded, yet every `lora_B` is zero", "已加载，但所有 `lora_B` 都为零")


def _adapters_of_zeros(model: LiveModel) -> Iterator[Sighting]:
    yield from loaded_as_zero(model.values.lost_adapters, "error")
    yield from loaded_as_zero(model.values.zero_adapters, "warning")


LOADS_AS_NO_OP = define(
    "adapter-loads-as-no-op",
    Text("The adapter loads, and changes nothing", "适配器能够加载，却不起任何作用"),
    Text(
        "Its saved names do not match this model's (another model class, or a model wrapped twice), or it was saved untrained. peft skips such names, so `lora_B` stays zero; before 0.14 it does not even warn.",
        "保存的名称与当前模型不匹配（模型类不同，或模型被包装了两次），或者它保存时尚未训练。peft 会跳过这些名称，`lora_B` 因此保持为零；0.14 之前连警告也没有。",
    ),
    Text(
        "Load the base with the class that it was trained with, and wrap it once. `glm-doctor check BASE ADAPTER` compares the names.",
        "用训练时的模型类加载基座模型，并且只包装一次。`glm-doctor check BASE ADAPTER` 可以比对名称。",
    ),
    Text("Ignoring the warning, or training for longer.", "忽略该警告，或延长训练时间。"),
    area="weights",
    log=(
        Clue("Found missing adapter keys", fatal=False),
        Clue("state_dict: found missing adapter keys"),
        Clue("led to missing keys in the model", fatal=False),
        Clue("led to unexpected keys not found in the model", fatal=False),
    ),
    in_target=idle_adapter,
    in_live_model=_adapters_of_zeros,
    target_needs=(needs.ADAPTER, needs.WEIGHTS),
    repairs=("rename-adapter-keys",),
)


STAY_IN_FLOATS = Text(
    "under bitsandbytes the experts stay in bf16, and take {size}", "使用 bitsandbytes 时专家层仍是 bf16，占用 {size}"
)


def _has_fused_experts(environment: Environment, target: Target) -> Iterator[Sighting]:
    size = target.weights.size if target.weights else None
    if (
        size
        and size.expert_weights
        and size.bits > 8
        and not target.has_own_code
        and environment.has("transformers", ">=5")
    ):
        yield Sighting("info", STAY_IN_FLOATS.format(size=gibibytes(size.expert_weights * 2)))


def _experts_passed_over(model: LiveModel) -> Iterator[Sighting]:
    yield from listed("warning", model.tuning.experts_without_adapter, "LoRA does not reach", "LoRA 未覆盖")
    yield from listed("warning", model.packing.experts_unquantized, "not quantized", "未被量化")


define(
    "moe-experts-not-adapted",
    Text("LoRA or quantization passes over the experts", "LoRA 或量化跳过了专家层"),
    Text(
        "transformers 5 keeps the experts of a layer in 3-D parameters, and they are most of the model. bitsandbytes, and LoRA by module name, look for linear layers.",
        "transformers 5 把每层的专家存放在三维参数中，而它们占了模型的大部分。bitsandbytes 和按模块名匹配的 LoRA 只查找线性层。",
    ),
    Text(
        "To train them, add `target_parameters=['mlp.experts.gate_up_proj', 'mlp.experts.down_proj']` to `LoraConfig` (peft 0.17 or later). To save memory, run `glm-doctor quantize MODEL --bits 4 --out DIR`, which packs the experts too, and train LoRA on that copy.",
        "要训练它们，请在 `LoraConfig` 中加入 `target_parameters=['mlp.experts.gate_up_proj', 'mlp.experts.down_proj']`（需要 peft 0.17 及以上）。要节省显存，请运行 `glm-doctor quantize MODEL --bits 4 --out DIR`（它也会量化专家层），再在这份副本上训练 LoRA。",
    ),
    Text("A higher rank, which still reaches no expert.", "调高秩：仍然覆盖不到任何专家。"),
    area="run",
    in_target=_has_fused_experts,
    in_live_model=_experts_passed_over,
    target_needs=(needs.BUILT_IN, needs.TRANSFORMERS),
)
