"""An environment's fault stops a script only if the script's own imports fail, which a child process tries."""

from __future__ import annotations

import ast
import os
import subprocess
import sys
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from ..knowledge.libraries import LIBRARIES

ANY_JOB = ["import torch", "from transformers import AutoModel, AutoTokenizer"]
IMPORT_SECONDS = 120


def imports_would_fail() -> bool:
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    with suppress(OSError, SyntaxError, ValueError, subprocess.TimeoutExpired):
        statements = _opening_imports(Path(script)) if script else ANY_JOB
        if statements:
            code = "\n".join([f"import sys; sys.path[:] = {[*map(str, sys.path)]!a}", *statements])
            # Without the path that `glm-doctor run` lends, so that the child is not guarded in its turn.
            variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
            command = [sys.executable, "-c", code]
            done = subprocess.run(command, env=variables, input=b"", capture_output=True, timeout=IMPORT_SECONDS)
            return done.returncode != 0
    return False


def _opening_imports(script: Path) -> list[str]:
    """Those of ML libraries that are sure to run. Any other statement above one could install or patch something."""
    statements = []
    for node in takewhile(lambda node: _patches_nothing(node, script.parent), ast.parse(script.read_bytes()).body):
        if isinstance(node, ast.Import):
            statements += [f"import {alias.name}" for alias in node.names if _is_library(alias.name)]
        elif isinstance(node, ast.ImportFrom) and _is_library(node.module or ""):
            statements.append(ast.unparse(node))
    return statements


def _patches_nothing(node: ast.stmt, folder: Path) -> bool:
    if isinstance(node, ast.Import):
        return not any(_is_own(alias.name, folder) for alias in node.names)
    if isinstance(node, ast.ImportFrom):
        return not (node.level or _is_own(node.module or "", folder))
    if not isinstance(node, (ast.Expr, ast.Assign)):
        return False
    code = ast.unparse(node)
    is_setting = isinstance(node, ast.Expr) or isinstance(node.targets[0], ast.Name) or code.startswith("os.environ[")
    return "preflight(" in code or (is_setting and isinstance(node.value, ast.Constant))


def _is_own(module: str, folder: Path) -> bool:
    """A file named like a library is not spared, since that is a fault."""
    name = module.partition(".")[0]
    return name not in LIBRARIES and ((folder / f"{name}.py").exists() or (folder / name).is_dir())


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in LIBRARIES
