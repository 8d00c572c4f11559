"""What `check` asks about a folder's code and scripts, answered in plain data."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from .context import Context
from .editing.document import UnparsableError, tables_with
from .editing.memory import forgetting
from .editing.source import Source, constant, defaults, last_name, mentions, nodes
from .folder import HELPER_PREFIX, SETTINGS_FILES, Folder, auto_map_references, file_and_class, relative_imports
from .libraries.installed import read_if_possible
from .plan import reported_defects, stale_files
from .recognition import MODULE_NAME, subclasses
from .repair import Defect, place
from .repairs import quantization
from .repairs.adapters import FIRST_RELEASES
from .repairs.scripts.accepted import FICKLE_WORD
from .repairs.scripts.devices import gpu_lines
from .repairs.scripts.flow import certain_bits, is_conditional, model_loads
from .repairs.scripts.paths import MODEL_OPTION, count_models, loaded_paths, model_names, named_models
from .repairs.scripts.quantized import widens_model
from .repairs.settings import WITHOUT_PAIRS, write_merges_as_text

READERS = {"sentencepiece": "SentencePieceProcessor", "tiktoken": "tiktoken"}  # of each format of vocabulary
DEEPSPEED = re.compile("deepspeed")
MODEL_CLASS = re.compile(rb"\nclass \w+\([^()]*Pre[Tt]rained(?:Model|Tokenizer|Config)")
BESIDE = re.compile(rb"\bfrom \.(\w+) import")


@dataclass(frozen=True)
class Loads:
    """What a script, a shell script or a file of arguments loads."""

    paths: list[str]  # the fixed names of models and adapters
    models: frozenset[str]  # the names that its model may be loaded from, defaults included
    has_load: bool  # whether it loads a model itself, by whatever name


@dataclass(frozen=True)
class TokenizerCode:
    file: str
    vocabulary_files: list[str]
    formats: list[str]  # of `READERS`
    defaults: dict[str, object]  # of its constructor


class Survey(Folder):
    @property
    def defects(self) -> tuple[Defect, ...]:
        return reported_defects(self)

    @property
    def stale(self) -> list[str]:
        return stale_files(self)

    @property
    def wants(self) -> tuple[str, ...]:
        """The releases of peft that know the adapter's settings."""
        settings = self.settings("adapter_config.json")
        return tuple(f"peft>={release}" for key, release in FIRST_RELEASES.items() if settings.get(key))

    # The model's own code

    @property
    def is_part_of_a_model(self) -> bool:
        return bool(self.model_files) or quantization.FILE in self.files

    @cached_property
    def needed(self) -> set[str]:
        """The files that loading the model imports."""
        imported = {f"{node.module}.py" for source in self._entry_sources for node in relative_imports(source)}
        return self._entries | imported

    @property
    def absent_code(self) -> list[str]:
        """Less the files that `fix` supplies, which have findings of their own."""
        return sorted(self.needed - self.files.keys() - {quantization.FILE, *self.absent_helpers})

    @property
    def absent_helpers(self) -> list[str]:
        return sorted(file for file in self.needed - self.files.keys() if file.startswith(HELPER_PREFIX))

    @property
    def empty_code(self) -> list[str]:
        return [source.name for source in self._entry_sources if not source.tree.body]

    @property
    def code_elsewhere(self) -> set[str]:
        """The Hub's repositories that `auto_map` takes code from."""
        on_hub = (reference for reference in self._references if "--" in reference)
        return {reference.partition("--")[0] for reference in on_hub if file_and_class(reference)[0] not in self.files}

    @property
    def code_imports(self) -> set[str]:
        return _top_imports(self._entry_sources)

    @property
    def unknown_code(self) -> set[str]:
        """The files of the model that are of no family that we know."""
        entries = {source.name for source in self._entry_sources} - self.model_files
        files = {*self.unrecognised, *entries} - {*self.empty_code}
        if quantization.unrecognised_quantization(self):
            files.add(quantization.FILE)
        return files

    @property
    def unproven_code(self) -> tuple[str, ...]:
        """The modeling files that are repaired by their shape alone, since they fit no row of the family table."""
        return tuple(dict.fromkeys(code.source.name for code in self.model_code if not code.base.families))

    @property
    def native_port(self) -> str | None:
        """The class of the installed transformers that has the type and the name of such a model."""
        kind = str(self.settings("config.json").get("model_type"))
        names = "|".join(model.name for model in self.generators if not model.families)
        path = self.installed.source(f"transformers.models.{kind}.modeling_{kind}") if names else None
        found = path and re.search(rf"(?im)^class ({names})\(", read_if_possible(path))
        return found[1] if found else None

    @property
    def unknown_companions(self) -> list[str]:
        """Files that define a tokenizer or a config of a kind that we do not know."""
        bases = ("PreTrainedTokenizer", "PreTrainedTokenizerFast", "PretrainedConfig", "PreTrainedConfig")
        others = (source for name, source in self.sources.items() if name not in self.model_files)
        return [source.name for source in others if subclasses(source, *bases)]

    def unknown_classes(self) -> Iterator[str]:
        """What no repair looks at, although the model is known: a class of its own, or more layers, as for images."""
        yield from self.unknown_companions
        for file, name in map(file_and_class, self._references):
            if file in self.model_files and (file, name) not in (*self.known_classes, *self.absent_tokenizer_classes):
                yield f"{file}: {name}"
        for file in self.needed & self.sources.keys() - self.model_files - {quantization.FILE, "quantizer.py"}:
            classes = nodes(self.sources[file].tree, ast.ClassDef)
            if any(last_name(base) == "Module" and "Norm" not in cls.name for cls in classes for base in cls.bases):
                yield file

    @property
    def model_members(self) -> tuple[str, ...] | None:
        return _members([code.source for code in self.model_code])

    @property
    def tokenizer_members(self) -> tuple[str, ...] | None:
        return _members([tokenizer.source for tokenizer in self.tokenizers])

    @cached_property
    def tokenizer_code(self) -> list[TokenizerCode]:
        """Of the tokenizers in use."""
        found = []
        for tokenizer in filter(self._is_in_use, self.tokenizers):
            source, constructor = tokenizer.source, tokenizer.method("__init__")
            formats = [name for name, reader in READERS.items() if mentions(source.tree, reader)]
            values = {name: constant(value) for name, value in defaults(constructor).items()} if constructor else {}
            found.append(TokenizerCode(source.name, [*_vocabulary_files(source)], formats, values))
        return found

    @cached_property
    def _references(self) -> list[str]:
        files = ("config.json", "tokenizer_config.json")
        return [reference for file in files for reference in auto_map_references(self.settings(file))]

    @cached_property
    def _entries(self) -> set[str]:
        local = (reference for reference in self._references if "--" not in reference)
        return {file_and_class(reference)[0] for reference in local} | self.model_files

    @cached_property
    def _entry_sources(self) -> list[Source]:
        return [self.sources[file] for file in sorted(self._entries) if file in self.sources]

    # The user's scripts and arguments

    @property
    def script_names(self) -> tuple[str, ...]:
        return tuple(script.name for script in self.scripts)

    @property
    def script_imports(self) -> set[str]:
        return _top_imports(self.scripts)

    @property
    def imported_paths(self) -> set[str]:
        """Such as `utils/data`: where each import of the scripts would lie, if it were a neighbour of theirs."""
        paths: set[str] = set()
        for script in self.scripts:
            paths.update(
                alias.name.replace(".", "/") for node in nodes(script.tree, ast.Import) for alias in node.names
            )
            for node in nodes(script.tree, ast.ImportFrom):
                module = "../" * (node.level - 1) + ((node.module or "").replace(".", "/") or ".")
                paths.update([module, *(f"{module}/{alias.name}" for alias in node.names)])
        return paths

    @property
    def with_several_models(self) -> list[str]:
        return [script.name for script in self.scripts if count_models(script) > 1]

    @property
    def bits_loaded(self) -> int:
        """Of a load that a script always quantizes."""
        loads = ((script, load) for script in self.scripts for load in model_loads(script))
        return max(
            (certain_bits(script, load) for script, load in loads if not is_conditional(script, load)), default=0
        )

    @property
    def widens_model(self) -> list[bool]:
        return [widens for script in self.scripts for widens in widens_model(script)]

    @property
    def cuda_calls(self) -> tuple[str, ...]:
        return tuple(place(script.name, *script.locate(line)) for script in self.scripts for line in gpu_lines(script))

    @property
    def loads(self) -> dict[str, Loads]:
        """By file."""
        found = {}
        for name, document in self.arguments.items():
            names = named_models(tables_with(document, MODEL_OPTION))
            found[name] = Loads([], names, has_load=bool(names))
        for script in self.scripts:
            passed = named_models(launch.options for launch in self.project.launches.get(script.name, ()))
            names = passed or model_names(script) or (found[script.name].models if script.name in found else passed)
            paths = [path for path, _, _ in loaded_paths(script)]
            found[script.name] = Loads(paths, names, has_load=count_models(script) > 0)
        return found

    @property
    def deepspeed_settings(self) -> Iterator[tuple[str, bool]]:
        """The places that make Trainer start DeepSpeed, each with whether it is in a file of arguments."""
        for name, document in self.arguments.items():
            for table in tables_with(document, DEEPSPEED):
                entry = table.get("deepspeed")
                if entry and entry.value and table.keys() & {"output_dir", "learning_rate"}:
                    yield place(name, *document.locate(entry.line)), name in self.documents

    def passed_over(self) -> Iterator[tuple[str, str]]:
        """The scripts and arguments that cannot be read, each with the cause."""
        yield from ((name, cause) for name, cause in self.unreadable.items() if name not in self.needed)
        for document in self.documents.values():
            try:
                if FICKLE_WORD.search(document.text):
                    document.tables  # noqa: B018
            except UnparsableError as error:
                yield document.name, error.cause


def model_code_files(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Of one folder's files, those that are a model's code, with its helpers and settings. The rest are scripts."""
    found = [name for name, data in files.items() if _is_model_code(name, data)]
    names = {*found}
    for importer in found:
        imported = {f"{module.decode()}.py" for module in BESIDE.findall(files[importer])} & files.keys()
        found += imported - names
        names |= imported
    if names:
        names |= {quantization.FILE, *SETTINGS_FILES, *(name for name in files if name.startswith(HELPER_PREFIX))}
    return {name: data for name, data in files.items() if name in names}


def _is_model_code(name: str, data: bytes) -> bool:
    if not name.endswith(".py") or name.startswith(HELPER_PREFIX) or not MODEL_CLASS.search(data):
        return False
    with forgetting():
        return bool(MODULE_NAME.match(name) or Folder({name: data}).model_files)


def can_rewrite_merges(path: Path, context: Context) -> bool:
    """Whether the examined tokenizers cannot read this tokenizer.json, and could read it rewritten."""
    if not Folder({}, context).has("tokenizers", WITHOUT_PAIRS):  # which spares the parsing of a large file
        return False
    return any(write_merges_as_text.find(Folder({path.name: path.read_bytes()}, context)))


def _top_imports(sources: list[Source]) -> set[str]:
    """The packages that these files cannot be imported without."""
    names = []
    for node in (node for source in sources for node in source.tree.body):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
    return {name.replace("torch.utils.tensorboard", "tensorboard").partition(".")[0] for name in names}


def _members(sources: list[Source]) -> tuple[str, ...] | None:
    names = set()
    for source in sources:
        names |= {function.name for function in nodes(source.tree, ast.FunctionDef)}
        names |= {node.attr for node in nodes(source.tree, ast.Attribute) if isinstance(node.ctx, ast.Store)}
    return tuple(sorted(names)) if sources else None


def _vocabulary_files(source: Source) -> Iterator[str]:
    for table in nodes(source.tree, ast.Dict):
        for key, value in zip(table.keys, table.values):
            if constant(key) == "vocab_file" and isinstance(name := constant(value), str):
                yield name
