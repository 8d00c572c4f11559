"""Read from a ChatGLM's code, without running it, what its `rope_ratio` does."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable
from typing import Any

ROPE_BASE = 10000.0
IS_BASE = re.compile(r"(self\.)?base|10000(\.0)?")
IS_POSITIONS = re.compile(r"torch\.arange\(.*|seq_idx|position(s|_ids)|t")


def rotation(ratio: float, sources: Iterable[bytes]) -> dict[str, Any] | None:
    """The native GLM's settings, or None if the code does not say.

    ChatGLM2-6B-32K divides positions by `rope_ratio`, and later models multiply the base by it.
    """
    if ratio == 1:
        return {"rope_theta": ROPE_BASE}
    try:
        nodes = [node for source in sources for node in ast.walk(ast.parse(source))]
    except (SyntaxError, ValueError):
        return None
    if any(isinstance(node, ast.stmt) for node in nodes) and not any(map(_is_ratio, nodes)):
        return {"rope_theta": ROPE_BASE}
    uses = {_use(node) for node in nodes if isinstance(node, (ast.BinOp, ast.AugAssign))} - {None}
    if uses == {"base"}:
        return {"rope_theta": ROPE_BASE * ratio}
    if uses == {"positions"}:
        return {"rope_theta": ROPE_BASE, "rope_scaling": {"rope_type": "linear", "factor": ratio}}
    return None


def _is_ratio(node: ast.AST) -> bool:
    return "rope_ratio" in (getattr(node, field, None) for field in ("id", "attr", "value"))


def _use(node: ast.BinOp | ast.AugAssign) -> str | None:
    left, right = (node.left, node.right) if isinstance(node, ast.BinOp) else (node.target, node.value)
    if not (_is_ratio(left) or _is_ratio(right)):
        return None
    other = ast.unparse(right if _is_ratio(left) else left)
    if isinstance(node.op, ast.Mult) and IS_BASE.fullmatch(other):
        return "base"
    if isinstance(node.op, ast.Div) and _is_ratio(right) and IS_POSITIONS.fullmatch(other):
        return "positions"
    return "something else"
