"""`check` says that a defect affects a release of transformers exactly where that release fails on it.

The installed release is run. The others are held against what they were recorded to do.
"""

import re
from functools import cache
from importlib.metadata import version

import pytest
from packaging.version import Version

from glm_doctor.signatures import SIGNATURES
from support.outcomes import WORKS, outcome_of
from support.ranges import CASES, recorded
from support.sites import Venv
from support.using import found, installed

each_case = pytest.mark.parametrize("case", CASES, ids=str)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @cache
    def make(case):
        parent = tmp_path_factory.mktemp("case")
        return case.lay_out(parent / parent.name)  # transformers 4 caches code by the folder's name

    return make


@pytest.fixture(scope="module")
def site_with(tmp_path_factory):
    return cache(lambda release: Venv(tmp_path_factory.mktemp("site"), transformers=release))


def assert_agree(case, release, outcome, severity):
    is_another_defect = case.or_else and re.match(case.or_else, outcome)
    assert outcome == WORKS or case.is_shown_by(outcome) or is_another_defect, f"on {release}: {outcome}"
    expected = ("error", "warning") if case.is_shown_by(outcome) else ("info",)
    assert severity in expected, f"on {release}: {outcome}"


def around_changes(outcomes):
    """The first release, the last, and the two on either side of each change."""
    releases = sorted(outcomes, key=Version)
    chosen = {releases[0], releases[-1]}
    for before, after in zip(releases, releases[1:]):
        if outcomes[before] != outcomes[after]:
            chosen |= {before, after}
    return sorted(chosen, key=Version)


@each_case
def test_on_the_installed_release(folder_of, case):
    release, outcome = version("transformers"), outcome_of(case.journey, folder_of(case))
    if outcome is None or (case.model == "okapi-cache" and installed("transformers", "<4.36")):
        pytest.skip("this stack has no such feature")
    assert_agree(case, release, outcome, found(folder_of(case))[case.id])
    assert case.is_shown_by(outcome) == case.is_shown_by(recorded()[str(case)].get(release, outcome))


@each_case
def test_on_the_recorded_releases(folder_of, site_with, case):
    outcomes = recorded()[str(case)]
    assert {case.is_shown_by(outcome) for outcome in outcomes.values()} == {True, False}, "record both sides"
    for release in around_changes(outcomes):
        assert_agree(case, release, outcomes[release], site_with(release).severities(folder_of(case))[case.id])


def ranges_of(signature):
    ranges = [signature.affects] if isinstance(signature.affects, str) else signature.affects.values()
    return set(ranges) - {""}


@pytest.mark.parametrize("id", [id for id, signature in SIGNATURES.items() if ranges_of(signature)])
def test_each_range_has_a_case(folder_of, site_with, id):
    """On a release that a defect does not affect, the evidence states its range."""
    cases = (case for case in CASES if case.id == id)
    findings = (site_with(release).findings(folder_of(case))[id] for case in cases for release in ("4.20.0", "9.0.0"))
    evidence = [line for finding in findings for line in finding["evidence"]]
    stated = set(re.findall(r"\(transformers (\S+)\)$", "\n".join(evidence), re.MULTILINE))
    assert stated == ranges_of(SIGNATURES[id]), "add a case to support/ranges.py, and run tools/record_ranges.py"
