"""Which class of the libraries a value in a script is of. None means that we cannot be sure."""

from __future__ import annotations

import ast
import re
from typing import Any, NamedTuple

from ...editing.memory import remembered
from ...editing.scopes import Binding, Item, index, is_none
from ...editing.source import Source, last_name, methods, nodes
from ...folder import Folder
from ...libraries.definitions import LIBRARIES, Definition, Parameters, api_of, kwargs_of
from ...libraries.history import like, owners_like
from .copies import copy_in
from .flow import only_value, owner_of, sources, sure_binding
from .lineage import lineage, resolve

MOST_SUBCLASSES = 8  # on top of each other in one file
DEEPEST = 40  # steps back from a value to where it was made
MODEL, CONFIG, TOKENIZER = "transformers.AutoModel", "transformers.AutoConfig", "transformers.AutoTokenizer"
# What the objects hold, which their source does not declare.
HELD = {
    "Trainer": {"args": "transformers.TrainingArguments", "accelerator": "accelerate.Accelerator", "model": MODEL},
    "PreTrainedModel": {"config": CONFIG, "generation_config": "transformers.GenerationConfig"},
    "PeftModel": {"config": CONFIG},
}
NAMES_A_CLASS = re.compile(r"^_?[A-Z]|cls$|class$")  # spares us the search behind most names
RETURN_THEMSELVES = ("to", "cuda", "cpu", "half", "float", "bfloat16", "eval", "train", "quantize")  # of a model


class OwnClass(NamedTuple):
    """What a class of the project adds to its bases."""

    members: frozenset[str]
    # For each method, the keywords that it keeps, if it hands all others to its base class's; else None.
    methods: dict[str, frozenset[str] | None]
    fields: frozenset[str]
    is_plain: bool  # no decorator or metaclass of which we know nothing


class Class(NamedTuple):
    """A class of a library, with the name that its history has."""

    library: str
    name: str
    definition: Definition

    @property
    def names(self) -> list[str]:
        """Its own, and those of its bases."""
        recorded = [name for _, name in owners_like(self.library, self.name)]
        return [*recorded, *(cls.name for cls in self.definition.lineage if cls)]


class Kind(NamedTuple):
    classes: tuple[Class, ...]  # it is of one of these
    own: tuple[OwnClass, ...] = ()  # the project's classes on top of it, the nearest first
    is_exact: bool = True  # False if it may be of a subclass that we do not see

    def is_a(self, name: str) -> bool:
        return any(name in cls.names for cls in self.classes)

    def has_own(self, member: str) -> bool:
        return any(cls.members & {member, "__getattr__", "__getattribute__"} or not cls.is_plain for cls in self.own)


def own_classes(script: Source) -> dict[int, OwnClass]:
    """By their first lines."""
    return {cls.lineno: _own_class(cls) for cls in nodes(script.tree, ast.ClassDef)}


def _own_class(cls: ast.ClassDef) -> OwnClass:
    stored = [node for node in nodes(cls, ast.Attribute) if isinstance(node.ctx, ast.Store)]
    members = {node.attr for node in stored if last_name(node.value) in ("self", "cls")}
    inside = (part for node in cls.body for part in ([node] if hasattr(node, "name") else ast.walk(node)))
    declared = {getattr(node, "name", None) or node.id for node in inside if _declares(node)}  # type: ignore[attr-defined]
    decorators = {*map(last_name, cls.decorator_list)}
    annotated = {last_name(node.target) for node in cls.body if isinstance(node, ast.AnnAssign)}
    kept = dict.fromkeys(declared) | {function.name: _kept(function) for function in methods(cls)}
    is_plain = not cls.keywords and all(name == "dataclass" or "docstring" in name for name in decorators)
    return OwnClass(frozenset(members | declared), kept, frozenset(annotated if decorators else ()), is_plain)


def _declares(node: ast.AST) -> bool:
    return hasattr(node, "name") or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))


def _kept(function: ast.FunctionDef) -> frozenset[str] | None:
    if not function.args.kwarg or function.decorator_list:
        return None
    keys, goes_upward = kwargs_of(function)
    return Parameters.of(function, is_method=True).keywords | keys if goes_upward else None


@remembered
def kinds_in(folder: Folder, script: Source) -> Kinds:
    return Kinds(folder, script)


class Kinds:
    def __init__(self, folder: Folder, script: Source) -> None:
        self.folder, self.script, self.api = folder, script, api_of(folder.installed)
        self._known: dict[object, Kind | None] = {}
        self._classes: dict[object, Kind | None] = {}

    def named(self, path: str) -> Kind | None:
        """The instances of the class at this dotted path."""
        library, name = path.partition(".")[0], path.rpartition(".")[2]
        if found := self.api.find(path):
            return Kind((Class(library, name, found),)) if found.is_class else None
        if library != "transformers" or not self.api.installed.has_name(path.rpartition(".")[0], name):
            return None
        found_bases = {base: self.api.find(f"transformers.{base}") for base in like(name)}
        classes = tuple(Class(library, base, found) for base, found in found_bases.items() if found)
        return Kind(classes, is_exact=False) if classes else None

    def of_class(self, node: ast.expr | ast.ClassDef) -> Kind | None:
        """The instances of a class that the script defines or names."""
        if not isinstance(node, ast.ClassDef) and not NAMES_A_CLASS.search(
            getattr(node, "id", getattr(node, "attr", ""))
        ):
            return None
        key = index(self.script).reaching(node) if isinstance(node, ast.Name) else node
        if key not in self._classes:
            self._classes[key] = self._of_class(node)
        return self._classes[key]

    def _of_class(self, node: ast.expr | ast.ClassDef) -> Kind | None:
        if self._is_too_deep(node):
            return None
        line = lineage(self.folder, self.script, node)
        paths = [path for path in dict.fromkeys(line.outside) if path not in ("builtins.object", "abc.ABC")]
        if len(paths) != 1 or not (kind := self.named(paths[0])):
            return None
        own = [(self.folder.project.ask(cls.file, own_classes) or {}).get(cls.line) for cls in line.own]
        return kind._replace(own=tuple(filter(None, own))) if all(own) else None

    def _is_too_deep(self, node: ast.AST) -> bool:
        for _ in range(MOST_SUBCLASSES):
            if isinstance(node, ast.expr) and (binding := sure_binding(self.script, node)):
                node = binding.node
            if not (isinstance(node, ast.ClassDef) and node.bases):
                return False
            node = node.bases[-1]
        return True

    def function(self, node: ast.expr) -> tuple[str, Definition] | None:
        """The library's function that an imported name leads to, with its path."""
        root = node
        while isinstance(root, ast.Attribute):
            root = root.value
        if not (isinstance(root, ast.Name) and index(self.script).variables[root].origin):
            return None
        path = resolve(self.folder, self.script, node)
        found = self.api.find(path) if isinstance(path, str) else None
        return (str(path), found) if found and not found.is_class else None

    def of(self, node: Any, steps: int = DEEPEST) -> Kind | None:
        if node not in self._known and steps:
            self._known[node] = None  # a value may be made from itself
            self._known[node] = self._of(node, steps - 1)
        return self._known.get(node)

    def _of(self, node: Any, steps: int) -> Kind | None:
        names = index(self.script)
        if isinstance(node, ast.Name) and (cls := names.class_of(node)):
            kind = self.of_class(cls) if node.id != "cls" else None
            return kind and kind._replace(is_exact=False)
        if isinstance(node, ast.Attribute) and (held := self._held(node, steps)):
            return held
        if isinstance(node, ast.Call) and (made := self._made_by(node, steps)):
            return made
        if isinstance(node, Item) and (parsed := self._parsed(node)):
            return parsed
        if isinstance(node, Binding) and isinstance(node.node, ast.arg) and node.node.annotation:
            annotation = node.node.annotation
            if kind := self.of_class(annotation):
                return kind._replace(is_exact=False)
        first = None
        for source in sources(self.script, node):
            if is_none(getattr(source, "value", source)):
                continue
            kind = self.of(source, steps)
            if kind is None or kind != (first := first or kind):
                return None
        return first

    def _held(self, node: ast.Attribute, steps: int) -> Kind | None:
        if not any(node.attr in table for table in HELD.values()) or not (owner := self.of(node.value, steps)):
            return None
        path = next((table.get(node.attr) for name, table in HELD.items() if owner.is_a(name)), None)
        kind = self.named(path) if path and not owner.has_own(node.attr) else None
        return kind and kind._replace(is_exact=False)

    def _made_by(self, call: ast.Call, steps: int) -> Kind | None:
        name = last_name(call)
        if kind := self.of_class(call.func):
            return kind
        if name.startswith("from_") and (kind := self.of_class(owner_of(call))):
            return None if kind.has_own(name) else kind._replace(is_exact=False)
        if function := self.function(call.func):
            return self._returned([function[1]])
        if (
            not isinstance(call.func, ast.Attribute)
            or not (owner := self.of(call.func.value, steps))
            or owner.has_own(name)
        ):
            return None
        if name in RETURN_THEMSELVES and (owner.is_a("PreTrainedModel") or owner.is_a("PeftModel")):
            return owner
        return self._returned([found for cls in owner.classes if (found := cls.definition.method(name))])

    def _returned(self, functions: list[Definition]) -> Kind | None:
        """What the library declares: one of its classes, or a choice of them."""
        classes = {}
        for function in functions:
            declared = ast.unparse(getattr(function.node, "returns", None) or ast.Constant(0))
            for name in re.findall(r"[\w.]+", re.sub(r"\b(?:Union|Optional|None)\b", "", declared)):
                found = self.api.in_module(function.module, name)
                if not (found and found.is_class):
                    return None
                classes[found] = Class(found.module.name.partition(".")[0], found.name, found)
        return Kind(tuple(classes.values()), is_exact=False) if classes else None

    def _parsed(self, item: Item) -> Kind | None:
        """What HfArgumentParser makes of one of its classes."""
        parser = only_value(self.script, owner_of(item.whole)) if isinstance(item.whole, ast.Call) else None
        if not (
            isinstance(parser, ast.Call) and last_name(parser) in ("HfArgumentParser", "TrlParser") and parser.args
        ):
            return None
        classes = getattr(parser.args[0], "elts", parser.args)[item.index : item.index + 1]
        return self.of_class(classes[0]) if classes else None


@remembered
def library_scripts(folder: Folder) -> list[Source]:
    """Those that name a library, or that name a class of the project which derives from one of a library."""
    named = re.compile("|".join(LIBRARIES))

    def uses_a_subclass(script: Source) -> bool:
        imports = (node for node in nodes(script.tree, ast.ImportFrom) if node.level or node.module)
        own = (node for node in imports if node.level or folder.project.module_file(script.name, str(node.module)))
        imported = {alias.asname or alias.name for node in own for alias in node.names if alias.name[0].isupper()}
        uses = (node for node in nodes(script.tree, ast.Name) if node.id in imported and isinstance(node.ctx, ast.Load))
        return bool(imported) and any(map(kinds_in(folder, script).of_class, uses))

    found = (script for script in folder.scripts if named.search(script.text) or uses_a_subclass(script))
    return [script for script in found if not copy_in(script)]  # a copy of Trainer is one finding, and not hundreds
