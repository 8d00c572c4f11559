"""Load the models, run them, and pass their numbers to the judges."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from glm_doctor_quant.checkpoint import measuring
from glm_doctor_quant.checkpoint.measuring import Sandbox, Version
from glm_doctor_quant.common.families import ALL_SIZES
from glm_doctor_quant.common.text import DoctorError, Text

from ..checkpoints import StageProgress, repaired
from ..probes.target.model_folder import ModelFolder
from ..probes.target.original_tokenizer import Tokenizer
from ..signatures import SIGNATURES
from ..signatures.model.measured import MISSING
from ..signatures.signature import Sighting, listed
from . import against, alone
from .chat import Chat
from .data_file import Record
from .dataset import examine_data
from .exam import Exam
from .sight import judge_sight
from .tuning import judge_tuning
from .verdicts import Verdicts

BEYOND_THE_TABLE = SIGNATURES["token-id-out-of-range"]
READING_DATA, RUNNING = Text("Reading the data", "读取数据"), Text("Running", "运行")
INSPECTING, COMPARING = Text("Inspecting the weights", "检查权重"), Text("Comparing the weights", "比较权重")
RAN = Text(
    "Ran {layers} layers in float32 on {device}, on {tokens:,} tokens.",
    "在 {device} 上以 float32 运行了 {layers} 层，共 {tokens:,} 个 token。",
)
NOT_RUN = Text("Nothing else was measured, because the model cannot run.", "模型无法运行，因此没有做其他测量。")
LARGEST_ID = Text(
    "id {id:,} is used, and the embeddings have {rows:,} rows", "用到了 id {id:,}，而词嵌入只有 {rows:,} 行"
)


class Request(NamedTuple):
    model: Path
    original: Path | None
    adapter: Path | None
    records: Sequence[Record]
    dtype: str | None
    length: int | None
    trust_remote_code: bool


def examine(request: Request, verdicts: Verdicts, progress: StageProgress) -> None:
    own = measuring.read_version(request.model)
    inspection = measuring.Inspection(own.floats.weights)
    versions = _versions(request, own.with_weights(inspection.weights))
    with Sandbox(request.trust_remote_code, repaired) as sandbox:
        chats = {role: _chat(sandbox, versions[role]) for role in ("model", "original") if role in versions}
        chat = chats["model"] or chats.get("original")
        if chats["model"] and (other := chats.get("original")):
            against.judge_tokenizers(chats["model"], other, verdicts)
        models = {role: sandbox.model(version) for role, version in versions.items()}
        model = models["model"]
        verdicts.judge(MISSING, listed("error", model.lacks, "absent, or of another shape", "不存在或形状不同"))
        if model.lacks:
            verdicts.lines.append(NOT_RUN)
            return
        if lacks := [name for other in models.values() for name in other.lacks]:
            raise DoctorError(f"{request.original} lacks {lacks[0]}", f"{request.original} 中缺少 {lacks[0]}")

        stops = {*Tokenizer(ModelFolder(verdicts.target, request.model)).stop_ids, *(chat.own_stops if chat else ())}
        data = []
        if request.records:
            length = request.length or model.size(ALL_SIZES.positions) or 1 << 30
            data = examine_data(request.records, chat, length, stops, verdicts, partial(progress, READING_DATA))
        rows = model.size(ALL_SIZES.vocabulary)
        with measuring.refusing(request.model):
            exam = Exam(chat, data, rows)
        samples = [sample.ids for sample in exam.samples]
        if (largest := max(map(max, samples))) >= rows:
            verdicts.judge(BEYOND_THE_TABLE, [Sighting("error", LARGEST_ID.format(id=largest, rows=rows))])
        with measuring.refusing(request.model):
            runs = dict(zip(models, measuring.run_models([*models.values()], samples, partial(progress, RUNNING))))
        outputs = runs["model"]
        verdicts.note("run", RAN, layers=outputs.layers, device=sandbox.device.type, tokens=sum(map(len, samples)))

        alone.judge_weights(inspection.damage(partial(progress, INSPECTING)), len(own.floats.weights), verdicts)
        if not alone.judge_activations(outputs, request.dtype or own.dtype, verdicts):
            verdicts.lines.append(NOT_RUN)
            return
        alone.judge_prediction(exam, outputs, runs.get("original") or runs.get("base"), model.block_weights, verdicts)
        alone.judge_stopping(exam, outputs, stops, verdicts)
        with measuring.refusing(request.model):
            judge_sight(model, samples[0], verdicts)
        if request.original is None:
            alone.draw_headroom(outputs, verdicts)
        else:
            base = versions.get("base", versions["original"])
            comparison = measuring.compare_weights(
                own, versions["original"], versions["copy"], base, partial(progress, COMPARING)
            )
            is_tuned = against.judge_tensors(comparison, request.adapter is not None, verdicts)
            against.judge_outputs(runs, is_tuned, verdicts)
            if is_tuned:
                judge_tuning(exam, runs["copy"], outputs, outputs.divergences, verdicts)
        if request.adapter:
            judge_tuning(exam, runs["base"], runs.get("original", outputs), runs["base"].divergences, verdicts)


def _versions(request: Request, model: Version) -> dict[str, Version]:
    """By their roles. The others are compared with the first. The base is what has no adapter."""
    if request.original is None:
        return (
            {"model": measuring.with_adapter(model, request.adapter), "base": model}
            if request.adapter
            else {"model": model}
        )
    base = measuring.read_version(request.original)
    original = measuring.with_adapter(base, request.adapter) if request.adapter else base
    versions = {"original": original, "model": model, "copy": measuring.rounded_like(model, original)}
    return versions | {"base": base} if request.adapter else versions


def _chat(sandbox: Sandbox, version: Version) -> Chat | None:
    tokenizer = sandbox.tokenizer(version)
    return None if tokenizer is None else Chat(tokenizer, version.floats.config)
