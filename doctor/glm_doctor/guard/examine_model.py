"""The examination of a loaded model. Each probe stands alone, so that a fault in one leaves the others' findings."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from torch import distributed

from glm_doctor_fixes.patches import (
    cast_at_boundary,
    keep_in_fp32,
    output_needing_gradient,
    stop_finding_unused_parameters,
)
from glm_doctor_quant.common.text import Text

from ..diagnose import diagnose, finding
from ..facts import Facts
from ..facts.environment import Environment
from ..facts.live import LiveModel
from ..findings import SEVERITIES, Finding, Report, as_warning, with_findings
from ..probes.live.code import unrepaired_code
from ..probes.live.identity import model_files
from ..probes.live.job import probe_job
from ..probes.live.packing import probe_packing
from ..probes.live.parts import Parts
from ..probes.live.placement import probe_placement
from ..probes.live.precision import probe_precision
from ..probes.live.samples import probe_samples, trainer_batches
from ..probes.live.tuning import probe_tuning
from ..probes.live.values import probe_values
from ..signatures import SIGNATURES
from ..signatures.signature import Sighting, some
from .messages import faults_reported, language, say_repaired
from .subject import Subject
from .trial_batch import with_trial

Probes = dict[str, Callable[[LiveModel], Any]]


def examine_model(subject: Subject, environment: Environment, repair: bool) -> tuple[Report, dict[str, str]]:
    parts = Parts(subject.model)
    args, trainer = subject.args, subject.trainer
    skipped: dict[str, str] = {}
    batches = [] if subject.batch is None else [subject.batch]
    dataset = None
    if trainer is not None and not subject.is_unasked and not batches:
        with faults_reported("dataset", skipped):
            batches, dataset = trainer_batches(trainer), trainer.train_dataset
    # These are probed again after a repair.
    repairable: Probes = {
        "job": lambda _: probe_job(parts, args, subject.batch, trainer, subject.is_unasked, subject.resumes),
        "tuning": lambda _: probe_tuning(parts, args),
        "precision": lambda _: probe_precision(parts, environment, getattr(trainer, "optimizer", None)),
    }
    lasting: Probes = {
        "values": lambda live: probe_values(parts, live.job),
        "placement": lambda live: probe_placement(parts, live.job),
        "packing": lambda _: probe_packing(parts),
        "samples": lambda _: probe_samples(parts, batches, subject.tokenizer, dataset),
        "unrepaired_code": lambda _: unrepaired_code(parts),
    }
    live = _probed(LiveModel(), repairable | lasting, skipped)
    repaired: list[Finding] = []
    if repair:
        with faults_reported("repairs", skipped):
            repaired.extend(_repair(subject, parts, live))
    if repaired:
        live = _probed(live, repairable, skipped)
    files: dict[str, str] = {}
    if int(os.environ.get("WORLD_SIZE") or 1) > 1 or (distributed.is_available() and distributed.is_initialized()):
        with faults_reported("files", skipped):
            files = model_files(parts)
    of_trial: list[Finding] = []
    if batches:
        with faults_reported("trial", skipped):
            live, of_trial = with_trial(parts, live, batches, skipped)
    report = diagnose(Facts(environment, live=live), language())
    # The script has got this far in this environment. `glm-doctor run` logged its findings at the start.
    of_environment = diagnose(Facts(environment), language()).findings
    findings = [found for found in report.findings if found not in of_environment]
    known = {found.id for found in findings if found.severity == "error"}
    if known:
        known.add("step-failed")
    findings += [*(found for found in of_trial if found.id not in known), *repaired]
    if not subject.is_unasked:
        findings = [*map(as_warning, of_environment), *findings]
    findings.sort(key=lambda found: SEVERITIES.index(found.severity))
    return with_findings(replace(report, skipped=report.skipped | skipped), findings), files


def _probed(live: LiveModel, probes: Probes, skipped: dict[str, str]) -> LiveModel:
    for name, probe in probes.items():
        with faults_reported(name, skipped):
            live = live.with_facts(**{name: probe(live)})
    return live


def _repair(subject: Subject, parts: Parts, live: LiveModel) -> Iterator[Finding]:
    def repaired(id: str, en: str, zh: str, names: tuple[str, ...] = ()) -> Finding:
        what = Text(en, zh).format(names=some(names))
        say_repaired(id, what)
        return replace(finding(SIGNATURES[id], [Sighting("info", what)], language()), repaired=True)

    job, precision, tuning = live.job, live.precision, live.tuning
    # All of a model in fp32 would take twice the memory, so that is the user's choice.
    in_16_bits = precision.trainable_in_fp16 + precision.trainable_in_bf16
    is_adapter = tuning.has_adapter and not tuning.unfrozen_base and not precision.those_may_be_idle
    if in_16_bits and is_adapter and job.has_arguments and job.scales_gradients:
        keep_in_fp32(parts.trainable[name] for name in in_16_bits)
        yield repaired("grad-scaler-dtype", "{names} now train in fp32", "{names} 改为以 fp32 训练", in_16_bits)
    # Under mixed precision too, because evaluation and generation run outside it.
    if norms := precision.mismatched_norms:
        for name in norms:
            cast_at_boundary(parts.modules[name])
        yield repaired("half-float-mismatch", "{names} now cast at their boundary", "{names} 会在边界转换类型", norms)
    if tuning.cut_off:
        parts.embedding.register_forward_hook(output_needing_gradient)
        yield repaired("no-gradient-path", "gradients now reach {names}", "梯度现在可以到达 {names}", tuning.cut_off)
    if job.has_arguments and job.finds_unused_parameters and tuning.checkpoints_reentrantly:
        stop_finding_unused_parameters(subject.args, subject.trainer)
        yield repaired(
            "ddp-marked-ready-twice", "set ddp_find_unused_parameters=False", "已设置 ddp_find_unused_parameters=False"
        )
