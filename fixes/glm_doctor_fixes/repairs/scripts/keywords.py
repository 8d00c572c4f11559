"""Calls that the installed libraries do not take: the keywords that they refuse, and what those become."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from ...editing.memory import remembered
from ...editing.scopes import index
from ...editing.source import Source, constant, last_name, nodes
from ...folder import Folder
from ...libraries.advice import keyword_row
from ...libraries.definitions import Definition
from ...libraries.history import Span, changes
from ...libraries.replacements import HANDED_ON, Keyword
from .edits import BY_HAND, Rewrite, is_inert, remove_keyword, rename_keyword, spread_keys, writing
from .flow import only_value
from .guards import allows_for_versions
from .kinds import Kind, kinds_in


class Callee(NamedTuple):
    """A function, a method or a constructor of a library, as one call reaches it."""

    library: str
    owner: str  # as the history names it
    definition: Definition
    kind: Kind | None = None  # of a method's object, or of what a constructor makes
    kept: frozenset[str] | None = None  # the keywords that the project's subclasses take first, if they take part
    is_exact: bool = True  # False if a subclass that we do not see may take more

    def takes(self, name: str) -> bool:
        return name in self.definition.parameters.keywords or name in (self.kept or ())

    def span(self, name: str) -> Span | None:
        return changes(self.library, self.owner).get(name)

    def row(self, name: str) -> Keyword | None:
        return keyword_row(self.library, self.owner, name)

    @property
    def fails_on_others(self) -> bool:
        """False if it may pass over an unknown keyword in silence."""
        return not self.definition.parameters.is_open or self.owner in HANDED_ON

    def refuses(self, name: str) -> bool:
        if self.takes(name):
            return False
        if not self.definition.parameters.is_open:
            return self.is_exact or bool(self.span(name))
        # A config keeps whatever it is given. Elsewhere it takes the history to say that a name once meant something.
        if self.definition.is_class and self.definition.makes_members:
            return False
        row = self.row(name)
        return bool(self.span(name) or (row and not row.inside)) and (bool(row) or not self.definition.mentions(name))


class Refusal(NamedTuple):
    call: ast.Call
    callee: Callee
    name: str
    argument: ast.keyword | None  # None if it comes through `**`


class Update(NamedTuple):
    """What a keyword becomes: another one, or with no `name`, nothing."""

    name: str | None = None
    value: Any = ...  # `...` keeps it
    safe: bool = True


def callees(folder: Folder, script: Source, call: ast.Call) -> list[Callee]:
    """The call reaches one of these. Empty if it is not sure to reach a library."""
    kinds, function = kinds_in(folder, script), call.func
    if not isinstance(function, (ast.Name, ast.Attribute)):
        return []
    if kind := kinds.of_class(function):
        return _in_classes(kind, "__init__") if kind.is_exact else []
    if isinstance(function, ast.Attribute):
        owner = function.value
        if isinstance(owner, ast.Call) and last_name(owner) == "super":
            return _in_bases(folder, script, owner, function.attr)
        if kind := kinds.of_class(owner):
            is_of_the_class = function.attr.startswith("from_")  # any other method is handed its object
            return _in_classes(kind, function.attr) if is_of_the_class else []
        if kind := kinds.of(owner):
            return _in_classes(kind, function.attr)
    elif (kind := kinds.of(function)) and kind.is_a("PreTrainedTokenizerBase"):
        return _in_classes(kind, "__call__")
    if not (found := kinds.function(function)):
        return []
    path, definition = found
    return [Callee(path.partition(".")[0], f"{path.rpartition('.')[2]}()", definition)]


def _in_bases(folder: Folder, script: Source, call: ast.Call, name: str) -> list[Callee]:
    blocks = index(script).blocks
    method = blocks[call].scope.owner
    cls = blocks[method].scope.owner
    if not isinstance(cls, ast.ClassDef) or (call.args and last_name(call.args[0]) != cls.name):
        return []
    kind = kinds_in(folder, script).of_class(cls)
    if not kind or (name == "__init__" and not kind.is_exact):
        return []
    return _in_classes(Kind(kind.classes, kind.own[1:], kind.is_exact), name)


def _in_classes(kind: Kind, name: str) -> list[Callee]:
    kept: frozenset[str] | None = None
    for own in kind.own:
        keywords = own.methods.get(name, own.fields if name == "__init__" else frozenset())
        if keywords is None or not own.is_plain:
            return []
        if keywords or name in own.methods:
            kept = keywords.union(kept or ())
    found = []
    for cls in kind.classes:
        definition = cls.definition if name == "__init__" else cls.definition.method(name)
        owner = f"{cls.name}()" if name == "__init__" else f"{cls.name}.{name}()"
        if definition:
            found.append(Callee(cls.library, owner, definition, kind, kept, kind.is_exact))
        elif cls.definition.may_have(name):
            return []
    return found


@remembered
def library_calls(folder: Folder, script: Source) -> dict[ast.Call, list[Callee]]:
    found = ((call, callees(folder, script, call)) for call in nodes(script.tree, ast.Call))
    return {call: choices for call, choices in found if choices}


def refusals(folder: Folder, script: Source) -> Iterator[Refusal]:
    for call, choices in library_calls(folder, script).items():
        given = dict.fromkeys(spread_keys(script, call)) | {item.arg: item for item in call.keywords if item.arg}
        for name, argument in given.items():
            if all(callee.refuses(name) for callee in choices) and not allows_for_versions(script, call):
                yield Refusal(call, choices[0], name, argument)


def given_values(script: Source, call: ast.Call) -> dict[str, Any]:
    """The value of each keyword, or `...` where that is not sure."""
    return {item.arg: constant(only_value(script, item.value)) for item in call.keywords if item.arg}


def update_by(row: Keyword, given: Mapping[str, Any], known: Collection[str]) -> Update | None:
    """`known` are the keywords that the library takes."""
    value = given[row.old]
    if row.is_idle(value):
        return Update()
    if row.inside or row.new is None or row.new not in known:
        return None
    exact = row.replacement(value)
    if row.new in given:
        return Update() if value is not ... and exact == {row.new: given[row.new]} else None
    if row.values:
        return Update(row.new, exact[row.new]) if exact else None
    return Update(row.new, safe=exact is not None)


def rewrite_for(script: Source, call: ast.Call, argument: ast.keyword, update: Update | None) -> Rewrite:
    if update is None or not (is_inert(argument.value) or (update.name and update.value is ...)):
        return BY_HAND
    if update.name is None:  # a flag that fed it is left with nothing to do
        is_fixed = constant(only_value(script, argument.value)) is not ...
        return Rewrite.of(remove_keyword(script, argument), safe=update.safe and is_fixed)
    if update.value is ...:
        rewrite = rename_keyword(script, call, argument, update.name)
    else:
        text = f"{update.name}={update.value!r}".replace("'", '"')
        rewrite = writing(script, call, [update.name], script.replace(argument, text))
    return rewrite.safe_only_if(update.safe)
