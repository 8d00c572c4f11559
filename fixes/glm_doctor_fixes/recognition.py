"""Find the models, configs and tokenizers in Python files, each with the rows of the family table that fit it."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from glm_doctor_quant.common.families import WITH_CODE, Family, Quirk, embedding_rows, published_with

from .editing.source import Source, constant, last_name, mentions, method, nodes

MODULE_NAME = re.compile(r"model+ing|configuration|tokenization")


@dataclass(frozen=True)
class Class:
    source: Source
    node: ast.ClassDef
    families: list[Family]  # those that it may be of; none, for a model that has no row
    has_marks: bool = True  # False if only its name says so

    @property
    def name(self) -> str:
        return self.node.name

    def method(self, name: str) -> ast.FunctionDef | None:
        return method(self.node, name)

    @property
    def is_fast_tokenizer(self) -> bool:
        return any(last_name(base).endswith("TokenizerFast") for base in self.node.bases)

    def inherits(self, name: str) -> bool:
        return any(last_name(base) == name for base in self.node.bases)

    def family_with(self, quirk: Quirk) -> Family | None:
        return next((family for family in self.families if quirk in family.quirks), None)


@dataclass(frozen=True)
class ModelCode:
    """The class under some models of a modeling file, and those models. A model can be its own base."""

    base: Class
    models: tuple[Class, ...]

    @property
    def source(self) -> Source:
        return self.base.source

    @property
    def generators(self) -> list[Class]:
        return [model for model in self.models if self.prepare_of(model) or model.inherits("GenerationMixin")]

    def prepare_of(self, model: Class) -> ast.FunctionDef | None:
        """Its `prepare_inputs_for_generation`. Some files put it in the base class, for their models with a head."""
        name = "prepare_inputs_for_generation"
        if model.method(name) or not model.method("get_output_embeddings"):
            return model.method(name)
        return self.base.method(name)

    def classes(self, name_part: str) -> list[ast.ClassDef]:
        return [node for node in _classes(self.source) if name_part in node.name]

    def fitting_tokenizers(self, config: Mapping[str, Any]) -> list[Family]:
        """The size of the vocabulary comes first: a model may be trained with another family's tokenizer."""
        if not self.base.families:  # other makers' models have such sizes by chance
            return []
        fitting = published_with(embedding_rows(config)) or self._marked_families(config)
        if not all(family.prompt.builder for family in fitting):
            return fitting
        # These have one vocabulary, and differ in what their `chat` calls.
        called = [family for family in fitting if mentions(self.source.tree, family.prompt.builder)]
        if not called:
            return fitting
        # People also run one generation's weights with the next one's code, and the config then has their name.
        origin = str(config.get("_name_or_path")).lower()
        return [family for family in fitting if family in called or family.name.lower() in origin]

    def _marked_families(self, config: Mapping[str, Any]) -> list[Family]:
        families = self.base.families
        for mark in (family.mark for family in families):
            if mark and (mark in config or mentions(self.source.tree, mark)):
                return [family for family in families if family.mark == mark]
        return [family for family in families if not family.mark]


def is_module_of_a_model(source: Source) -> bool:
    """By the names that transformers gives such files. A script can define a model too, and is not repaired as one."""
    is_in_a_library = any(node.level > 1 for node in source.tree.body if isinstance(node, ast.ImportFrom))
    return bool(MODULE_NAME.match(source.name)) and not is_in_a_library


def find_model_code(source: Source, any_family: bool) -> list[ModelCode]:
    """`any_family` also takes code that fits no row of the family table."""
    bases, own = [], set()
    for node in _classes(source):  # in order, because some files name their own base `PreTrainedModel` too
        if any(name.endswith("PreTrainedModel") and name not in own for name in map(last_name, node.bases)):
            bases.append(node)
        own.add(node.name)
    families = _code_families(source) if bases else []
    found = []
    for base in bases:
        models = [base] if method(base, "forward") else [it for it in subclasses(source, base.name) if it is not base]
        if models and (families or any_family):
            classes = tuple(Class(source, node, families) for node in models)
            found.append(ModelCode(Class(source, base, families), classes))
    return found


def _code_families(source: Source) -> list[Family]:
    """One family's code often starts as a copy of another's, so the row that fits it best counts."""
    fitting = [family for family in WITH_CODE if all(mentions(source.tree, name) for name in family.code_names)]
    best = max(fitting, key=lambda family: (len(family.code_names), family.model_type in source.name), default=None)
    return [family for family in fitting if best and family.model_type == best.model_type]


def find_configs(source: Source, any_family: bool) -> list[Class]:
    found = []
    for node in subclasses(source, "PretrainedConfig", "PreTrainedConfig"):
        types = (declared_model_type(node), node.name.lower().removesuffix("config"))
        families = [family for family in WITH_CODE if family.model_type in types]
        if families or any_family:
            found.append(Class(source, node, families))
    return found


def find_tokenizers(source: Source, any_family: bool) -> list[Class]:
    found = []
    for node in subclasses(source, "PreTrainedTokenizer"):
        names = [family.tokenizer_name for family in WITH_CODE if family.tokenizer_name in node.name.lower()]
        if any(names) and method(node, "get_vocab"):
            named = [family for family in WITH_CODE if family.tokenizer_name == max(names, key=len)]
            marked = _tokenizer_families(source, node, named)
            found.append(Class(source, node, marked or named, has_marks=bool(marked)))
        elif any_family:
            found.append(Class(source, node, [], has_marks=False))
    others = (Class(source, node, [], has_marks=False) for node in _classes(source))
    return found + [other for other in others if any_family and other.is_fast_tokenizer]


def _tokenizer_families(source: Source, tokenizer: ast.ClassDef, named: list[Family]) -> list[Family]:
    """Those of `named` that its code shows it to be of."""
    if len(named) == 1:
        return named
    texts = {constant(node) for node in nodes(source.tree, ast.Constant)}
    for family in reversed(named):  # a later generation may keep an earlier one's marks
        if mentions(source.tree, *family.tokenizer_marks) or texts & {*family.tokenizer_marks}:
            return [family]
    if with_builder := [family for family in named if method(tokenizer, family.prompt.builder)]:
        return with_builder
    return [family for family in named if any(method(tokenizer, helper) for helper in family.prompt.helpers)]


def declared_model_type(config: ast.ClassDef) -> object:
    assignments = (node for node in config.body if isinstance(node, ast.Assign))
    return next((constant(node.value) for node in assignments if last_name(node.targets[0]) == "model_type"), None)


def subclasses(source: Source, *bases: str) -> list[ast.ClassDef]:
    return [node for node in _classes(source) if any(last_name(base) in bases for base in node.bases)]


def _classes(source: Source) -> list[ast.ClassDef]:
    return [node for node in source.tree.body if isinstance(node, ast.ClassDef)]
