"""Where a script loads its model and its adapter from."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from glm_doctor_quant.common.text import Text

from ...context import KnownModel
from ...editing.memory import remembered
from ...editing.source import Source, calls, constant, last_name, nodes
from ...folder import Folder
from ...repair import Defect, defect, repair_list
from .flow import model_loads, only_value, owner_of, trace_values

REPAIRS, repair = repair_list()
LONGEST_PATH = 4096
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
    ends = trace_values(script, (place for load in model_loads(script) for place in load.args[:1])).ends
    return frozenset(filter(None, (fixed_path(script, end) for end in ends)))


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


def scripts_of_the_model(folder: Folder) -> Iterator[tuple[Source, KnownModel]]:
    """Those that can mean no other: not one with a teacher and a student, nor one whose model is unknown."""
    if model := folder.context.model:
        yield from ((script, model) for script in folder.scripts if _means_the_model(script, model.is_named))


def _means_the_model(script: Source, is_named: bool) -> bool:
    count = count_models(script)
    return count == 0 or (count == 1 and (is_named or bool(model_names(script))))


@remembered  # five finders ask, in each pass
def count_models(script: Source) -> int:
    """A model that it saves and loads again counts once."""

    def places(uses: Iterable[ast.Call]) -> set[str]:
        values = {only_value(script, use.args[0]) for use in uses if use.args}
        return {ast.unparse(value) for value in values}

    loaded = places(model_loads(script))
    saved = places(calls(script.tree, "save_pretrained"))
    return len(loaded - saved) or min(len(loaded), 1)
