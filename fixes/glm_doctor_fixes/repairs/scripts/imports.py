"""Imports of names that the installed libraries do not have."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from glm_doctor_quant.common.text import Text

from ...editing.scopes import Variable, index
from ...editing.source import Edit, Source, keyword, nodes
from ...folder import Folder
from ...libraries.installed import Installed
from ...repair import Defect, repair_list
from .edits import (
    BY_HAND,
    THEN,
    Rewrite,
    add_keywords,
    import_line,
    remove_item,
    report,
    spread_names,
    use,
    without_comments,
)
from .flow import is_unbound, origin
from .guards import allows_for_versions

REPAIRS, repair = repair_list()
CHECKED_LIBRARIES = ("transformers", "peft", "accelerate")
MOVED_MODULES = {
    "transformers.deepspeed": "transformers.integrations.deepspeed",
    "transformers.integrations.deepspeed": "transformers.deepspeed",
    "transformers.generation_utils": "transformers.generation.utils",
    "transformers.generation_logits_process": "transformers.generation.logits_process",
    "transformers.generation_stopping_criteria": "transformers.generation.stopping_criteria",
    "transformers.tokenization_utils": "transformers.tokenization_utils_base",
    "transformers.file_utils": "transformers.utils",
    "peft.utils.config": "peft.config",
}
RENAMED_IMPORTS = {
    "prepare_model_for_int8_training": "prepare_model_for_kbit_training",
    "AutoModelForVision2Seq": "AutoModelForImageTextToText",
}
ONCE_IN = {"AdamW": "transformers", "AutoModelForVision2Seq": "transformers", "prepare_model_for_int8_training": "peft"}
ADAMW_DEFAULTS = {"eps": "1e-6", "weight_decay": "0.0"}  # transformers', where torch's differ
NO_SUCH_NAME = Text("{library} {version} has no `{name}`.", "{library} {version} 中没有 `{name}`。")
BY_HAND_INSTEAD = {
    "AdamW": Text(
        "Use `torch.optim.AdamW`, with `eps=1e-6, weight_decay=0.0` unless you set them. It has no `correct_bias`.",
        "请改用 `torch.optim.AdamW`，未指定时传入 `eps=1e-6, weight_decay=0.0`。它没有 `correct_bias`。",
    ),
    "prepare_model_for_int8_training": Text(
        "Use `prepare_model_for_kbit_training`, which takes the model and `use_gradient_checkpointing`.",
        "请改用 `prepare_model_for_kbit_training`，它接受模型和 `use_gradient_checkpointing`。",
    ),
}
NOW_AT = Text("Import `{home}` in its place.", "请改为导入 `{home}`。")


@repair("update-imports", "import each name from where the libraries now have it", "从当前库中的新位置导入这些名称")
def update_imports(folder: Folder) -> Iterator[Defect]:
    installed = folder.installed
    shared = _imported_names(folder)
    for script in folder.scripts:
        if not any(library in script.text for library in CHECKED_LIBRARIES):
            continue
        adapted: dict[Variable, list[Edit] | None] = {}
        for node, module, names in _uses(script, installed):
            library = module.partition(".")[0]
            if library not in CHECKED_LIBRARIES or not (version := installed.version(library)):
                continue
            lost = [name for name in names if name != "*" and _lacks(installed, module, name)]
            if not lost or allows_for_versions(script, node):
                continue
            homes = {name: home for name in lost if (home := _new_home(installed, module, name))}
            rewrite, moved = _rewrite(script, node, homes, adapted, shared)
            for name in [*moved[:1], *(name for name in lost if name not in moved)]:
                advice = NO_SUCH_NAME.format(library=library, version=version, name=f"{module}.{name}")
                if name in homes and name not in moved:
                    instead = BY_HAND_INSTEAD.get(name, NOW_AT.format(home=homes[name]))
                    advice = THEN.format(first=advice, second=instead)
                yield report("removed-import", script, node, rewrite if name in moved else BY_HAND, advice)


def _uses(script: Source, installed: Installed) -> Iterator[tuple[ast.stmt | ast.expr, str, list[str]]]:
    for node in nodes(script.tree, ast.ImportFrom):
        if node.module and not node.level:
            yield node, node.module, [alias.name for alias in node.names]
    for plain in nodes(script.tree, ast.Import):
        paths = (alias.name.rpartition(".") for alias in plain.names)
        yield from ((plain, module, [name]) for module, _, name in paths if module)
    members = {node: (origin(script, node.value), node.attr) for node in nodes(script.tree, ast.Attribute)}
    put_there = {member for node, member in members.items() if not isinstance(node.ctx, ast.Load)}
    modules = {module for module, _ in members.values() if module.startswith(CHECKED_LIBRARIES) and module.islower()}
    modules = {*filter(installed.has_module, modules)}
    for attribute, (module, name) in members.items():
        if module in modules and (module, name) not in put_there:
            yield attribute, module, [name]
    stars = {star.partition(".")[0] for star in index(script).stars}
    if stars <= {*CHECKED_LIBRARIES}:  # else another `import *` may bring the name
        for bare in nodes(script.tree, ast.Name):
            if ONCE_IN.get(bare.id) in stars and is_unbound(script, bare):
                yield bare, ONCE_IN[bare.id], [bare.id]


def _lacks(installed: Installed, module: str, name: str) -> bool:
    outline = installed.outline(module)
    has_name = installed.has_name(module, name)
    if has_name is None and outline and not outline.is_lazy and not outline.stars:
        # These libraries' plain modules make no names at run time, whatever else they do with `__dict__`.
        has_name = None if "__getattr__" in outline.top_level or name.startswith("__") else False
    return (
        has_name is False
        and not installed.find(f"{module}.{name}")
        and not (outline and outline.may_register(f"{module}.{name}"))
    )


def _new_home(installed: Installed, module: str, name: str) -> str | None:
    """The dotted path of what does the same job."""
    if name == "AdamW":
        return "torch.optim.AdamW"
    if moved := MOVED_MODULES.get(f"{module}.{name}"):
        return moved if installed.has_module(moved) else None
    library = module.partition(".")[0]
    successor = RENAMED_IMPORTS.get(name, name)
    homes = (MOVED_MODULES.get(module), module, library, f"{library}.utils")
    return next((f"{home}.{successor}" for home in homes if home and installed.has_name(home, successor)), None)


def _rewrite(
    script: Source,
    node: ast.stmt | ast.expr,
    homes: dict[str, str],
    adapted: dict[Variable, list[Edit] | None],
    shared: set[tuple[str, str]],
) -> tuple[Rewrite, list[str]]:
    """Also the names that it moves. `adapted` notes the variables whose calls an earlier import has seen to."""
    if isinstance(node, ast.Attribute) and homes:
        spelling = use(script, homes[node.attr], node)
        edits = _adapt_calls(script, node.attr, [node])
        if spelling and edits is not None and "#" not in script.segment(node):
            return Rewrite.of(script.replace(node, spelling[0]), *spelling[1], *edits), [node.attr]
    if not isinstance(node, ast.ImportFrom):
        return BY_HAND, []
    adaptations: list[Edit] = []
    homes = dict(homes)
    for alias in node.names:
        if alias.name not in homes or alias.name not in BY_HAND_INSTEAD:
            continue
        variable = index(script).variables[alias]
        if variable not in adapted:
            # A variable that may be something else, or that another file imports, has calls that we cannot adapt.
            is_shared = (script.name.removesuffix(".py"), alias.asname or alias.name) in shared
            is_alone = alias.name != "AdamW" or (variable.origin and not is_shared)
            adapted[variable] = _adapt_calls(script, alias.name, variable.reads) if is_alone else None
            adaptations += adapted[variable] or ()
        if adapted[variable] is None:
            del homes[alias.name]
    if not homes or (script.margin(node) is None and "#" in script.segment(node)):
        return BY_HAND, []
    return Rewrite.of(script.replace(node, _import_text(script, node, homes)), *adaptations), [*homes]


def _imported_names(folder: Folder) -> set[tuple[str, str]]:
    imports = (node for script in folder.scripts for node in nodes(script.tree, ast.ImportFrom) if node.module)
    names = ((str(node.module).rpartition(".")[2], alias.name) for node in imports for alias in node.names)
    return {(module, "AdamW" if name == "*" else name) for module, name in names}


def _adapt_calls(script: Source, name: str, uses: list[ast.expr]) -> list[Edit] | None:
    """What the uses of `name` need, so that its successor does the same; None if that cannot be had."""
    calls = [call for use in uses if (call := index(script).call_of(use))]
    given = {argument.arg for call in calls for argument in call.keywords}
    most = max((4 if ast.Starred in map(type, call.args) else len(call.args) for call in calls), default=0)
    if name == "prepare_model_for_int8_training":
        return [] if most < 2 and given <= {"model", "use_gradient_checkpointing"} else None
    if name != "AdamW":
        return []
    if len(calls) < len(uses) or most > 3 or not given <= {None, "params", "lr", "betas", *ADAMW_DEFAULTS}:
        return None
    edits: list[Edit] = []
    for call in calls:
        spread = spread_names(script, call, [*ADAMW_DEFAULTS, "correct_bias", "no_deprecation_warning"])
        if spread is None or {*spread} - ADAMW_DEFAULTS.keys():
            return None
        unset = [f"{key}={value}" for key, value in ADAMW_DEFAULTS.items() if not (keyword(call, key) or key in spread)]
        if unset:
            edits += add_keywords(script, call, *unset)
    return edits


def _import_text(script: Source, node: ast.ImportFrom, homes: dict[str, str]) -> str:
    """The statement without the moved names, which keep their local names in imports of their own."""
    moved = [alias for alias in node.names if alias.name in homes]
    lines = [import_line(homes[alias.name], alias.asname or alias.name) for alias in moved]
    code = script.segment(node).encode()
    for alias in moved:
        # Before Python 3.10, `ast` does not say where a name stands.
        *_, place = re.finditer(rb"\b%s\b(?:\s+as\s+[^\s,)]+)?" % alias.name.encode(), without_comments(code))
        removal = remove_item(code, *place.span())
        code = code[: removal.start] + removal.text.encode() + code[removal.end :]
    text = code.decode()
    if not text.endswith(")"):  # without brackets, no comma or backslash may be left at the end
        text = text.rstrip(", \t\r\n\\")
    kept = [text] if len(lines) < len(node.names) else re.findall(r"#[^\r\n]*", text)
    margin = script.margin(node)
    return ("; " if margin is None else f"\n{margin}").join([*kept, *lines])
