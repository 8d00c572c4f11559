"""The code and settings that repairs look at, held in memory."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from glm_doctor_quant.common.families import Family

from .context import NO_CONTEXT, Context
from .editing.commands import README, Commands, Readme
from .editing.document import SUFFIXES, Document
from .editing.memory import remembered
from .editing.notebook import Notebook
from .editing.source import UNPARSABLE, Source, nodes
from .libraries.installed import Installed
from .libraries.versions import is_among
from .project.files import Project, is_script, is_shell_script, parse
from .recognition import (
    Class,
    ModelCode,
    find_configs,
    find_model_code,
    find_tokenizers,
    is_module_of_a_model,
    subclasses,
)

SETTINGS_FILES = ("config.json", "generation_config.json", "tokenizer_config.json", "adapter_config.json")
HELPER_PREFIX = "glm_doctor_"


def read_files(directory: Path) -> dict[str, bytes]:
    """The files of a folder that a repair may change."""
    wanted = (path for path in directory.iterdir() if path.suffix == ".py" or path.name in SETTINGS_FILES)
    files = {path.name: path.read_bytes() for path in sorted(wanted) if path.is_file()}
    # It is large, and matters only where the settings of a model with its own code may disagree with it.
    whole, has_code = directory / "tokenizer.json", b'"auto_map"' in files.get("config.json", b"")
    if has_code and b'"add_bos_token"' in files.get("tokenizer_config.json", b"") and whole.is_file():
        files[whole.name] = whole.read_bytes()
    named = directory / "special_tokens_map.json"  # the other place where a pad token can be named
    if has_code and b'"pad_token"' not in files.get("tokenizer_config.json", b"") and named.is_file():
        files[named.name] = named.read_bytes()
    return files


_open = remembered(Document)  # planning looks at the unchanged files again after each pass


@remembered
def _compiled(name: str, data: bytes) -> Source:
    source = parse(name, data)
    source.require_compilable()
    return source


def _cause(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError) or "encoding declaration" in str(error):
        return "it is not UTF-8, and has no `# coding:` line; save it as UTF-8"
    if isinstance(error, SyntaxError) and (error.text or "").lstrip().startswith(("!", "%")):
        return f"line {error.lineno} is a notebook's command; comment it out"
    return str(error)


class Folder:
    """A model's folder; or, given the `project` with all of its files, as many of its scripts as are parsed at once."""

    def __init__(
        self, files: Mapping[str, bytes], context: Context = NO_CONTEXT, project: Project | None = None
    ) -> None:
        self.files, self.context = files, context
        self.project = project or Project(files, Installed(context.libraries))
        self.installed = self.project.installed
        self.documents: dict[str, Document] = {}
        self.sources: dict[str, Source] = {}
        self.commands: dict[str, Commands] = {}  # of shell scripts, notebooks and READMEs
        self.unreadable: dict[str, str] = {}
        self._is_of_scripts = project is not None
        for name, data in files.items():
            try:
                if name.lower().endswith(SUFFIXES):
                    self.documents[name] = _open(name, data)
                elif is_shell_script(name):
                    self.commands[name] = Commands(name, data)
                elif README.fullmatch(name):
                    self.commands[name] = Readme(name, data)
                elif is_script(name) and not name.startswith(HELPER_PREFIX):
                    source = self.sources[name] = _compiled(name, data)
                    if isinstance(source, Notebook):
                        self.commands[name] = source.commands
                        self.unreadable |= {f"{name}:cell {cell}": why for cell, why in source.broken_cells.items()}
            except UNPARSABLE as error:
                self.unreadable[name] = _cause(error)

    @property
    def arguments(self) -> dict[str, Document]:
        """The files of arguments and the launch commands, whose `tables` hold the options.

        A README's are left out: its models and paths are examples, which the user replaces.
        """
        files = (self.documents | self.commands).items()
        return {name: file for name, file in files if name not in SETTINGS_FILES and not isinstance(file, Readme)}

    def settings(self, name: str) -> dict[str, Any]:
        return self.documents[name].settings if name in self.documents else {}

    def has(self, package: str, releases: str) -> bool:
        """Whether the examined Python has one of these releases of `package`."""
        return is_among(self.installed.version(package), releases)

    @cached_property
    def model_code(self) -> list[ModelCode]:
        return [code for source in self.sources.values() for code in find_model_code(source, self._is_a_module(source))]

    @cached_property
    def models(self) -> list[Class]:
        return [model for code in self.model_code for model in code.models]

    @cached_property
    def generators(self) -> list[Class]:
        return [model for code in self.model_code for model in code.generators]

    @cached_property
    def unrecognised(self) -> list[str]:
        """Files that define a transformers model of a shape that we do not know."""
        known = {code.source.name for code in self.model_code}
        others = (source for name, source in self.sources.items() if name not in known)
        return [
            source.name
            for source in others
            if source.name.startswith("modeling") or subclasses(source, "PreTrainedModel")
        ]

    @cached_property
    def configs(self) -> list[Class]:
        return [
            config for source in self.sources.values() for config in find_configs(source, self._is_a_module(source))
        ]

    @cached_property
    def tokenizers(self) -> list[Class]:
        """Those to repair. Another model's is left alone, as no repair makes it the right one."""
        foreign = {*self.other_models_tokenizers, *(file for file, _ in self.absent_tokenizer_classes)}
        return [tokenizer for tokenizer in self._known_tokenizers if tokenizer.source.name not in foreign]

    @cached_property
    def fitting_tokenizers(self) -> list[Family]:
        """The families whose tokenizer the folder's model may need."""
        config = self.settings("config.json")
        found = {family.name: family for code in self.model_code for family in code.fitting_tokenizers(config)}
        return [*found.values()]

    @cached_property
    def other_models_tokenizers(self) -> dict[str, list[Family]]:
        """Each such file, with the families that it may be of."""
        found = {}
        for tokenizer in filter(self._is_in_use, self._known_tokenizers):
            fits = any(family in self.fitting_tokenizers for family in tokenizer.families)
            if tokenizer.has_marks and self.fitting_tokenizers and not fits:
                found[tokenizer.source.name] = tokenizer.families
        return found

    @cached_property
    def absent_tokenizer_classes(self) -> list[tuple[str, str]]:
        """What `auto_map` names, in a file that is there and lacks it."""
        return [
            (file, name)
            for file, name in self._named_tokenizers
            if file in self.sources and self.sources[file].tree.body and not may_define(self.sources[file], name)
        ]

    @cached_property
    def _named_tokenizers(self) -> list[tuple[str, str]]:
        return [*map(file_and_class, auto_map_references(self.settings("tokenizer_config.json")))]

    def _is_in_use(self, tokenizer: Class) -> bool:
        if self._named_tokenizers:
            return any(file == tokenizer.source.name for file, _ in self._named_tokenizers)
        return self.settings("tokenizer_config.json").get("tokenizer_class", tokenizer.name) == tokenizer.name

    @cached_property
    def known_classes(self) -> set[tuple[str, str]]:
        """Each with its file."""
        models = (model for code in self.model_code for model in (code.base, *code.models))
        return {(cls.source.name, cls.name) for cls in (*self.configs, *self._known_tokenizers, *models)}

    @cached_property
    def _known_tokenizers(self) -> list[Class]:
        sources = self.sources.values()
        return [tokenizer for source in sources for tokenizer in find_tokenizers(source, self._is_a_module(source))]

    @cached_property
    def pads_only_left(self) -> bool:
        checks = (check for tokenizer in self.tokenizers for check in nodes(tokenizer.method("_pad"), ast.Assert))
        return any(ast.unparse(check.test) == "self.padding_side == 'left'" for check in checks)

    @cached_property
    def model_files(self) -> set[str]:
        """The files that hold a recognised model, config or tokenizer."""
        return {file for file, _ in self.known_classes}

    @cached_property
    def model_sources(self) -> list[Source]:
        return self.with_imported(*(self.sources[name] for name in sorted(self.model_files)))

    @cached_property
    def scripts(self) -> list[Source]:
        """The user's own files: neither a model's, nor imported by one."""
        if self._is_of_scripts:
            return [*self.sources.values()]
        of_models = self.with_imported(*self.model_sources, *(self.sources[name] for name in self.unrecognised))
        return [source for source in self.sources.values() if source not in of_models]

    def with_imported(self, *sources: Source) -> list[Source]:
        """These files, and those beside them that they import, directly or not."""
        found = [*sources]
        for importer in found:
            imported = dict.fromkeys(self.sources.get(f"{node.module}.py") for node in relative_imports(importer))
            found += [other for other in imported if other and other not in found]
        return found

    def _is_a_module(self, source: Source) -> bool:
        """Whether the file is part of a model's code, whoever made the model."""
        named = map(file_and_class, auto_map_references(self.settings("config.json")))
        return is_module_of_a_model(source) or source.name in dict([*named, *self._named_tokenizers])


def auto_map_references(settings: Mapping[str, Any]) -> list[str]:
    # A tokenizer's map was once a bare list, and its entries are lists of a slow and a fast class.
    auto_map = settings.get("auto_map")
    entries = auto_map.values() if isinstance(auto_map, dict) else [auto_map]
    return [
        item for entry in entries for item in (entry if isinstance(entry, list) else [entry]) if isinstance(item, str)
    ]


def file_and_class(reference: str) -> tuple[str, str]:
    """Of `module.Class`, with or without `owner/repository--` before it."""
    module, _, name = reference.rpartition("--")[2].partition(".")
    return f"{module}.py", name


def may_define(source: Source, name: str) -> bool:
    imported = {alias.asname or alias.name for alias in nodes(source.tree, ast.alias)}
    defined = {node.name for node in nodes(source.tree, ast.ClassDef)}
    assigned = {node.id for node in nodes(source.tree, ast.Name) if isinstance(node.ctx, ast.Store)}
    return name in imported | defined | assigned or "*" in imported


def relative_imports(source: Source) -> list[ast.ImportFrom]:
    return [node for node in nodes(source.tree, ast.ImportFrom) if node.level == 1 and node.module]
