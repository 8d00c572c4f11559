"""Walk a project's folders, and read the files that hold code, commands, arguments or requirements."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from glm_doctor_fixes import README, SCRIPT_SUFFIXES, SETTINGS_FILES, SHELL_SUFFIXES, SUFFIXES, may_hold_arguments
from glm_doctor_quant.common.text import DoctorError, Text

from ...facts.unread import Kind
from .unread import BY_PRODUCT, LARGEST_ARGUMENTS_FILE, WEIGHTS, is_not_the_users, names_arguments

MOST_ENTRIES = 200_000  # files and folders of any kind that are listed
MOST_FILES, MOST_BYTES = 20_000, 512 << 20  # that are read
MOST_DEPTH = 32
DATA_ENTRIES = 5_000  # a subfolder with this many and no code is taken for data
MANY_SUBFOLDERS = 16  # such as a folder for each class of pictures. Fewer are all searched for code.
LARGEST_FILE = 64 << 20
CODE = (*SCRIPT_SUFFIXES, *SHELL_SUFFIXES)
REQUIREMENTS = re.compile(r"(?:.*/)?(?:[^/]*requirements[^/]*|requirements/[^/]*)\.txt", re.I)
MODEL_CONFIG = re.compile(rb"model_type|auto_map|architectures")
OF_A_MODEL = ("modeling", "tokeniz")  # how the names of its files begin
OTHER_ARGUMENTS = re.compile(rb"target_modules|lora_target|model_name_or_path")
TOO_LARGE = Text(
    "{root} is too large for one project: it has over {limit}. Name a folder inside it, or list its data in .gitignore",
    "{root} 作为单个项目过大：超过了 {limit}。请指定其中的某个目录，或把数据目录写入 .gitignore",
)


class TooLargeError(DoctorError):
    def __init__(self, root: Path, en: str, zh: str) -> None:
        text = TOO_LARGE.format(root=root, limit=Text(en, zh))
        super().__init__(text.en, text.zh)


@dataclass
class Tree:
    """Names are relative to the root, with `/` between their parts."""

    files: dict[str, bytes] = field(default_factory=dict)
    models: list[str] = field(default_factory=list)  # the subfolders that hold one; their files are not read here
    unread: list[tuple[Kind, str]] = field(default_factory=list)


def read_tree(root: Path, descends: bool = True) -> Tree:
    """Everything is listed before anything is read, so that a tree past the limits is refused quickly."""
    root = root.resolve()
    # What lies below a home folder or a drive's root is never one project, and `fix` must not edit it as one.
    walk = _Walk(root, descends and root not in (root.parent, Path.home().resolve()))
    walk.visit("", [])
    for name, size in sorted(walk.sizes.items()):
        try:
            _read(walk.tree, root, name, size)
        except OSError:
            walk.tree.unread.append(("closed", name))
    return walk.tree


def _read(tree: Tree, root: Path, name: str, size: int) -> None:
    path = root / name
    if not name.lower().endswith(SUFFIXES) or (path.name in SETTINGS_FILES and size < LARGEST_FILE):
        tree.files[name] = path.read_bytes()
    elif size > LARGEST_ARGUMENTS_FILE:
        if names_arguments(path):
            tree.unread.append(("large-arguments", name))
    elif may_hold_arguments(data := path.read_bytes()) or OTHER_ARGUMENTS.search(data):
        tree.files[name] = data


class _Walk:
    def __init__(self, root: Path, descends: bool) -> None:
        self.root, self.descends = root, descends
        self.tree = Tree()
        self.sizes: dict[str, int] = {}  # of the files to read
        self.entries = self.code_files = self.code_bytes = 0

    def visit(self, folder: str, ignores: list[tuple[str, Any]]) -> int:
        """`folder` is empty, or ends in `/`. Returns how much it adds to the entries that mark its parent as data."""
        path = self.root / folder
        if folder.count("/") > MOST_DEPTH:
            raise TooLargeError(self.root, f"{MOST_DEPTH} levels of folders", f"{MOST_DEPTH} 层目录")
        code_before, files_before, count = self.code_files, len(self.sizes), 0
        subfolders = []

        def is_data() -> bool:
            return bool(folder) and count > DATA_ENTRIES and self.code_files == code_before

        try:
            if folder and self._is_examined_apart(folder):
                return 1
            if (path / ".gitignore").is_file():
                ignores = [(folder, _read_ignores(path / ".gitignore")), *ignores]
            with os.scandir(path) as listing:
                for entry in listing:
                    count += 1
                    if self._take(entry, folder + entry.name, ignores):
                        subfolders.append(f"{folder}{entry.name}/")
                    if is_data():
                        break
        except OSError:
            if not folder:
                raise
            self.tree.unread.append(("closed", folder))
        for subfolder in sorted(subfolders):
            if len(subfolders) > MANY_SUBFOLDERS and is_data():
                break
            count += self.visit(subfolder, ignores)
        if is_data():
            while len(self.sizes) > files_before:
                self.sizes.popitem()
            self.tree.unread.append(("data", folder))
            return DATA_ENTRIES // 5
        return count

    def _is_examined_apart(self, folder: str) -> bool:
        """A model is a target of its own. An adapter or a checkpoint is one if the user names it."""
        path = self.root / folder
        if re.fullmatch(r"checkpoint-\d+", path.name) or (path / "adapter_config.json").is_file():
            self.tree.unread.append(("subfolder", folder))
            return True
        config = path / "config.json"
        if not (config.is_file() and config.stat().st_size < LARGEST_FILE and MODEL_CONFIG.search(config.read_bytes())):
            return False
        # A project's own settings may have that name and those words.
        if is_model := any(file.suffix in WEIGHTS or file.name.startswith(OF_A_MODEL) for file in path.iterdir()):
            self.tree.models.append(folder.rstrip("/"))
        return is_model

    def _take(self, entry: os.DirEntry[str], name: str, ignores: list[tuple[str, Any]]) -> bool:
        """Note a file that is to be read. Returns whether it is a folder to walk."""
        self.entries += 1
        if self.entries > MOST_ENTRIES:
            raise TooLargeError(self.root, f"{MOST_ENTRIES:,} files and folders", f"{MOST_ENTRIES:,} 个文件和目录")
        if entry.name.startswith("."):
            return False
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # noqa: PTH112 - false for a loop of links
            if is_not_the_users(Path(entry)) or _is_ignored(f"{name}/", ignores):
                return False
            real = Path(os.path.realpath(entry))  # which sees through Windows' junctions too
            if real == Path(entry) and self.descends:
                return True
            if real == Path(entry) or not real.is_relative_to(self.root):
                self.tree.unread.append(("subfolder", f"{name}/"))
            return False
        lower = name.lower()
        is_code = lower.endswith(CODE)
        is_wanted = (
            is_code or lower.endswith((*SUFFIXES, ".ps1")) or REQUIREMENTS.fullmatch(name) or README.fullmatch(name)
        )
        if not is_wanted or not os.path.isfile(entry) or _is_ignored(name, ignores):  # noqa: PTH113
            return False
        size = entry.stat().st_size
        if entry.is_symlink() and Path(entry).resolve().is_relative_to(self.root):
            return False  # it is read under its real name
        if lower.endswith(".ps1"):
            self.tree.unread.append(("shell-script", name))
        elif size > LARGEST_FILE and not lower.endswith(SUFFIXES):
            self.tree.unread.append(("large-file", name))
        elif entry.name in SETTINGS_FILES or not BY_PRODUCT.fullmatch(entry.name):
            self.sizes[name] = size
            if is_code:
                self._count_code(size)
        return False

    def _count_code(self, size: int) -> None:
        self.code_files += 1
        self.code_bytes += size
        if self.code_files > MOST_FILES:
            raise TooLargeError(self.root, f"{MOST_FILES:,} files of code", f"{MOST_FILES:,} 个代码文件")
        if self.code_bytes > MOST_BYTES:
            raise TooLargeError(self.root, f"{MOST_BYTES >> 20} MiB of code", f"{MOST_BYTES >> 20} MiB 的代码")


def _read_ignores(path: Path) -> Any:
    from pathspec import GitIgnoreSpec

    patterns: list[Any] = []
    for line in path.read_text(encoding="utf-8-sig", errors="replace").splitlines():
        with suppress(ValueError, re.error):  # git passes over a pattern that is not valid
            patterns += GitIgnoreSpec.from_lines([line]).patterns
    return GitIgnoreSpec(patterns)


def _is_ignored(name: str, ignores: list[tuple[str, Any]]) -> bool:
    """The nearest .gitignore that has a pattern for it decides."""
    verdicts = (spec.check_file(name[len(folder) :]).include for folder, spec in ignores)
    return next((verdict for verdict in verdicts if verdict is not None), False)
