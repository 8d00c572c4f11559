"""Examine a project's scripts, commands and arguments a batch at a time, and the model code that it carries."""

from __future__ import annotations

import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from glm_doctor_fixes import (
    HELPER_PREFIX,
    SETTINGS_FILES,
    Context,
    Project,
    Survey,
    TooDeepError,
    batches,
    forgetting,
    is_script,
    may_hold_arguments,
    model_code_files,
    scripts_that_matter,
)
from glm_doctor_fixes.libraries import Installed

from ...facts.target import Required, Target
from ...facts.unread import Kind, Unread
from .model_folder import ModelFolder
from .requirements import read_requirements
from .surroundings import Surroundings
from .tree import REQUIREMENTS, Tree


def with_tree(target: Target, tree: Tree, model: ModelFolder | None, others: Collection[Path]) -> Target:
    """`others` are the user's other targets, which are examined by themselves."""
    root = Path(target.directory).resolve()
    inside = [other.relative_to(root).as_posix() for other in others if other != root and other.is_relative_to(root)]

    def is_own(name: str) -> bool:
        return not any(f"{name}/".startswith(f"{other}/") for other in inside)

    names = {name for name in tree.files if is_own(name) and not posixpath.basename(name).startswith(HELPER_PREFIX)}
    unread = [(kind, name) for kind, name in tree.unread if is_own(name)]
    for folder, files in model_code_by_folder({name: tree.files[name] for name in tree.files if is_own(name)}):
        names -= {posixpath.join(folder, name) for name in files}
        if folder:  # the root's is the target's own code
            target = _with_carried_code(target, folder, files, unread)
    settings = (name for name in tree.files if posixpath.basename(name) in SETTINGS_FILES)
    names -= {name for name in settings if not may_hold_arguments(tree.files[name])}
    surroundings = Surroundings(root, model)
    target = with_files(target, tree.files, names, surroundings)
    models = {root / name: None for name in tree.models} | dict.fromkeys(surroundings.found)
    unread += [("no-model", name) for name in surroundings.absent]
    return replace(
        target,
        models=tuple(str(path) for path in models if path not in others),
        unread=(*target.unread, *(Unread(kind, name, target.name) for kind, name in unread)),
    )


def model_code_by_folder(files: Mapping[str, bytes]) -> Iterator[tuple[str, dict[str, bytes]]]:
    folders: dict[str, dict[str, bytes]] = defaultdict(dict)
    for name, data in files.items():
        folder, own_name = posixpath.split(name)
        folders[folder][own_name] = data
    return ((folder, code) for folder, own in folders.items() if (code := model_code_files(own)))


def _with_carried_code(target: Target, folder: str, files: dict[str, bytes], unread: list[tuple[Kind, str]]) -> Target:
    with forgetting():
        code = Survey(files, Context(target.context.libraries))
        unknown = {*code.unknown_code, *code.unknown_classes()} if code.model_files else files
        unread += [("unknown-code", f"{folder}/{name}") for name in sorted(unknown) if ".py" in name]
        if not code.model_files:
            return target
        defects = [replace(defect, file=f"{folder}/{defect.file}") for defect in code.defects]
        stale = [f"{folder}/{name}" for name in code.stale]
        return replace(
            target,
            defects=(*target.defects, *defects),
            stale=(*target.stale, *stale),
            passed_over={**target.passed_over, **{f"{folder}/{name}": why for name, why in code.unreadable.items()}},
            carried_code=(*target.carried_code, folder) if defects or stale else target.carried_code,
        )


def with_files(target: Target, files: Mapping[str, bytes], names: Collection[str], around: Surroundings) -> Target:
    """Examine the files of these `names`. The other `files` are only looked into."""
    project = Project(files, Installed(target.context.libraries))
    lists = sorted(name for name in names if REQUIREMENTS.fullmatch(name))
    idle = {*filter(is_script, names)} - scripts_that_matter(files) if len(names) > 1 else set()
    faults: dict[str, str] = {}
    required: list[Required] = []
    for name in lists:
        try:
            required += read_requirements(name, files[name], project.installed)
        except UnicodeError as error:
            faults[name] = str(error)
    for batch in batches(files, idle):
        faults |= Survey(batch).unreadable  # which builds no tree
    for batch in batches(files, {*names} - idle - {*lists}):
        try:
            target = _with_batch(target, batch, project, around)
        except (TooDeepError, RecursionError):
            for name, data in batch.items():
                try:
                    target = _with_batch(target, {name: data}, project, around)
                except (TooDeepError, RecursionError):
                    faults[name] = "nested too deeply"
    return replace(
        target,
        scripts=(*target.scripts, *sorted(idle - faults.keys())),
        passed_over={**target.passed_over, **faults},
        required=(*target.required, *required) if project.installed.path else (),
    )


def _with_batch(target: Target, batch: dict[str, bytes], project: Project, around: Surroundings) -> Target:
    context = around.added_to(target.context, Survey(batch, target.context, project).loads)
    code = Survey(batch, context, project)
    target = with_scripts(replace(target, context=context), code)
    return replace(
        target,
        defects=(*target.defects, *code.defects),
        passed_over={**target.passed_over, **dict(code.passed_over())},
    )


def with_scripts(target: Target, code: Survey) -> Target:
    """What the scripts and arguments of `code` show, apart from their defects."""
    deepspeed = [
        Required("deepspeed", place, code.installed.version("deepspeed"), is_setting=True, is_used=is_arguments_file)
        for place, is_arguments_file in code.deepspeed_settings
    ]
    several = (Unread("several-models", name, target.name) for name in code.with_several_models)
    return replace(
        target,
        scripts=(*target.scripts, *code.script_names),
        script_imports=tuple(sorted({*target.script_imports, *code.script_imports})),
        bitsandbytes_bits=target.bitsandbytes_bits or code.bits_loaded,
        cuda_calls=(*target.cuda_calls, *code.cuda_calls),
        widens_model=(*target.widens_model, *code.widens_model),
        required=(*target.required, *deepspeed),
        unread=(*target.unread, *several),
    )
