"""The repairs that wait for a library to be imported. `cache` makes each of them speak only once."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from glm_doctor_quant import load_pieces_from_any_path, when_imported
from glm_doctor_quant.common.text import Text

from .messages import faults_reported, ignored, is_first_rank, language, say_findings, say_once_a_job, say_repaired
from .summary import say_bridged, say_code_repaired

KEPT_CLASS = Text(
    "bitsandbytes layers keep their class and `quant_state` on the meta device; "
    "an engine that shards the weights itself may still need an unquantized checkpoint",
    "bitsandbytes 的层移到 meta 设备后仍保留其类型和 `quant_state`；自行切分权重的引擎可能仍然需要未量化的权重",
)
KEPT_START = Text(
    "the tokenizer follows `add_bos_token` and `add_eos_token` in its settings, as it did on transformers 4",
    "分词器会像在 transformers 4 上一样遵循设置中的 `add_bos_token` 和 `add_eos_token`",
)
READ_AS_BYTES = Text(
    "sentencepiece cannot open a path with Chinese in it, so it is handed the file's bytes",
    "sentencepiece 无法打开含中文的路径，因此改为直接把文件内容交给它",
)
OWN_HOOKS = Text(
    "ZeRO-3 gives peft's wrapper of `modules_to_save` hooks of its own",
    "ZeRO-3 会为 peft 的 `modules_to_save` 包装层单独创建钩子",
)
WHOLE_SHAPES = Text(
    "gradient checkpointing accepts the frozen weights that ZeRO-3 has emptied until they are used",
    "梯度检查点会接受那些被 ZeRO-3 暂时清空、用到时才取回的冻结权重",
)
DROPPED_CASTS = Text(
    "autocast around the whole training loop would hide every update, so its casts are dropped after each step; "
    "it does not scale the loss, so in fp16 use `fp16=True` instead, or small gradients are lost",
    "包住整个训练循环的 autocast 会掩盖所有更新，因此每一步之后都会清除它缓存的转换结果；"
    "它不会缩放损失，所以 fp16 下请改用 `fp16=True`，否则较小的梯度会丢失",
)


def install_hooks() -> None:
    from glm_doctor_fixes.apply import stage_imported_code
    from glm_doctor_fixes.bridge import bridge_libraries

    bridge_libraries(say_bridged, faults_reported)
    stage_imported_code(cache(say_once_a_job), say_code_repaired)
    on_import("transformers.dynamic_module_utils", _stage_code)
    on_import("transformers.generation.utils", _watch_generation)
    on_import("transformers.tokenization_utils_tokenizers", _keep_start_token)
    on_import("sentencepiece", _open_any_path)
    on_import("bitsandbytes", _keep_packed_classes)
    on_import("torch", _watch_autocast)
    on_import("peft", _watch_adapters)
    on_import("peft", _shard_saved_modules)
    on_import("deepspeed.runtime.zero.partition_parameters", _recompute_frozen_layers)
    on_import("transformers.integrations.peft", _watch_merged_folders)


def on_import(library: str, adjust: Callable[[Any], None]) -> None:
    when_imported(library, faults_reported(library)(adjust))


def _stage_code(dynamic_modules: Any) -> None:
    from glm_doctor_fixes.apply import stage_remote_code

    stage_remote_code(dynamic_modules, cache(say_once_a_job), say_code_repaired)


def _watch_generation(generation: Any) -> None:
    from .generation import guard_generation

    guard_generation(generation)


def _keep_start_token(tokenizers: Any) -> None:
    from glm_doctor_fixes.patches import honour_marker_settings

    honour_marker_settings(tokenizers, cache(partial(say_repaired, "tokenizer-output-drift", KEPT_START)))


def _open_any_path(sentencepiece: Any) -> None:
    """Also for the tokenizers that are built into transformers, which cannot be staged."""
    load_pieces_from_any_path(
        sentencepiece, cache(partial(say_repaired, "sentencepiece-path-not-ascii", READ_AS_BYTES))
    )


def _keep_packed_classes(bitsandbytes: Any) -> None:
    from glm_doctor_fixes.patches import keep_class_across_devices

    keep_class_across_devices(bitsandbytes, cache(partial(say_repaired, "params4bit-rewrapped", KEPT_CLASS)))


def _watch_autocast(torch: Any) -> None:
    from glm_doctor_fixes.patches import drop_casts_after_each_step

    drop_casts_after_each_step(cache(partial(say_repaired, "whole-loop-autocast", DROPPED_CASTS)))


def _watch_adapters(peft: Any) -> None:
    from glm_doctor_fixes.patches import watch_loads, zero_adapters

    @faults_reported("peft")
    def warn_of_no_op(model: Any, adapter: str) -> None:
        from ..diagnose import finding
        from ..signatures.live.adapters import LOADS_AS_NO_OP, loaded_as_zero

        if is_first_rank() and adapter in zero_adapters(model) and LOADS_AS_NO_OP.id not in ignored():
            say_findings([finding(LOADS_AS_NO_OP, loaded_as_zero([adapter], "warning"), language(), "confirmed")])

    watch_loads(peft, warn_of_no_op)


def _shard_saved_modules(peft: Any) -> None:
    from glm_doctor_fixes.patches import keep_zero_3_state_apart

    keep_zero_3_state_apart(peft, cache(partial(say_repaired, "zero3-modules-to-save", OWN_HOOKS)))


def _recompute_frozen_layers(partitioning: Any) -> None:
    from glm_doctor_fixes.patches import compare_whole_shapes

    compare_whole_shapes(cache(partial(say_repaired, "zero3-frozen-recompute", WHOLE_SHAPES)))


def _watch_merged_folders(integration: Any) -> None:
    from glm_doctor_fixes import Function, wrap

    @wrap(integration.PeftAdapterMixin, "load_adapter")
    def _(original: Function, self: Any, peft_model_id: Any = None, *args: Any, **kwargs: Any) -> Any:
        if peft_model_id and is_first_rank() and Path(peft_model_id) == Path(self.name_or_path):
            _warn_if_merged(Path(peft_model_id))
        return original(self, peft_model_id, *args, **kwargs)


@faults_reported("peft")
def _warn_if_merged(folder: Path) -> None:
    """`from_pretrained` has loaded the folder's weights, and is about to add the adapter that lies beside them."""
    from ..diagnose import finding
    from ..probes.target.adapter import weights_beside_adapter
    from ..probes.target.model_folder import ModelFolder
    from ..signatures import SIGNATURES
    from ..signatures.model.adapters import MERGED
    from ..signatures.signature import Sighting

    id = "merged-beside-adapter"
    if id not in ignored() and weights_beside_adapter(ModelFolder(str(folder), folder)) == "merged":
        say_findings([finding(SIGNATURES[id], [Sighting("warning", MERGED)], language(), "confirmed")])
