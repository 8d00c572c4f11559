"""Subclasses whose overrides were written for another release, and Trainer's callbacks."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Any, cast

from glm_doctor_quant.common.families import WITH_CODE
from glm_doctor_quant.common.text import Text

from ...editing.source import Edit, Source, calls, constant, defaults, mentions, methods, nodes, parameters
from ...folder import Folder
from ...libraries.advice import quoted
from ...libraries.definitions import Definition, Parameters, api_of
from ...libraries.interfaces import source_text
from ...libraries.replacements import TRAINER, keywords_of
from ...repair import Defect, repair_list
from .calls import OF_OTHERS, outdated_uses
from .edits import BY_HAND, Rewrite, insert_before, report
from .flow import only_value, sure_binding
from .guards import allows_for_versions
from .kinds import Kind, kinds_in, library_scripts
from .paths import scripts_of_the_model

REPAIRS, repair = repair_list()
ID = "trainer-api-changed"
# Trainer always passes every parameter of these.
HOOKS = ("compute_loss", "training_step", "log", "_get_train_sampler", "_maybe_log_save_evaluate")
# Else Trainer expects a loss that is already divided over the accumulated batches.
DECLINE_COUNT = "model_accepts_loss_kwargs = False"
DECLINES = re.compile("accepts_loss_kwargs|loss_is_scaled_for_ga")
STEPS = "gradient_accumulation_steps"
PASSES = Text(
    "This {cls} calls `{method}` with {names}, so the override must take that too.",
    "当前的 {cls} 调用 `{method}` 时会传入 {names}，重写的方法也必须接受。",
)
LEAVES_OUT = Text(
    "This {cls} calls `{method}` without {names}. Remove that from the override, and from its call of `super()`.",
    "当前的 {cls} 调用 `{method}` 时不会传入 {names}。请从重写的方法及其 `super()` 调用中删除它。",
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
    yield from (defect for defect in outdated_uses(folder) if defect.id == ID)
    # Only the models that are built into transformers take the count.
    with_code = {family.model_type for family in WITH_CODE}
    never_counted = {script for script, model in scripts_of_the_model(folder) if model.model_type in with_code}
    for script in library_scripts(folder):
        if "control" in script.text:
            handler = source_text(folder.installed, "transformers.trainer_callback")
            for old, row in keywords_of(*TRAINER).items():
                if f"{row.new}=self.{row.new}" in handler and f"{old}=self." not in handler:
                    yield from _in_callbacks(script, old, str(row.new))
        for override, kind, original in _overrides(folder, script):
            if misfit := _misfit(script, override, kind, original):
                yield misfit
            elif kind.is_a("Trainer") and script not in never_counted and _ignores_the_count(override):
                yield from _multiplied(folder, script, override, original)


def _overrides(folder: Folder, script: Source) -> Iterator[tuple[ast.FunctionDef, Kind, Definition]]:
    """Each with the library's method. Mixins count too, which stand before the library's class."""
    kinds = kinds_in(folder, script)
    found = {cls: kind for cls in nodes(script.tree, ast.ClassDef) if cls.bases and (kind := kinds.of_class(cls))}
    for cls, kind in [*found.items()]:
        mixins = (sure_binding(script, only_value(script, base)) for base in cls.bases[:-1])
        found.update({mixin.node: kind for mixin in mixins if mixin and isinstance(mixin.node, ast.ClassDef)})
    for cls, kind in found.items():
        for override in methods(cls):
            original = not override.name.startswith("__") and kind.classes[0].definition.method(override.name)
            if original:
                yield override, kind, original


def _misfit(script: Source, override: ast.FunctionDef, kind: Kind, original: Definition) -> Defect | None:
    """Hold the override against each call that the library makes of it."""
    cls, name = kind.classes[0], override.name
    taken, declared = Parameters.of(override, is_method=True), original.parameters.positional
    is_hook = name in HOOKS and kind.is_a("Trainer")
    # One with a loop of its own may never come to the library's calls.
    if not is_hook and (override.decorator_list or kind.has_own("train") or cls.library == "peft"):
        return None
    if is_hook:  # only `compute_loss` is called with keywords
        declared = (cls.definition.api.find(f"{TRAINER[0]}.{name}") or original).parameters.positional
        counts = tuple({"num_items_in_batch"}.intersection(declared))
        shapes = {(2, counts) if name == "compute_loss" else (len(declared), ())}
    else:
        made = (call for caller, call in cls.definition.own_calls(name) if not kind.has_own(caller))
        plain = (call for call in made if ast.Starred not in map(type, call.args))
        shapes = {(len(call.args), tuple(item.arg or "" for item in call.keywords)) for call in plain}
    faults = []
    for count, named in sorted(shapes):
        lacking = [] if taken.takes_more else [*declared[len(taken.positional) : count]]
        lacking += [word for word in named if word and not (taken.is_open or word in taken.keywords)]
        unfilled = sorted(taken.required - {*named, *taken.positional[:count]}) if all(named) else []
        if lacking or unfilled:
            faults.append((lacking, unfilled))
    if not faults or allows_for_versions(script, override):
        return None
    lacking, unfilled = faults[0]
    words = (PASSES if lacking else LEAVES_OUT).format(cls=cls.name, method=name, names=quoted(lacking or unfilled))
    rewrite = _widen(script, override, lacking) if is_hook and lacking else BY_HAND
    id = ID if kind.is_a("Trainer") else OF_OTHERS
    return report(
        id, script, override, rewrite, words, "error" if id == ID and len(faults) == len(shapes) else "warning"
    )


def _multiplied(folder: Folder, script: Source, override: ast.FunctionDef, original: Definition) -> Iterator[Defect]:
    step = api_of(folder.installed).find(f"{TRAINER[0]}.training_step")
    # 4.46 and 4.47 divide only the loss that they log, whatever the script declines.
    only_sums = step is not None and "loss.detach() / self.args" in step.code
    counts = "num_items_in_batch" in original.parameters.keywords
    if (
        counts
        and _may_accumulate(script)
        and not allows_for_versions(script, override)
        and (only_sums or not DECLINES.search(script.text))
    ):
        yield report(ID, script, override, BY_HAND, NEVER_AVERAGED if only_sums else MULTIPLIED, "warning")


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
    if override.name == "training_step":
        return _with_divided_backward(script, override, added)
    if override.name != "compute_loss":
        return Rewrite.of(added)
    body = override.body[1:] if ast.get_docstring(override) is not None else override.body
    if not body or getattr(body[0], "decorator_list", None):
        return BY_HAND
    note = "" if script.margin(body[0]) is None else "  # this loss is a mean over one batch"
    return Rewrite.of(added, insert_before(script, body[0], f"{signature.args[0].arg}.{DECLINE_COUNT}{note}"))


def _with_divided_backward(script: Source, step: ast.FunctionDef, added: Edit) -> Rewrite:
    """accelerate once divided the loss over the accumulated batches. Since Trainer does, it is told of only one."""
    trainer, edits = step.args.args[0].arg, [added]
    for backward in calls(step, "backward"):
        if ast.unparse(backward.func) != f"{trainer}.accelerator.backward":
            continue
        if not (backward.args and isinstance(loss := backward.args[0], ast.Name)):
            return BY_HAND
        edits.append(script.replace(loss, f"{loss.id} * {trainer}.accelerator.{STEPS} / {trainer}.args.{STEPS}"))
    return Rewrite.of(*edits)
