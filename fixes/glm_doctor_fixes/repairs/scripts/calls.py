"""Any call or attribute of a library's that the installed source does not have."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from glm_doctor_quant.common.text import Text

from ...editing.memory import remembered
from ...editing.scopes import Binding, index
from ...editing.source import Located, Source, last_name, nodes
from ...folder import Folder
from ...libraries import advice
from ...libraries.history import changes
from ...libraries.replacements import CONFIG_DEFAULTS
from ...repair import Defect, Severity, repair_list
from .accepted import FICKLE
from .edits import BY_HAND, Rewrite, rename_attribute, report, together
from .evaluation import with_old_default
from .flow import is_conditional, member_uses, model_loads, trace_values
from .guards import allows_for_versions
from .keywords import given_values, library_calls, refusals, rewrite_for, update_by
from .kinds import TOKENIZER, Class, Kind, kinds_in, library_scripts
from .loading import BY_HAND_ADVICE as SEEN_TO_AT_LOADS

REPAIRS, repair = repair_list()
OF_TRAINER, OF_LOADS, OF_OTHERS = "trainer-api-changed", "load-in-kbit-kwarg", "library-api-changed"
TOO_MANY = Text(
    "In {library} {version}, `{owner}` takes only {names} by position.",
    "在 {library} {version} 中，`{owner}` 按位置只接受 {names}。",
)
TOO_FEW = Text(
    "In {library} {version}, `{owner}` also needs {names}.", "在 {library} {version} 中，`{owner}` 还需要 {names}。"
)
NOT_READ = Text("It is now ignored, or fails further on.", "现在它会被忽略，或在更深处报错。")


class Use(NamedTuple):
    """A keyword or an attribute that the library lacks."""

    id: str
    name: str
    place: Located
    rewrite: Rewrite
    cause: Text
    instead: Text | None
    severity: Severity


@repair("update-calls", "give keywords and attributes their current names", "把参数和属性改成当前的名称")
def update_calls(folder: Folder) -> Iterator[Defect]:
    return (defect for defect in outdated_uses(folder) if defect.id != OF_TRAINER)


@remembered
def outdated_uses(folder: Folder) -> list[Defect]:
    found = []
    for script in library_scripts(folder):
        by_name = defaultdict(list)
        for use in (*_keywords(folder, script), *_attributes(folder, script)):
            by_name[use.id, use.name].append(use)
        for uses in by_name.values():
            for use in _as_one(folder, script, uses):
                words = advice.sentences(use.cause, None if use.rewrite.edits and use.rewrite.safe else use.instead)
                found.append(report(use.id, script, use.place, use.rewrite, words, use.severity))
        found += _positions(folder, script)
    return found


def _id(kind: Kind | None) -> str:
    return OF_TRAINER if kind and (kind.is_a("Trainer") or kind.is_a("TrainingArguments")) else OF_OTHERS


def _keywords(folder: Folder, script: Source) -> Iterator[Use]:
    loads = {*model_loads(script)}
    for refusal in refusals(folder, script):
        call, callee, name = refusal.call, refusal.callee, refusal.name
        is_load = callee.owner == "PreTrainedModel.from_pretrained()"
        if is_load and name in SEEN_TO_AT_LOADS and call in loads:
            continue
        if name in FICKLE and callee.kind and callee.kind.is_a("TrainingArguments"):
            continue
        row, span, given = callee.row(name), callee.span(name), given_values(script, call)
        value = given.get(name, ...)
        if not callee.fails_on_others and (value is None or (row and row.is_idle(value))):
            continue
        rewrite = BY_HAND
        if row and refusal.argument and row.new not in (callee.kept or ()):
            update = update_by(row, given, callee.definition.parameters.keywords)
            rewrite = rewrite_for(script, call, refusal.argument, update)
        version = folder.installed.version(span.library if span else callee.library)
        cause = advice.when(f"{callee.owner[:-1]}{name}=...)", callee.library, span, version)
        yield Use(
            OF_LOADS if is_load else _id(callee.kind),
            name,
            refusal.argument or call,
            rewrite,
            cause if callee.fails_on_others else advice.sentences(cause, NOT_READ),
            advice.instead_of_keyword(callee.library, callee.owner, name, version),
            "error" if callee.fails_on_others else "warning",
        )


def _attributes(folder: Folder, script: Source) -> Iterator[Use]:
    kinds = kinds_in(folder, script)
    attributes = nodes(script.tree, ast.Attribute)
    stored = [node for node in attributes if isinstance(node.ctx, ast.Store) and not index(script).class_of(node.value)]
    put_there = {node.attr for node in stored if kinds.of(node.value)}
    put_there -= {refusal.name for refusal in refusals(folder, script)}  # then it meant the library's
    for node in attributes:
        kind, name = kinds.of(node.value), node.attr
        if not kind and (named := kinds.of_class(node.value)) and named.is_exact:
            kind = named
        is_guessed = not kind and name in advice.SUCCESSORS and last_name(node.value) == "tokenizer"
        kind = kinds.named(TOKENIZER) if is_guessed else kind
        if not kind or name in put_there or name.startswith("__") or kind.has_own(name):
            continue
        if any(cls.definition.may_have(name) for cls in kind.classes) and not _is_generation_setting(kind, name):
            continue
        cls = next((cls for cls in kind.classes if name in changes(cls.library, cls.name)), kind.classes[0])
        if not _is_sure_to_lack(folder, script, kind, cls, node) or allows_for_versions(script, node):
            continue
        span, row = changes(cls.library, cls.name).get(name), advice.attribute_row(cls.library, cls.name, name)
        version = folder.installed.version(span.library if span else cls.library)
        can_rename = row and cls.definition.may_have(row.new) and not kind.has_own(row.new)
        # A model's own code may have what the library lacks.
        is_doubtful = is_guessed or (
            "trust_remote_code" in script.text and _id(kind) == OF_OTHERS and not kind.is_exact
        )
        yield Use(
            _id(kind),
            name,
            node,
            rename_attribute(script, node, name, row.new).safe_only_if(not is_doubtful)
            if row and can_rename
            else with_old_default(folder, script, node)
            if _is_generation_setting(kind, name)
            else BY_HAND,
            advice.when(f"{cls.name}.{name}", cls.library, span, version),
            advice.instead_of_attribute(cls.library, cls.name, name, version),
            "warning" if is_doubtful or is_conditional(script, node) else "error",
        )


def _is_generation_setting(kind: Kind, name: str) -> bool:
    """A config's code still spells these, to refuse them."""
    return kind.is_a("PretrainedConfig") and name in CONFIG_DEFAULTS


def _is_sure_to_lack(folder: Folder, script: Source, kind: Kind, cls: Class, node: ast.Attribute) -> bool:
    """Whether it is more than a name that the class's source does not show."""
    name, model = node.attr, folder.context.model
    span = changes(cls.library, cls.name).get(name)
    if name in FICKLE and kind.is_a("TrainingArguments"):
        return False
    if model and name in (*(model.members or ()), *(model.tokenizer_members or ())):
        return False
    if kind.is_a("PretrainedConfig"):  # which has whatever its subclass or its file gives it
        is_gone = span is not None and span.is_before(folder.installed.version(span.library))
        return is_gone and _is_generation_setting(kind, name)
    if span:
        return isinstance(node.ctx, ast.Load) or bool(advice.attribute_row(cls.library, cls.name, name))
    is_closed = kind.is_exact and None not in cls.definition.lineage and not cls.definition.makes_members
    return is_closed and index(script).call_of(node) is not None


def _as_one(folder: Folder, script: Source, uses: list[Use]) -> list[Use]:
    """Trainer's keyword is also its attribute, and `fix` renames all of them or none."""
    first = uses[0]
    if first.id != OF_TRAINER or not advice.attribute_row("transformers", "Trainer", first.name):
        return uses
    is_unseen = False
    if any(not isinstance(use.place, ast.Attribute) for use in uses):
        kinds, seen = kinds_in(folder, script), {use.place for use in uses}
        others = {node: owner for _, node, owner in member_uses(script, {first.name}) if node not in seen}
        others = {node: owner for node, owner in others.items() if not allows_for_versions(script, node)}
        trace = trace_values(script, (owner for owner in others.values() if not index(script).class_of(owner)))
        possible = trace.leading_to(end for end in trace.ends if _id(kinds.of(end)) == OF_TRAINER)
        left = (node for node, owner in others.items() if owner in possible or last_name(owner) == "trainer")
        uses = [*uses, *(first._replace(place=node, rewrite=BY_HAND, severity="warning") for node in left)]
        # What comes out of a list or from an unseen caller may be a Trainer too.
        is_unseen = any(
            not isinstance(end, ast.Call) and not (isinstance(end, Binding) and end.origin) for end in trace.ends
        )
        is_unseen |= any(_id(kinds.of(owner)) == OF_TRAINER for owner in others.values())
    rewrites = together({use.place: use.rewrite for use in uses})
    return [use._replace(rewrite=rewrites[use.place].safe_only_if(not is_unseen)) for use in uses]


def _positions(folder: Folder, script: Source) -> Iterator[Defect]:
    """Calls with more arguments than the library takes, or without one that it needs."""
    for call, (callee, *others) in library_calls(folder, script).items():
        if others or callee.kept is not None or not callee.is_exact or ast.Starred in map(type, call.args):
            continue
        taken, named = callee.definition.parameters, {argument.arg for argument in call.keywords}
        lacking = taken.required - named - {*taken.positional[: len(call.args)]}
        if len(call.args) > len(taken.positional) and not taken.takes_more:
            words, names = TOO_MANY, f"({', '.join(taken.positional)})"
        elif lacking and named <= taken.keywords:  # else the keyword that it refuses is the news
            words, names = TOO_FEW, advice.quoted(sorted(lacking))
        else:
            continue
        if allows_for_versions(script, call):
            continue
        version = folder.installed.version(callee.library)
        words = words.format(library=callee.library, version=version, owner=callee.owner, names=names)
        yield report(_id(callee.kind), script, call, BY_HAND, words, "error")
