"""The packages that a project's requirements files ask for."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress

from glm_doctor_fixes.libraries import Installed
from glm_doctor_quant.common.decoding import decode

from ...facts.target import Required

NOT_A_REQUIREMENT = re.compile(r"(?:^|\s)(?:#|--?[a-z]).*|\\$")  # pip's comments, options and continuations


def read_requirements(name: str, data: bytes, installed: Installed) -> Iterator[Required]:
    """Raises UnicodeError. A line that is a path, an address or an option of pip's is passed over."""
    from packaging.requirements import Requirement  # slow to import

    for number, line in enumerate(decode(data).splitlines(), 1):
        with suppress(ValueError):
            wanted = Requirement(NOT_A_REQUIREMENT.sub("", line).strip())
            if not wanted.marker or wanted.marker.evaluate({"extra": ""}):
                yield Required(wanted.name, f"{name}:{number}", installed.version(wanted.name), str(wanted.specifier))
