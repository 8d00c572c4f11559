"""How a script sets up and saves LoRA."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Iterator

from glm_doctor_quant.common.families import LORA_TARGETS, NEW_MODULES, UNKNOWN, family_of, of_all
from glm_doctor_quant.common.text import Text

from ...context import KnownModel
from ...editing.document import Document, tables_with
from ...editing.scopes import index
from ...editing.source import Source, calls, constant, keyword, nodes
from ...folder import Folder
from ...libraries.interfaces import source_text
from ...repair import Defect, Severity, repair_list, setting_defect
from .edits import BY_HAND, Rewrite, add_keywords, remove_statement, report
from .flow import is_conditional, library_class, only_value, running, trains
from .paths import scripts_of_the_model

REPAIRS, repair = repair_list()
ID = "target-modules-not-found"
# The names that families have for one job. Where several layers share it, all of them are meant.
ROLES = [
    of_all(lambda family: family.layers.attention),
    of_all(lambda family: family.layers.attention_out),
    of_all(lambda family: family.layers.mlp_in),
    of_all(lambda family: family.layers.mlp_out),
]
TARGETS_OPTION = re.compile(r"(?:lora.)?target.modules|lora.target")
NOT_IN_MODEL = Text("{model} has no {names}; its layers are {layers}.", "{model} 中没有 {names}；它的层是 {layers}。")
NO_DEFAULT = Text("peft has no default targets for {model_type}.", "peft 没有为 {model_type} 提供默认的目标层。")
REGEX_IN_LIST = Text(
    "A pattern counts only as a string of its own, not in a list.", "正则表达式必须单独作为字符串传入，不能放在列表里。"
)


@repair("aim-lora", "aim LoRA at the layers that the model has", "让 LoRA 作用于模型中实际存在的层")
def aim_lora(folder: Folder) -> Iterator[Defect]:
    """Which layers the author meant is a guess, so no change here is safe."""
    for name, document in folder.arguments.items():
        if (known := folder.context.model_of(name)) and known.layers:
            yield from _in_arguments(document, known)
    for script, model in scripts_of_the_model(folder):
        if "LoraConfig" not in script.text:
            continue
        configs = [
            call
            for call in nodes(script.tree, ast.Call)
            if library_class(script, call.func, "peft") == "LoraConfig" and not is_conditional(script, call)
        ]
        is_set_later = any(node.attr == "target_modules" for node in nodes(script.tree, ast.Attribute))
        if not model.layers or not configs or is_set_later:
            continue
        changed = {index(script).variables.get(node.value) for node in nodes(script.tree, ast.Attribute)} - {None}
        given = (targets for config in configs if (targets := keyword(config, "target_modules")))
        fixed = (targets for targets in given if index(script).variables.get(targets) not in changed)  # by `.append`
        for targets in dict.fromkeys(only_value(script, targets) for targets in fixed):
            yield from _wrong_targets(script, targets, model)
        named = (None, "target_modules", "target_parameters")
        bare = [config for config in configs if not any(argument.arg in named for argument in config.keywords)]
        yield from _no_targets(folder, script, bare, model)


def _wrong_targets(script: Source, targets: ast.expr, model: KnownModel) -> Iterator[Defect]:
    if fault := _fault([constant(item) for item in getattr(targets, "elts", ())], model):
        right, advice, severity = fault
        comments = "".join(f"  {comment}\n" for comment in re.findall(r"#[^\r\n]*", script.segment(targets)))
        edits = [script.replace(targets, f"{json.dumps(right)[:-1]}{comments}]")] if right else []
        yield report(ID, script, targets, Rewrite.of(*edits, safe=False), advice, severity)


def _in_arguments(document: Document, model: KnownModel) -> Iterator[Defect]:
    for table in tables_with(document, TARGETS_OPTION):
        for entry in (entry for key, entry in table.items() if TARGETS_OPTION.fullmatch(key)):
            # Any other text is a pattern, or a word such as `all`.
            is_text = isinstance(entry.value, str) and re.fullmatch(r"\w+_\w+(, ?\w+)*", entry.value)
            names = entry.value.replace(" ", "").split(",") if is_text else entry.value
            if isinstance(names, list) and (fault := _fault(names, model)):
                right, advice, severity = fault
                edits = [document.replace(entry, ",".join(right) if is_text else right)] if right else []
                yield setting_defect(ID, document, entry, *edits, safe=False, severity=severity, advice=advice)


def _fault(values: list[object], model: KnownModel) -> tuple[list[str], Text, Severity] | None:
    """If these targets miss the model: those that were meant, why, and how bad it is."""
    if not all(isinstance(value, str) for value in values):
        return None
    names = [*dict.fromkeys(map(str, values))]
    # A checkpoint lacks a head that is tied or new.
    heads = (UNKNOWN.layers.head, family_of({"model_type": model.model_type}).layers.head, *NEW_MODULES)
    wrong = [name for name in names if not _is_in(model, name) and name not in heads]
    if not wrong:
        return None
    meant = (_counterparts(model, name) if name in wrong else [name] for name in names)
    right = [*dict.fromkeys(name for counterparts in meant for name in counterparts)]
    matches_nothing = len(wrong) == len(names)
    if not matches_nothing and right == [name for name in names if name not in wrong]:
        return None  # a list for several architectures, which covers this one
    layers = ", ".join(dict.fromkeys(layer.rpartition(".")[2] for layer in model.layers if ".0." in layer))
    advice = NOT_IN_MODEL.format(model=model.name, names=", ".join(wrong), layers=layers)
    advice = REGEX_IN_LIST if any("*" in name for name in wrong) else advice
    return right, advice, "error" if matches_nothing else "warning"


def _no_targets(folder: Folder, script: Source, configs: list[ast.Call], model: KnownModel) -> Iterator[Defect]:
    defaults = source_text(folder.installed, "peft.utils.constants", "peft.utils.other", "peft.mapping")
    table = re.search(r"TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING = \{.*?\}", defaults, re.S)
    if not table or not model.model_type or f'"{model.model_type}"' in table[0]:
        return
    attention = [name for name in LORA_TARGETS if _is_in(model, name)]
    for config in configs:
        edits = add_keywords(script, config, f"target_modules={json.dumps(attention)}")
        rewrite = Rewrite.of(*edits, safe=False) if attention and not config.args else BY_HAND
        yield report(ID, script, config, rewrite, NO_DEFAULT.format(model_type=model.model_type))


def _is_in(model: KnownModel, target: str) -> bool:
    target = target.rpartition(".")[2] if model.is_guessed else re.sub(r"(?<![^.])\d+(?![^.])", "0", target)
    return any(f".{layer}".endswith(f".{target}") or target.endswith(f".{layer}") for layer in model.layers)


def _counterparts(model: KnownModel, name: str) -> list[str]:
    return [other for role in ROLES if name.rpartition(".")[2] in role for other in role if _is_in(model, other)]


@repair(
    "save-the-adapter",
    "drop the state_dict override that makes peft save nothing",
    "去掉会让 peft 保存出空适配器的 state_dict 重写",
)
def save_the_adapter(folder: Folder) -> Iterator[Defect]:
    """From 0.3 to 0.19, peft filters the state dict itself, and finds nothing in one that is filtered already."""
    for script in folder.scripts:
        if not (filters := calls(script.tree, "get_peft_model_state_dict")):
            continue
        filtering = running(script, filters)
        overrides = [
            statement
            for statement in nodes(script.tree, ast.Assign)
            if statement in filtering and _is_state_dict(statement.targets[0])
        ]
        keepers = {override: _keeper(script, override) for override in overrides}
        own = {part for pair in keepers.items() for statement in pair for part in nodes(statement, ast.Attribute)}
        # Whatever saves the dict itself counts on the override, and would then save the whole model.
        saves_it = any(_is_state_dict(node) for node in {*nodes(script.tree, ast.Attribute)} - own)
        trainer_saves_it = trains(script) and folder.has("transformers", "<4.31")
        is_harmless = folder.has("peft", ">=0.20")
        harm: Severity = "warning" if saves_it else "error"
        for override, keeper in keepers.items():
            removals = (remove_statement(script, statement) for statement in (keeper, override) if statement)
            rewrite = Rewrite.of(*removals, safe=not (saves_it or trainer_saves_it or is_harmless))
            yield report(
                "adapter-weights-empty",
                script,
                override,
                rewrite if len(override.targets) == 1 else BY_HAND,
                None,
                "info" if is_harmless else harm,
            )


def _is_state_dict(node: ast.expr) -> bool:
    return isinstance(node, ast.Attribute) and node.attr == "state_dict"


def _keeper(script: Source, override: ast.Assign) -> ast.Assign | None:
    """The `old = model.state_dict` just before the override, if nothing else reads `old`."""
    keeper = index(script).preceding.get(override)
    if not (isinstance(keeper, ast.Assign) and _is_state_dict(keeper.value) and len(keeper.targets) == 1):
        return None
    variable, inside = index(script).variables.get(keeper.targets[0]), {*nodes(override, ast.Name)}
    return keeper if variable and variable.scope and all(read in inside for read in variable.reads) else None
