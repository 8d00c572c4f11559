"""What the installed LLaMA-Factory and ms-swift accept, read from their source."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from .installed import Installed, read_if_possible

DOCSTRING = re.compile(r'""".*?"""', re.S)
FIELD = re.compile(r"^    (\w+) *:(?! *$)", re.M)
ALIASES = re.compile(r"""aliases["']: *\[([^\]]*)""")


class Framework(NamedTuple):
    name: str
    distribution: str
    package: str
    argument_files: tuple[str, ...]  # patterns, for each layout that its releases have had
    command: str  # a pattern for what stands before the first flag
    model_keys: tuple[str, ...]
    marks: tuple[str, ...]  # with a key for the model, one of these makes a file the framework's
    other_keys: tuple[str, ...] = ()  # read before the rest is parsed
    reads_files_as_flags: bool = False
    kept_keys: tuple[str, ...] | None = None  # of those that transformers removed; None if it varies with the release


FRAMEWORKS = (
    Framework(
        "LLaMA-Factory",
        "llamafactory",
        "llamafactory",
        ("hparams/*.py",),
        r"\b(?:llamafactory-cli|lmf) (?:train|chat|api|export|eval)$",
        ("model_name_or_path",),
        ("finetuning_type", "template"),
        kept_keys=("overwrite_output_dir",),
    ),
    Framework(
        "ms-swift",
        "ms_swift",
        "swift",
        ("arguments/**/*.py", "llm/argument/**/*.py", "llm/utils/argument.py", "*/arguments.py", "*/args_mixin.py"),
        r"(?:^|[\s/!])swift (?:pt|sft|rlhf|infer|deploy|export|eval|sample)$",
        ("model", "model_id_or_path"),
        ("tuner_type", "train_type", "sft_type", "rlhf_type", "split_dataset_ratio", "tuner_backend"),
        other_keys=("ENV", "config"),
        reads_files_as_flags=True,
    ),
)


def framework_of(keys: Collection[str], command: str = "") -> Framework | None:
    """By its command if there is one, and else by its keys."""
    for framework in FRAMEWORKS:
        is_marked = any(key in keys for key in framework.marks) and any(key in keys for key in framework.model_keys)
        if re.search(framework.command, command) if command else is_marked:
            return framework
    return None


@lru_cache(maxsize=4)
def declared_keys(installed: Installed, framework: Framework) -> frozenset[str]:
    """The arguments of all its commands, with those of transformers. Empty if it is not installed."""
    package = installed.source(framework.package)
    if not (package and installed.version(framework.distribution)):
        return frozenset()
    own = {
        key for pattern in framework.argument_files for file in package.parent.glob(pattern) for key in _fields(file)
    }
    bases = filter(None, map(installed.source, ("transformers.training_args", "transformers.training_args_seq2seq")))
    inherited = {key for file in bases for key in _fields(file)}
    return frozenset({*own, *inherited, *framework.other_keys} if own and inherited else ())


def _fields(file: Path) -> Iterator[str]:
    code = DOCSTRING.sub("", read_if_possible(file))
    yield from FIELD.findall(code)
    for aliases in ALIASES.findall(code):
        yield from (name.replace("-", "_") for name in re.findall(r"--([\w-]+)", aliases))


def enforced_at_start(installed: Installed, framework: Framework) -> list[tuple[str, str]]:
    """The libraries that it tests as it starts, with their ranges. These need not be those that it declares to pip."""
    file = installed.source(f"{framework.package}.extras.misc")
    function = re.search(r"^def check_dependencies\(.*\n((?: .*\n|\n)*)", read_if_possible(file) if file else "", re.M)
    return (
        re.findall(r'^ +(?:check|require)_version\(\s*"([\w-]+)([<>=!~][^"]*)"', function[1], re.M) if function else []
    )
