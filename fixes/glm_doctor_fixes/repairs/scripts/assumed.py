"""Where transformers is not installed: the plain imports and keywords that today's release lacks, by its history.

Nothing is rewritten, because the script may be meant for an older release in another environment.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from ...editing.source import Source, nodes
from ...folder import Folder
from ...libraries import advice
from ...libraries.history import changes, span_of_import
from ...repair import Defect
from .calls import OF_OTHERS, OF_TRAINER
from .edits import BY_HAND, report
from .flow import origin
from .guards import allows_for_versions

LIBRARY = "transformers"


def gone_by_today(folder: Folder) -> Iterator[Defect]:
    if not folder.installed.path or folder.installed.has_module(LIBRARY):
        return
    for script in folder.scripts:
        if LIBRARY in script.text and not folder.project.module_file(script.name, LIBRARY):
            yield from _imports(script)
            yield from _keywords(script)


def _imports(script: Source) -> Iterator[Defect]:
    for node in nodes(script.tree, ast.ImportFrom):
        if node.level or str(node.module).partition(".")[0] != LIBRARY:
            continue
        for alias in node.names:
            path = f"{node.module}.{alias.name}"
            span = span_of_import(path)
            if span and span.last and not allows_for_versions(script, node):
                home = next(advice.known_homes(str(node.module), alias.name), None)
                words = advice.sentences(advice.when(path, LIBRARY, span), advice.instead_of_import(path, home, span))
                yield report("removed-import", script, node, BY_HAND, words)


def _keywords(script: Source) -> Iterator[Defect]:
    for call in nodes(script.tree, ast.Call):
        library, _, name = origin(script, call.func).partition(".")
        if library != LIBRARY or not name.isidentifier():
            continue
        owner = f"{name}()"
        id = OF_TRAINER if name.endswith(("Trainer", "TrainingArguments")) else OF_OTHERS
        for keyword in call.keywords:
            span = changes(LIBRARY, owner).get(keyword.arg or "")
            if span and span.last and not allows_for_versions(script, call):
                gone = advice.when(f"{name}({keyword.arg}=...)", LIBRARY, span)
                words = advice.sentences(gone, advice.instead_of_keyword(LIBRARY, owner, str(keyword.arg)))
                # The others take any keyword, and may only ignore it.
                yield report(id, script, keyword, BY_HAND, words, "error" if id == OF_TRAINER else "warning")
