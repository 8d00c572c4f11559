"""Which files of a project can matter to a finder, and which are parsed together."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from ..editing.memory import forgetting
from .files import is_script

BATCH_BYTES = 128 << 10  # of code. Its trees and their indexes take about 200 times that.
# A script that names none of these, and imports none that does, has nothing for a finder.
OF_INTEREST = re.compile(
    rb"t(?:ransformers|orch|rl\b|okenizer)|peft|accelerat|datasets|huggingface_hub|pydantic|from_pretrained|autocast|cuda"
    rb"|train\w*_args"
)
IMPORT = re.compile(rb"^[ \t]*(?:from|import)[ \t]+([^\n(#;]*(?:\([^()]*\))?)", re.M)


def scripts_that_matter(files: Mapping[str, bytes]) -> set[str]:
    scripts = [*filter(is_script, files)]
    found = {name for name in scripts if not name.lower().endswith(".py") or OF_INTEREST.search(files[name])}
    importers = defaultdict(list)
    for name in {*scripts} - found:
        for word in {*re.findall(rb"[\w\x80-\xff]+", b" ".join(IMPORT.findall(files[name])))}:
            importers[word.decode(errors="replace")].append(name)
    waiting = [*found]
    for name in waiting:
        module = posixpath.basename(name.removesuffix("/__init__.py").removesuffix(".py"))
        waiting += importers.pop(module, ())
    return {*waiting}


def batches(files: Mapping[str, bytes], names: Iterable[str]) -> Iterator[dict[str, bytes]]:
    """Folder by folder, and the scripts first: what is learned from them helps with the files of arguments.

    The trees of one batch are freed when the next is asked for.
    """
    groups: list[dict[str, bytes]] = []
    size = BATCH_BYTES
    for name in sorted(names, key=lambda name: (not is_script(name), posixpath.split(name))):
        size += len(files[name])
        if size >= BATCH_BYTES:
            groups.append({})
            size = len(files[name])
        groups[-1][name] = files[name]
    for batch in groups:
        with forgetting():
            yield batch
