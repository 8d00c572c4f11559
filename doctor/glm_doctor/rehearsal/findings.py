"""What failed in a rehearsal, beside what `check` predicts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from glm_doctor_quant.common.text import Language, Text

from ..diagnose import is_hidden_cause
from ..findings import Finding, Report, confirmed
from ..signatures import SIGNATURES
from ..signatures.live.learning import STEP_FAILED, WRONG_RESULT
from ..signatures.model.files import TOKENIZER_OF_ANOTHER_MODEL
from .host import Stage

AT_STAGE = Text("rehearsal: {stages}", "演练阶段：{stages}")


def rehearsal_findings(target: str, stages: Sequence[Stage], checked: Report, language: Language) -> list[Finding]:
    """Each failure once, with its stages, and below any cause of it that only `check` sees."""
    predicted = {found.id: found for found in checked.findings if found.target in (None, target)}
    seen: dict[str, list[tuple[str, Finding]]] = {}
    for stage in stages:
        for found in stage.findings:
            seen.setdefault(found.id, []).append((stage.name, found))
    findings = []
    for id, cases in seen.items():
        where = AT_STAGE.format(stages=", ".join(stage for stage, _ in cases))(language)
        evidence = (where, *dict.fromkeys(line for _, found in cases for line in found.evidence))
        if id in predicted:
            found = confirmed(predicted[id], "error", evidence)
        else:
            found = replace(cases[-1][1], severity="error", confidence=cases[0][1].confidence, evidence=evidence)
        findings.append(replace(found, target=target))
    unseen = [found for id, found in predicted.items() if found.severity == "error" and id not in seen]
    # With random weights, no stage can tell that a tokenizer which loads is another model's.
    causes = [found for found in unseen if found.id == TOKENIZER_OF_ANOTHER_MODEL.id or is_hidden_cause(found, seen)]
    if STEP_FAILED.id in seen or WRONG_RESULT.id in seen:  # which name no cause, so what `check` predicts may be it
        findings += [found for found in unseen if found not in causes]
    explained = {id for found in causes for id in SIGNATURES[found.id].leads_to}
    return [*causes, *(found for found in findings if found.id not in explained or found.confidence == "confirmed")]
