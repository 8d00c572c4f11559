"""Failures of jobs with many processes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from glm_doctor_quant.common.text import Text, verbatim

from ...facts.live import LiveModel
from ...findings import Severity
from ..signature import Clue, Sighting, error_if, signature_list

SIGNATURES, define = signature_list(area="run")


def ranks_named(ranks: Sequence[int]) -> str:
    first = ", ".join(f"rank {rank}" for rank in ranks[:8])
    return f"{first}, ..." if len(ranks) > 8 else first


def disagreements(identities: Sequence[Mapping[str, str]], severity: Severity) -> list[Sighting]:
    """Name the ranks that differ from most, on each subject. A rank that lacks the subject has no opinion."""
    sightings = []
    for subject in dict.fromkeys(subject for identity in identities for subject in identity):
        ranks: dict[str, list[int]] = {}
        for rank, identity in enumerate(identities):
            if subject in identity:
                ranks.setdefault(identity[subject], []).append(rank)
        usual = max(ranks, key=lambda value: len(ranks[value]))
        words = Text(
            "{subject} is {value} on {ranks}, and {usual} elsewhere",
            "{subject} 在 {ranks} 上是 {value}，在其他进程上是 {usual}",
        )
        sightings += [
            Sighting(
                severity,
                words.format(
                    subject=subject.removesuffix(".__version__"), value=value, ranks=ranks_named(having), usual=usual
                ),
            )
            for value, having in ranks.items()
            if value != usual
        ]
    return sightings


RANKS_DISAGREE = define(
    "ranks-disagree",
    Text(
        "The processes of this job differ in their libraries or model files",
        "同一任务的各个进程使用了不同的库版本或模型文件",
    ),
    Text(
        "Each machine has its own packages and its own copy of the model. Ranks that compute different things hang, or average gradients of different models.",
        "每台机器都有自己的软件包和模型副本。计算内容不同的进程会卡住，或把不同模型的梯度混在一起平均。",
    ),
    Text(
        "Give the named rank's machine the same versions and files as the others.",
        "让所指出的进程所在的机器使用与其他机器相同的版本和文件。",
    ),
    Text("A longer NCCL timeout.", "调大 NCCL 的超时时间。"),
    log=(
        Clue("DDP expects same model across all ranks"),
        Clue("appears not to match sizes of the same param in process 0"),
        Clue("Detected mismatch between collectives on ranks"),
    ),
)


def _clashes_with_launcher(model: LiveModel) -> Iterator[Sighting]:
    job = model.job
    places = sorted(set(model.placement.device_map.values()))
    evidence = verbatim(f"WORLD_SIZE={job.world_size}, LOCAL_RANK={job.local_rank}; device_map: {', '.join(places)}")
    if job.world_size > 1 and len(places) > 1:
        yield Sighting(error_if(job.trains and job.refuses_split_model), evidence)
    elif job.local_rank > 0 and len(places) == 1 and places[0].endswith(":0") and model.placement.visible_gpus > 1:
        yield Sighting("warning", evidence)


define(
    "device-map-under-distributed",
    Text("The `device_map` clashes with a multi-process job", "`device_map` 与多进程任务冲突"),
    Text(
        "The launcher wants one whole replica on each process's own GPU, and ZeRO-3 places the weights itself.",
        "启动器要求每个进程在自己的 GPU 上持有一份完整的模型，而 ZeRO-3 会自行放置权重。",
    ),
    Text(
        "Use `device_map={'': local_rank}`, or no map under ZeRO-3. If one card cannot hold the model, start one process with plain `python`.",
        "使用 `device_map={'': local_rank}`；ZeRO-3 下不要传入该参数。如果单卡放不下模型，请直接用 `python` 启动单个进程。",
    ),
    Text("Mapping every rank to GPU 0.", "把所有进程都映射到 GPU 0。"),
    log=(
        Clue("loaded with `device_map='auto'` in any distributed mode"),
        Clue("precision on multiple devices"),
        Clue("precision on a different device than the one you're training on"),
        Clue("DeepSpeed Zero-3 is not compatible with"),
        Clue("DistributedDataParallel device_ids and output_device arguments only work with single-device"),
    ),
    in_live_model=_clashes_with_launcher,
    repairs=("one-replica-a-process",),
)


def _checkpoints_under_ddp(model: LiveModel) -> Iterator[Sighting]:
    if model.job.finds_unused_parameters and model.tuning.checkpoints_reentrantly:
        yield Sighting(
            "error",
            Text(
                "DDP will search for unused parameters, and checkpointing is re-entrant",
                "DDP 会查找未使用的参数，而梯度检查点是可重入的",
            ),
        )


define(
    "ddp-marked-ready-twice",
    Text("Gradient checkpointing fails under DDP", "梯度检查点在 DDP 下会失败"),
    Text(
        "Trainer has DDP search a peft model for unused parameters. That search cannot see inside a re-entrant checkpoint, so those parameters are reported twice.",
        "对 peft 模型，Trainer 会让 DDP 查找未使用的参数。这种查找看不到可重入检查点的内部，于是这些参数被重复上报。",
    ),
    Text(
        "Set `ddp_find_unused_parameters=False` in the Trainer's arguments, or `find_unused_parameters=False` on DDP.",
        "在 Trainer 参数中设置 `ddp_find_unused_parameters=False`，或给 DDP 传入 `find_unused_parameters=False`。",
    ),
    Text(
        "`_set_static_graph()`, which the message suggests: it is right only if every step uses the same parameters.",
        "报错信息建议的 `_set_static_graph()`：只有每一步都用到相同的参数时它才正确。",
    ),
    log=(Clue("Expected to mark a variable ready only once"), Clue("has been marked as ready twice")),
    in_live_model=_checkpoints_under_ddp,
)


def _integers_under_fsdp(model: LiveModel) -> Iterator[Sighting]:
    if model.job.flattens_all_weights and model.packing.integer_storage:
        yield Sighting(
            "error",
            Text("FSDP 1 is on, and quantized weights are stored as integers", "已启用 FSDP 1，而量化权重以整数存储"),
        )


define(
    "fsdp-quantized-dtype",
    Text("FSDP cannot shard weights of integer or mixed dtypes", "FSDP 无法切分整数类型或类型不一致的权重"),
    Text(
        "FSDP 1 flattens each unit into one floating-point tensor. Quantized weights are stored as bytes, and peft keeps adapters in fp32.",
        "FSDP 1 会把每个单元展平成一个浮点张量；而量化权重以字节存储，peft 又把适配器保持为 fp32。",
    ),
    Text(
        "Use 4-bit bitsandbytes 0.43 or later with `bnb_4bit_quant_storage` set to the model's dtype, and peft's `fsdp_auto_wrap_policy`. For 8-bit or ChatGLM's own int4, use DDP, or FSDP 2 on torch 2.13 or later.",
        "使用 bitsandbytes 0.43 及以上的 4 位量化，把 `bnb_4bit_quant_storage` 设为模型的数据类型，并使用 peft 的 `fsdp_auto_wrap_policy`。8 位量化和 ChatGLM 自带的 int4 请改用 DDP，或 torch 2.13 及以上的 FSDP 2。",
    ),
    Text(
        "`prepare_model_for_kbit_training`, which casts weights to fp32.",
        "`prepare_model_for_kbit_training`：它会把权重转成 fp32。",
    ),
    log=(
        Clue("Cannot flatten integer dtype tensors"),
        Clue("Must flatten tensors with uniform dtype"),
        Clue("Integer parameters are unsupported"),
        Clue("only Tensors of floating point dtype can require gradients", also=("_fsdp_param.py",)),
        Clue("`FlatParameter` requires uniform dtype"),
        Clue("FSDP expects uniform original parameter dtype"),
    ),
    in_live_model=_integers_under_fsdp,
)

GUARD_OR_ZERO_2 = Text(
    "Start the job with `glm-doctor run`, or call `glm_doctor.preflight()` at the top of the script. Both repair it. Or use ZeRO-2.",
    "用 `glm-doctor run` 启动任务，或在脚本开头调用 `glm_doctor.preflight()`，两者都会修复它。也可以改用 ZeRO-2。",
)

define(
    "zero3-modules-to-save",
    Text("ZeRO-3 fails on peft's `modules_to_save`", "ZeRO-3 遇到 peft 的 `modules_to_save` 时出错"),
    Text(
        "peft's wrapper answers with the attributes of the module inside it. DeepSpeed then uses that module's hooks for the wrapper.",
        "peft 的包装层会把内部模块的属性当作自己的属性返回，DeepSpeed 因此把内部模块的钩子用在了包装层上。",
    ),
    GUARD_OR_ZERO_2,
    Text(
        "Dropping `modules_to_save`: a new head or new tokens are then neither trained nor saved.",
        "去掉 `modules_to_save`：新的输出层或新词元将不会被训练和保存。",
    ),
    log=(Clue("object has no attribute 'ds_grads_remaining'"),),
)

define(
    "zero3-frozen-recompute",
    Text("Gradient checkpointing fails on frozen weights under ZeRO-3", "ZeRO-3 下，梯度检查点遇到冻结的权重时出错"),
    Text(
        "With `use_reentrant=False`, torch compares the shapes of both passes. By then ZeRO-3 has emptied the frozen weights, such as those under LoRA.",
        "使用 `use_reentrant=False` 时，torch 会比较两次计算中张量的形状，而此时 ZeRO-3 已经清空了冻结的权重（例如 LoRA 的基座）。",
    ),
    GUARD_OR_ZERO_2,
    Text(
        "`use_reentrant=True` in the Trainer's arguments, for GLM-4's own code: it does not read that setting.",
        "对 GLM-4 自带的代码，在 Trainer 参数中设置 `use_reentrant=True`：它不读取这个设置。",
    ),
    log=(Clue("recomputed metadata: 'shape': torch.Size([0]), 'dtype'"),),
)
