"""Uses and subclasses of Trainer that were written for another release."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Any, cast

from glm_doctor_quant.common.families import WITH_CODE
from glm_doctor_quant.common.text import Text

from ...editing.scopes import Binding, index
from ...editing.source import (
    Edit,
    Located,
    Source,
    calls,
    constant,
    defaults,
    last_name,
    mentions,
    method,
    methods,
    nodes,
    parameters,
)
from ...folder import Folder
from ...libraries.interfaces import class_body, method_body, method_parameters, source_text
from ...repair import Defect, repair_list
from .edits import (
    BY_HAND,
    RENAME,
    THEN,
    Rewrite,
    insert_before,
    rename_attribute,
    rename_keyword,
    report,
    together,
)
from .flow import library_class, member_uses, only_value, owner_of, sure_binding, trace_values
from .guards import allows_for_versions
from .paths import scripts_of_the_model

REPAIRS, repair = repair_list()
ID = "trainer-api-changed"
TRAINER_CLASSES = ("Trainer", "Seq2SeqTrainer")
OTHER_NAME = {"tokenizer": "processing_class", "processing_class": "tokenizer"}
# Trainer always passes every parameter of these.
HOOKS = ("compute_loss", "training_step", "log", "_get_train_sampler", "_maybe_log_save_evaluate")
# Else Trainer expects a loss that is already divided over the accumulated batches.
DECLINE_COUNT = "model_accepts_loss_kwargs = False"
DECLINES = re.compile("accepts_loss_kwargs|loss_is_scaled_for_ga")
STEPS = "gradient_accumulation_steps"
NO_KEYWORD = Text("This Trainer takes no `{name}`.", "当前的 Trainer 不接受 `{name}`。")
PASSES = Text(
    "This Trainer calls `{method}` with {names}, so the override must take that too.",
    "当前的 Trainer 调用 `{method}` 时会传入 {names}，重写的方法也必须接受。",
)
NOT_FOR_CALLBACKS = Text(
    "This Trainer gives its callbacks `{new}`, and no `{old}`. Write `{new}` here.",
    "当前的 Trainer 传给回调的是 `{new}`，没有 `{old}`。请在这里改用 `{new}`。",
)
MULTIPLIED = Text(
    "This `compute_loss` does not use `num_items_in_batch`. If it returns a mean, and the model's `forward` takes "
    f"`**kwargs`, gradient accumulation multiplies the gradients. Begin it with `self.{DECLINE_COUNT}`.",
    "这个 `compute_loss` 没有使用 `num_items_in_batch`。如果它返回的是均值，且模型的 `forward` 接受 `**kwargs`，"
    f"梯度累积会使梯度成倍放大。请在它的开头加上 `self.{DECLINE_COUNT}`。",
)
NEVER_AVERAGED = Text(
    "This Trainer does not average your own `compute_loss` over accumulated batches, so gradient accumulation "
    "multiplies the gradients of a mean loss. Install transformers 4.49 or later.",
    "当前的 Trainer 不会对你自己的 `compute_loss` 按累积的批次求平均，因此梯度累积会使均值 loss 的梯度成倍放大。"
    "请安装 transformers 4.49 或更高版本。",
)


@repair(
    "update-trainer", "fit Trainer's keywords and overrides to this release", "让 Trainer 的参数和重写方法适配当前版本"
)
def update_trainer(folder: Folder) -> Iterator[Defect]:
    if not (scripts := [script for script in folder.scripts if "Trainer" in script.text]):
        return
    body = class_body(source_text(folder.installed, "transformers.trainer"), "Trainer")
    if not (accepted := method_parameters(body, "__init__")):
        return
    if 'deprecate_kwarg("tokenizer"' in body:
        accepted.append("tokenizer")
    passed = {hook: method_parameters(body, hook) or [] for hook in HOOKS}
    handler = source_text(folder.installed, "transformers.trainer_callback")
    # 4.46 and 4.47 divide only the loss that they log, whatever the script declines.
    only_sums = "loss.detach() / self.args" in method_body(body, "training_step")
    # Only the models that are built into transformers take the count.
    with_code = {family.model_type for family in WITH_CODE}
    never_counted = {script for script, model in scripts_of_the_model(folder) if model.model_type in with_code}
    for script in scripts:
        subclasses = _subclasses(script)
        given = [*_keywords_for_trainer(script, subclasses)]
        for _, argument in given:
            if argument.arg not in (*accepted, *OTHER_NAME):
                yield report(ID, script, argument, BY_HAND, NO_KEYWORD.format(name=argument.arg))
        for old, new in OTHER_NAME.items():
            if old not in accepted:
                yield from _rename(script, old, new, [pair for pair in given if pair[1].arg == old], subclasses)
            if f"{new}=self.{new}" in handler and f"{old}=self." not in handler:
                yield from _in_callbacks(script, old, new)
        counts = "num_items_in_batch" in passed["compute_loss"] and script not in never_counted
        may_multiply = counts and _may_accumulate(script) and (only_sums or not DECLINES.search(script.text))
        for override in _overrides(script, subclasses):
            if narrow := [*_narrow_override(script, override, passed[override.name])]:
                yield from narrow
            elif may_multiply and _ignores_the_count(override) and not allows_for_versions(script, override):
                yield report(ID, script, override, BY_HAND, NEVER_AVERAGED if only_sums else MULTIPLIED, "warning")


def _own_class(script: Source, node: ast.expr) -> ast.AST | None:
    binding = sure_binding(script, only_value(script, node))
    return binding.node if binding else None


def _is_trainer(script: Source, node: ast.expr) -> bool:
    return library_class(script, node, "transformers") in TRAINER_CLASSES


def _subclasses(script: Source) -> dict[ast.ClassDef, bool]:
    """Each with whether its constructor is known to hand `tokenizer` on to Trainer's."""
    found: dict[Any, bool] = {}
    for cls in sorted(nodes(script.tree, ast.ClassDef), key=lambda cls: cls.lineno):
        if any(_is_trainer(script, base) or _own_class(script, base) in found for base in cls.bases):
            found[cls] = _base_hands_on(script, cls, found) and _adds_nothing(script, cls)
    return found


def _overrides(script: Source, subclasses: dict[ast.ClassDef, bool]) -> Iterator[ast.FunctionDef]:
    """Also those of mixins, which stand before the last base, and of subclasses of trl's SFTTrainer."""
    found: set[object] = {*subclasses}
    classes = sorted(nodes(script.tree, ast.ClassDef), key=lambda cls: cls.lineno)
    for cls in reversed(classes):
        if any(library_class(script, base, "trl") == "SFTTrainer" for base in cls.bases):
            found.add(cls)
        if cls in found:
            found.update(_own_class(script, base) for base in cls.bases[:-1])
    return (function for cls in classes if cls in found for function in methods(cls) if function.name in HOOKS)


def _hands_on(script: Source, name: ast.expr, subclasses: dict[Any, bool]) -> bool:
    return _is_trainer(script, name) or subclasses.get(_own_class(script, name), False)


def _base_hands_on(script: Source, cls: ast.ClassDef, subclasses: dict[Any, bool]) -> bool:
    return len(cls.bases) == 1 and _hands_on(script, cls.bases[0], subclasses)


def _adds_nothing(script: Source, cls: ast.ClassDef) -> bool:
    """Whether its constructor, if it has one, only passes `tokenizer` along in `**kwargs`."""
    if not (constructor := method(cls, "__init__")):
        return not cls.decorator_list
    named = {*parameters(constructor), *(argument.arg for argument in nodes(constructor, ast.keyword))}
    if not constructor.args.kwarg or named & OTHER_NAME.keys():
        return False
    upward = {argument.value for call in _super_calls(constructor) for argument in call.keywords if not argument.arg}
    return bool(upward) and upward == {*index(script).variables[constructor.args.kwarg].reads}


def _super_calls(constructor: ast.FunctionDef | None) -> list[ast.Call]:
    return [call for call in calls(constructor, "__init__") if last_name(owner_of(call)) == "super"]


def _keywords_for_trainer(
    script: Source, subclasses: dict[ast.ClassDef, bool]
) -> Iterator[tuple[ast.Call, ast.keyword]]:
    """Those that reach Trainer's own constructor."""
    direct = {
        call: _is_trainer(script, cls.bases[0])
        for cls in subclasses
        if _base_hands_on(script, cls, subclasses)
        for call in _super_calls(method(cls, "__init__"))
    }
    for call in nodes(script.tree, ast.Call):
        if call.keywords and _hands_on(script, call.func, subclasses):
            direct[call] = _is_trainer(script, call.func)
    for call, is_direct in direct.items():
        if not allows_for_versions(script, call):
            yield from (
                (call, given) for given in call.keywords if given.arg in OTHER_NAME or (given.arg and is_direct)
            )


def _rename(
    script: Source, old: str, new: str, given: list[tuple[ast.Call, ast.keyword]], subclasses: dict[ast.ClassDef, bool]
) -> Iterator[Defect]:
    """The keyword and the attribute of that name: all of them, or none."""
    names = index(script)

    def makes_trainer(end: object) -> bool:
        if not isinstance(end, ast.Call):
            return False
        return _is_trainer(script, end.func) or _own_class(script, end.func) in subclasses

    owners = {node: owner for _, node, owner in member_uses(script, {old}) if not allows_for_versions(script, node)}
    trace = trace_values(script, (owner for owner in owners.values() if not names.class_of(owner)))
    possible, certain = trace.split(makes_trainer)
    certain.update(owner for owner in owners.values() if names.class_of(owner) in subclasses)
    # What comes out of a list or from an unseen caller may be a Trainer too.
    is_unseen = any(
        not isinstance(end, ast.Call) and not (isinstance(end, Binding) and end.origin) for end in trace.ends
    )
    is_member = any((names.scopes[cls], old) in names.named for cls in subclasses)
    is_stored = any(isinstance(getattr(node, "ctx", None), ast.Store) for node in owners if owners[node] in certain)
    if is_member or (is_stored and not given):
        owners = {}  # the script keeps such an attribute itself
    rewrites: dict[Located, Rewrite] = {
        argument: rename_keyword(script, call, argument, new) for call, argument in given
    }
    for node, owner in owners.items():
        if owner in certain:
            rewrites[node] = rename_attribute(script, node, old, new)
        elif given and (owner in possible or last_name(owner) == "trainer"):
            rewrites[node] = BY_HAND
    for place, rewrite in together(rewrites).items():
        advice = NO_KEYWORD.format(name=old)
        advice = advice if rewrite.edits else THEN.format(first=advice, second=RENAME.format(old=old, new=new))
        rewrite = rewrite.safe_only_if(not (given and (is_unseen or is_member)))
        yield report(ID, script, place, rewrite, advice, None if isinstance(place, ast.keyword) else "warning")


def _in_callbacks(script: Source, old: str, new: str) -> Iterator[Defect]:
    """The events that read `old` from their parameters, and have nothing to fall back on."""
    for event in nodes(script.tree, ast.FunctionDef):
        if not (event.name.startswith("on_") and "control" in parameters(event)):
            continue
        keys = {constant(item.slice) for item in nodes(event, ast.Subscript) if isinstance(item.ctx, ast.Load)}
        keys.update(constant(key) for call in calls(event, "get", "pop") for key in call.args[:1])
        members = {node.attr for node in nodes(event, ast.Attribute) if isinstance(node.ctx, ast.Load)}
        is_read = any(node.id == old for node in nodes(event, ast.Name)) or old not in defaults(event)
        wants_it = is_read if old in parameters(event) else old in keys and _reads_kwargs(event)
        has_another = old in members or new in {*keys, *parameters(event)}
        if wants_it and not has_another and not allows_for_versions(script, event):
            yield report(ID, script, event, BY_HAND, NOT_FOR_CALLBACKS.format(old=old, new=new), "warning")


def _reads_kwargs(function: ast.FunctionDef) -> bool:
    return bool(function.args.kwarg and mentions(function, function.args.kwarg.arg))


def _may_accumulate(script: Source) -> bool:
    """Not if it makes all its arguments itself, without accumulation, or divides its loss by the steps."""
    if re.search(r"/=? *[\w.]*accumulation_steps", script.text):
        return False
    makers = calls(script.tree, "TrainingArguments", "Seq2SeqTrainingArguments", "SFTConfig")
    given = (argument for call in makers for argument in call.keywords if argument.arg in (None, STEPS))
    return not makers or f".{STEPS} =" in script.text or any(constant(argument.value) != 1 for argument in given)


def _ignores_the_count(override: ast.FunctionDef) -> bool:
    is_used = mentions(override, "num_items_in_batch") or _reads_kwargs(override)
    return override.name == "compute_loss" and bool(nodes(override, ast.Return)) and not is_used


def _narrow_override(script: Source, override: ast.FunctionDef, passed: list[str]) -> Iterator[Defect]:
    signature = override.args
    if override.name == "compute_loss":  # the only one that is called with keywords
        takes_it = signature.kwarg or "num_items_in_batch" in parameters(override)
        lacking = ["num_items_in_batch"] if "num_items_in_batch" in passed and not takes_it else []
    else:
        lacking = [] if signature.vararg else passed[len(signature.posonlyargs) + len(signature.args) - 1 :]
    if lacking and not allows_for_versions(script, override):
        advice = PASSES.format(method=override.name, names=", ".join(lacking))
        yield report(ID, script, override, _widen(script, override, lacking), advice)


def _widen(script: Source, override: ast.FunctionDef, lacking: list[str]) -> Rewrite:
    signature = override.args
    # That hook got a parameter in the middle, and an old override hands too few on.
    if override.name == "_maybe_log_save_evaluate" or override.decorator_list or signature.vararg or not signature.args:
        return BY_HAND
    start, end = script.span(cast(Any, signature.args[-1]))
    end = script.span(signature.defaults[-1])[1] if signature.defaults else end
    if signature.posonlyargs or script.utf8.count(b"(", start, end) != script.utf8.count(b")", start, end):
        return BY_HAND  # the default's own brackets close after it
    taken = {*parameters(override), *(node.id for node in nodes(override, ast.Name))}
    spelled = [f"_{name}" if name in taken else name for name in lacking]
    if taken.intersection(spelled) or (override.name == "compute_loss" and spelled != lacking):
        return BY_HAND
    added = Edit(end, end, "".join(f", {name}=None" for name in spelled))
    if override.name != "compute_loss":
        return Rewrite.of(added)
    body = override.body[1:] if ast.get_docstring(override) is not None else override.body
    if not body or getattr(body[0], "decorator_list", None):
        return BY_HAND
    note = "" if script.margin(body[0]) is None else "  # this loss is a mean over one batch"
    return Rewrite.of(added, insert_before(script, body[0], f"{signature.args[0].arg}.{DECLINE_COUNT}{note}"))
