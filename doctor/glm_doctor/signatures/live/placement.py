"""Failures of where a model's weights are: meta tensors, offloading and device maps."""

from __future__ import annotations

from collections.abc import Iterator

from glm_doctor_quant.common.text import Text, verbatim

from ...facts.live import LiveModel
from .. import needs
from ..signature import Clue, Sighting, error_if, listed, signature_list

SIGNATURES, define = signature_list(area="run")

# Vision code prints the same errors for other reasons.
LANGUAGE_MODEL_MARKS = ("chatglm", "glm-4", "glm4", "baichuan", "peft", "transformers", "index_select", "nll_loss")

define(
    "offload-dir-required",
    Text(
        "A merge with an automatic `device_map` fails if the model does not fit the GPU",
        "显存放不下模型时，用自动 `device_map` 合并会失败",
    ),
    Text(
        "Layers that spill to RAM or disk become meta tensors, which peft cannot merge and `quantize()` cannot move.",
        "被卸载到内存或磁盘的层会变成 meta 张量，peft 无法合并它们，`quantize()` 也无法移动它们。",
    ),
    Text(
        "`glm-doctor merge BASE ADAPTER --out DIR [--bits 4]` merges with no GPU and little memory. Or load the model and the adapter with `device_map={'': 'cpu'}`. RAM must hold the model: 2 bytes a weight in fp16, 4 in fp32.",
        "`glm-doctor merge BASE ADAPTER --out DIR [--bits 4]` 无需 GPU、只用很少内存即可合并。也可以用 `device_map={'': 'cpu'}` 加载模型和适配器。内存须放得下模型：fp16 每个权重 2 字节，fp32 为 4 字节。",
    ),
    Text(
        "Passing `offload_dir` or `offload_folder`, which leads on to meta-tensor-copy.",
        "传入 `offload_dir` 或 `offload_folder`：接着会遇到 meta-tensor-copy。",
    ),
    area="code",
    log=(
        Clue("We need an `offload_dir` to dispatch this model"),
        Clue("The current `device_map` had weights offloaded to the disk"),
        Clue("At least one of the model submodule will be offloaded to disk"),
        Clue("You are trying to offload the whole model to the disk"),
    ),
    in_code="warning",
    code_needs=needs.SCRIPT_CODE,
    repairs=("merge-on-cpu",),
)


def _meta_tensors(model: LiveModel) -> Iterator[Sighting]:
    placement = model.placement
    # FSDP and DeepSpeed can fill a model that was built on the meta device.
    are_needed = not (placement.unloaded_may_be_unused or model.job.sharding)
    yield from listed(error_if(are_needed), placement.unloaded, "never loaded", "从未加载")
    if placement.trainable_offloaded and model.job.trains:
        yield from listed(
            "error",
            placement.trainable_offloaded,
            "trainable, but offloaded, so updates are lost",
            "可训练却被卸载，更新会丢失",
        )
    else:
        yield from listed(
            "warning",
            placement.offloaded,
            "offloaded, which suits inference but not training or merging",
            "已被卸载，可用于推理，但不适合训练或合并",
        )


define(
    "meta-tensor-copy",
    Text("Some weights are meta tensors, which hold no data", "部分权重是不含数据的 meta 张量"),
    Text(
        "They were offloaded by an automatic `device_map`, or were never loaded.",
        "它们被自动 `device_map` 卸载了，或者从未被加载。",
    ),
    Text(
        "To merge, use `glm-doctor merge BASE ADAPTER --out DIR [--bits 4]`. To train, load onto one device with `device_map={'': 0}`. Before the model's own `quantize()`, load it with no `device_map`.",
        "合并请用 `glm-doctor merge BASE ADAPTER --out DIR [--bits 4]`；训练请用 `device_map={'': 0}` 加载到单个设备。调用模型自带的 `quantize()` 之前，加载时不要传入 `device_map`。",
    ),
    Text(
        "`to_empty()`, which the message suggests: it leaves garbage weights.",
        "报错信息建议的 `to_empty()`：得到的权重是垃圾值。",
    ),
    log=(
        Clue("Cannot copy out of meta tensor"),
        Clue("Tensor.item() cannot be called on meta tensors"),
        Clue("is on the meta device, we need a `value` to put in on"),
        Clue("Tensor on device meta is not on the expected device"),
        Clue("is not on the expected device meta"),
        Clue("expected device meta but got"),
        Clue("You can't save the model since some parameters are on the meta device"),
        Clue("You can't move a model that has some modules offloaded to cpu or disk"),
        Clue("to a meta parameter in the current model, which is a no-op", fatal=False),
    ),
    in_live_model=_meta_tensors,
)


def _wrong_names(model: LiveModel) -> Iterator[Sighting]:
    placement = model.placement
    # A head that was added after loading is in no map, and a model that accelerate has hooked was placed.
    is_for_another_model = bool(placement.unknown_map_names) and not placement.is_dispatched
    yield from listed(error_if(is_for_another_model), placement.unmapped, "not placed", "没有指定设备")
    yield from listed("warning", placement.unknown_map_names, "not in the model", "模型中不存在")


define(
    "device-map-wrong-module-names",
    Text("The `device_map` does not match the model's modules", "`device_map` 与模型的模块不匹配"),
    Text(
        "It was written for another model: ChatGLM-6B has `transformer.layers`, later ones `transformer.encoder.layers`.",
        "它是为另一个模型写的：ChatGLM-6B 用 `transformer.layers`，之后的模型用 `transformer.encoder.layers`。",
    ),
    Text(
        "Build the map from `model.named_modules()`, or use `device_map='auto'`.",
        "根据 `model.named_modules()` 生成映射，或使用 `device_map='auto'`。",
    ),
    Text("Forcing the number of GPUs to 1 in one place only.", "只在某一处把 GPU 数量强行改为 1。"),
    log=(
        Clue("The device_map provided does not give any device for the following parameters"),
        Clue("doesn't have any device set"),
        Clue("The following device_map keys do not match any submodules in the model", fatal=False),
    ),
    in_live_model=_wrong_names,
)

define(
    "device-map-device-absent",
    Text("The job names a GPU that this process cannot see", "任务指定了当前进程看不到的 GPU"),
    Text(
        "GPUs are numbered from 0 among those that CUDA_VISIBLE_DEVICES leaves.",
        "GPU 在 CUDA_VISIBLE_DEVICES 允许的范围内从 0 开始编号。",
    ),
    Text(
        "Use numbers below `torch.cuda.device_count()` in the `device_map`, and start no more processes than that.",
        "`device_map` 中的编号须小于 `torch.cuda.device_count()`，进程数也不要超过这个值。",
    ),
    Text(
        "Using the number that `nvidia-smi` shows after setting CUDA_VISIBLE_DEVICES.",
        "设置了 CUDA_VISIBLE_DEVICES 之后仍使用 `nvidia-smi` 显示的编号。",
    ),
    log=(Clue("CUDA error: invalid device ordinal"),),
    in_live_model=lambda model: [Sighting("error", verbatim(device)) for device in model.placement.absent_devices],
)


def _split_without_hooks(model: LiveModel) -> Iterator[Sighting]:
    if len(model.placement.devices) > 1 and not model.placement.is_dispatched:
        yield Sighting("warning", verbatim(", ".join(model.placement.devices)))


define(
    "tensors-on-two-devices",
    Text("Tensors on different devices meet", "不同设备上的张量被放在一起计算"),
    Text(
        "The model is split over devices, and nothing moves its inputs, labels or activations between them.",
        "模型分布在多个设备上，却没有代码在它们之间搬运输入、标签或激活值。",
    ),
    Text(
        "Keep the model on one device if it fits; otherwise load it with a `device_map`, and put the labels on its last device.",
        "放得下就把模型放在单个设备上；否则用 `device_map` 加载，并把标签放到最后一个设备。",
    ),
    Text("Calling `.cuda()` on a dispatched model.", "对已切分的模型调用 `.cuda()`。"),
    log=(
        Clue("Expected all tensors to be on the same device", also=LANGUAGE_MODEL_MARKS),
        Clue("indices should be either on cpu or on the same device as the indexed tensor", also=LANGUAGE_MODEL_MARKS),
        Clue("module must have its parameters and buffers on device", also=LANGUAGE_MODEL_MARKS),
        # Between two cards it is a split model, whatever the frames.
        *(Clue(f"found at least two devices, cuda:{number} and cuda:") for number in range(8)),
    ),
    in_live_model=_split_without_hooks,
)
