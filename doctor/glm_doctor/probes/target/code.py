"""What a target's Python files hold: their defects, their imports, and what cannot be read."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from glm_doctor_fixes.editing.document import UnparsableError
from glm_doctor_fixes.editing.source import Source, last_name, nodes
from glm_doctor_fixes.folder import HELPER_PREFIX, Folder, auto_map_references, file_and_class, relative_imports
from glm_doctor_fixes.plan import reported_defects, stale_files
from glm_doctor_fixes.repairs.quantization import FILE as QUANTIZATION_FILE
from glm_doctor_fixes.repairs.quantization import unrecognised_quantization
from glm_doctor_fixes.repairs.scripts.arguments import FICKLE_WORD
from glm_doctor_fixes.repairs.scripts.flow import certain_bits, is_conditional, model_loads
from glm_doctor_quant.checkpoint.files.settings import setting
from glm_doctor_quant.common.text import Text, verbatim

from ...facts.target import Target
from .vocabulary import ABSENT

EMPTY = Text("empty", "内容为空")


def with_code(target: Target, folder: Folder, references: list[str]) -> Target:
    files = {reference: file_and_class(reference)[0] for reference in references}
    elsewhere = {
        reference.partition("--")[0]
        for reference, file in files.items()
        if "--" in reference and file not in folder.files
    }
    entries = {file for reference, file in files.items() if "--" not in reference} | folder.model_files
    sources = [folder.sources[file] for file in sorted(entries) if file in folder.sources]
    needed = entries | {f"{node.module}.py" for source in sources for node in relative_imports(source)}
    defects = reported_defects(folder)
    # `fix` writes these if they are absent, and they have findings of their own.
    supplied = {QUANTIZATION_FILE, *(file for file in needed if file.startswith(HELPER_PREFIX))}
    unreadable = dict.fromkeys(sorted(needed - folder.files.keys() - supplied), ABSENT)
    unreadable.update({file: verbatim(error) for file, error in folder.unreadable.items() if file in needed})
    unreadable.update({source.name: EMPTY for source in sources if not source.tree.body})
    unrecognised = {*folder.unrecognised, *(source.name for source in sources if source.name not in folder.model_files)}
    unrecognised -= unreadable.keys()
    if unrecognised_quantization(folder):
        unrecognised.add(QUANTIZATION_FILE)
    return replace(
        target,
        scripts=tuple(script.name for script in folder.scripts),
        code_files=tuple(sorted(folder.model_files)),
        imports=tuple(sorted({*target.imports, *(name for source in sources for name in top_imports(source))})),
        defects=defects,
        unrecognised=tuple(sorted(unrecognised)),
        unknown_classes=tuple(sorted({*_unknown_classes(folder, references, needed)} - unrecognised)),
        has_modeling_code=bool(folder.model_code),
        has_tokenizer_code=bool(folder.tokenizers),
        unreadable=unreadable,
        passed_over={name: cause for name, cause in _passed_over(folder) if name not in needed},
        code_elsewhere=tuple(sorted(elsewhere)),
        stale=tuple(stale_files(folder)),
        absent_helpers=tuple(sorted(supplied - folder.files.keys() - {QUANTIZATION_FILE})),
    )


def _unknown_classes(folder: Folder, references: list[str], needed: set[str]) -> Iterator[str]:
    """What no repair looks at, although the model is known: a class of its own, or more layers, as for images."""
    yield from folder.unknown_companions
    absent = folder.absent_tokenizer_classes
    for file, name in map(file_and_class, references):
        if file in folder.model_files and (file, name) not in (*folder.known_classes, *absent):
            yield f"{file}: {name}"
    for file in needed & folder.sources.keys() - folder.model_files - {QUANTIZATION_FILE, "quantizer.py"}:
        classes = nodes(folder.sources[file].tree, ast.ClassDef)
        if any(last_name(base) == "Module" and "Norm" not in cls.name for cls in classes for base in cls.bases):
            yield file


def _passed_over(folder: Folder) -> Iterator[tuple[str, str]]:
    """The scripts and arguments that cannot be read, each with the cause."""
    yield from folder.unreadable.items()
    for document in (document for document in folder.documents.values() if FICKLE_WORD.search(document.text)):
        try:
            document.tables  # noqa: B018
        except UnparsableError as error:
            yield document.name, error.cause


def auto_map(settings: dict[str, Any], path: Path) -> list[str]:
    if not isinstance(settings.get("auto_map"), list):
        setting(settings, "auto_map", dict, path)  # to refuse anything else
    return auto_map_references(settings)


def outside_imports(scripts: list[Source], directory: Path) -> set[str]:
    """What they import, other than their neighbours."""
    names = {name for script in scripts for name in top_imports(script)}
    return {name for name in names if not (directory / name).is_dir() and not (directory / f"{name}.py").is_file()}


def top_imports(source: Source) -> set[str]:
    """The packages that the file cannot be imported without."""
    plain = [node for node in source.tree.body if isinstance(node, (ast.Import, ast.ImportFrom))]
    names = [alias.name for node in plain if isinstance(node, ast.Import) for alias in nodes(node, ast.alias)]
    names += [node.module for node in plain if isinstance(node, ast.ImportFrom) and node.module and not node.level]
    return {name.replace("torch.utils.tensorboard", "tensorboard").partition(".")[0] for name in names}


def bits_loaded(folder: Folder) -> int:
    loads = (
        (script, load) for script in folder.scripts for load in model_loads(script) if not is_conditional(script, load)
    )
    return max((certain_bits(script, load) for script, load in loads), default=0)
