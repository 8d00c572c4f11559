"""An environment's fault stops a script only if the script's own imports fail, which a child process tries."""

from __future__ import annotations

import ast
import os
import subprocess
import sys
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

LIBRARIES = ("torch", "transformers", "accelerate", "peft", "bitsandbytes")
ANY_JOB = ["import torch", "from transformers import AutoModel, AutoTokenizer"]
SECONDS = 120


def imports_would_fail() -> bool:
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    with suppress(OSError, SyntaxError, ValueError, subprocess.TimeoutExpired):
        statements = _opening_imports(Path(script).read_bytes()) if script else ANY_JOB
        if statements:
            code = "\n".join([f"import sys; sys.path[:] = {[*map(str, sys.path)]!a}", *statements])
            # Without the path that `glm-doctor run` lends, so that the child is not guarded in its turn.
            variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
            command = [sys.executable, "-c", code]
            done = subprocess.run(command, env=variables, input=b"", capture_output=True, timeout=SECONDS)
            return done.returncode != 0
    return False


def _opening_imports(source: bytes) -> list[str]:
    """Those of ML libraries that are sure to run. Any other statement above one could install or patch something."""
    statements = []
    for node in takewhile(_is_opening, ast.parse(source).body):
        if isinstance(node, ast.Import):
            statements += [f"import {alias.name}" for alias in node.names if _is_library(alias.name)]
        elif isinstance(node, ast.ImportFrom) and not node.level and _is_library(node.module or ""):
            statements.append(ast.unparse(node))
    return statements


def _is_opening(node: ast.stmt) -> bool:
    if isinstance(node, (ast.Expr, ast.Assign)):
        return isinstance(node.value, ast.Constant) or "preflight(" in ast.unparse(node)
    return isinstance(node, (ast.Import, ast.ImportFrom))


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in LIBRARIES
