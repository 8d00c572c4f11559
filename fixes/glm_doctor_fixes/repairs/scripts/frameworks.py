"""The argument files and commands of LLaMA-Factory and ms-swift."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches

from glm_doctor_quant.common.text import Text

from ...editing.commands import Commands
from ...editing.document import Document, Entry, UnparsableError
from ...folder import Folder
from ...libraries.advice import THEN
from ...libraries.frameworks import FRAMEWORKS, Framework, declared_keys, enforced_at_start, framework_of
from ...libraries.replacements import ARGUMENTS, keywords_of
from ...repair import Defect, repair_list, setting_defect

REPAIRS, repair = repair_list()
SIGNS = re.compile("|".join(("llamafactory", "lmf ", "swift ", *(mark for each in FRAMEWORKS for mark in each.marks))))
RECORDS = ("args.json", "sft_args.json")  # ms-swift writes these, with more than it takes
MEGATRON = "model_parallel_size"  # its jobs have arguments of their own, in place of transformers'
# With these, other keys are let through, or are Megatron's.
TAKES_OTHERS = re.compile(f"ALLOW_EXTRA_ARGS|ignore_args_error|{MEGATRON}|USE_MCA|USE_V1")
NO_SUCH_KEY = Text("{name} {version} has no argument `{key}`.", "{name} {version} 没有参数 `{key}`。")
NEAREST = Text("Did you mean `{key}`?", "是否应为 `{key}`？")
OUT_OF_RANGE = Text(
    '{name} {version} will not start with {package} {found}. Install "{package}{releases}".',
    '{name} {version} 在 {package} {found} 下无法启动。请安装 "{package}{releases}"。',
)


@dataclass(frozen=True)
class Job:
    """One set of arguments for a framework that is installed."""

    framework: Framework
    table: dict[str, Entry]
    declared: frozenset[str]
    is_flags: bool

    def takes(self, key: str) -> bool:
        if key in self.declared or not self.is_flags:
            return key in self.declared
        # argparse takes the start of a flag for the whole, and each switch has its opposite.
        key = key.replace("-", "_")
        return key.removeprefix("no_") in self.declared or any(name.startswith(key) for name in self.declared)


def jobs_in(folder: Folder, document: Document) -> Iterator[Job]:
    if not SIGNS.search(document.text) or posixpath.basename(document.name) in RECORDS:
        return
    try:
        if isinstance(document, Commands):
            candidates = [(_before_flags(document, table), table) for table in document.tables if table]
        else:
            candidates = [("", table) for table in document.tables[:1]]
    except UnparsableError:  # the verdict lists it as not examined
        return
    for command, table in candidates:
        framework = framework_of(table, command)
        if framework and table and (declared := declared_keys(folder.installed, framework)):
            job = Job(framework, table, declared, bool(command) or framework.reads_files_as_flags)
            # Another program's file may have a mark too, and then many keys are its own.
            if command or sum(map(job.takes, table)) >= 0.75 * len(table):
                yield job


def _before_flags(document: Document, table: dict[str, Entry]) -> str:
    start = next(iter(table.values())).key_span[0]
    return " ".join(re.findall(r"[^\s\\^]+", document.text[max(start - 200, 0) : start])) or "?"


def keys_of_its_framework(folder: Folder, document: Document, table: dict[str, Entry]) -> set[str]:
    if any(MEGATRON in key for key in table):
        return {*table}
    framework = framework_of(table)
    is_absent = framework and {*framework.marks} <= table.keys() and not declared_keys(folder.installed, framework)
    if framework and is_absent and framework.kept_keys is not None:  # so only transformers' old names can be judged
        return table.keys() - (keywords_of(*ARGUMENTS).keys() - {*framework.kept_keys})
    return {key for job in jobs_in(folder, document) if job.table is table for key in table if job.takes(key)}


@repair(
    "report-framework-arguments",
    "find what LLaMA-Factory or ms-swift refuses",
    "查找 LLaMA-Factory 或 ms-swift 不接受的设置",
)
def report_framework_arguments(folder: Folder) -> Iterator[Defect]:
    for document in folder.arguments.values():
        for job in jobs_in(folder, document):
            if not _carries(folder, job.framework):
                yield from _out_of_range(folder, document, job)
                yield from _unknown_keys(folder, document, job)


def _carries(folder: Folder, framework: Framework) -> bool:
    """A clone of the framework may be another release than the installed one."""
    package = folder.installed.source(framework.package)
    is_in_project = any(name.endswith(f"{framework.package}/__init__.py") for name in folder.project.files)
    return is_in_project and bool(package and {"site-packages", "dist-packages"} & {*package.parts})


def _unknown_keys(folder: Folder, document: Document, job: Job) -> Iterator[Defect]:
    if TAKES_OTHERS.search(document.text):
        return
    version = folder.installed.version(job.framework.distribution)
    old_names = keywords_of(*ARGUMENTS)
    for key, entry in job.table.items():
        # In a file, the old names of transformers' own arguments have their own repair, and `<<` is YAML's.
        if not job.takes(key) and (isinstance(document, Commands) or key not in (*old_names, "<<")):
            advice = NO_SUCH_KEY.format(name=job.framework.name, version=version, key=key)
            meant = old_names[key].new if key in old_names else key
            if nearest := get_close_matches(meant or "", job.declared, 1, 0.8):
                advice = THEN.format(first=advice, second=NEAREST.format(key=nearest[0]))
            yield setting_defect("framework-argument-unknown", document, entry, advice=advice)


def _out_of_range(folder: Folder, document: Document, job: Job) -> Iterator[Defect]:
    name, version = job.framework.name, folder.installed.version(job.framework.distribution)
    if "DISABLE_VERSION_CHECK" in document.text or os.environ.get("DISABLE_VERSION_CHECK", "0") != "0":
        return
    for package, releases in enforced_at_start(folder.installed, job.framework):
        if (found := folder.installed.version(package)) and not folder.has(package, releases):
            advice = OUT_OF_RANGE.format(name=name, version=version, package=package, found=found, releases=releases)
            yield setting_defect("framework-refuses-library", document, next(iter(job.table.values())), advice=advice)
