"""Scripts that read a checkpoint's .bin file themselves, where the libraries now save safetensors."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from glm_doctor_quant.common.families import PREFIX_ENCODER
from glm_doctor_quant.common.text import Text

from ...editing.scopes import index
from ...editing.source import Source, calls, constant, last_name, nodes
from ...folder import Folder
from ...repair import Defect, repair_list
from .edits import BY_HAND, Rewrite, report, use
from .flow import only_value, origin, stands_under, trace_values

REPAIRS, repair = repair_list()
# Each file, with what is saved in its place, by which releases, and a word that shows that the script reads its own.
SAVED_AS = (
    ("pytorch_model.bin", "model.safetensors", "transformers", ">=4.35", PREFIX_ENCODER),
    ("adapter_model.bin", "adapter_model.safetensors", "peft", ">=0.7", ""),
)
ONLY_BUILD_PATHS = ("join", "Path", "str", "format")
LOAD_FILE = Text(
    "{library} {version} saves {new}, not {old}. Read it with `from safetensors.torch import load_file` and `{call}`.",
    "{library} {version} 保存的是 {new}，而不是 {old}。请用 `from safetensors.torch import load_file` 和 `{call}`。",
)
PASSED_OVER = Text(
    "{library} {version} saves {new}, not {old}. So this load is passed over with no error, and the run starts "
    "from untrained weights. Look for {new} too.",
    "{library} {version} 保存的是 {new}，而不是 {old}。因此这次加载会被跳过且不报错，程序会以未经训练的权重开始。"
    "请同时查找 {new}。",
)
KNOWS_BOTH = re.compile(r"safe_?tensors|safe_serialization|SAFE_\w*NAME|load_peft_weights", re.I)


@repair("read-safetensors", "read the safetensors file where there is no .bin", "没有 .bin 文件时改读 safetensors 文件")
def read_safetensors(folder: Folder) -> Iterator[Defect]:
    for old, new, library, releases, word in SAVED_AS:
        for script in folder.scripts:
            if old not in script.text or word not in script.text or new in script.text:
                continue
            for load in calls(script.tree, "load"):
                if origin(script, load.func) != "torch.load" or not load.args or not folder.has(library, releases):
                    continue
                path, version = only_value(script, load.args[0]), folder.installed.version(library)
                if stands_under(script, load, "exist|is_?file"):
                    if _is_passed_over(folder, script, load, old):
                        advice = PASSED_OVER.format(library=library, version=version, old=old, new=new)
                        yield report("checkpoint-is-safetensors", script, load, BY_HAND, advice, "warning")
                elif _names(path, old):
                    call = f"load_file({' '.join(script.segment(path).replace(old, new).split())})"
                    advice = LOAD_FILE.format(library=library, version=version, old=old, new=new, call=call)
                    rewrite = _either_file(script, load, path, script.segment(path).replace(old, new))
                    yield report("checkpoint-is-safetensors", script, load, rewrite, advice, "warning")


def _names(path: ast.AST, file: str) -> bool:
    return any(str(constant(part)).endswith(file) for part in nodes(path, ast.Constant))


def _may_name(script: Source, value: ast.expr, file: str) -> bool:
    return any(isinstance(end, ast.expr) and _names(end, file) for end in trace_values(script, [value]).ends)


def _is_passed_over(folder: Folder, script: Source, load: ast.Call, file: str) -> bool:
    """Not if the script has another way to load the weights, or the project writes that file itself."""
    if KNOWS_BOTH.search(script.text) or not _may_name(script, load.args[0], file):
        return False
    guard = index(script).blocks[load].owner
    if not isinstance(guard, ast.If) or not any(_may_name(script, part, file) for part in nodes(guard.test, ast.expr)):
        return False
    called = (last_name(call) for statement in guard.orelse for call in nodes(statement, ast.Call))
    if any(re.search("load|from_pretrained", name) for name in called):
        return False
    return not any(file in saved for saved in folder.project.ask_all([file], _saved_by_torch).values())


def _saved_by_torch(script: Source) -> set[str]:
    places = [place for save in calls(script.tree, "save") for place in save.args[1:2]]
    return {file for file, *_ in SAVED_AS if any(_may_name(script, place, file) for place in places)}


def _either_file(script: Source, load: ast.Call, path: ast.expr, other: str) -> Rewrite:
    """A checkpoint that an older release saved is still read as it was."""
    os, reader = use(script, "os", load.func), use(script, "safetensors.torch.load_file", load.func)
    if not (os and reader) or any(last_name(call) not in ONLY_BUILD_PATHS for call in nodes(path, ast.Call)):
        return BY_HAND
    given = script.segment(load.args[0])
    text = f"{script.segment(load)} if {os[0]}.path.exists({given}) else {reader[0]}({other})"
    is_assigned = isinstance(index(script).parents[load], ast.Assign)
    edit = script.replace(load, text if is_assigned else f"({text})")
    return Rewrite.of(edit, *os[1], *reader[1], safe=path is load.args[0])  # else its parts may have changed since
