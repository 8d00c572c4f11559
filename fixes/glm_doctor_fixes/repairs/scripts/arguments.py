"""Training arguments that the installed transformers does not take, in Python, JSON and YAML."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from glm_doctor_quant.common.text import Text

from ...editing.document import Document, UnparsableError
from ...editing.scopes import Item, index
from ...editing.source import Located, Source, constant, keyword, last_name, nodes
from ...folder import Folder
from ...libraries.interfaces import fields, source_text
from ...repair import Defect, Severity, repair_list, setting_defect
from .edits import (
    BY_HAND,
    RENAME,
    THEN,
    Rewrite,
    choose_by,
    insert_before,
    is_inert,
    remove_keyword,
    rename_attribute,
    rename_keyword,
    report,
    spread_names,
    together,
    use,
    writing,
)
from .flow import library_class, member_uses, only_value, owner_of, trace_values
from .guards import allows_for_versions
from .leftovers import leftovers

REPAIRS, repair = repair_list()
ID = "trainer-api-changed"
ARGUMENT_CLASSES = ("TrainingArguments", "Seq2SeqTrainingArguments")
SYNONYMS = (
    ("evaluation_strategy", "eval_strategy"),
    ("no_cuda", "use_cpu"),
    ("per_gpu_train_batch_size", "per_device_train_batch_size"),
    ("per_gpu_eval_batch_size", "per_device_eval_batch_size"),
    ("push_to_hub_token", "hub_token"),
    ("include_tokens_per_second", "include_num_input_tokens_seen"),
)
RENAMED_ARGUMENTS = {**dict(SYNONYMS), **{new: old for old, new in SYNONYMS[:2]}, "warmup_ratio": "warmup_steps"}
# Removed with the value that says the same as leaving them out. Trainer itself never read the first.
IDLE_VALUES: dict[str, Any] = {
    "overwrite_output_dir": ...,
    "save_safetensors": True,
    "half_precision_backend": "auto",
    "fp16_backend": "auto",
    "fp16_opt_level": "O1",
    "past_index": -1,
    "ray_scope": "last",
    **dict.fromkeys(("adafactor", "group_by_length", "include_inputs_for_metrics", "jit_mode_eval"), False),
    **dict.fromkeys(("sharded_ddp", "split_batches", "use_ipex", "use_legacy_prediction_loop"), False),
    **dict.fromkeys(("dispatch_batches", "logging_dir", "torchdynamo", "use_mps_device", "xpu_backend"), False),
}
WHEN_TRUE = {"group_by_length": ("train_sampling_strategy", "group_by_length"), "adafactor": ("optim", "adafactor")}
OUTPUT_ONLY = ("logging_dir", "save_safetensors")  # without them, the same run writes its files differently
FICKLE = {*RENAMED_ARGUMENTS, *IDLE_VALUES}
FICKLE_WORD = re.compile("|".join(sorted({*FICKLE, "warmup_steps"})))
USUAL = {"output_dir", "learning_rate", "num_train_epochs", "max_steps", "per_device_train_batch_size", "save_steps"}
NO_SUCH_ARGUMENT = Text(
    "transformers {version} has no training argument `{name}`.", "transformers {version} 没有训练参数 `{name}`。"
)
REMOVE = Text("Remove it, and whatever reads it.", "请删除它，以及读取它的代码。")
WHERE_ON = Text('Where it is on, write `{new}="{value}"`.', '开启时请改写为 `{new}="{value}"`。')
INSTEAD = {
    **{old: RENAME.format(old=old, new=new) for old, new in RENAMED_ARGUMENTS.items()},
    **{old: WHERE_ON.format(new=new, value=value) for old, (new, value) in WHEN_TRUE.items()},
    "warmup_ratio": Text(
        "Pass the fraction as `warmup_steps`, where 1 or more counts steps.",
        "请把比例传给 `warmup_steps`（大于等于 1 时表示步数）。",
    ),
    "warmup_steps": RENAME.format(old="warmup_steps", new="warmup_ratio"),
    "logging_dir": Text(
        "Set the environment variable `TENSORBOARD_LOGGING_DIR` in its place.",
        "请改为设置环境变量 `TENSORBOARD_LOGGING_DIR`。",
    ),
}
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
class Update:
    """What an argument becomes: another one, or with no `name`, nothing."""

    name: str | None = None
    value: Any = ...  # `...` keeps it
    safe: bool = True


@dataclass(frozen=True)
class ArgumentsOfRelease:
    """What the installed TrainingArguments takes."""

    version: str | None
    names: set[str]
    warms_up_by_fraction: bool

    def refuses(self, name: str, value: Any) -> bool:
        is_fraction = name == "warmup_steps" and isinstance(value, float) and 0 < value < 1
        return name not in self.names or (is_fraction and not self.warms_up_by_fraction)

    def advice(self, name: str, is_repaired: bool) -> Text:
        cause = (WHOLE_STEPS if name in self.names else NO_SUCH_ARGUMENT).format(version=self.version, name=name)
        if is_repaired or name not in (*FICKLE, *INSTEAD):
            return cause
        return THEN.format(first=cause, second=INSTEAD.get(name, REMOVE))


def _update(name: str, given: Mapping[str, Any], known: set[str]) -> Update | None:
    """`given` has the value of each argument, or `...` where that is not sure."""
    value = given[name]
    successor = "warmup_ratio" if name == "warmup_steps" else RENAMED_ARGUMENTS.get(name)
    is_number = isinstance(value, (int, float))
    if name.startswith(("warmup_ratio", "per_gpu_")) and value in (0, None):
        return Update()
    if name == "warmup_ratio" and is_number and value >= 1:
        return None  # as `warmup_steps`, 1 would be one step
    if successor in known and successor in given:
        # A number of steps has always overruled the ratio.
        overruled = name == "warmup_ratio" and isinstance(given[successor], int) and given[successor] > 0
        return Update() if overruled or (value is not ... and value == given[successor]) else None
    if successor in known:
        # The successors read 1, and None, in another way; and tokens are counted for another log.
        may_differ = name.startswith(("warmup_ratio", "per_gpu_")) and not is_number
        return Update(successor, safe=not may_differ and name != "include_tokens_per_second")
    if name in IDLE_VALUES and (IDLE_VALUES[name] is ... or (value or False) == IDLE_VALUES[name]):
        return Update()
    if value is True and name in WHEN_TRUE and WHEN_TRUE[name][0] in known and WHEN_TRUE[name][0] not in given:
        return Update(*WHEN_TRUE[name])
    return Update(safe=False) if name in OUTPUT_ONLY and value is not ... else None


def may_hold_arguments(data: bytes) -> bool:
    """A quick test, for a folder with thousands of data files."""
    letters = data.replace(b"\0", b"")  # of UTF-16
    return any(name.encode() in letters for name in USUAL)


@repair("update-training-arguments", "give training arguments their current names", "把训练参数改成当前的名称")
def update_training_arguments(folder: Folder) -> Iterator[Defect]:
    scripts = [script for script in folder.scripts if re.search(r"TrainingArguments|\btrl\b", script.text)]
    documents = [
        document
        for name, document in folder.documents.items()
        if not name.startswith("tokenizer")
        and FICKLE_WORD.search(document.text)
        and "model_type" not in document.settings
    ]
    if not (scripts or documents):
        return
    source = source_text(folder.installed, "transformers.training_args", "transformers.training_args_seq2seq")
    known = fields(source, *ARGUMENT_CLASSES)
    if "output_dir" not in known:
        return
    release = ArgumentsOfRelease(folder.installed.version("transformers"), known, "warmup_steps: float" in source)
    # A project can declare an argument itself.
    declared = {last_name(node.target) for script in folder.scripts for node in nodes(script.tree, ast.AnnAssign)}
    uses = {script: _attributes(script) for script in folder.scripts}
    # A file that is handed the arguments would go on reading the old name.
    read_elsewhere = {name for script in uses.keys() - scripts for name, *_ in uses[script]} - declared
    # A subclass's field makes a removed option legal again. It misleads if it has a successor, and nothing reads it.
    dead_fields = INSTEAD.keys() - {name for own in uses.values() for name, *_ in own}
    for script in scripts:
        yield from _in_script(script, uses[script], release, declared, read_elsewhere, dead_fields)
        if '= "adamw_hf"' not in source:
            yield from _removed_optimizer(script)
    if documents:
        extended = replace(release, names=known | declared)
        is_read = _read_by_name(uses)
        yield from (defect for document in documents for defect in _in_document(document, extended, is_read))


def _in_script(
    script: Source,
    uses: Uses,
    release: ArgumentsOfRelease,
    declared: set[str],
    read_elsewhere: set[str],
    dead_fields: set[str],
) -> Iterator[Defect]:
    makers = [call for call in nodes(script.tree, ast.Call) if _makes_arguments(script, call)]
    fickle = sorted(FICKLE - release.names)
    ratios = trace_values(script, filter(None, (keyword(call, "warmup_ratio") for call in makers)))
    may_be_whole = ratios.leading_to(end for end in ratios.ends if constant(end) == 1)
    rewrites: dict[str, dict[Located, Rewrite]] = defaultdict(dict)
    for call in makers:
        given = {item.arg: constant(only_value(script, item.value)) for item in call.keywords if item.arg}
        if keyword(call, "warmup_ratio") in may_be_whole:
            given["warmup_ratio"] = 1
        refused = [a for a in call.keywords if a.arg and release.refuses(a.arg, given[a.arg])]
        spread = spread_names(script, call, fickle) or []
        if not (refused or spread) or allows_for_versions(script, call):
            continue
        for name in spread:
            rewrites[name][call] = BY_HAND
        for argument in refused:
            rewrites[str(argument.arg)][argument] = _in_call(script, call, argument, given, release, len(makers) == 1)
    for name, node, is_certain in uses:
        if name in fickle and (name in rewrites or name not in declared) and not allows_for_versions(script, node):
            same = RENAMED_ARGUMENTS.get(name) if name != "warmup_ratio" else None
            # With no keyword to go by, an assignment may be to an attribute of the script's own.
            is_ours = name in rewrites or isinstance(getattr(node, "ctx", None), ast.Load)
            if is_certain and is_ours and same in release.names:
                rewrites[name][node] = rename_attribute(script, node, name, str(same))
            elif is_certain is not None or name in rewrites:
                rewrites[name][node] = BY_HAND
    for name, left in leftovers(script, {*fickle} - rewrites.keys()):
        if not isinstance(left, ast.Name) or name in dead_fields:
            yield report(ID, script, left, BY_HAND, release.advice(name, False), "warning")
    reads_steps = any(name == "warmup_steps" and is_certain is not None for name, _, is_certain in uses)
    for name, parts in rewrites.items():
        # `warmup_steps` changes its value with either warm-up repair.
        for place, rewrite in together(parts).items():
            rewrite = BY_HAND if reads_steps and name.startswith("warmup_") else rewrite
            rewrite = rewrite.safe_only_if(name not in read_elsewhere)
            severity: Severity | None = None if isinstance(place, (ast.keyword, ast.Call)) else "warning"
            yield report(ID, script, place, rewrite, release.advice(name, bool(rewrite.edits)), severity)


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
    name, value = str(argument.arg), argument.value
    update = _update(name, given, release.names)
    if name == "logging_dir" and is_alone and (rewrite := _into_environment(script, call, argument)):
        return rewrite
    if name == "group_by_length" and given[name] is ... and "train_sampling_strategy" in release.names:
        edits = choose_by(script, argument, "train_sampling_strategy", '"group_by_length"', '"random"')
        return writing(script, call, ["train_sampling_strategy"], *edits)
    if update is None or not (is_inert(value) or (update.name and update.value is ...)):
        return BY_HAND
    if update.name is None:  # a flag that fed it is left with nothing to do
        return Rewrite.of(remove_keyword(script, argument), safe=update.safe and given[name] is not ...)
    if update.value is ...:
        rewrite = rename_keyword(script, call, argument, update.name)
    else:
        rewrite = writing(script, call, [update.name], script.replace(argument, f'{update.name}="{update.value}"'))
    return rewrite.safe_only_if(update.safe)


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


def _makes_arguments(script: Source, node: object) -> bool:
    """Whether it is a call of the library's own class, or what HfArgumentParser makes of that class."""
    if isinstance(node, Item) and isinstance(node.whole, ast.Call):
        parser = only_value(script, owner_of(node.whole))
        if not (isinstance(parser, ast.Call) and last_name(parser) == "HfArgumentParser" and parser.args):
            return False
        classes = getattr(parser.args[0], "elts", parser.args)[node.index : node.index + 1]
        return any(library_class(script, cls, "transformers") in ARGUMENT_CLASSES for cls in classes)
    return isinstance(node, ast.Call) and library_class(script, node.func, "transformers") in ARGUMENT_CLASSES


def _attributes(script: Source) -> Uses:
    uses = member_uses(script, {*FICKLE, "warmup_steps"})
    trace = trace_values(script, (owner for *_, owner in uses))
    possible, certain = trace.split(lambda end: _makes_arguments(script, end))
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


def _read_by_name(uses: dict[Source, Uses]) -> set[object]:
    """What the scripts may read from a file's settings by themselves: as a key, an attribute or a parameter."""
    names: set[object] = set()
    for script, own in uses.items():
        renamed = {node for name, node, is_certain in own if is_certain and name in dict(SYNONYMS)}
        names.update(node.attr for node in nodes(script.tree, ast.Attribute) if node not in renamed)
        names.update(node.value for node in nodes(script.tree, ast.Constant))
        names.update(node.arg for node in nodes(script.tree, ast.arg))
    return names


def _in_document(document: Document, release: ArgumentsOfRelease, is_read: set[object]) -> Iterator[Defect]:
    try:
        tables = [table for table in document.tables if USUAL & table.keys()]
    except UnparsableError:
        return
    # YAML can take keys from another mapping, and some readers fill in `${key}`.
    is_merged = "<<:" in document.text
    cited = {*re.findall(r"(\w+)\}", document.text)} if "${" in document.text else set()
    for table in tables:
        given = {key: entry.value for key, entry in table.items()}
        # Other keys show that a framework reads the file. It may give a removed one a meaning of its own.
        is_plain = all(key in release.names or key in FICKLE for key in table)
        for name in filter(FICKLE_WORD.fullmatch, table):
            if not release.refuses(name, given[name]):
                continue
            entry = table[name]
            update = _update(name, given, release.names)
            edits = []
            if update and not (is_merged or name in is_read or name in cited):
                edits = [document.rename(entry, update.name) if update.name else document.remove(entry)]
                if update.value is not ...:
                    edits.append(document.replace(entry, update.value))
            safe = not edits or (is_plain and update is not None and update.safe)
            severity: Severity = "error" if is_plain else "warning"
            advice = release.advice(name, bool(edits) and document.can_take(edits))
            yield setting_defect(ID, document, entry, *edits, safe=safe, severity=severity, advice=advice)
