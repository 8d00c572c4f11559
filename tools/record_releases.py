"""Write glm_doctor/knowledge/releases.json, the releases that a package plan chooses from.

    python tools/record_releases.py FOLDER

FOLDER/NAME/VERSION holds each release, as `pip install --no-deps --target` leaves it.
Take the last of each minor series.
"""

import json
import re
import sys
from importlib.metadata import Distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from glm_doctor.knowledge.releases import PLANNED, RECORDED
from glm_doctor.probes.environment.packages import model_types
from glm_doctor_fixes.libraries.installed import Installed, canonical


def describe(folder):
    distribution = Distribution.at(next(folder.glob("*.dist-info")))
    requirements = map(Requirement, distribution.requires or ())
    release = {"python": distribution.metadata["Requires-Python"] or ""}
    for needed in requirements:
        if canonical(needed.name) in PLANNED and (not needed.marker or needed.marker.evaluate({"extra": ""})):
            release[canonical(needed.name)] = str(needed.specifier)
    binaries = [path.stem for path in folder.glob("bitsandbytes/libbitsandbytes_cuda*.so")]
    cuda = sorted({re.search(r"cuda\d+", name)[0] for name in binaries})
    return {**release, "binaries": " ".join(cuda)} if cuda else release


def main(root):
    releases = {}
    first_in = {}
    for package in sorted(Path(root).iterdir()):
        for folder in sorted(package.iterdir(), key=lambda folder: Version(folder.name)):
            releases[f"{package.name} {folder.name}"] = describe(folder)
            if package.name == "transformers":
                known = {name for names in first_in.values() for name in names.split()}
                first_in[folder.name] = " ".join(sorted(model_types(Installed((str(folder),))) - known))

    def rows(table):
        return ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table.items() if value)

    RECORDED.write_text(f'{{"releases": {{\n{rows(releases)}\n}}, "model_types": {{\n{rows(first_in)}\n}}}}\n')


if __name__ == "__main__":
    main(*sys.argv[1:])
