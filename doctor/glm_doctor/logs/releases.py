"""A log does not say which release is installed, so advice from the libraries' history gets that from the facts."""

from __future__ import annotations

import re
from dataclasses import replace

from glm_doctor_fixes.libraries import Installed
from glm_doctor_quant.common.text import Language, Text

from ..facts.environment import Environment
from ..findings import Finding
from ..signatures.library_changes import SIGNATURES
from .result import LogReport

# Up to the end of the first sentence that names a release.
DATED = re.compile(r"\b([a-z_]+) \d+\.\d+.*?(?:\. |。)")
YOU_HAVE = Text("You have {library} {version}. ", "当前安装的是 {library} {version}。")


def with_installed_releases(report: LogReport, environment: Environment, language: Language) -> LogReport:
    installed, ids = Installed(environment.python.path), {signature.id for signature in SIGNATURES}

    def add(sentence: re.Match[str]) -> str:
        version = installed.version(sentence[1])
        return sentence[0] + (YOU_HAVE.format(library=sentence[1], version=version)(language) if version else "")

    def dated(found: Finding) -> Finding:
        is_from_the_log = found.id in ids and found.confidence == "suspected"
        return replace(found, remedy=DATED.sub(add, found.remedy, count=1)) if is_from_the_log else found

    return replace(report, findings=[*map(dated, report.findings)])
