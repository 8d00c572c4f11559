"""Read the file and its original, and pass them to the judges."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

from glm_doctor_quant.checkpoint import measuring
from glm_doctor_quant.checkpoint.measuring import Sandbox, Version, gguf, refusing
from glm_doctor_quant.checkpoint.reading import DamagedError
from glm_doctor_quant.common.text import DoctorError, Text

from ...checkpoints import StageProgress, repaired
from ...probes.target.model_folder import ModelFolder
from ...probes.target.original_tokenizer import Tokenizer
from ...signatures.model.measured import NOT_FINITE, OUTPUTS_DIFFER, WRONG_MERGE, ZEROED
from ...signatures.signature import Sighting, file_faults, listed, some
from .. import alone
from ..chat import Chat
from ..examination import COMPARING, INSPECTING, Request
from ..verdicts import Verdicts
from .failures import CHAT, CONFIG, CORRUPT, MISSING, RUNAWAY, TOKENIZER_DIFFERS, TOKENS, WEIGHTS_DIFFER
from .model import judge_settings, judge_tensors
from .tokenizer import Original, judge_tokenizer

OF_THE_MODEL, OF_THE_TOKENIZER = (MISSING, WEIGHTS_DIFFER, CONFIG), (TOKENS, TOKENIZER_DIFFERS, CHAT, RUNAWAY)
READ = Text(
    "A GGUF file of the architecture {architecture}, mostly in {type}.",
    "GGUF 文件，架构为 {architecture}，主要类型为 {type}。",
)
NOT_RUN = Text("a GGUF file is read, and not run", "GGUF 文件只会被读取，不会被运行")
NO_ORIGINAL = Text("it needs --against", "需要 --against")
ADD_AGAINST = Text(
    "Only damage was looked for. To find a wrong conversion, add `--against FOLDER`, which the file was made from.",
    "只检查了文件是否损坏。要发现转换错误，请加上 `--against 目录`，即生成该文件所用的模型目录。",
)
UNDECODABLE = Text(
    "the installed gguf package cannot decode {names}; try `pip install -U gguf`",
    "已安装的 gguf 无法解码 {names}；可以尝试 `pip install -U gguf`",
)
OTHER_ARCHITECTURE = Text(
    "the file's architecture is {new}, and glm-doctor knows this original only as {old}. If the file is this model's, "
    "`glm-doctor convert --to gguf` writes one that can be compared",
    "文件的架构是 {new}，而 glm-doctor 只知道该原模型对应 {old}。如果文件确实来自该模型，"
    "可以用 `glm-doctor convert --to gguf` 生成可比较的文件",
)
NO_MAPPING = Text("there is no right file to compare with ({why})", "无法得出正确的文件以供比较（{why}）")
NOT_COMPARED = Text("The tensors and settings were not compared: {why}", "没有比较张量和设置：{why}")
FROM_FILES = Text(
    "The original's tokenizer was read from its files. --trust-remote-code would also run its code.",
    "原模型的分词器是从文件中读取的。加上 --trust-remote-code 还会运行其代码。",
)
WRONG_MLP = Text(
    "llama.cpp refuses ffn_gate and ffn_up in this form: the architecture decides whether they are one tensor or two",
    "llama.cpp 不接受这种形式的 ffn_gate 和 ffn_up：它们是一个张量还是两个，取决于架构",
)
TABLE_ROWS = Text(
    "it has {tokens:,} tokens and {rows:,} embeddings, so llama.cpp refuses it",
    "它有 {tokens:,} 个 token 和 {rows:,} 行词嵌入，llama.cpp 会拒绝加载",
)


def examine_gguf(request: Request, verdicts: Verdicts, progress: StageProgress) -> None:
    try:
        file = gguf.read_gguf(request.model)
        tokenizer = gguf.GgufTokenizer(file.settings)
    except DamagedError as damage:
        verdicts.judge(CORRUPT, file_faults({request.model.name: damage.text}))
        return
    _require_a_model(request.model, file)
    verdicts.skip(OUTPUTS_DIFFER, NOT_RUN)
    usual = Counter(kind for name, kind in file.kinds.items() if name in file.grids) or Counter(file.kinds.values())
    verdicts.note(
        "file", READ, architecture=str(file.settings.get(gguf.ARCHITECTURE)), type=max(usual, key=usual.__getitem__)
    )
    if (table := file.weights.get(gguf.EMBEDDINGS)) and table.rows != len(tokenizer):
        verdicts.judge(TOKENS, [Sighting("error", TABLE_ROWS.format(tokens=len(tokenizer), rows=table.rows))])
    if unread := [f"{name} ({kind})" for name, kind in file.kinds.items() if name not in file.weights]:
        for signature in (NOT_FINITE, ZEROED, WEIGHTS_DIFFER):
            verdicts.skip(signature, UNDECODABLE.format(names=some(unread)))

    absent = gguf.absent_by_its_own_settings(file)
    if gguf.has_the_wrong_mlp(file):
        verdicts.judge(MISSING, [Sighting("warning", WRONG_MLP)])

    inspection = measuring.Inspection(file.weights)
    if request.original is None:
        verdicts.judge(MISSING, listed("error", absent, "absent", "不存在"))
        _judge_damage(file, inspection, verdicts, progress)
        for signature in (*OF_THE_MODEL, *OF_THE_TOKENIZER):
            verdicts.skip(signature, NO_ORIGINAL)
        verdicts.lines.append(ADD_AGAINST)
        return

    base = measuring.read_version(request.original)
    original = measuring.with_adapter(base, request.adapter) if request.adapter else base
    _judge_the_tokenizer(tokenizer, original, request, verdicts)
    try:
        settings, tensors = _wanted(file, original)
    except DoctorError as refusal:
        _judge_damage(file, inspection, verdicts, progress)
        for signature in (*OF_THE_MODEL, *([WRONG_MERGE] if request.adapter else [])):
            verdicts.skip(signature, refusal.text)
        raise _refusal(NOT_COMPARED.format(why=refusal.text)) from None
    judge_settings(file.settings, settings, verdicts)
    before = gguf.wanted_model(base)[1] if request.adapter else {}
    watched = file._replace(weights=inspection.weights)
    comparison = gguf.compare_tensors(
        watched, tensors, before, gguf.settings_in_use(settings), partial(progress, COMPARING)
    )
    comparison.absent.extend(name for name in absent if name not in comparison.absent)
    faithful = {one.tensor for one in comparison.differences if not one.strays}
    judge_tensors(comparison, _judge_damage(file, inspection, verdicts, progress, faithful), request, verdicts)
    if unread:
        raise _refusal(NOT_COMPARED.format(why=UNDECODABLE.format(names=some(unread))))


def _refusal(text: Text) -> DoctorError:
    return DoctorError(text.en, text.zh)


def _require_a_model(path: Path, file: gguf.GgufFile) -> None:
    kind = file.settings.get("general.type", "model")
    if not file.kinds or kind != "model" or file.settings.get(gguf.ARCHITECTURE) == "clip":
        raise DoctorError(
            f"{path} holds no language model, but only a vocabulary, an adapter, a vision tower or the like",
            f"{path} 中没有语言模型，只有词表、适配器、视觉模块之类的内容",
        )


def _judge_damage(
    file: gguf.GgufFile,
    inspection: measuring.Inspection,
    verdicts: Verdicts,
    progress: StageProgress,
    faithful: Collection[str] = (),
) -> set[str]:
    """Returns the tensors that are not finite. Empty rows in the `faithful` ones are padding, or the original's own."""
    damage = inspection.damage(partial(progress, INSPECTING))
    damage = [found for found in damage if found.kind != "empty_rows" or found.tensor not in faithful]
    alone.judge_weights(damage, len(file.weights), verdicts)
    return {found.tensor for found in damage if found.kind == "not_finite"}


def _wanted(file: gguf.GgufFile, original: Version) -> tuple[dict[str, Any], dict[str, Any]]:
    try:
        settings, tensors = gguf.wanted_model(original)
    except DoctorError as why:
        raise _refusal(NO_MAPPING.format(why=why.text)) from None
    if not gguf.compute_alike(file.settings, settings):
        new, old = file.settings.get(gguf.ARCHITECTURE), settings[gguf.ARCHITECTURE]
        raise _refusal(OTHER_ARCHITECTURE.format(new=new, old=old))
    return settings, tensors


def _judge_the_tokenizer(
    tokenizer: gguf.GgufTokenizer, original: Version, request: Request, verdicts: Verdicts
) -> None:
    folder, config = original.floats.folder, original.floats.config
    files = Tokenizer(ModelFolder(str(folder), folder))
    converted, why = None, Text("", "")
    try:
        converted = gguf.wanted_tokenizer(original)
    except DoctorError as refusal:
        why = refusal.text
    with Sandbox(request.trust_remote_code, repaired) as sandbox:
        own = None
        if request.trust_remote_code or "auto_map" not in config | files.settings:
            own = sandbox.tokenizer(original)
        elif converted is not None:
            verdicts.lines.append(FROM_FILES)
        if converted is None:
            for signature in OF_THE_TOKENIZER if own is None else (TOKENS,):
                verdicts.skip(signature, why)
        if converted is not None or own is not None:
            with refusing(folder):
                judge_tokenizer(
                    tokenizer, Original(files, None if own is None else Chat(own, config), converted), verdicts
                )
