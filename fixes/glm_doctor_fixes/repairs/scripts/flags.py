"""Options of a launch command that reach TrainingArguments, and that the installed transformers does not take."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from ...editing.commands import Commands
from ...editing.document import Entry
from ...editing.scopes import declared_options
from ...editing.source import Source, calls, nodes
from ...folder import Folder
from ...project.exports import Meaning
from ...project.files import Project
from ...repair import Defect, Severity, repair_list, setting_defect
from .accepted import FICKLE, ID, Accepted
from .flow import only_value
from .guards import allows_for_versions
from .leftovers import ARGUMENT_CLASS
from .lineage import lineage_of, meaning_in

REPAIRS, repair = repair_list()
MOST_IMPORTED = 40  # files that are searched for a script's parser


@dataclass(frozen=True)
class Parsing:
    """What one file does with the command line."""

    classes: list[Meaning]  # that it gives to HfArgumentParser
    options: set[str]  # that it declares, as fields or for argparse
    attributes: set[str]
    has_own_way: bool  # it parses with something else, or changes the arguments first
    is_lenient: bool  # it passes over unknown options


def _parsing(script: Source) -> Parsing:
    parsers = calls(script.tree, "HfArgumentParser", "TrlParser")
    given = (
        only_value(script, value) for call in parsers for value in (*call.args[:1], *(k.value for k in call.keywords))
    )
    classes = [cls for value in given for cls in getattr(value, "elts", [value])]
    attributes = nodes(script.tree, ast.Attribute)
    changes_argv = any(node.attr == "argv" and not isinstance(node.ctx, ast.Load) for node in attributes)
    return Parsing(
        [meaning_in(script, cls) for cls in classes if not allows_for_versions(script, cls)],
        {*declared_options(script.tree)},
        {node.attr for node in attributes},
        changes_argv or (not parsers and bool(calls(script.tree, "parse_args", "Fire", "Typer"))),
        "return_remaining_strings" in script.text,
    )


@repair("update-launch-options", "give a command's options their current names", "把启动命令中的参数改成当前的名称")
def update_launch_options(folder: Folder) -> Iterator[Defect]:
    for name, commands in folder.commands.items():
        for launch in commands.launches:
            script = folder.project.script_of(name, launch) if launch.options else None
            path, files = _parser_files(folder.project, script) if script else ("", [])
            if files and (release := Accepted.by(folder, path)):
                known = [key for key in launch.options if key in FICKLE or key in release.changed]
                refused = [key for key in known if release.refuses(key, launch.options[key].value)]
                yield from _in_launch(commands, launch.options, refused, files, release)


def _parser_files(project: Project, script: str) -> tuple[str, list[Parsing]]:
    """The library's class of arguments, if it is sure; and the files of the script, its parser and its classes."""
    waiting = [script]
    for name in waiting:
        parsing = project.ask(name, _parsing)
        if parsing is None or parsing.has_own_way:
            return "", []
        if parsing.classes:
            lines = [lineage_of(project, name, cls) for cls in parsing.classes]
            outside = [path for line in lines for path in line.outside]
            paths = [*filter(ARGUMENT_CLASS.fullmatch, outside)]
            if "" in outside or not paths:
                return "", []
            names = {script, name, *(cls.file for line in lines for cls in line.own)}
            return paths[0], [parsing, *filter(None, (project.ask(other, _parsing) for other in names - {name}))]
        waiting += [other for other in project.imported_by(name) if other not in waiting][
            : MOST_IMPORTED - len(waiting)
        ]
    return "", []


def _in_launch(
    commands: Commands, options: dict[str, Entry], refused: list[str], files: list[Parsing], release: Accepted
) -> Iterator[Defect]:
    given = {name: entry.value for name, entry in options.items()}
    for name in refused:
        if any(name in file.options for file in files):
            continue
        entry, update = options[name], release.update(name, given)
        edits = []
        # The script would go on reading an option that is dropped.
        if (
            update
            and not isinstance(update.value, list)
            and (update.name or not any(name in file.attributes for file in files))
        ):
            edits = [commands.rename(entry, update.name) if update.name else commands.remove(entry)]
            if update.value is not ...:
                edits.append(commands.replace(entry, update.value))
        safe = not edits or (update is not None and update.safe)
        severity: Severity = "warning" if files[0].is_lenient else "error"
        advice = release.advice(name, bool(edits) and commands.can_take(edits))
        yield setting_defect(ID, commands, entry, *edits, safe=safe, severity=severity, advice=advice)
