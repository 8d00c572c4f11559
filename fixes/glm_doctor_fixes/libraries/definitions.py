"""The classes and functions of the installed libraries: what a call of one takes, and which members it has.

Files are cut up with patterns, and only the piece that is asked about is parsed. What cannot be followed is open, so
that a mistake here misses a fault and never invents one.
"""

from __future__ import annotations

import ast
import re
from collections import UserDict
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import NamedTuple

from .installed import Installed
from .interfaces import parse
from .outline import absolute

LIBRARIES = ("transformers", "peft", "accelerate", "datasets", "huggingface_hub", "trl")
PROSE = re.compile(r'"""[^"\\]*(?:(?:\\.|"(?!""))[^"\\]*)*"""|\n *#[^\n]*', re.S)
DEFINES = re.compile(r"^ *(?:async def|def|class) (\w+)", re.M)
ASSIGNS = re.compile(r" *(\w+) *[:=]")
IMPORTS = re.compile(r"\bfrom ([\w.]+) import (\([^)]*|[^\n]*)")
IMPORTED = re.compile(r"#[^\n]*|(\w+|\*)(?: as (\w+))?")
ALIAS = re.compile(r"\w+ = ([\w.]+)(?:\(\))?\s*(?:#[^\n]*\s*)?")
STORED = re.compile(r"\b(?:self|cls)\.(\w+)(?=(?:, [\w.]+)*(?:: [^=\n]+)? = )")
QUOTED = re.compile(r"""["'](\w+)["']""")
# Decorators that leave a signature as it is, except for the keywords that they spell out.
PLAIN_DECORATOR = re.compile(
    r"(?:dataclass|classmethod|staticmethod|abstractmethod|contextmanager|no_grad|lru_cache|experimental|requires"
    r"|\w*docstring\w*|_?deprecate\w*|validate_hf_hub_args|future_compatible|transmit_\w+|fingerprint_transform)"
)
EMPTY_BASES = ("object", "ABC", "Generic")


class Parameters(NamedTuple):
    """What a call takes, after `self`."""

    positional: tuple[str, ...] = ()
    keywords: frozenset[str] = frozenset()  # also those that it takes out of `**kwargs` by name
    required: frozenset[str] = frozenset()
    takes_more: bool = False  # positional arguments
    is_open: bool = False  # other keywords go somewhere that we cannot follow

    @classmethod
    def of(cls, function: ast.FunctionDef | ast.AsyncFunctionDef, is_method: bool) -> Parameters:
        """As its first line says."""
        given = function.args
        skipped = is_method and not any(ast.unparse(node) == "staticmethod" for node in function.decorator_list)
        positional = [parameter.arg for parameter in (*given.posonlyargs, *given.args)][skipped:]
        named = {parameter.arg: default for parameter, default in zip(given.kwonlyargs, given.kw_defaults)}
        required = positional[: max(len(positional) - len(given.defaults), 0)]
        required += [name for name, default in named.items() if default is None]
        keywords = frozenset({*positional, *named})
        return cls(tuple(positional), keywords, frozenset(required), bool(given.vararg), bool(given.kwarg))

    def handing_on(self, other: Parameters) -> Parameters:
        """Of a function whose `**kwargs` go to `other`."""
        return self._replace(keywords=self.keywords | other.keywords, is_open=other.is_open)


UNKNOWN = Parameters(takes_more=True, is_open=True)


def split_blocks(code: str, indent: str) -> tuple[dict[str, str], str]:
    """The statements at this depth that define or assign a name, with their decorators; and all the rest."""
    named, rest, decorators = {}, [], ""
    for block in re.split(rf"\n(?={indent}[A-Za-z_@])", code):
        if block.startswith("@", len(indent)):
            decorators += f"{block}\n"
        elif (match := DEFINES.match(block) or ASSIGNS.match(block)) and match[1] not in ("try", "else", "except"):
            named[match[1]], decorators = decorators + block, ""
        else:
            rest.append(block)
    return named, "\n".join(rest)


def kwargs_of(function: ast.FunctionDef | ast.AsyncFunctionDef) -> tuple[set[str], bool]:
    """The keywords that it looks for in its `**kwargs`, and whether the others go only to its base class's method."""
    name = function.args.kwarg.arg if function.args.kwarg else ""
    keys, reads, followed, upward = set(), 0, 0, 0
    for node in ast.walk(function):
        table = key = None
        if isinstance(node, ast.Name):
            reads += node.id == name
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            if node.func.attr in ("pop", "get") and node.args:
                table, key = node.func.value, node.args[0]
            elif node.func.attr == function.name and ast.unparse(node.func.value).startswith("super("):
                upward += sum(not item.arg and getattr(item.value, "id", "") == name for item in node.keywords)
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
            table, key = node.value, node.slice
        elif isinstance(node, ast.Compare):
            table, key = node.comparators[0], node.left
        if getattr(table, "id", None) == name and isinstance(key, ast.Constant) and isinstance(key.value, str):
            keys.add(key.value)
            followed += 1
    return keys, upward > 0 and reads == followed + upward


class Module:
    def __init__(self, name: str, file: str, text: str) -> None:
        self.name, self.file = name, file
        self.code = PROSE.sub(lambda match: '""' if match[0][0] == '"' else "", text)
        self.blocks, self.rest = split_blocks(self.code, "")

    @cached_property
    def imports(self) -> dict[str, list[str]]:
        """The dotted paths behind each local name, and behind `*`."""
        found: dict[str, list[str]] = {}
        for source, names in IMPORTS.findall(self.rest):
            home = absolute(source, self.name, self.file)
            for name, alias in IMPORTED.findall(names):
                if name and "dummy" not in home:  # transformers' stand-ins for what needs an absent package
                    found.setdefault(alias or name, []).append(f"{home}.{name}")
        return found

    @cached_property
    def words(self) -> frozenset[str]:
        return frozenset(re.findall(r"\w+", self.code))


class Definition:
    """A class, a function or a method of a library."""

    def __init__(self, api: Api, module: Module, name: str, code: str, owner: Definition | None = None) -> None:
        self.api, self.module, self.name, self.code, self.owner = api, module, name, code, owner
        self._methods: dict[str, Definition | None] = {}

    @cached_property
    def is_class(self) -> bool:
        return self.owner is None and re.search(r"^class ", self.code, re.M) is not None

    @cached_property
    def node(self) -> ast.stmt | None:
        """Of a class, only the head."""
        code = re.split(r":[ ]*(?:#[^\n]*)?\n", self.code, maxsplit=1)[0] + ": ..." if self.is_class else self.code
        found = parse(f"if 1:\n{code}" if self.owner else code).body
        return getattr(found[0], "body", found)[0] if found and self.owner else next(iter(found), None)

    @cached_property
    def _body(self) -> tuple[dict[str, str], str]:
        return split_blocks(self.code[self.code.find(f"class {self.name}") :], "    ")

    @cached_property
    def blocks(self) -> dict[str, str]:
        return {name: code for name, code in self._body[0].items() if not code.startswith("class ")}

    @cached_property
    def bases(self) -> list[Definition | None]:
        """None for one that lies outside the libraries."""
        if not isinstance(self.node, ast.ClassDef):
            return [None] if self.is_class else []
        names = [ast.unparse(base).partition("[")[0] for base in self.node.bases]
        found = [self.api.in_module(self.module, n) for n in names if n.rpartition(".")[2] not in EMPTY_BASES]
        return [base if base and base.is_class and base is not self else None for base in found]

    @cached_property
    def lineage(self) -> list[Definition | None]:
        """The class and its bases, in the order in which Python searches them."""
        line = [self, *(cls for base in self.bases for cls in (base.lineage if base else [None]))]
        return [cls for place, cls in enumerate(line) if cls is None or cls not in line[place + 1 :]]

    @cached_property
    def members(self) -> frozenset[str]:
        """What the class and its bases define, or store on an instance."""
        inherited = (name for base in self.bases if base for name in base.members)
        return frozenset({*self.blocks, *STORED.findall(self.code), *inherited})

    @cached_property
    def possible_members(self) -> frozenset[str]:
        """Those that an import or an `if` in its body may bring, or that it may make from the strings in its code."""
        found = {word for cls in self.lineage if cls for word in re.findall(r"\w+", cls._body[1])}
        if self.makes_members:  # as tokenizers make `bos_token_id` of "bos_token"
            blocks = [item for cls in self.lineage if cls for item in cls.blocks.items()]
            if "__getattr__" in self.members:
                blocks = [(name, code) for name, code in blocks if name == "__getattr__" or not DEFINES.search(code)]
            words = {word for _, code in blocks for word in QUOTED.findall(code)}
            found.update(word + ending for word in words for ending in ("", "_id", "_ids"))
        return frozenset(found)

    @cached_property
    def makes_members(self) -> bool:
        return any(
            re.search(r"__getattr|setattr\(self,|self\.__dict__\.update", cls.code) for cls in self.lineage if cls
        )

    @cached_property
    def forwards_members(self) -> bool:
        """Whether it answers for an object that it wraps."""
        return any("getattr(self." in cls.blocks.get("__getattr__", "") for cls in self.lineage if cls)

    def may_have(self, name: str) -> bool:
        """A base from another library is taken for a torch module or a container."""
        is_inherited = None in self.lineage and name in self.api.foreign_members
        return name in self.members or name in self.possible_members or self.forwards_members or is_inherited

    def method(self, name: str, after: Definition | None = None) -> Definition | None:
        """`after` is the class whose `super()` asks."""
        for cls in self.lineage[self.lineage.index(after) + 1 if after else 0 :]:
            if cls is None and name.startswith("__"):
                return None
            if cls and name in cls.blocks:
                return cls.own_method(name)
        return None

    def own_method(self, name: str) -> Definition | None:
        if name not in self._methods:
            code = self.blocks[name]
            is_method = DEFINES.search(code) and not re.match(r" *@(?:\w*property|\w+\.setter)", code)
            self._methods[name] = Definition(self.api, self.module, name, code, self) if is_method else None
        return self._methods[name]

    def own_calls(self, name: str) -> Iterator[tuple[str, ast.Call]]:
        """Each `self.name(...)` in the class and its bases, with the method that it stands in."""
        spelled = f"self.{name}("
        for caller in sorted(
            {key for cls in self.lineage if cls for key, code in cls.blocks.items() if spelled in code}
        ):
            if (method := self.method(caller)) and method.node and "signature(" not in method.code:
                calls = (node for node in ast.walk(method.node) if isinstance(node, ast.Call))
                named = (call for call in calls if getattr(call.func, "attr", "") == name)
                yield from ((caller, call) for call in named if ast.unparse(call.func) == spelled[:-1])

    @cached_property
    def fields(self) -> dict[str, None]:
        """Those of a dataclass that its constructor takes, in order."""
        found: dict[str, None] = {}
        for cls in reversed(self.lineage):
            if cls and "dataclass" in cls.decorators:
                annotated = (name for name, code in cls.blocks.items() if code.startswith(f"    {name}:"))
                found.update({name: None for name in annotated if "init=False" not in cls.blocks[name]})
        return found

    @cached_property
    def decorators(self) -> dict[str, ast.expr]:
        found = getattr(self.node, "decorator_list", ())
        return {ast.unparse(getattr(node, "func", node)).rpartition(".")[2]: node for node in found}

    @cached_property
    def parameters(self) -> Parameters:
        found = self._of_class() if self.is_class else self._of_function()
        if not all(PLAIN_DECORATOR.fullmatch(name) or self._only_passes_on(name) for name in self.decorators):
            return UNKNOWN._replace(keywords=found.keywords)
        if added := {name for decorator in self.decorators for name in self._taken_by(decorator)} - found.keywords:
            found = found._replace(keywords=found.keywords | added, required=frozenset())
        return found._replace(takes_more=True, required=frozenset()) if self._is_lenient else found

    @property
    def _is_lenient(self) -> bool:
        """These decorators fill in a missing argument, or take one by its old position."""
        return bool(self.decorators.keys() & {"fingerprint_transform", "_deprecate_positional_args"})

    def _of_class(self) -> Parameters:
        for cls in self.lineage:
            if cls is None or "__new__" in cls.blocks or getattr(cls.node, "keywords", None):
                return UNKNOWN
            if "__init__" in cls.blocks:
                constructor = cls.own_method("__init__")
                return constructor.parameters if constructor else UNKNOWN
            if cls.decorators and not all(map(PLAIN_DECORATOR.fullmatch, cls.decorators)):
                return UNKNOWN._replace(keywords=frozenset(cls.fields))
            if "dataclass" in cls.decorators:
                return Parameters((), frozenset(cls.fields), takes_more=True, is_open=None in cls.lineage)
        return Parameters()

    def _of_function(self) -> Parameters:
        if not isinstance(self.node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            return UNKNOWN
        found = Parameters.of(self.node, self.owner is not None)
        if not found.is_open:
            return found
        keys, goes_upward = kwargs_of(self.node)
        found = found._replace(keywords=found.keywords | keys)
        inherited = self.owner and "super(" in self.code and self.owner.method(self.name, after=self.owner)
        if not inherited:
            return found
        return found.handing_on(inherited.parameters if goes_upward else inherited.parameters._replace(is_open=True))

    def _only_passes_on(self, decorator: str) -> bool:
        found = self.api.in_module(self.module, decorator)
        code = found.code if found and not self.is_class else ""
        return code.count("kwargs") == code.count("**kwargs") > 1

    def _taken_by(self, decorator: str) -> Iterator[str]:
        """The old keywords that a decorator takes on the function's behalf."""
        if decorator == "deprecate_kwarg":
            yield from re.findall(r"""@deprecate_kwarg\(\s*(?:old_name=)?["'](\w+)""", self.code)
        elif decorator == "validate_hf_hub_args" and (found := self.api.in_module(self.module, decorator)):
            yield from re.findall(r"""kwargs\.pop\(["'](\w+)""", found.module.code)

    def mentions(self, keyword: str) -> bool:
        """Whether the code around it has this word, and so may read it from `**kwargs` further on."""
        return any(keyword in cls.module.words for cls in (self, *(self.owner or self).lineage) if cls)


class Api:
    """Each instance reads a definition once."""

    def __init__(self, installed: Installed, libraries: tuple[str, ...] = LIBRARIES) -> None:
        self.installed, self.libraries = installed, libraries
        self._modules: dict[str, Module | None] = {}
        self._found: dict[str, Definition | None] = {}

    @cached_property
    def foreign_members(self) -> set[str]:
        torch = self.module("torch.nn.modules.module")
        return {*dir(UserDict), *dir(list), *(DEFINES.findall(torch.code) if torch else ()), "data", "training"}

    def module(self, name: str) -> Module | None:
        if name not in self._modules:
            outline = self.installed.outline(name)
            self._modules[name] = Module(name, outline.file, outline.text) if outline else None
        return self._modules[name]

    def find(self, path: str) -> Definition | None:
        """What a dotted path leads to, such as `transformers.Trainer.train`. The models' own folders are not read."""
        if path not in self._found:
            self._found[path] = None  # imports can go in a circle
            is_read = path.partition(".")[0] in self.libraries and not path.startswith("transformers.models.")
            self._found[path] = self._find(path) if is_read else None
        return self._found[path]

    def in_module(self, module: Module, name: str) -> Definition | None:
        """What a name, perhaps a dotted one, means at the top level of a module."""
        return self.find(name if name.partition(".")[0] in self.libraries else f"{module.name}.{name}")

    def _find(self, path: str) -> Definition | None:
        parent, _, name = path.rpartition(".")
        if not parent:
            return None
        if not (module := self.module(parent)):
            owner = self.find(parent)
            return owner.method(name) if owner and owner.is_class else None
        if code := module.blocks.get(name):
            if alias := ALIAS.fullmatch(code):  # or an instance, whose methods huggingface_hub exports as functions
                return self.in_module(module, alias[1]) if name == "api" or "(" not in code else None
            return Definition(self, module, name, code) if DEFINES.search(code) else None
        if homes := module.imports.get(name):
            found = {*map(self.find, homes)}
            return found.pop() if len(found) == 1 else None
        starred = (self.find(f"{star[:-1]}{name}") for star in module.imports.get("*", ()))
        return next(filter(None, starred), None)


api_of = lru_cache(maxsize=2)(Api)
