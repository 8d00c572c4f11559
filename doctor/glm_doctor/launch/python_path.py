"""The variables under which any Python can import our code. `site/sitecustomize.py` reads them."""

from __future__ import annotations

import os
from importlib.util import find_spec
from pathlib import Path

from .site.sitecustomize import OURS, REQUIREMENTS


def environment_with_our_code() -> dict[str, str]:
    specs = filter(None, map(find_spec, (*OURS, *REQUIREMENTS)))
    # The folder that holds each package or module.
    homes = (Path(spec.origin).parents[1 if spec.submodule_search_locations else 0] for spec in specs if spec.origin)
    python_path = filter(None, (str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH")))
    return {
        **os.environ,
        "GLM_DOCTOR_HOMES": os.pathsep.join(dict.fromkeys(map(str, homes))),
        "PYTHONPATH": os.pathsep.join(python_path),
    }
