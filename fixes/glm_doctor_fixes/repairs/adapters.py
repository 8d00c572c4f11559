"""Repairs to the config of an adapter, or of a checkpoint that glm-doctor wrote."""

from __future__ import annotations

from collections.abc import Iterator

from glm_doctor_quant.checkpoint.reading import ADAPTER_CONFIG, FORMAT, IMPORT_LOCK, loads_codes_as_weights, with_lock
from glm_doctor_quant.common.text import Text

from ..folder import Folder
from ..libraries.interfaces import fields, source_text
from ..repair import Defect, repair_list, setting_defect

REPAIRS, repair = repair_list()

# Settings that do not change what a saved adapter computes, or only do when another one is switched on.
INERT = (
    "auto_mapping",
    "corda_config",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "init_lora_weights",
    "layers_pattern",
    "loftq_config",
    "lora_ga_config",
    "megatron_core",
    "merge_weights",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
)
# The first release of peft that knows each of the others.
FIRST_RELEASES = {
    "alpha_pattern": "0.6",
    "rank_pattern": "0.6",
    "use_rslora": "0.8",
    "use_dora": "0.9",
    "layer_replication": "0.10",
    "lora_bias": "0.14",
    "trainable_token_indices": "0.15",
    "use_qalora": "0.16",
    "target_parameters": "0.17",
    "alora_invocation_tokens": "0.18",
}
NEEDS_IT = Text(
    "`{key}` is in use, so without it the adapter computes something else: install a peft that knows it.",
    "`{key}` 正在使用，去掉它适配器的计算结果就会改变：请安装支持它的 peft。",
)
FUSED = Text(
    "`enable_lora` marks the fused layout of peft 0.2, which no later release reads: merge it with `glm-doctor merge`.",
    "`enable_lora` 是 peft 0.2 的融合层格式，之后的版本都无法读取：请用 `glm-doctor merge` 合并该适配器。",
)


@repair(
    "drop-idle-settings", "drop unused settings that the installed peft refuses", "去掉当前 peft 不认识且未使用的设置"
)
def drop_idle_settings(folder: Folder) -> Iterator[Defect]:
    settings = folder.settings(ADAPTER_CONFIG)
    if settings.get("peft_type") != "LORA":
        return
    modules = ("peft.config", "peft.utils.config", "peft.tuners.lora", "peft.tuners.lora.config")
    source = source_text(folder.installed, *modules)
    known = fields(source, "LoraConfig", "PeftConfig", "PeftConfigMixin")
    is_refused = folder.has("peft", ">=0.6,<0.14")  # other releases pass over them
    if "lora_alpha" not in known:  # peft is absent, or its code is not as we know it
        return
    document = folder.documents[ADAPTER_CONFIG]
    for key in settings:
        if key in known:
            continue
        entry = document.tables[0][key]
        if settings[key] and key not in INERT:
            advice = FUSED if key == "enable_lora" else NEEDS_IT.format(key=key)
            yield setting_defect("adapter-config-unknown-key", document, entry, advice=advice)
        elif is_refused:
            yield setting_defect("adapter-config-unknown-key", document, entry, document.remove(entry))


@repair(
    "require-quantizer",
    "make loading fail without `import glm_doctor_quant`, where it gave garbage",
    "缺少 `import glm_doctor_quant` 时让加载报错，而不是得到错误的结果",
)
def require_quantizer(folder: Folder) -> Iterator[Defect]:
    config = folder.settings("config.json")
    if not loads_codes_as_weights(config) or config["quantization_config"].get("format") not in (1, FORMAT):
        return
    document = folder.documents["config.json"]
    table, labels = document.tables[0], with_lock(config, IMPORT_LOCK)
    entry = table["quantization_config"]
    if "id2label" in table:
        lock = document.replace(table["id2label"], labels)
    else:
        lock = document.insert_before(entry, "id2label", labels)
    settings = document.replace(entry, config["quantization_config"] | {"format": FORMAT})
    yield setting_defect("quantized-codes-load-as-weights", document, entry, lock, settings)
