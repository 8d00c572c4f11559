"""Training arguments that the installed transformers does not take, in Python, JSON and YAML."""

from __future__ import annotations

import ast
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from glm_doctor_quant.common.text import Text

from ...editing.document import Document, UnparsableError
from ...editing.scopes import index
from ...editing.source import Located, Source, constant, keyword, last_name, nodes
from ...folder import Folder
from ...libraries import advice
from ...libraries.definitions import api_of
from ...libraries.history import changes
from ...libraries.replacements import ARGUMENTS, Keyword, keywords_of
from ...repair import Defect, Severity, repair_list, setting_defect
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
from .frameworks import keys_of_its_framework
from .guards import allows_for_versions
from .keywords import Update, given_values, library_calls, refusals, rewrite_for, update_by
from .kinds import kinds_in, library_scripts
from .leftovers import leftovers

REPAIRS, repair = repair_list()
ID = "trainer-api-changed"
OWNER = "Seq2SeqTrainingArguments()"  # which takes all that TrainingArguments does
# A fraction is `warmup_ratio` in the releases that count only whole steps.
FICKLE = keywords_of(*ARGUMENTS) | {"warmup_steps": Keyword(ARGUMENTS, "warmup_steps", "warmup_ratio")}
FICKLE_WORD = re.compile("|".join(name.replace("_", "[_-]") for name in FICKLE))
OUTPUT_ONLY = ("logging_dir", "save_safetensors")  # without them, the same run writes its files differently
USUAL = {"output_dir", "learning_rate", "num_train_epochs", "max_steps", "per_device_train_batch_size", "save_steps"}
NO_ADAMW_HF = Text(
    'This transformers has no optimizer `adamw_hf`. Write `"adamw_torch"`.',
    '当前的 transformers 没有 `adamw_hf` 优化器。请改为 `"adamw_torch"`。',
)
WHOLE_STEPS = Text(
    "In transformers {version}, `warmup_steps` counts whole steps, and a fraction is `warmup_ratio`.",
    "在 transformers {version} 中，`warmup_steps` 是整数步数，比例要用 `warmup_ratio`。",
)

# Such as `args.no_cuda`, each with whether it is of the library's arguments: surely, likely, or unknown.
Uses = list[tuple[str, ast.expr, "bool | None"]]


@dataclass(frozen=True)
class ArgumentsOfRelease:
    """What the installed TrainingArguments takes."""

    version: str | None
    names: frozenset[str]
    source: str

    def refuses(self, name: str, value: Any) -> bool:
        is_fraction = name == "warmup_steps" and isinstance(value, float) and 0 < value < 1
        return name not in self.names or (is_fraction and "warmup_steps: float" not in self.source)

    def advice(self, name: str, is_repaired: bool) -> Text:
        if name in self.names:
            return WHOLE_STEPS.format(version=self.version)
        cause = advice.when(name, "transformers", changes("transformers", OWNER).get(name), self.version)
        instead = advice.instead_of_keyword("transformers", OWNER, name, self.version)
        return advice.sentences(cause, None if is_repaired else instead)

    def update(self, name: str, given: Mapping[str, Any]) -> Update | None:
        """`given` has the value of each argument, or `...` where that is not sure."""
        if name not in FICKLE:
            return None
        if name == "warmup_ratio":
            steps = given.get("warmup_steps")
            if isinstance(given[name], (int, float)) and given[name] >= 1:
                return None  # as `warmup_steps`, 1 would be one step
            if isinstance(steps, int) and steps > 0:
                return Update()  # a number of steps has always overruled the ratio
        update = update_by(FICKLE[name], given, self.names)
        return Update(safe=False) if not update and name in OUTPUT_ONLY and given[name] is not ... else update


@dataclass(frozen=True)
class Mentions:
    """What a script does with names that may be those of training arguments."""

    declared: set[str]  # as a field or an option of its own
    members: set[str]  # read or set on some object
    read: set[object]  # as a key, a parameter, or an attribute that `fix` does not rename
    names_the_class: bool


def _mentions(script: Source) -> Mentions:
    options = {*index(script).options}
    names_the_class = bool(re.search(r"TrainingArguments|\btrl\b", script.text))
    attributes = (node for node in nodes(script.tree, ast.Attribute) if node.attr in FICKLE)
    read: set[object] = {
        node.attr for node in attributes if not (names_the_class and last_name(node.value).endswith("args"))
    }
    read.update(node.value for node in nodes(script.tree, ast.Constant) if node.value in FICKLE)
    read.update(node.arg for node in nodes(script.tree, ast.arg) if node.arg in FICKLE)
    return Mentions(options, {name for name, *_ in member_uses(script, FICKLE)}, read, names_the_class)


def _in_project(folder: Folder, name: str) -> Collection[Mentions]:
    return folder.project.ask_all([name], _mentions).values()


def _is_declared(folder: Folder, name: str) -> bool:
    return any(name in found.declared for found in _in_project(folder, name))


def may_hold_arguments(data: bytes) -> bool:
    """A quick test, for a folder with thousands of data files."""
    letters = data.replace(b"\0", b"")  # of UTF-16
    return any(name.encode() in letters for name in USUAL)


def installed_arguments(folder: Folder) -> ArgumentsOfRelease | None:
    api = api_of(folder.installed)
    if not (plain := api.find(ARGUMENTS[0])):
        return None
    widest = api.find("transformers.Seq2SeqTrainingArguments") or plain
    return ArgumentsOfRelease(folder.installed.version("transformers"), widest.parameters.keywords, plain.module.code)


@repair("update-training-arguments", "give training arguments their current names", "把训练参数改成当前的名称")
def update_training_arguments(folder: Folder) -> Iterator[Defect]:
    scripts = library_scripts(folder)
    documents = [
        document
        for name, document in folder.documents.items()
        if not posixpath.basename(name).startswith("tokenizer")
        and any(word in document.text.replace("-", "_") for word in USUAL)
        and "model_type" not in document.settings
    ]
    scripts = [script for script in scripts if "adamw_hf" in script.text or FICKLE_WORD.search(script.text)]
    if not ((scripts or documents) and (release := installed_arguments(folder))):
        return
    for script in scripts:
        yield from _in_script(folder, script, release)
        if "TrainingArguments" in script.text and '= "adamw_hf"' not in release.source:
            yield from _removed_optimizer(script)
    for document in documents:
        lacking = changes("transformers", OWNER).keys() - release.names
        if FICKLE_WORD.search(document.text) or any(name in document.text for name in lacking):
            yield from _in_document(folder, document, release)


def _in_script(folder: Folder, script: Source, release: ArgumentsOfRelease) -> Iterator[Defect]:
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
                item.arg == "warmup_steps" and release.refuses(item.arg, given[item.arg])
            ):
                rewrites[str(item.arg)][item] = _in_call(script, call, item, given, release, len(makers) == 1)
    for (call, name), argument in refused.items():
        if argument is None and call in makers:
            rewrites[name][call] = BY_HAND
    uses, gone = _attributes(folder, script), FICKLE.keys() - release.names
    for name, node, is_certain in uses:
        if is_certain is None and name not in rewrites:
            continue
        if (
            name in gone
            and (name in rewrites or not _is_declared(folder, name))
            and not allows_for_versions(script, node)
        ):
            same = advice.attribute_row("transformers", "TrainingArguments", name)
            # With no keyword to go by, an assignment may be to an attribute of the script's own.
            is_ours = name in rewrites or isinstance(getattr(node, "ctx", None), ast.Load)
            if is_certain and is_ours and same and same.new in release.names:
                rewrites[name][node] = rename_attribute(script, node, name, same.new)
            else:
                rewrites[name][node] = BY_HAND
    for name, left in leftovers(script, gone - rewrites.keys()):
        # A subclass's field makes a removed option legal again. It misleads if it has a successor and is never read.
        has_successor = FICKLE[name].new or name == "logging_dir"
        is_dead = has_successor and not any(name in found.members for found in _in_project(folder, name))
        if not isinstance(left, ast.Name) or is_dead:
            yield report(ID, script, left, BY_HAND, release.advice(name, False), "warning")
    reads_steps = any(name == "warmup_steps" and is_certain is not None for name, _, is_certain in uses)
    for name, parts in rewrites.items():
        # A file that is handed the arguments would go on reading the old name.
        others = (found for found in _in_project(folder, name) if not found.names_the_class)
        is_read_elsewhere = any(name in found.members for found in others) and not _is_declared(folder, name)
        for place, rewrite in together(parts).items():
            # `warmup_steps` changes its value with either warm-up repair.
            rewrite = BY_HAND if reads_steps and name.startswith("warmup_") else rewrite
            rewrite = rewrite.safe_only_if(not is_read_elsewhere)
            severity: Severity | None = None if isinstance(place, (ast.keyword, ast.Call)) else "warning"
            yield report(
                ID, script, place, rewrite, release.advice(name, bool(rewrite.edits) and rewrite.safe), severity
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
    release: ArgumentsOfRelease,
    is_alone: bool,
) -> Rewrite:
    name = str(argument.arg)
    if name == "logging_dir" and is_alone and (rewrite := _into_environment(script, call, argument)):
        return rewrite
    if name == "group_by_length" and given[name] is ... and "train_sampling_strategy" in release.names:
        edits = choose_by(script, argument, "train_sampling_strategy", '"group_by_length"', '"random"')
        return writing(script, call, ["train_sampling_strategy"], *edits)
    return rewrite_for(script, call, argument, release.update(name, given))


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


def _in_document(folder: Folder, document: Document, release: ArgumentsOfRelease) -> Iterator[Defect]:
    try:
        tables = [table for table in document.tables if USUAL & table.keys()]
    except UnparsableError:
        return
    # YAML can take keys from another mapping, and some readers fill in `${key}`.
    is_merged = "<<:" in document.text
    cited = {*re.findall(r"(\w+)\}", document.text)} if "${" in document.text else set()
    for table in tables:
        given = {key: entry.value for key, entry in table.items()}
        taken = keys_of_its_framework(folder, document, table)
        refused = [key for key in table if key not in taken and release.refuses(key, given[key])]
        known = [key for key in refused if key in FICKLE or key in changes("transformers", OWNER)]
        if not known:
            continue
        # Other keys show that a framework reads the file. It may give a removed one a meaning of its own.
        is_plain = all(key in known or _is_declared(folder, key) for key in refused)
        for name in known:
            if not (is_plain or name in FICKLE) or _is_declared(folder, name):
                continue
            entry, update = table[name], release.update(name, given)
            is_read = any(name in found.read for found in _in_project(folder, name))
            edits = []
            if update and not (is_merged or is_read or name in cited):
                edits = [document.rename(entry, update.name) if update.name else document.remove(entry)]
                if update.value is not ...:
                    edits.append(document.replace(entry, update.value))
            safe = not edits or (is_plain and update is not None and update.safe)
            severity: Severity = "error" if is_plain else "warning"
            words = release.advice(name, bool(edits) and document.can_take(edits))
            yield setting_defect(ID, document, entry, *edits, safe=safe, severity=severity, advice=words)
