"""Scripts that read a checkpoint's .bin file themselves, where the libraries now save safetensors."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from glm_doctor_quant.common.families import PREFIX_ENCODER
from glm_doctor_quant.common.text import Text

from ...editing.scopes import index
from ...editing.source import Source, calls, constant, last_name, nodes
from ...folder import Folder
from ...repair import Defect, repair_list
from .edits import BY_HAND, Rewrite, report, use
from .flow import only_value, origin, stands_under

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


@repair("read-safetensors", "read the safetensors file where there is no .bin", "没有 .bin 文件时改读 safetensors 文件")
def read_safetensors(folder: Folder) -> Iterator[Defect]:
    for old, new, library, releases, word in SAVED_AS:
        for script in folder.scripts:
            if old not in script.text or word not in script.text or new in script.text:
                continue
            for load in calls(script.tree, "load"):
                if origin(script, load.func) != "torch.load" or not load.args or not folder.has(library, releases):
                    continue
                path = only_value(script, load.args[0])
                names_it = any(str(constant(part)).endswith(old) for part in nodes(path, ast.Constant))
                if names_it and not stands_under(script, load, "exist|is_?file"):
                    call = f"load_file({' '.join(script.segment(path).replace(old, new).split())})"
                    version = folder.installed.version(library)
                    advice = LOAD_FILE.format(library=library, version=version, old=old, new=new, call=call)
                    rewrite = _either_file(script, load, path, script.segment(path).replace(old, new))
                    yield report("checkpoint-is-safetensors", script, load, rewrite, advice, "warning")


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
