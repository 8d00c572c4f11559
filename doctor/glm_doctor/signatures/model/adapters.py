"""Failures of a saved adapter or P-tuning prefix."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from glm_doctor_fixes import RENAME_KEYS
from glm_doctor_quant.checkpoint.reading import Kind
from glm_doctor_quant.common.families import PREFIX_ENCODER
from glm_doctor_quant.common.text import Text

from ...facts.environment import Environment
from ...facts.target import Target
from ...facts.weights import AdapterFacts
from ...findings import Severity
from .. import needs
from ..signature import Clue, Sighting, UnknownError, clues, error_if, listed, signature_list
from .loss import non_finite_run
from .weights import NEW_WEIGHTS, what_is_missing

SIGNATURES, define = signature_list(area="weights")

TargetTest = Callable[[Environment, Target], Iterable[Sighting]]
MERGED = Text(
    "its weights differ from the base's where the adapter changes them, and adapter_config.json lies beside them",
    "在适配器作用的层上，它的权重已与基座模型不同，而旁边还有 adapter_config.json",
)
BOTH = Text(
    "adapter_config.json lies beside a whole model, which may be merged; it could not be compared with the base",
    "adapter_config.json 与一个完整的模型放在一起，该模型可能已经合并过；无法与基座模型比对",
)
TRAIN_AGAIN = Text(
    "It has learned nothing, so train it again. Call `glm_doctor.preflight(model)` before training, to look for the cause.",
    "它没有学到任何东西。请重新训练，并在训练前调用 `glm_doctor.preflight(model)` 查找原因。",
)


def _faults(adapter: AdapterFacts, kind: Kind, severity: Severity = "error") -> list[Sighting]:
    return [Sighting(severity, fault.text) for fault in adapter.faults if fault.kind == kind][:3]


def _against_its_base(test: Callable[[Environment, AdapterFacts], Iterable[Sighting]]) -> TargetTest:
    """A test that passes only if the whole adapter was held against its base model."""

    def in_target(environment: Environment, target: Target) -> list[Sighting]:
        if target.adapter is None:
            if target.kind == "adapter":
                raise UnknownError("the folder has no weights of a peft adapter", "目录中没有 peft 适配器的权重")
            return []
        sightings = list(test(environment, target.adapter))
        reason = target.adapter.not_compared
        if reason and not sightings:
            raise UnknownError(reason.en, reason.zh)
        return sightings

    return in_target


def empty_adapter(environment: Environment, target: Target) -> Iterator[Sighting]:
    if target.adapter and target.weights:
        weights = target.weights
        if not (weights.tensors or weights.damaged or weights.absent):
            yield Sighting(
                "error", Text("{file} holds no tensor", "{file} 中没有任何张量").format(file=weights.files[0])
            )
        yield from listed("error", target.adapter.empty, "of size 0", "大小为 0")


@_against_its_base
def idle_adapter(environment: Environment, adapter: AdapterFacts) -> Iterator[Sighting]:
    severity: Severity = "info" if environment.has("peft", ">=0.21") else "error"
    names = listed("error", adapter.misnamed, "peft finds no layer for", "peft 找不到对应的层")
    names += listed(
        severity,
        adapter.still_named,
        "peft before 0.21 passes over names that hold the adapter's own",
        "peft 0.21 之前会跳过带有适配器名称的键",
    )
    repair = RENAME_KEYS.name if adapter.renames else None
    yield from (Sighting(sighting.severity, sighting.evidence, repair=repair) for sighting in names)
    yield from _faults(adapter, "unloaded")
    for fault in adapter.faults:
        if fault.kind in ("untrained", "partly trained"):
            yield Sighting("error" if fault.kind == "untrained" else "warning", fault.text, remedy=TRAIN_AGAIN)


def non_finite_adapter(environment: Environment, target: Target) -> Iterator[Sighting]:
    names: Sequence[str] = ()
    if target.adapter:
        names = target.adapter.not_finite
    elif target.weights and target.weights.prefix and not target.weights.prefix.is_finite:
        names = [PREFIX_ENCODER]
    yield from listed("error", names, "NaN or infinite in", "含有 NaN 或无穷大")
    if target.training:
        yield from non_finite_run(target.training)


def _no_config(environment: Environment, target: Target) -> Iterator[Sighting]:
    if target.weights and target.weights.has_peft_names and not (target.adapter and target.adapter.has_config):
        words = Text(
            "{file} has peft's tensor names, and no adapter_config.json describes it",
            "{file} 使用 peft 的张量名称，却没有对应的 adapter_config.json",
        )
        if target.kind == "adapter" or not target.base_model:
            yield Sighting("error", words.format(file=target.weights.files[0]))
    elif target.kind == "adapter" and target.weights is None:
        yield Sighting(
            "error",
            Text(
                "there is no adapter_model.safetensors or adapter_model.bin",
                "没有 adapter_model.safetensors 或 adapter_model.bin",
            ),
        )


def _is_a_training_output(values: Mapping[str, str]) -> bool:
    return re.search(r"checkpoint-\d|lora|adapter", values["path"], re.I) is not None


define(
    "adapter-loaded-as-model",
    Text("An adapter's folder is loaded as if it were a whole model", "把适配器目录当作完整模型来加载了"),
    Text(
        "LoRA training saves only the adapter. Its folder has no config.json, no base weights, and often no tokenizer.",
        "LoRA 训练只保存适配器。该目录中没有 config.json 和基座权重，通常也没有分词器。",
    ),
    Text(
        "Load the tokenizer and the model from the base, and add the adapter with `PeftModel.from_pretrained(model, ADAPTER)`. Or make one folder of them with `glm-doctor merge BASE ADAPTER --out DIR`.",
        "从基座模型加载分词器和模型，再用 `PeftModel.from_pretrained(model, 适配器目录)` 加上适配器；或用 `glm-doctor merge BASE ADAPTER --out DIR` 把两者合并为一个目录。",
    ),
    Text(
        "Copying the base's config.json into the folder, or renaming adapter_config.json.",
        "把基座的 config.json 复制到该目录，或给 adapter_config.json 改名。",
    ),
    area="code",
    log=clues(
        "Unrecognized model in {path}. Should have a `model_type` key",
        "OSError: {path} does not appear to have a file named config.json",
        when=_is_a_training_output,
    ),
    leads_to=("model-path-or-hub-unreachable",),
    in_code="error",
    code_needs=needs.SCRIPT_CODE,
    repairs=("load-from-the-base",),
)


def _merged_beside(environment: Environment, target: Target) -> Iterator[Sighting]:
    if target.beside_adapter:
        is_merged = target.beside_adapter == "merged"
        # Earlier releases pass over the folder's weights, and load the adapter's base in their place.
        yield Sighting(error_if(is_merged and environment.has("transformers", ">=5.4")), MERGED if is_merged else BOTH)


define(
    "merged-beside-adapter",
    Text("The folder has both a merged model and its adapter", "目录中既有合并后的模型，又有它的适配器"),
    Text(
        "transformers loads any adapter that it finds in a model's folder. From 5.4 it adds it to the merged weights, so the LoRA applies twice. Earlier releases ignore the merged weights, and load the base again.",
        "transformers 会加载模型目录中的任何适配器。从 5.4 起它会叠加在已合并的权重上，LoRA 因此生效两次；更早的版本则忽略合并后的权重，重新加载基座模型。",
    ),
    Text(
        "Move adapter_config.json and adapter_model.* to a folder of their own. The merged weights are sound.",
        "把 adapter_config.json 和 adapter_model.* 移到单独的目录。合并后的权重本身没有问题。",
    ),
    Text("Halving `lora_alpha`, or training again.", "把 `lora_alpha` 减半，或重新训练。"),
    in_target=_merged_beside,
    target_needs=(needs.MODEL, needs.WEIGHTS),
)

define(
    "adapter-config-missing",
    Text("The folder is not a whole adapter", "该目录不是完整的适配器"),
    Text(
        "The path is wrong, or it holds a full model or a Trainer's raw state. peft then tries the path as a Hub id.",
        "路径写错了，或者其中是完整模型或 Trainer 的原始状态。peft 随后会把该路径当作 Hub id 再试一次。",
    ),
    Text(
        "Name the folder that has adapter_config.json, often `checkpoint-N`. Load a merged model as a model. If no config was saved, write the run's own with `LoraConfig(...).save_pretrained(folder)`.",
        "请指定含有 adapter_config.json 的目录，通常是 `checkpoint-N`。已合并的模型应作为模型加载。如果没有保存配置，用该次训练自己的 `LoraConfig(...).save_pretrained(folder)` 写出一份。",
    ),
    Text(
        "Borrowing another run's config: a wrong `lora_alpha` goes unnoticed.",
        "借用其他训练的配置：`lora_alpha` 不对也不会报错。",
    ),
    log=(
        *clues(
            "Can't find 'adapter_config.json' at '{path}'",
            "Can't find config.json at '{path}'",
            detail=Text("peft looked in {path}.", "peft 查找的位置是 {path}。"),
        ),
        Clue("Can't find weights for {path} in the Hugging Face Hub"),
        Clue("does not contain an adapter_config.json"),
        Clue("does not appear to have a file named adapter_config.json"),
        *clues(
            "Repo id must be in the form",
            "Repo id must use alphanumeric chars",
            also=("peft/config.py", "peft/utils/config.py", "peft/utils/save_and_load.py"),
        ),
    ),
    leads_to=("model-path-or-hub-unreachable",),
    in_target=_no_config,
    target_needs=(needs.ADAPTER, needs.WEIGHTS),
)


def _which_key(values: Mapping[str, str]) -> Text:
    key = values["key"]
    if key.startswith("_"):
        return Text(
            "`{key}` belongs to a model's config: this file is a renamed one, and no adapter's.",
            "`{key}` 属于模型的配置：这个文件是改名得来的，并不是适配器配置。",
        ).format(key=key)
    if key in ("enable_lora", "merge_weights"):
        return Text(
            "`{key}` is from peft 0.2 or earlier: the adapter is older than this peft, not newer.",
            "`{key}` 来自 peft 0.2 或更早的版本：适配器比当前的 peft 更旧，而不是更新。",
        ).format(key=key)
    return Text("The unknown key is `{key}`.", "不认识的键是 `{key}`。").format(key=key)


define(
    "adapter-config-unknown-key",
    Text("This peft does not know a setting of the adapter", "当前 peft 不认识适配器的某个设置"),
    Text(
        "adapter_config.json was written by another release. From 0.6 to 0.13 peft refuses an unknown key; other releases pass over it, even if it matters.",
        "adapter_config.json 由其他版本写入。peft 0.6 至 0.13 遇到未知的键会报错，其他版本则直接跳过它，哪怕它很重要。",
    ),
    Text(
        "Upgrade peft. A key whose value is null, false or empty is not in use, and can be deleted from adapter_config.json instead.",
        "请升级 peft。值为 null、false 或空的键并未使用，也可以直接从 adapter_config.json 中删除。",
    ),
    Text(
        "Deleting an active `use_dora`, `use_rslora` or `rank_pattern`: the adapter then computes something else.",
        "删除正在使用的 `use_dora`、`use_rslora` 或 `rank_pattern`：适配器的计算结果会随之改变。",
    ),
    log=(
        *(
            Clue(f"{name}Config.__init__() got an unexpected keyword argument '{{key}}'", detail=_which_key)
            for name in ("Lora", "Peft", "PrefixTuning", "PromptTuning", "PromptEncoder", "IA3")
        ),
        Clue(
            "TypeError: __init__() got an unexpected keyword argument '{key}'",
            also=("peft/config.py", "peft/utils/config.py"),
            detail=_which_key,
        ),
        Clue(
            "these are ignored. This probably means that you're loading a configuration file that was saved using a higher version",
            fatal=False,
        ),
        Clue("Unexpected keyword arguments {keys} for class LoraConfig", fatal=False),
    ),
    repairs=("drop-idle-settings",),
)


@_against_its_base
def _misshapen(environment: Environment, adapter: AdapterFacts) -> Iterator[Sighting]:
    yield from _faults(adapter, "misshapen")
    yield from _faults(adapter, "resized", "warning")
    yield from (Sighting("warning", table) for table in adapter.resized)


def _which_dimension(values: Mapping[str, str]) -> Text | None:
    saved, built = ([size.strip() for size in values[shape].split(",")] for shape in ("saved", "built"))
    name = values["name"]
    changed = [pair for pair in zip(saved, built) if pair[0] != pair[1]]
    if len(saved) != len(built):
        words = Text(
            "A three-dimensional lora_B marks the fused layout of peft 0.2: merge it with that release.",
            "三维的 lora_B 是 peft 0.2 的融合层格式：请用该版本合并。",
        )
    elif not changed or not all(re.fullmatch(r"\d{1,12}", size) for size in changed[0]):
        return None
    elif "score" in name or "classifier" in name:
        words = Text("Load the base with `num_labels={saved}`.", "加载基座模型时请传入 `num_labels={saved}`。")
    elif any(part in name for part in ("embed", "lm_head", "output_layer")) and int(changed[0][0]) > 1024:
        words = Text(
            "The vocabulary differs: call `resize_token_embeddings({saved})` before loading the adapter.",
            "词表大小不同：加载适配器之前请调用 `resize_token_embeddings({saved})`。",
        )
    elif "lora_" in name and (saved["lora_B" in name] != built["lora_B" in name]):
        words = Text(
            "The saved rank is {saved}, and the config says {built}.", "保存的秩是 {saved}，而配置中是 {built}。"
        )
    else:
        words = Text(
            "It was trained on another base model, whose layer has {saved} features, not {built}.",
            "它是在另一个基座模型上训练的：那个模型该层的维度是 {saved}，而不是 {built}。",
        )
    return words.format(saved=changed[0][0] if changed else "", built=changed[0][1] if changed else "")


define(
    "adapter-shape-mismatch",
    Text("The adapter's tensors do not fit the model", "适配器的张量与模型不匹配"),
    Text(
        "It was trained with another rank, a larger vocabulary, or another base model.",
        "训练它时使用了不同的秩、更大的词表，或另一个基座模型。",
    ),
    Text(
        "Use the run's own adapter_config.json and base model, and resize the embeddings to the saved number of rows.",
        "使用该次训练自己的 adapter_config.json 和基座模型，并把词嵌入调整为保存时的行数。",
    ),
    Text(
        "`ignore_mismatched_sizes=True`, which discards trained weights; or resizing to `len(tokenizer)`, as GLM pads its vocabulary.",
        "`ignore_mismatched_sizes=True`：训练好的权重会被丢弃；或调整为 `len(tokenizer)`：GLM 的词表是补齐过的。",
    ),
    log=(
        Clue(
            "size mismatch for base_model.model.{name}: copying a param with shape torch.Size([{saved}]) from checkpoint, the shape in current model is torch.Size([{built}])",
            unless=("torch.Size([0]) from",),
            detail=_which_dimension,
        ),
        Clue("size mismatch for base_model.model.", unless=("torch.Size([0]) from",)),
        Clue(
            "Error(s) in loading state_dict for PeftModel", unless=("Missing key(s)", "Unexpected key(s)"), wrapper=True
        ),
    ),
    in_target=_misshapen,
    target_needs=(needs.ADAPTER, needs.WEIGHTS),
)

define(
    "adapter-wrong-base",
    Text("The adapter was trained on another model", "适配器是在另一个模型上训练的"),
    Text(
        "ChatGLM2, ChatGLM3 and GLM-4 have layers of the same shapes, so peft loads the adapter of one onto another. The answers are then wrong, with no error.",
        "ChatGLM2、ChatGLM3 和 GLM-4 各层的形状相同，因此 peft 可以把其中一个的适配器加载到另一个上，不会报错，但回答是错的。",
    ),
    Text("Load it onto the model that it was trained on.", "把它加载到训练时所用的模型上。"),
    Text("Taking a load without errors for proof that it fits.", "把加载时没有报错当作二者匹配的证据。"),
    in_target=_against_its_base(lambda environment, adapter: _faults(adapter, "other base")),
    target_needs=(needs.ADAPTER, needs.WEIGHTS),
)


@_against_its_base
def _unmatched_targets(environment: Environment, adapter: AdapterFacts) -> list[Sighting]:
    return listed("error", adapter.unmatched_targets, "not in the base model", "基座模型中不存在")


def _which_targets(values: Mapping[str, str]) -> Text:
    names = values["names"].strip("[]{}()")
    if names in ("", "set"):
        return Text(
            "The list is empty: the helper that collects names looks for a layer class that this model lacks.",
            "列表是空的：收集名称的函数所查找的层类型在这个模型中不存在。",
        )
    if "base_layer" in names:
        return Text(
            "`base_layer` shows that the names were collected after peft had wrapped the model.",
            "`base_layer` 说明这些名称是在 peft 包装模型之后才收集的。",
        )
    return Text("The model has none of {names}.", "模型中没有 {names} 中的任何一个。").format(
        names=names.replace("'", "")
    )


define(
    "target-modules-not-found",
    Text("LoRA's targets are not in the model", "模型中没有 LoRA 的目标层"),
    Text(
        "The names come from another architecture, or none are given and peft has no default for this model, as for native GLM and Baichuan.",
        "这些名称来自其他架构；或者没有指定名称，而 peft 没有该模型的默认值（原生 GLM 和 Baichuan 就是如此）。",
    ),
    Text(
        "Use `query_key_value` for ChatGLM and glm-4-9b-chat, `W_pack` for Baichuan, and `q_proj`, `v_proj` for native GLM.",
        "ChatGLM 和 glm-4-9b-chat 用 `query_key_value`，Baichuan 用 `W_pack`，原生 GLM 用 `q_proj`、`v_proj`。",
    ),
    Text(
        "Copying Llama's names: a partial match raises nothing, and trains less than you meant.",
        "照抄 Llama 的名称：部分匹配不会报错，但训练的层比预期少。",
    ),
    area="code",
    log=(
        Clue("Target modules {names} not found in the base model", detail=_which_targets),
        *clues(
            "not found in the base model. Please check the target modules",
            "Please specify `target_modules`",
            "No modules were targeted for adaptation",
            "NoMatchingPeftModuleError",
        ),
    ),
    in_target=_unmatched_targets,
    target_needs=(needs.ADAPTER, needs.WEIGHTS),
    code_needs=(*needs.SCRIPT_CODE, needs.SCRIPTS_MODEL),
    repairs=("aim-lora",),
)


def _prefix_checkpoint(environment: Environment, target: Target) -> Iterator[Sighting]:
    if target.weights and (prefix := target.weights.prefix):
        settings = f"pre_seq_len={prefix.length}, prefix_projection={prefix.has_projection}"
        advice = Text("Its settings are {settings}.", "它的设置是 {settings}。").format(settings=settings)
        if prefix.contradicts_config:
            yield Sighting(
                "error",
                Text(
                    "config.json has other settings than the prefix's tensors", "config.json 中的设置与前缀张量不一致"
                ),
                advice,
            )
        elif prefix.is_alone:
            yield Sighting(
                "warning",
                Text(
                    "it holds only a prefix, so loaded as a model, every layer is random",
                    "其中只有前缀，若作为模型加载，所有层都是随机值",
                ),
                advice,
            )


define(
    "ptuning-checkpoint-misloaded",
    Text(
        "A P-tuning checkpoint needs its base model and its own settings",
        "P-tuning 检查点需要配合基座模型和训练时的设置加载",
    ),
    Text(
        "`pre_seq_len` or `prefix_projection` differs from training, or a checkpoint of the prefix alone is loaded as the model, or a whole model as the prefix.",
        "`pre_seq_len` 或 `prefix_projection` 与训练时不同；或者把只有前缀的检查点当作模型加载，或把完整模型当作前缀加载。",
    ),
    Text(
        "Load the base model with the training's `pre_seq_len` and `prefix_projection` in its config. Then load the `transformer.prefix_encoder.` tensors, without that prefix, into `model.transformer.prefix_encoder`.",
        "先加载基座模型，并在其配置中设置训练时的 `pre_seq_len` 和 `prefix_projection`；再把 `transformer.prefix_encoder.` 开头的张量去掉该前缀，载入 `model.transformer.prefix_encoder`。",
    ),
    Text("`strict=False`, which leaves the prefix random.", "`strict=False`：前缀仍然是随机值。"),
    log=(
        Clue("Error(s) in loading state_dict for PrefixEncoder"),
        Clue(
            "prefix_encoder.embedding.weight: copying a param with shape torch.Size([{length},",
            detail=Text("It was trained with `pre_seq_len={length}`.", "训练时使用的是 `pre_seq_len={length}`。"),
        ),
        Clue(NEW_WEIGHTS, also=("ChatGLM",), fatal=False, when=lambda values: what_is_missing(values) == "all"),
    ),
    leads_to=("mixed-revision-model-files", "meta-tensor-copy"),
    in_target=_prefix_checkpoint,
    target_needs=(needs.PREFIX,),
)

define(
    "offloaded-merge-wrong",
    Text("A merge with offloaded layers can be silently wrong", "含有被卸载层的合并结果可能悄悄出错"),
    Text(
        "peft 0.7 does not fetch the layers that an automatic `device_map` has put on disk before it merges into them. It then fails on a meta tensor, or returns wrong weights.",
        "peft 0.7 在合并之前不会取回被自动 `device_map` 放到磁盘上的层，于是要么在 meta 张量上报错，要么得到错误的权重。",
    ),
    Text(
        "Merge the files with `glm-doctor merge BASE ADAPTER --out DIR`, or load both with `device_map={'': 'cpu'}`.",
        "用 `glm-doctor merge BASE ADAPTER --out DIR` 直接合并文件；或用 `device_map={'': 'cpu'}` 加载两者。",
    ),
    Text("Passing `offload_folder` to get past the error.", "传入 `offload_folder` 来绕过报错。"),
    repairs=("merge-on-cpu",),
    area="code",
)
