"""Training arguments that the installed libraries do not take, in JSON and YAML files."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection, Iterator
from contextlib import suppress

from ...editing.document import Document, Entry, UnparsableError
from ...folder import Folder
from ...repair import Defect, Severity, setting_defect
from .accepted import FICKLE, FICKLE_WORD, ID, Accepted, in_project, is_declared
from .frameworks import keys_of_its_framework

USUAL = {"output_dir", "learning_rate", "num_train_epochs", "max_steps", "per_device_train_batch_size", "save_steps"}


def may_hold_arguments(data: bytes) -> bool:
    """A quick test, for a folder with thousands of data files."""
    letters = data.replace(b"\0", b"")  # of UTF-16
    return any(name.encode() in letters for name in USUAL)


def in_files(folder: Folder) -> Iterator[Defect]:
    for name, document in folder.documents.items():
        if posixpath.basename(name).startswith("tokenizer") or not any(word in document.text for word in USUAL):
            continue
        if "model_type" not in document.settings:
            with suppress(UnparsableError):
                yield from _in_document(folder, document)


def _in_document(folder: Folder, document: Document) -> Iterator[Defect]:
    if not (accepted := Accepted.by(folder)):
        return
    lacking = accepted.changed.keys() - accepted.names
    if not (FICKLE_WORD.search(document.text) or any(name in document.text for name in lacking)):
        return
    # YAML can take keys from another mapping, and some readers fill in `${key}`.
    cited = {*re.findall(r"(\w+)\}", document.text)} if "${" in document.text else set()
    for table in document.tables:
        if USUAL & table.keys():
            fixed = table.keys() if "<<:" in document.text else cited
            yield from _in_table(accepted, document, table, fixed)


def _in_table(
    accepted: Accepted,
    document: Document,
    table: dict[str, Entry],
    fixed: Collection[str],
) -> Iterator[Defect]:
    """The keys in `fixed` are left to the user."""
    given = {key: entry.value for key, entry in table.items()}
    taken = keys_of_its_framework(accepted.folder, document, table)
    refused = [key for key in table if key not in taken and accepted.refuses(key, given[key])]
    known = [key for key in refused if key in FICKLE or key in accepted.changed]
    # Other keys show that a framework reads them. It may give a removed one a meaning of its own.
    is_plain = bool(known) and all(key in known or is_declared(accepted.folder, key) for key in refused)
    for name in known:
        if not (is_plain or name in FICKLE) or is_declared(accepted.folder, name):
            continue
        entry, update = table[name], accepted.update(name, given)
        is_read = any(name in found.read for found in in_project(accepted.folder, name))
        edits = []
        if update and not (is_read or name in fixed or isinstance(update.value, list)):
            edits = [document.rename(entry, update.name) if update.name else document.remove(entry)]
            if update.value is not ...:
                edits.append(document.replace(entry, update.value))
        safe = not edits or (is_plain and update is not None and update.safe)
        severity: Severity = "error" if is_plain else "warning"
        words = accepted.advice(name, bool(edits) and safe and document.can_take(edits))
        yield setting_defect(ID, document, entry, *edits, safe=safe, severity=severity, advice=words)
