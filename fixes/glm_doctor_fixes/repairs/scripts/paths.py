"""Where a script loads its model and its adapter from."""

from __future__ import annotations

import ast
import re
from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from pathlib import PurePosixPath

from glm_doctor_quant.common.text import Text

from ...context import KnownModel
from ...editing.document import Entry
from ...editing.memory import remembered
from ...editing.source import Source, calls, constant, keyword, last_name, nodes
from ...folder import Folder
from ...repair import Defect, defect, repair_list
from .flow import Trace, model_loads, only_value, origin, owner_of, sources, trace_values

REPAIRS, repair = repair_list()
PATH_KEYWORD = "pretrained_model_name_or_path"
LONGEST_PATH = 4096
MODEL_OPTION = re.compile(r"(?:base_|pretrained_)?model(?:[_-](?:name|id|dir|path|or)){0,3}")
ABSENT = Text("{path} does not exist.", "{path} 不存在。")
NO_ADAPTER = Text("{path} has no adapter_config.json.", "{path} 中没有 adapter_config.json。")


@repair(
    "report-absent-paths",
    "find models and adapters that are not where a script looks",
    "查找脚本中指向不存在的模型或适配器的路径",
)
def report_absent_paths(folder: Folder) -> Iterator[Defect]:
    absent = {*folder.context.absent_paths}
    without_adapter = {*folder.context.without_adapter}
    for script in folder.scripts:
        for path, node, is_adapter in loaded_paths(script):
            id = "adapter-config-missing" if is_adapter else "model-path-or-hub-unreachable"
            if path in absent | without_adapter and is_adapter and PurePosixPath(path) in folder.project.outputs:
                continue  # the project's training has yet to write it
            if path in absent:
                yield defect(id, script, node, severity="warning", advice=ABSENT.format(path=path))
            elif is_adapter and path in without_adapter:
                yield defect(id, script, node, severity="warning", advice=NO_ADAPTER.format(path=path))


def loaded_paths(script: Source) -> Iterator[tuple[str, ast.Call, bool]]:
    """Each fixed name that a model or an adapter is loaded from, with whether it is an adapter's."""
    models = {*model_loads(script)}
    for load in calls(script.tree, "from_pretrained"):
        is_adapter = last_name(owner_of(load)).startswith("PeftModel")
        places = load.args[1:2] if is_adapter else load.args[:1]
        if places and (is_adapter or load in models) and (path := fixed_path(script, only_value(script, places[0]))):
            yield path, load, is_adapter


@remembered
def model_names(script: Source) -> frozenset[str]:
    """The names that its models may be loaded from, defaults included."""
    places = (load.args[0] if load.args else keyword(load, PATH_KEYWORD) for load in model_loads(script))
    ends = Trace(filter(None, places), partial(_name_from, script)).ends
    return frozenset(filter(None, (fixed_path(script, end) for end in ends)))


def _name_from(script: Source, node: object) -> list[Hashable]:
    """One step back, which also leads to the default of an environment variable."""
    if isinstance(node, ast.Call) and origin(script, node.func) in ("os.getenv", "os.environ.get"):
        return [*node.args[1:2]]
    return sources(script, node)


def fixed_path(script: Source, value: ast.AST) -> str | None:
    """The path that `value` spells, unless the script also saves there."""
    if not isinstance(path := constant(value), str) or len(path) > LONGEST_PATH:
        return None
    outputs = _outputs(script)
    return None if any(path[: end + 1] in outputs for end in range(len(path))) else path


@remembered
def _outputs(script: Source) -> set[object]:
    saves = calls(script.tree, "save_pretrained", "save_model", "makedirs", "snapshot_download", "TrainingArguments")
    places = [
        place for save in saves for place in (*save.args[:1], *(k.value for k in save.keywords if "dir" in str(k.arg)))
    ]
    return {*map(constant, trace_values(script, (part for place in places for part in nodes(place, ast.expr))).ends)}


def named_models(tables: Iterable[dict[str, Entry]]) -> frozenset[str]:
    """The names that these options give for a model."""
    entries = (entry for table in tables for key, entry in table.items() if MODEL_OPTION.fullmatch(key))
    return frozenset(entry.value for entry in entries if isinstance(entry.value, str) and entry.value)


def scripts_of_the_model(folder: Folder) -> Iterator[tuple[Source, KnownModel]]:
    """Those that can mean no other: not one with a teacher and a student, nor one whose model is unknown."""
    for script in folder.scripts:
        if (model := folder.context.model_of(script.name)) and count_models(script) < 2:
            yield script, model


@remembered  # five finders ask, in each pass
def count_models(script: Source) -> int:
    """A model that it saves and loads again counts once."""

    def places(uses: Iterable[ast.Call]) -> set[str]:
        values = {only_value(script, use.args[0]) for use in uses if use.args}
        return {ast.unparse(value) for value in values}

    loaded = places(model_loads(script))
    saved = places(calls(script.tree, "save_pretrained"))
    return len(loaded - saved) or min(len(loaded), 1)
