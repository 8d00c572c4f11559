"""What `verify` has concluded so far, and the report that it becomes."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from glm_doctor_quant.common.text import Language, Text

from ..diagnose import finding
from ..findings import SEVERITIES, Finding, Picture, Report, confirmed, worst
from ..signatures import SIGNATURES
from ..signatures.signature import Sighting, Signature

MOST_EVIDENCE = 4
MORE = Text("and {count:,} more", "另有 {count:,} 处")


@dataclass(frozen=True)
class Verification(Report):
    summary: list[str] = field(default_factory=list)  # what was measured, in sentences
    measurements: dict[str, Any] = field(default_factory=dict)  # the same, in numbers


class Verdicts:
    def __init__(self, target: str, checked: list[Finding]) -> None:
        """`checked` is what the files show without running anything."""
        self.target, self.checked = target, checked
        self.sightings: dict[str, list[Sighting]] = {}
        self.signatures: dict[str, Signature] = {}  # as each judge has worded it
        self.skipped: dict[str, Text] = {}
        self.lines: list[Text] = []
        self.measurements: dict[str, Any] = {}
        self.pictures: list[Picture] = []

    def judge(self, signature: Signature, sightings: Iterable[Sighting]) -> None:
        """With no sightings, the check has passed."""
        self.signatures[signature.id] = signature
        self.sightings.setdefault(signature.id, []).extend(sightings)

    def skip(self, signature: Signature, why: Text) -> None:
        self.skipped[signature.id] = why

    @property
    def has_errors(self) -> bool:
        return any(one.severity == "error" for seen in self.sightings.values() for one in seen)

    def has_found(self, *signatures: Signature) -> bool:
        ids = {id for id, seen in self.sightings.items() if seen} | {found.id for found in self.checked}
        return any(signature.id in ids for signature in signatures)

    def note(self, topic: str, sentence: Text, **values: Any) -> None:
        """A line of the summary. Its values are also the measurements of that topic."""
        self.lines.append(sentence.format(**values))
        for name, value in values.items():
            if not isinstance(value, Text):
                is_number = not isinstance(value, float) or math.isfinite(value)
                self.measurements.setdefault(topic, {})[name] = value if is_number else None  # JSON has no NaN

    def report(self, language: Language) -> Verification:
        findings = [*self.checked]
        for id in SIGNATURES:
            if not (seen := self.sightings.get(id)):
                continue
            seen = sorted(seen, key=lambda sighting: SEVERITIES.index(sighting.severity))
            if len(seen) > MOST_EVIDENCE + 1:
                seen[MOST_EVIDENCE:] = [Sighting("info", MORE.format(count=len(seen) - MOST_EVIDENCE))]
            new = finding(self.signatures[id], seen, language, "confirmed", self.target)
            if old := next((found for found in findings if found.id == id), None):
                findings[findings.index(old)] = confirmed(old, worst([old.severity, new.severity]), new.evidence)
            else:
                findings.append(new)
        findings.sort(key=lambda found: SEVERITIES.index(found.severity))
        ids = {found.id for found in findings}
        return Verification(
            findings,
            passed=[id for id in self.sightings if id not in ids and id not in self.skipped],
            skipped={id: why(language) for id, why in self.skipped.items() if id not in ids},
            pictures=self.pictures,
            summary=[line(language) for line in self.lines],
            measurements=self.measurements,
        )
