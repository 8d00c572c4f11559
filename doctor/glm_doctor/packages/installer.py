"""The pip or uv commands for a change of packages, and running them."""

from __future__ import annotations

import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from glm_doctor_fixes.libraries import Installed
from glm_doctor_quant.common.text import DoctorError

from ..facts.environment import Interpreter
from ..shell import shell_command

Command = list[str]
STANDARD_ERROR = 2


def commands(
    python: Interpreter,
    install: Sequence[str] = (),
    reinstall: Sequence[str] = (),
    remove: Sequence[str] = (),
    exactly: Sequence[str] = (),
) -> list[Command]:
    """`exactly` is installed without its dependencies. An environment that uv made has no pip."""
    if _has_pip(python) or not shutil.which("uv"):
        tool, where, confirm, fresh = [python.executable, "-m", "pip"], [], ["-y"], []
    else:  # uv links files from its cache, which is then damaged along with them
        tool, where, confirm, fresh = ["uv", "pip"], ["--python", python.executable], [], ["--no-cache"]
    steps: Sequence[tuple[str, list[str], Sequence[str]]] = (
        ("install", ["--force-reinstall", "--no-deps", *fresh], reinstall),
        ("install", [], install),
        ("install", ["--no-deps"], exactly),
        ("uninstall", confirm, remove),
    )
    return [[*tool, verb, *where, *options, *names] for verb, options, names in steps if names]


def require_installer(python: Interpreter) -> None:
    if not _has_pip(python) and not shutil.which("uv"):
        command = shell_command([python.executable, "-m", "ensurepip"])
        raise DoctorError(
            f"{python.executable} has no pip, and uv is not on PATH; run `{command}`",
            f"{python.executable} 没有 pip，PATH 中也没有 uv；请运行 `{command}`",
        )


def run(command: Command, keep: Sequence[str] = ()) -> None:
    """The installer fails rather than move a requirement of `keep`. Its output goes to standard error."""
    with tempfile.TemporaryDirectory() as scratch:  # where no file of the user's can pass for a module or a package
        Path(scratch, "keep.txt").write_text("\n".join(keep))
        limits = ["-c", "keep.txt"] if keep and "install" in command else []
        done = subprocess.run(
            [*command, *limits], cwd=scratch, stdin=subprocess.DEVNULL, stdout=STANDARD_ERROR, check=False
        )
    if done.returncode:
        raise DoctorError(
            f"`{shell_command(command)}` failed with status {done.returncode}; its messages are above",
            f"`{shell_command(command)}` 执行失败，退出码 {done.returncode}；详细信息见上方",
        )


def _has_pip(python: Interpreter) -> bool:
    return Installed(python.path).source("pip") is not None
