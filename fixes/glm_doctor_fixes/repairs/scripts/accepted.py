"""The training arguments that the installed libraries take, and those that the project keeps for itself."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from glm_doctor_quant.common.text import Text

from ...editing.scopes import declared_options
from ...editing.source import Source, last_name, nodes
from ...folder import Folder
from ...libraries import advice
from ...libraries.definitions import Definition, api_of
from ...libraries.history import Span, changes
from ...libraries.replacements import ARGUMENTS, Keyword, keywords_of
from .flow import member_uses
from .keywords import Update, update_by

ID = "trainer-api-changed"
# A fraction is `warmup_ratio` in the releases that count only whole steps.
FICKLE = keywords_of(*ARGUMENTS) | {"warmup_steps": Keyword(ARGUMENTS, "warmup_steps", "warmup_ratio")}
FICKLE_WORD = re.compile("|".join(name.replace("_", "[_-]") for name in FICKLE))
OUTPUT_ONLY = ("logging_dir", "save_safetensors")  # without them, the same run writes its files differently
WHOLE_STEPS = Text(
    "In transformers {version}, `warmup_steps` counts whole steps, and a fraction is `warmup_ratio`.",
    "在 transformers {version} 中，`warmup_steps` 是整数步数，比例要用 `warmup_ratio`。",
)


class Accepted(NamedTuple):
    """What an installed class of training arguments takes."""

    folder: Folder
    library: str
    cls: Definition

    @classmethod
    def by(cls, folder: Folder, path: str = "transformers.Seq2SeqTrainingArguments") -> Accepted | None:
        api = api_of(folder.installed)
        classes = filter(None, map(api.find, (path, ARGUMENTS[0])))
        found = next((found for found in classes if "output_dir" in found.parameters.keywords), None)
        return cls(folder, found.module.name.partition(".")[0], found) if found else None

    @property
    def names(self) -> frozenset[str]:
        return self.cls.parameters.keywords

    @property
    def changed(self) -> dict[str, Span]:
        return changes(self.library, f"{self.cls.name}()")

    def spells(self, words: str) -> bool:
        return any(words in cls.module.code for cls in self.cls.lineage if cls)

    def refuses(self, name: str, value: Any) -> bool:
        is_fraction = name == "warmup_steps" and isinstance(value, float) and 0 < value < 1
        return name not in self.names or (is_fraction and not self.spells("warmup_steps: float"))

    def advice(self, name: str, is_repaired: bool) -> Text:
        span = self.changed.get(name)
        version = self.folder.installed.version(span.library if span else "transformers")
        if name in self.names:
            return WHOLE_STEPS.format(version=version)
        instead = None if is_repaired else advice.instead_of_keyword(self.library, f"{self.cls.name}()", name, version)
        return advice.sentences(advice.when(name, "transformers", span, version), instead)

    def update(self, name: str, given: Mapping[str, Any]) -> Update | None:
        """`given` has the value of each argument, or `...` where that is not sure."""
        if not (row := FICKLE.get(name) or advice.keyword_row(self.library, f"{self.cls.name}()", name)):
            return None
        if name == "warmup_ratio":
            steps = given.get("warmup_steps")
            if isinstance(given[name], (int, float)) and given[name] >= 1:
                return None  # as `warmup_steps`, 1 would be one step
            if isinstance(steps, int) and steps > 0:
                return Update()  # a number of steps has always overruled the ratio
        update = update_by(row, given, self.names)
        return Update(safe=False) if not update and name in OUTPUT_ONLY and given[name] is not ... else update


class Mentions(NamedTuple):
    """What a script does with names that may be those of training arguments."""

    declared: set[str]  # as a field or an option of its own
    members: set[str]  # read or set on some object
    read: set[object]  # as a key, a parameter, or an attribute that `fix` does not rename
    names_the_class: bool


def _mentions(script: Source) -> Mentions:
    options = {*declared_options(script.tree)}
    names_the_class = bool(re.search(r"TrainingArguments|\btrl\b", script.text))
    attributes = (node for node in nodes(script.tree, ast.Attribute) if node.attr in FICKLE)
    read: set[object] = {
        node.attr for node in attributes if not (names_the_class and last_name(node.value).endswith("args"))
    }
    read.update(node.value for node in nodes(script.tree, ast.Constant) if node.value in FICKLE)
    read.update(node.arg for node in nodes(script.tree, ast.arg) if node.arg in FICKLE)
    return Mentions(options, {name for name, *_ in member_uses(script, FICKLE)}, read, names_the_class)


def in_project(folder: Folder, name: str) -> Collection[Mentions]:
    return folder.project.ask_all([name], _mentions).values()


def is_declared(folder: Folder, name: str) -> bool:
    return any(name in found.declared for found in in_project(folder, name))
