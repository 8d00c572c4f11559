"""Add to tests/support/ranges.json what the installed transformers does with each defect that has a range.

    python tools/record_ranges.py [WORD...]

Run it with the Python of each stack. With words, it runs only the cases that have one of them in their name.
To record a release between the stacks, such as one on either side of a new bound, take the nearest stack and run:

    python -m pip install --target FOLDER transformers==RELEASE "numpy<2"
    PYTHONPATH=FOLDER python tools/record_ranges.py ID
"""

import contextlib
import io
import json
import os
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from packaging.version import Version


def record(scratch, words):
    from support.models import lay_out, repair
    from support.outcomes import WORKS, outcome_of
    from support.ranges import CASES, RECORD, recorded

    release, seen = version("transformers"), {}
    for number, case in enumerate(CASES):
        if words and not any(word in str(case) for word in words):
            continue
        with contextlib.redirect_stdout(io.StringIO()):
            outcome = outcome_of(case.journey, case.lay_out(scratch / f"case{number}"))
            if outcome not in (WORKS, None):
                control = outcome_of(case.journey, repair(lay_out(case.model, scratch / f"repaired{number}")))
            else:
                control = outcome
        if control == WORKS:
            seen[str(case)] = {release: outcome}
            print(f"{release} {case}: {outcome}")
        else:
            print(f"{release} {case}: not recorded, because the repaired model gives: {control or 'no such feature'}")

    earlier, table = recorded(), {}
    for name in map(str, CASES):
        outcomes = earlier.get(name, {}) | seen.get(name, {})
        table[name] = {release: outcomes[release] for release in sorted(outcomes, key=Version)}
    RECORD.write_text(json.dumps(table, indent=1) + "\n", encoding="utf-8")


def main():
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(HF_HOME=scratch, HF_HUB_OFFLINE="1")  # before transformers is imported
        record(Path(scratch), sys.argv[1:])


if __name__ == "__main__":
    main()
