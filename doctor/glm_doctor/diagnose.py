"""Facts to findings: run each signature's tests."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Union

from glm_doctor_fixes import Defect
from glm_doctor_fixes.libraries import is_among
from glm_doctor_quant.common.text import Language, Text, verbatim

from .facts import Facts
from .facts.environment import Environment
from .facts.target import Target
from .findings import SEVERITIES, Confidence, Finding, Report, worst
from .fix_command import run_fix, why_not_fix
from .knowledge.releases import newest
from .signatures import SIGNATURES
from .signatures.model.loss import loss_curves
from .signatures.needs import MODEL_CODE, NO_TARGET, Need
from .signatures.signature import Sighting, Signature, UnknownError

THE_REST = Text("{fix} For what is left: {remedy}", "{fix}其余部分：{remedy}")


@dataclass(frozen=True)
class Skipped:
    why: Text
    leaves_a_gap: bool = True  # see `Need`


Outcome = Union[Finding, Skipped, None]  # None: it passed


def diagnose(facts: Facts, language: Language) -> Report:
    unread = [*facts.unread, *(item for target in facts.targets for item in target.unread)]
    report = Report([], facts=facts, unread=[*dict.fromkeys(unread)], pictures=[*loss_curves(facts.targets)])
    for signature in SIGNATURES.values():
        outcomes = list(_outcomes(signature, facts, language))
        findings = [outcome for outcome in outcomes if isinstance(outcome, Finding)]
        if any(found.severity != "info" for found in findings):  # a note on the environment then adds nothing
            findings = [found for found in findings if found.target or found.severity != "info"]
        skips = [outcome for outcome in outcomes if isinstance(outcome, Skipped)]
        gaps = [skip for skip in skips if skip.leaves_a_gap]
        if findings:
            report.findings.extend(findings)
        elif None in outcomes and not gaps:
            report.passed.append(signature.id)
        elif skips:
            report.skipped[signature.id] = (gaps or skips)[0].why(language)
    report.findings.sort(key=lambda found: (not SIGNATURES[found.id].comes_first, SEVERITIES.index(found.severity)))
    return report


def finding(
    signature: Signature,
    sightings: Sequence[Sighting],
    language: Language,
    confidence: Confidence = "predicted",
    target: str | None = None,
    remedy: Text | None = None,
    repair: str | None = None,
) -> Finding:
    """Only `diagnose` has the facts to name `fix`."""
    advice = dict.fromkeys(sighting.advice(language) for sighting in sightings if sighting.advice)
    evidence = tuple(dict.fromkeys(sighting.evidence(language) for sighting in sightings))
    if remedy is None and (confidence == "suspected" or not signature.has_own_remedy):
        remedy = signature.remedy_without_facts()
    return Finding(
        id=signature.id,
        severity=worst(sighting.severity for sighting in sightings),
        confidence=confidence,
        message=signature.message(language),
        evidence=evidence,
        cause=signature.cause(language),
        remedy=(" " if language == "en" else "").join([*advice, (remedy or signature.remedy)(language)]),
        area=signature.area,
        target=target,
        repair=repair,
    )


def is_hidden_cause(predicted: Finding, seen: Collection[str]) -> bool:
    """Whether a predicted failure was not seen itself, but leads to one of the ids that were."""
    return predicted.id not in seen and any(id in seen for id in SIGNATURES[predicted.id].leads_to)


def _outcomes(signature: Signature, facts: Facts, language: Language) -> Iterator[Outcome]:
    """One for each test, and each target that it is made on."""
    environment = facts.environment

    def outcome(test: Callable[[], Iterable[Sighting]], needs: Sequence[Need], target: Target = NO_TARGET) -> Outcome:
        try:
            sightings = list(test())
        except UnknownError as unknown:
            unmet = _unmet(needs, facts, target)
            return unmet if unmet and not unmet.leaves_a_gap else Skipped(unknown.text)
        if not sightings:
            return _unmet(needs, facts, target)
        if target is NO_TARGET:
            return finding(signature, sightings, language)
        return _target_finding(signature, sightings, facts, target, language)

    if signature.in_environment:
        yield outcome(partial(signature.in_environment, environment), signature.environment_needs)
    if signature.in_live_model and facts.live:
        yield outcome(partial(signature.in_live_model, facts.live), ())
    if signature.in_target:
        for target in facts.targets:
            yield outcome(partial(signature.in_target, environment, target), signature.target_needs, target)
    for target in facts.targets:
        if defects := [defect for defect in target.defects if defect.id == signature.id]:
            sightings = [_defect_sighting(signature, defect, facts, target) for defect in defects]
            safe = all(defect.safe for defect in defects if defect.repair)
            yield _target_finding(signature, sightings, facts, target, language, safe)
        elif signature.in_code or signature.code_needs:
            yield _unmet(signature.code_needs or MODEL_CODE, facts, target)


def _unmet(needs: Sequence[Need], facts: Facts, target: Target) -> Skipped | None:
    need = next((need for need in needs if not need.is_met(facts.environment, target)), None)
    return Skipped(need.why_not, need.leaves_a_gap) if need else None


def assumed_release(environment: Environment) -> str | None:
    """Where transformers is not installed, code is judged for the release that the user would get today."""
    return None if environment.has("transformers") else newest("transformers")


def _defect_sighting(signature: Signature, defect: Defect, facts: Facts, target: Target) -> Sighting:
    environment = facts.environment
    place = f"{target.place_in_project}{defect.place}: {defect.code}"
    releases = signature.affected_releases(defect.form)
    if releases and not is_among(assumed_release(environment) or environment.packages["transformers"], releases):
        # `fix` repairs it all the same, so that the folder works on every stack.
        return Sighting("info", verbatim(f"{place} (transformers {releases})"), repair=defect.repair)
    usual = signature.in_code(environment, target) if callable(signature.in_code) else signature.in_code or "error"
    return Sighting(defect.severity or usual, verbatim(place), defect.advice, defect.repair)


def _target_finding(
    signature: Signature,
    sightings: Sequence[Sighting],
    facts: Facts,
    target: Target,
    language: Language,
    safe: bool = True,
) -> Finding:
    repair = next((sighting.repair for sighting in sightings if sighting.repair), None)
    command = None
    if repair is None:
        remedy = next((sighting.remedy for sighting in sightings if sighting.remedy), signature.remedy)
    elif (command := run_fix(target, facts.targets, facts.environment.python, safe, repair)) is None:
        remedy = why_not_fix(target)
        repair = None
    elif all(sighting.repair for sighting in sightings):
        remedy = command
    else:
        remedy = THE_REST.format(fix=command, remedy=signature.remedy)
    found = finding(signature, sightings, language, target=target.name, remedy=remedy, repair=repair)
    return replace(found, step=command(language)) if command else found
