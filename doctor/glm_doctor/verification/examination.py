"""Load the models, run them, and pass their numbers to the judges."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from glm_doctor_quant.checkpoint import measuring
from glm_doctor_quant.checkpoint.measuring import Outputs, Sandbox, Streamed, Version, refusing
from glm_doctor_quant.common.families import ALL_SIZES
from glm_doctor_quant.common.text import DoctorError, Text

from ..checkpoints import StageProgress, repaired
from ..probes.target.model_folder import ModelFolder
from ..probes.target.original_tokenizer import Tokenizer
from ..signatures.model.measured import FP16_OVERFLOW, MISSING, OUTPUTS_DIFFER, WEIGHTS_DIFFER, WRONG_MERGE
from ..signatures.signature import Sighting, listed
from . import against, alone
from .chat import Chat, Sample
from .data_file import Record
from .dataset import BEYOND_THE_TABLE, Limits, examine_data
from .exam import Exam
from .sight import judge_sight
from .tuning import judge_tuning
from .verdicts import Verdicts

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


class Examination:
    def __init__(self, request: Request, verdicts: Verdicts, progress: StageProgress) -> None:
        self.request, self.verdicts, self.progress = request, verdicts, progress
        self.own = measuring.read_version(request.model)
        self.inspection = measuring.Inspection(self.own.floats.weights)
        self.versions = _versions(request, self.own.with_weights(self.inspection.weights))
        self.runs: dict[str, Outputs] = {}

    def carry_out(self) -> None:
        with Sandbox(self.request.trust_remote_code, repaired) as self.sandbox:
            self.chat = self._read_tokenizers()
            if not (self._run() and self._judge_alone()):
                self.verdicts.lines.append(NOT_RUN)
                return
            if self.request.original:
                self._judge_against_the_original()
            if self.request.adapter:
                base, tuned = self.runs["base"], self.runs.get("original", self.runs["model"])
                judge_tuning(self.exam, base, tuned, base.divergences, self.verdicts)

    def _read_tokenizers(self) -> Chat | None:
        """A model that was saved without its tokenizer gets the original's."""
        chats = []
        for version in filter(None, map(self.versions.get, ("model", "original"))):
            if (tokenizer := self.sandbox.tokenizer(version)) is not None:
                chats.append(Chat(tokenizer, version.floats.config))
        if len(chats) == 2:
            with refusing(self.request.model):
                against.judge_tokenizers(chats[0], chats[1], self.verdicts)
        return next(iter(chats), None)

    def _run(self) -> bool:
        request, verdicts = self.request, self.verdicts
        models = {role: self.sandbox.model(version) for role, version in self.versions.items()}
        self.model = model = models["model"]
        verdicts.judge(MISSING, listed("error", model.lacks, "absent, or of another shape", "不存在或形状不同"))
        if model.lacks:
            return False
        if lacks := [name for other in models.values() for name in other.lacks]:
            raise DoctorError(f"{request.original} lacks {lacks[0]}", f"{request.original} 中缺少 {lacks[0]}")
        self.stops = {*Tokenizer(ModelFolder(verdicts.target, request.model)).stop_ids}
        self.stops.update(self.chat.own_stops if self.chat else ())
        rows, positions = model.size(ALL_SIZES.vocabulary), model.size(ALL_SIZES.positions) or sys.maxsize
        with refusing(request.model):
            self.exam = Exam(self.chat, self._examine_data(rows, positions), rows, positions)
        self.samples = [sample.ids for sample in self.exam.samples]
        if (largest := max(map(max, self.samples))) >= rows:
            verdicts.judge(BEYOND_THE_TABLE, [Sighting("error", LARGEST_ID.format(id=largest, rows=rows))])
        self.runs = dict(zip(models, self._outputs_of(*models.values())))
        tokens = sum(map(len, self.samples))
        verdicts.note("run", RAN, layers=len(model.blocks), device=model.device.type, tokens=tokens)
        return True

    def _outputs_of(self, *models: Streamed) -> list[Outputs]:
        with refusing(self.request.model):
            return measuring.run_models(models, self.samples, partial(self.progress, RUNNING))

    def _examine_data(self, rows: int, positions: int) -> list[Sample]:
        if not (records := self.request.records):
            return []
        limits = Limits(self.request.length or positions, rows, self.stops)
        return examine_data(records, self.chat, limits, self.verdicts, partial(self.progress, READING_DATA))

    def _judge_alone(self) -> bool:
        outputs, verdicts = self.runs["model"], self.verdicts
        damage = self.inspection.damage(partial(self.progress, INSPECTING))
        alone.judge_weights(damage, len(self.own.floats.weights), verdicts)
        if not alone.judge_activations(outputs, self.request.dtype or self.own.dtype, verdicts):
            return False
        if not self.request.original or verdicts.has_found(FP16_OVERFLOW):
            alone.draw_headroom(outputs, verdicts)
        other = self.runs.get("original") or self.runs.get("base")
        alone.judge_prediction(self.exam, outputs, other, self.model.block_weights, verdicts)
        alone.judge_stopping(self.exam, outputs, self.stops, verdicts)
        with refusing(self.request.model):
            judge_sight(self.model, self.samples[0], verdicts)
        return True

    def _judge_against_the_original(self) -> None:
        versions, runs, verdicts = self.versions, self.runs, self.verdicts
        if broken := runs["original"].first_not_finite:
            raise DoctorError(
                f"{self.request.original} computes NaN at {broken}, so nothing can be compared with it",
                f"{self.request.original} 在 {broken} 处算出了 NaN，无法与之比较",
            )
        original, has_adapter = versions["original"], "base" in versions
        comparison = measuring.compare_weights(
            self.own, original, versions["copy"], versions.get("base", original), partial(self.progress, COMPARING)
        )
        origins = filter(None, (self.own.floats.origin, original.floats.origin))
        if any(origin.has_moved_scales for origin in origins) and against.has_moved_scales(comparison):
            verdicts.skip(WEIGHTS_DIFFER, against.MOVED_SCALES)
            if has_adapter:
                verdicts.skip(WRONG_MERGE, against.MOVED_SCALES)
            verdicts.judge(OUTPUTS_DIFFER, against.differences_in_outputs(runs, verdicts))
            return
        is_tuned = against.judge_tensors(comparison, has_adapter, verdicts)
        sightings = against.differences_in_outputs(runs, verdicts)
        # A fine-tune can be smaller than the rounding of each weight, and still show in the outputs.
        may_be_tuned = is_tuned or not (has_adapter or verdicts.has_found(WEIGHTS_DIFFER))
        if sightings and may_be_tuned and self._differs_only_in_weights(if_unknown=is_tuned):
            verdicts.skip(OUTPUTS_DIFFER, against.NOT_COMPARABLE)
            verdicts.lines.append(against.LIKE_A_TUNE)
            judge_tuning(self.exam, runs["copy"], runs["model"], runs["model"].divergences, verdicts)
            return
        verdicts.judge(OUTPUTS_DIFFER, sightings)
        if not (sightings or has_adapter or verdicts.has_found(WEIGHTS_DIFFER)):
            verdicts.lines.append(against.LIKE_A_TUNE if is_tuned else against.THE_SAME)

    def _differs_only_in_weights(self, if_unknown: bool) -> bool:
        """Whether the original's code and config, with the model's weights, compute what the model does."""
        original = self.versions["original"]
        crossed = self.sandbox.model(original.with_weights(self.own.floats.weights))
        if crossed.lacks:  # the model was converted, or has new tokens
            return if_unknown
        return against.compute_alike(self._outputs_of(self.model, crossed)[1])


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
