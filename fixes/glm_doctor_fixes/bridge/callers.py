"""Tell code that needs a name from code that only asks whether the name exists. The second must hear the truth."""

from __future__ import annotations

import ast
import dis
import linecache
import sys
from functools import cache
from types import CodeType, FrameType

READS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
LOOKUPS = ("__getattr__", "__getattribute__", "__setattr__", "__get__", "__set__", "find_spec")


def needs(name: str, operations: tuple[str, ...] = READS) -> bool:
    """Whether the caller spells `name` out and is not ready for its absence. `hasattr` and `getattr` do not count."""
    frame = sys._getframe(1)
    while frame.f_back and _passes_on(frame):
        frame = frame.f_back
    instruction = _instruction(frame.f_code, frame.f_lasti)
    if instruction.opname not in operations or instruction.argval != name:
        return False
    return not catches(frame, ModuleNotFoundError if instruction.opname.startswith("IMPORT") else AttributeError)


def catches(frame: FrameType, error: type[Exception]) -> bool:
    """Whether the frame's line stands in a `try` or a `suppress` for this error."""
    names = {cls.__name__ for cls in error.__mro__}
    for node in _blocks("".join(linecache.getlines(frame.f_code.co_filename))):
        # One around the whole function was left long before the call.
        is_own = node.lineno >= frame.f_code.co_firstlineno
        if (
            is_own
            and node.body[0].lineno <= frame.f_lineno <= (node.body[-1].end_lineno or 0)
            and names & _caught(node)
        ):
            return True
    return False


def _passes_on(frame: FrameType) -> bool:
    """Whether it asks on behalf of its caller."""
    code = frame.f_code
    is_alias = code.co_name == "<lambda>" and frame.f_globals.get("__name__") == "transformers"  # of an old module
    return is_alias or code.co_name in LOOKUPS or code.co_filename.startswith("<frozen importlib")


@cache
def _instruction(code: CodeType, offset: int) -> dis.Instruction:
    return [instruction for instruction in dis.get_instructions(code) if instruction.offset <= offset][-1]


@cache
def _blocks(source: str) -> list[ast.Try | ast.With]:
    # A notebook's cell keeps its magics, which are not Python.
    lines = (f"{line[: -len(line.lstrip())]}pass" if _is_magic(line) else line for line in source.split("\n"))
    for text in (source, "\n".join(lines)):
        try:
            return [node for node in ast.walk(ast.parse(text)) if isinstance(node, (ast.Try, ast.With))]
        except SyntaxError:
            continue
    return []


def _is_magic(line: str) -> bool:
    return line.lstrip().startswith(("%", "!"))


def _caught(node: ast.Try | ast.With) -> set[str]:
    if isinstance(node, ast.Try):
        kinds = [handler.type or ast.Name("BaseException") for handler in node.handlers]
    else:
        kinds = [item.context_expr for item in node.items if "suppress(" in ast.unparse(item.context_expr)]
    return {part.id for kind in kinds for part in ast.walk(kind) if isinstance(part, ast.Name)}
