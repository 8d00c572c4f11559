"""Read a tool call from a model's reply as data. ChatGLM3 and MiniCPM3 run it as code."""

from __future__ import annotations

import ast
import operator
from typing import Any

ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}
MOST_BITS = 10_000  # of a power, which could otherwise fill the memory


def read_argument(code: str) -> Any:
    """A literal, arithmetic on numbers, or a sum of literals. Anything else is a ValueError."""
    node = ast.parse(code, mode="eval").body
    if not (isinstance(node, ast.BinOp) and type(node.op) in ARITHMETIC):
        return ast.literal_eval(node)
    left, right = (read_argument(ast.unparse(side)) for side in (node.left, node.right))
    is_numeric = isinstance(left, (int, float)) and isinstance(right, (int, float))
    is_huge = is_numeric and isinstance(node.op, ast.Pow) and int(left).bit_length() * abs(right) > MOST_BITS
    if is_huge or not (is_numeric or isinstance(node.op, ast.Add)):
        raise ValueError(f"the model's tool call holds more than plain arithmetic, and was not run: {code!r}")
    return ARITHMETIC[type(node.op)](left, right)


def read_tool_call(reply: str) -> Any:
    """The arguments of `tool_call(name=value, ...)`, or a plain literal. Anything else is a ValueError."""
    node = ast.parse(reply.strip(), mode="eval").body
    try:
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "tool_call"):
            return ast.literal_eval(node)
        if node.args:
            raise ValueError("positional arguments")
        arguments: dict[str, Any] = {}
        for keyword in node.keywords:
            value = ast.literal_eval(keyword.value)
            arguments.update({keyword.arg: value} if keyword.arg else value)
        return arguments
    except ValueError:
        raise ValueError(f"the model's tool call holds more than literal values, and was not run: {reply!r}") from None
