"""Failures of a model's weights files."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Literal

from glm_doctor_fixes import COPY_WEIGHTS
from glm_doctor_quant.common.families import PREFIX_ENCODER
from glm_doctor_quant.common.text import Text, verbatim

from ...facts.environment import Environment
from ...facts.target import Target
from ...facts.weights import Weights
from ...knowledge.rules import TORCH_LOAD_GATE
from .. import needs
from ..signature import Clue, Sighting, UnknownError, clues, file_faults, signature_list, some

SIGNATURES, define = signature_list(area="weights")

THE_FILE = Text("The file is {file}.", "出问题的文件是 {file}。")
LINK = Text("{names}: a link to {original}", "{names}：链接到 {original}")
HARD_LINK = Text(
    "{names}: the same file as in another folder (a hard link)", "{names}：与另一个目录共用同一文件（硬链接）"
)
VOCABULARY_SIZES = ("130528", "65024", "151552", "125696")  # ChatGLM-6B, ChatGLM2 and 3, GLM-4, Baichuan2
DRAFT_NUMBERS = ("46", "47", "78", "92")  # of that layer in GLM-4.5-Air, GLM-4.7-Flash, GLM-5, and GLM-4.5 to 4.7
NEW_WEIGHTS = "newly initialized: ['transformer.{names}]"
SHARD = re.compile(r"model-\d{5}-of-\d{5,6}\.(bin|safetensors)")


def what_is_missing(values: Mapping[str, str]) -> Literal["all", "some"] | None:
    """Of the base model. A P-tuning checkpoint lacks every layer, and never its own prefix."""
    names = values["names"]
    if not re.search(r"(layers\.\d|embeddings|layernorm|output_layer)[\w.]*(?<!inv_freq)(?![\w.])", names):
        return None
    return "all" if "layers." in names and PREFIX_ENCODER not in names else "some"


def _weights(target: Target) -> Weights:
    if target.weights is None:
        raise UnknownError("the target has no weights", "目标中没有权重文件")
    return target.weights


def _damaged_weights(environment: Environment, target: Target) -> Iterator[Sighting]:
    weights = _weights(target)
    yield from file_faults(weights.damaged)
    if weights.absent:
        # An index with none of its shards is how folders of model code are handed round.
        words = Text("named in the index, but absent: {names}", "索引中列出但不存在：{names}").format(
            names=some(weights.absent)
        )
        yield Sighting("warning" if weights.absent == weights.files else "error", words)


define(
    "weights-file-corrupt",
    Text("A weights file is missing or damaged", "权重文件缺失或已损坏"),
    Text(
        "The download was cut off, or the repository was cloned without Git LFS.",
        "下载没有完成，或者克隆仓库时没有启用 Git LFS。",
    ),
    Text(
        "Download the named files again; in a git clone, run `git lfs pull`.",
        "重新下载这些文件；如果是 git 克隆的目录，运行 `git lfs pull`。",
    ),
    Text("`from_tf=True`, or other library versions.", "`from_tf=True`，或更换库的版本。"),
    log=(
        Clue("Unable to load weights from pytorch checkpoint file for '{file}'", wrapper=True, detail=THE_FILE),
        *clues(
            "failed finding central directory",
            "PytorchStreamReader failed",
            "MetadataIncompleteBuffer",
            "HeaderTooLarge",
            "HeaderTooSmall",
            "InvalidHeaderLength",
            "incomplete metadata, file not fully covered",
            "invalid load key, 'v'",
            "Unsupported operand 118",
            "cloned a repository without having git-lfs installed",
            "Consistency check failed: file should be of size",
        ),
        *clues("Unable to load weights from pytorch checkpoint file", "Error while deserializing header", wrapper=True),
        *clues(
            "invalid load key",
            "Ran out of input",
            "unexpected EOF, expected",
            "pickle data was truncated",
            also=("torch/serialization", "load_state_dict"),
        ),
        *clues(
            "No such file or directory: '{file}'",
            "Unable to locate the file {file} which is necessary",
            when=lambda values: bool(SHARD.search(values["file"])),
            detail=THE_FILE,
        ),
        *clues(
            "Error no file named pytorch_model.bin",
            "Error no file named model.safetensors",
            "which is required according to the checkpoint index",
        ),
        Clue(NEW_WEIGHTS, also=("ChatGLM",), fatal=False, when=lambda values: what_is_missing(values) == "some"),
    ),
    leads_to=("torch-load-weights-only",),
    in_target=_damaged_weights,
    target_needs=(needs.CHECKPOINT, needs.WEIGHTS),
)


def _refused_pickles(environment: Environment, target: Target) -> Iterator[Sighting]:
    pickled = target.kind == "model" and _weights(target).files[0].endswith(".bin")
    if pickled and TORCH_LOAD_GATE.holds(environment.packages):
        yield Sighting("error", verbatim(f"{_weights(target).files[0]}; {environment.stated('transformers', 'torch')}"))


define(
    "torch-load-cve-gate",
    Text("transformers refuses .bin weights on this torch", "在当前 torch 上，transformers 拒绝读取 .bin 权重"),
    Text(
        "From 4.52 it does not unpickle on torch before 2.6, where a file can run code.",
        "从 4.52 起，它不在 torch 2.6 之前的版本上读取 pickle，因为文件可能借此执行代码。",
    ),
    Text(
        "Upgrade torch to 2.6 or later, or use safetensors weights: `glm-doctor quantize` writes them without running the pickle, and so does `glm-doctor convert` for ChatGLM2, ChatGLM3 and GLM-4.",
        "把 torch 升级到 2.6 及以上，或改用 safetensors 权重：`glm-doctor quantize` 无需执行 pickle 即可生成；ChatGLM2、ChatGLM3 和 GLM-4 也可以用 `glm-doctor convert`。",
    ),
    Text("Patching the check out.", "删掉这项安全检查。"),
    log=clues(
        "we now require users to upgrade torch to at least v2.6",
        "Due to a serious vulnerability issue in `torch.load`",
        "CVE-2025-32434",
    ),
    in_target=_refused_pickles,
    target_needs=(needs.MODEL, needs.TORCH, needs.TRANSFORMERS, needs.WEIGHTS),
)


def _scaling_ignored(environment: Environment, target: Target) -> Iterator[Sighting]:
    if _weights(target).has_scaled_positions and environment.has("transformers", "<4.48"):
        yield Sighting("error", verbatim(f"config.json: rope_scaling; {environment.stated('transformers')}"))


define(
    "rope-scaling-ignored",
    Text("This transformers cannot scale the model's positions", "当前 transformers 无法缩放该模型的位置编码"),
    Text(
        "Before 4.48, the native GLM ignores `rope_scaling`, which a converted ChatGLM2-6B-32K needs. The model then gives wrong answers, unless its config stops the load.",
        "4.48 之前，原生 GLM 会忽略 `rope_scaling`，而转换后的 ChatGLM2-6B-32K 需要它。除非配置阻止加载，否则模型会给出错误的回答。",
    ),
    Text("Upgrade transformers to 4.48 or later.", "把 transformers 升级到 4.48 及以上。"),
    Text(
        "Deleting `id2label` or `rope_scaling` from config.json.",
        "从 config.json 中删除 `id2label` 或 `rope_scaling`。",
    ),
    log=(Clue("because earlier releases ignore its rope_scaling"),),
    in_target=_scaling_ignored,
    target_needs=(needs.BUILT_IN, needs.WEIGHTS, needs.TRANSFORMERS),
)


define(
    "quantization-bit-missing",
    Text("The weights are quantized, but config.json does not say so", "权重已量化，但 config.json 没有声明"),
    Text(
        "Without `quantization_bit`, int8 codes load silently as float weights, and int4 ones do not fit.",
        "缺少 `quantization_bit` 时，int8 编码会被悄悄当作浮点权重加载，int4 编码则形状不符。",
    ),
    Text(
        "Add `quantization_bit` to config.json: 4 if the stored weights are half as wide as the layers, and otherwise 8.",
        "在 config.json 中补上 `quantization_bit`：如果权重的宽度只有该层的一半则为 4，否则为 8。",
    ),
    Text(
        "`ignore_mismatched_sizes=True`, which leaves random weights.",
        "`ignore_mismatched_sizes=True`：得到的是随机权重。",
    ),
    in_code="error",
    code_needs=(needs.MODEL, *needs.MODEL_CODE, needs.WEIGHTS),
    repairs=("declare-quantization",),
)


def _which_files(values: Mapping[str, str]) -> Text | None:
    saved, built = (re.findall(r"\d{1,12}", values[shape]) for shape in ("saved", "built"))
    if {*saved[:1], *built[:1]} == {"150528", "130528"}:
        return Text(
            "ChatGLM-6B cut its vocabulary from 150528 to 130528 in April 2023, and the folder has files from both sides.",
            "ChatGLM-6B 在 2023 年 4 月把词表从 150528 缩减到 130528，而目录中混有前后两个版本的文件。",
        )
    if len(saved) == len(built) == 2 and saved[0] == built[0] and 2 * int(saved[1]) == int(built[1]):
        return Text(
            "Weights of half the width are int4. For a ChatGLM, set `quantization_bit` to 4 in config.json.",
            "宽度只有一半的权重是 int4。对于 ChatGLM，请在 config.json 中把 `quantization_bit` 设为 4。",
        )
    if len(saved) == 2 and built == [saved[1]] * 2 and 0 < 2 * int(saved[0]) <= int(saved[1]):
        return Text(
            "If these are `k_proj` and `v_proj`, the files are right, and transformers is too old for grouped-query attention: upgrade it. Otherwise:",
            "如果出错的是 `k_proj` 和 `v_proj`，那么文件没有问题，是 transformers 太旧、不支持分组查询注意力：请升级。否则：",
        )
    return Text(
        "The weights have {saved}, and the config makes {built}.", "权重的形状是 {saved}，而按配置应为 {built}。"
    ).format(saved="x".join(saved), built="x".join(built))


define(
    "mixed-revision-model-files",
    Text("The weights do not fit the config", "权重与配置不匹配"),
    Text(
        "Weights, config, code and tokenizer come from different revisions or models.",
        "权重、配置、代码和分词器来自不同的版本或不同的模型。",
    ),
    Text(
        "Take every file from one revision, including any copy of the model's code that a project brings.",
        "所有文件都取自同一个版本，包括项目自带的那份模型代码。",
    ),
    Text(
        "`ignore_mismatched_sizes=True`, which leaves those weights random.",
        "`ignore_mismatched_sizes=True`：这些权重会变成随机值。",
    ),
    log=(
        *clues(
            "copying a param with shape torch.Size([{saved}]) from checkpoint, the shape in current model is torch.Size([{built}])",
            "Trying to set a tensor of shape torch.Size([{saved}]) in {name} (which has shape torch.Size([{built}]))",
            also=(
                "chatglm",
                "baichuan",
                "glm4",
                "glmfor",
                "from_pretrained",
                *VOCABULARY_SIZES,
                "query_key_value",
                "output_layer",
            ),
            unless=("base_model.model.", "PrefixEncoder", "torch.Size([0]) from"),
            wrapper=True,
            detail=_which_files,
        ),
        Clue("You set `ignore_mismatched_sizes` to `False`, thus raising an error", wrapper=True),
        Clue("[MASK] is already defined"),
    ),
    in_target=lambda environment, target: [Sighting("error", fault) for fault in _weights(target).mismatches],
    target_needs=(needs.MODEL, needs.WEIGHTS, needs.COMPARED_WEIGHTS),
)


def _linked_weights(environment: Environment, target: Target) -> Iterator[Sighting]:
    if _weights(target) and target.linked_weights:
        original = next(iter(target.linked_weights.values()))
        words = (LINK if original else HARD_LINK).format(names=some([*target.linked_weights]), original=original)
        yield Sighting("warning", words, repair=COPY_WEIGHTS.name)


define(
    "weights-linked-to-original",
    Text("Saving into this folder would overwrite another folder's weights", "向此目录保存模型会覆盖另一个目录的权重"),
    Text(
        "Its weights are links, as in the copies that earlier releases of glm-doctor, or of `huggingface-cli download --local-dir`, made. `save_pretrained` can write through a link, into the original or the download cache.",
        "它的权重是链接，早期版本的 glm-doctor 或 `huggingface-cli download --local-dir` 生成的副本就是如此。`save_pretrained` 可能顺着链接写入原目录或下载缓存。",
    ),
    Text(
        "Replace each link with a copy of its file. If you have saved a model here before, download the original again.",
        "把每个链接替换为对应文件的副本。如果曾向此目录保存过模型，请重新下载原模型。",
    ),
    Text(
        "Making the folder read-only, which does not protect the files behind the links.",
        "把目录设为只读，这保护不了链接指向的文件。",
    ),
    in_target=_linked_weights,
    target_needs=(needs.CHECKPOINT, needs.WEIGHTS),
    repairs=(COPY_WEIGHTS.name,),
)


define(
    "mtp-layer-dropped",
    Text("config.json announces a draft layer that the weights lack", "config.json 声明了草稿层（MTP），而权重中没有"),
    Text(
        "transformers does not load the layer for multi-token prediction (MTP), so a model that it saves has lost it. llama.cpp then misses a tensor, and speculative decoding has nothing to draft with.",
        "transformers 不加载多 token 预测（MTP）层，因此经它保存的模型会丢失这一层。之后 llama.cpp 会报告缺少张量，投机解码也没有草稿层可用。",
    ),
    Text(
        "To keep the layer, merge again with `glm-doctor merge BASE ADAPTER --out DIR`. To do without it, set `num_nextn_predict_layers` to 0 in config.json. Then convert or serve the model again.",
        "要保留这一层，请用 `glm-doctor merge BASE ADAPTER --out DIR` 重新合并；不需要它，则在 config.json 中把 `num_nextn_predict_layers` 设为 0。然后重新转换或部署模型。",
    ),
    Text("Lowering `num_hidden_layers`, which drops a real layer.", "调小 `num_hidden_layers`：这会丢掉一个真正的层。"),
    log=(
        Clue("missing tensor 'blk.{layer}.nextn."),
        Clue("missing tensor 'blk.{layer}.attn_norm.weight'", when=lambda values: values["layer"] in DRAFT_NUMBERS),
    ),
    in_code="warning",
    code_needs=(needs.MODEL, needs.WEIGHTS),
    repairs=("declare-no-draft-layer",),
)

define(
    "bf16-model-in-fp16",
    Text("A bfloat16 model is loaded in float16", "以 float16 加载了 bfloat16 模型"),
    Text(
        "Its activations can pass 65504, the most that float16 holds. It then prints `!!!!` or nothing, or its loss is NaN. Some models do so on every prompt, and some never.",
        "它的激活值可能超过 float16 的上限 65504，这时模型会输出 `!!!!` 或什么都不输出，或者 loss 为 NaN。有的模型每次都会溢出，有的则从不溢出。",
    ),
    Text(
        "Load it in bfloat16, or in float32 on a GPU that lacks that. `glm-doctor verify MODEL --dtype float16` tells how close it comes to the limit.",
        "以 bfloat16 加载；显卡不支持时用 float32。运行 `glm-doctor verify 模型 --dtype float16` 可以知道它离上限有多近。",
    ),
    Text("Changing the sampling settings or the prompt.", "调整采样参数或修改提示词。"),
    area="code",
    leads_to=("non-finite-loss-or-logits",),
    in_code="warning",
    code_needs=(*needs.SCRIPT_CODE, needs.SCRIPTS_MODEL),
    repairs=("load-in-bfloat16",),
)
