"""Find the Python that the user works in, and where it imports from."""

from __future__ import annotations

import ast
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from glm_doctor_quant.common.text import DoctorError, Text

from ...facts.environment import Interpreter
from ...shell import find_program

SECONDS = 20
# It imports nothing that a local file could shadow, and answers through a file because start-up hooks print.
QUESTION = (
    "import sys; answer = open(sys.argv[1], 'w'); "
    "answer.write(ascii((sys.executable, sys.version.split()[0], sys.platform, tuple(sys.path), sys.prefix))); "
    "answer.close()"
)


def this_interpreter() -> Interpreter:
    return replace(_ours(sys.path), is_running=True)


def active_environment() -> str | None:
    if os.environ.get("PRE_COMMIT") and Path(sys.prefix).name.startswith("py_env-"):
        # pre-commit has made this environment for us alone, and has put it before the user's on the PATH.
        others = os.pathsep.join(folder for folder in os.get_exec_path() if Path(folder).parent != Path(sys.prefix))
        return shutil.which("python", path=others)
    return os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")


def probe_interpreter(python: str | None) -> Interpreter:
    """`python` if given, else the active virtual or conda environment, else our own."""
    return replace(_ask(python or active_environment()), given=python)


def _ask(python: str | None) -> Interpreter:
    if not python or Path(python) in (Path(sys.prefix), Path(sys.executable)):
        # Python has put our own folder first, which the user's programs would not see.
        return _ours(sys.path if getattr(sys.flags, "safe_path", False) else sys.path[1:])
    inside = (Path(python, name) for name in ("bin/python", "Scripts/python.exe", "python.exe"))
    executable = find_program(python) or next((str(path) for path in inside if path.is_file()), None)
    if executable is None:
        if Path(python).exists():
            raise _no_python(python, Text("it is not a program", "它不是可执行程序"))
        raise _no_python(python, Text("it does not exist", "路径不存在"))
    with tempfile.TemporaryDirectory() as scratch:
        answer = Path(scratch, "answer")
        try:
            command = [os.path.abspath(executable), "-c", QUESTION, str(answer)]  # noqa: PTH100 - a link must stay one
            subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=SECONDS, check=False)
            return _interpreter(*ast.literal_eval(answer.read_text()))
        except subprocess.TimeoutExpired:
            raise _no_python(python, Text(f"it did not answer in {SECONDS} s", f"{SECONDS} 秒内没有响应")) from None
        except (OSError, SyntaxError, ValueError):
            raise _no_python(python, Text("it did not run a line of Python 3", "它无法执行 Python 3 代码")) from None


def _ours(path: list[str]) -> Interpreter:
    return _interpreter(sys.executable, sys.version.split()[0], sys.platform, tuple(path), sys.prefix)


def _interpreter(executable: str, version: str, platform: str, path: tuple[str, ...], prefix: str) -> Interpreter:
    machine = "" if sys.platform == "win32" else os.uname().machine
    return Interpreter(executable, version, platform, tuple(filter(None, path)), prefix, machine)


def _no_python(python: str, why: Text) -> DoctorError:
    return DoctorError(f"{python} is not a working Python: {why.en}", f"{python} 不是可用的 Python：{why.zh}")
