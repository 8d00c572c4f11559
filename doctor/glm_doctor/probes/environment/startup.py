"""Which modules a job imports as it starts, through every library and the standard one.

This reads a thousand files, so it is asked only about a local file that has the name of an installed module.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator

from glm_doctor_fixes.libraries import Api, Installed, absolute, read_if_possible

from ...knowledge.libraries import MAIN
from .imports import ENTRY_POINTS, imports_in, split_names

# Python has these before it looks at the script's folder. `test` is the standard library's own tests.
NEVER_HIDDEN = ("abc", "codecs", "encodings", "genericpath", "io", "ntpath", "os", "posixpath", "site", "stat", "test")
WIDELY = 4  # no job gets by without a module that so many others import


def imported_at_start(installed: Installed, wanted: Collection[str]) -> dict[str, bool]:
    """Those of `wanted` that are, each with whether the job is sure to use it, and so fails on another file."""
    wanted, importers = {*wanted}.difference(NEVER_HIDDEN), Counter[str]()
    waiting, api, used = [*ENTRY_POINTS, "torch"], Api(installed), set[str]()
    seen = {*waiting}

    def is_entered(guard: str) -> bool:
        """Other tests than those for a package's presence may be false here."""
        return guard in MAIN and installed.version(guard) is not None

    for module in waiting:
        if used == wanted or not (file := installed.source(module)):
            continue
        sure = [*imports_in(str(file), is_entered)]
        # A test for a package finds the local file too.
        guarded = imports_in(str(file), lambda guard: any(name.startswith(guard) for name in wanted))
        for spelling, names in dict.fromkeys((*sure, *guarded)):
            imported = absolute(spelling, module, str(file))
            top = imported.partition(".")[0]
            if top in wanted and top != module.partition(".")[0]:
                importers[top] += 1
                if (
                    names
                    or top != imported
                    or importers[top] >= WIDELY
                    or _is_used_at_once(read_if_possible(file), top)
                ):
                    used.add(top)
            if (spelling, names) in sure:
                others = [other for other in _modules_run(api, imported, split_names(names)) if other not in seen]
                seen.update(others)
                waiting += others
    return {name: name in used for name in importers}


def _modules_run(api: Api, module: str, names: list[str]) -> Iterator[str]:
    parts = module.split(".")
    yield from (".".join(parts[:end]) for end in range(1, len(parts) + 1))
    package = api.installed.find(module)
    if not (names and package and package.folders):
        return
    files = api.installed.listing(package.folders[0])
    yield from (f"{module}.{name}" for name in names if name in files or f"{name}.py" in files)
    outline = api.installed.outline(module)
    if outline and outline.is_lazy and (lazy := api.module(module)):
        yield from (home.rpartition(".")[0] for name in names for home in lazy.imports.get(name, ()))


def _is_used_at_once(code: str, module: str) -> bool:
    """Outside any function: on an unindented line that is no `def`, whose annotations may never be worked out."""
    alias = re.search(rf"^import {module} as (\w+)", code, re.M)
    use = rf"^(?:class \w+\(|@|\w+(?:: [^=\n]+)? = (?:[\w.]+\()*){alias[1] if alias else module}\.\w"
    return re.search(use, code, re.M) is not None
