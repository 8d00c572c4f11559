"""Helpers with which the tests of facts build their sightings."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from glm_doctor_quant.common.text import Text

from ..facts.live import LiveModel
from ..findings import Severity
from .signature import Sighting, UnknownError, some

LiveTest = Callable[[LiveModel], Iterable[Sighting]]


def listed(severity: Severity, names: Sequence[str], en: str, zh: str) -> list[Sighting]:
    """One sighting that says what is wrong with `names`, or none if there are none."""
    return [Sighting(severity, Text(en + ": {names}", zh + "：{names}").format(names=some(names)))] if names else []


def error_if(is_proof: bool) -> Severity:
    """An error stops the job, so it takes proof that the job cannot succeed."""
    return "error" if is_proof else "warning"


def all_of(*tests: LiveTest) -> LiveTest:
    """One test from several that need different facts. It passes only if each had its facts."""

    def test(model: LiveModel) -> list[Sighting]:
        sightings: list[Sighting] = []
        unknowns = []
        for part in tests:
            try:
                sightings += part(model)
            except UnknownError as unknown:
                unknowns.append(unknown)
        if unknowns and not sightings:
            raise unknowns[0]
        return sightings

    return test
