"""Training arguments that the installed transformers does not take, in scripts."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from glm_doctor_quant.common.text import Text

from ...editing.scopes import index
from ...editing.source import Located, Source, constant, keyword, last_name, nodes
from ...folder import Folder
from ...libraries import advice
from ...repair import Defect, Severity, repair_list
from .accepted import FICKLE, FICKLE_WORD, ID, Accepted, in_project, is_declared
from .argument_files import in_files
from .edits import (
    BY_HAND,
    Rewrite,
    choose_by,
    insert_before,
    is_inert,
    remove_keyword,
    rename_attribute,
    report,
    together,
    use,
    writing,
)
from .flow import member_uses, only_value, trace_values
from .guards import allows_for_versions
from .keywords import given_values, library_calls, refusals, rewrite_for
from .kinds import kinds_in, library_scripts
from .leftovers import leftovers

REPAIRS, repair = repair_list()
NO_ADAMW_HF = Text(
    'This transformers has no optimizer `adamw_hf`. Write `"adamw_torch"`.',
    '当前的 transformers 没有 `adamw_hf` 优化器。请改为 `"adamw_torch"`。',
)

# Such as `args.no_cuda`, each with whether it is of the library's arguments: surely, likely, or unknown.
Uses = list[tuple[str, ast.expr, "bool | None"]]


@repair("update-training-arguments", "give training arguments their current names", "把训练参数改成当前的名称")
def update_training_arguments(folder: Folder) -> Iterator[Defect]:
    for script in library_scripts(folder):
        if not ("adamw_hf" in script.text or FICKLE_WORD.search(script.text)) or not (accepted := Accepted.by(folder)):
            continue
        yield from _in_script(folder, script, accepted)
        if "TrainingArguments" in script.text and not accepted.spells('= "adamw_hf"'):
            yield from _removed_optimizer(script)
    yield from in_files(folder)


def _in_script(folder: Folder, script: Source, accepted: Accepted) -> Iterator[Defect]:
    makers = [
        call
        for call, (callee, *_) in library_calls(folder, script).items()
        if callee.definition.is_class and callee.kind and callee.kind.is_a("TrainingArguments")
        if not allows_for_versions(script, call)
    ]
    refused = {(found.call, found.name): found.argument for found in refusals(folder, script) if found.name in FICKLE}
    ratios = trace_values(script, filter(None, (keyword(call, "warmup_ratio") for call in makers)))
    may_be_whole = ratios.leading_to(end for end in ratios.ends if constant(end) == 1)
    rewrites: dict[str, dict[Located, Rewrite]] = defaultdict(dict)
    for call in makers:
        given = given_values(script, call)
        if keyword(call, "warmup_ratio") in may_be_whole:
            given["warmup_ratio"] = 1
        for item in call.keywords:
            if (call, item.arg) in refused or (
                item.arg == "warmup_steps" and accepted.refuses(item.arg, given[item.arg])
            ):
                rewrites[str(item.arg)][item] = _in_call(script, call, item, given, accepted, len(makers) == 1)
    for (call, name), argument in refused.items():
        if argument is None and call in makers:
            rewrites[name][call] = BY_HAND
    uses, gone = _attributes(folder, script), FICKLE.keys() - accepted.names
    for name, node, is_certain in uses:
        if is_certain is None and name not in rewrites:
            continue
        if (
            name in gone
            and (name in rewrites or not is_declared(folder, name))
            and not allows_for_versions(script, node)
        ):
            same = advice.attribute_row("transformers", "TrainingArguments", name)
            # With no keyword to go by, an assignment may be to an attribute of the script's own.
            is_ours = name in rewrites or isinstance(getattr(node, "ctx", None), ast.Load)
            if is_certain and is_ours and same and same.new in accepted.names:
                rewrites[name][node] = rename_attribute(script, node, name, same.new)
            else:
                rewrites[name][node] = BY_HAND
    for name, left in leftovers(script, gone - rewrites.keys()):
        # A subclass's field makes a removed option legal again. It misleads if it has a successor and is never read.
        has_successor = FICKLE[name].new or name == "logging_dir"
        is_dead = has_successor and not any(name in found.members for found in in_project(folder, name))
        if not isinstance(left, ast.Name) or is_dead:
            yield report(ID, script, left, BY_HAND, accepted.advice(name, False), "warning")
    reads_steps = any(name == "warmup_steps" and is_certain is not None for name, _, is_certain in uses)
    for name, parts in rewrites.items():
        # A file that is handed the arguments would go on reading the old name.
        others = (found for found in in_project(folder, name) if not found.names_the_class)
        is_read_elsewhere = any(name in found.members for found in others) and not is_declared(folder, name)
        for place, rewrite in together(parts).items():
            # `warmup_steps` changes its value with either warm-up repair.
            rewrite = BY_HAND if reads_steps and name.startswith("warmup_") else rewrite
            rewrite = rewrite.safe_only_if(not is_read_elsewhere)
            severity: Severity | None = None if isinstance(place, (ast.keyword, ast.Call)) else "warning"
            yield report(
                ID, script, place, rewrite, accepted.advice(name, bool(rewrite.edits) and rewrite.safe), severity
            )


def _removed_optimizer(script: Source) -> Iterator[Defect]:
    """As a keyword's value, a default or an entry; not as one of several choices, or in a comparison."""
    for node in nodes(script.tree, ast.Constant):
        if node.value == "adamw_hf" and not allows_for_versions(script, node):
            parent = index(script).parents[node]
            if node is getattr(parent, "value", None) or node in getattr(parent, "values", ()):
                yield report(ID, script, node, BY_HAND, NO_ADAMW_HF, "warning")


def _in_call(
    script: Source,
    call: ast.Call,
    argument: ast.keyword,
    given: dict[str, Any],
    accepted: Accepted,
    is_alone: bool,
) -> Rewrite:
    name = str(argument.arg)
    if name == "logging_dir" and is_alone and (rewrite := _into_environment(script, call, argument)):
        return rewrite
    if name == "group_by_length" and given[name] is ... and "train_sampling_strategy" in accepted.names:
        edits = choose_by(script, argument, "train_sampling_strategy", '"group_by_length"', '"random"')
        return writing(script, call, ["train_sampling_strategy"], *edits)
    return rewrite_for(script, call, argument, accepted.update(name, given))


def _into_environment(script: Source, call: ast.Call, argument: ast.keyword) -> Rewrite | None:
    """Only a string can be set ahead of the statement, and only if the statement is this call and no more."""
    statement = index(script).parents[call]
    folder = argument.value
    is_text = isinstance(constant(only_value(script, folder)), str) or isinstance(folder, ast.JoinedStr)
    is_plain = isinstance(statement, (ast.Assign, ast.Return)) and folder.lineno == folder.end_lineno
    if not (is_text and is_plain and is_inert(folder) and (spelling := use(script, "os", call.func))):
        return None
    assert isinstance(statement, ast.stmt)
    os, imports = spelling
    setting = insert_before(script, statement, f'{os}.environ["TENSORBOARD_LOGGING_DIR"] = {script.segment(folder)}')
    # The process has one such variable, so a call that may run again must not name another folder then.
    block = index(script).blocks[call]
    runs_once = block.scope is index(script).module and not block.loop and not nodes(call, ast.NamedExpr)
    safe = runs_once or isinstance(folder, ast.Constant)
    return Rewrite.of(remove_keyword(script, argument), setting, *imports, safe=safe)


def _attributes(folder: Folder, script: Source) -> Uses:
    kinds, uses = kinds_in(folder, script), member_uses(script, FICKLE)
    uses = [(name, node, owner) for name, node, owner in uses if not ((kind := kinds.of(owner)) and kind.has_own(name))]
    trace = trace_values(script, (owner for *_, owner in uses))
    possible, certain = trace.split(lambda end: (kind := kinds.of(end)) and kind.is_a("TrainingArguments"))
    certain.update(owner for *_, owner in uses if (kind := kinds.of(owner)) and kind.is_a("TrainingArguments"))
    _, parsed = trace.split(lambda end: isinstance(end, ast.Call) and last_name(end) in ("parse_args", "Namespace"))
    found: Uses = []
    for name, node, owner in uses:
        is_named_so = re.fullmatch(r"\w*train\w*_args", last_name(owner)) or (
            isinstance(owner, ast.Attribute) and owner.attr == "args" and "trainer" in last_name(owner.value)
        )
        parent = index(script).parents[node]
        is_its_input = isinstance(parent, ast.keyword) and parent.arg == name
        if owner in certain or (is_named_so and owner not in parsed and not is_its_input):
            found.append((name, node, owner in certain and isinstance(node, ast.Attribute) and node.value is owner))
        elif owner in possible or not (owner in parsed or is_its_input or name in index(script).options):
            found.append((name, node, None))
    return found
