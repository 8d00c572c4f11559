"""Imports of names that the installed libraries do not have."""

from __future__ import annotations

import ast
import posixpath
import re
from collections.abc import Iterator

from ...editing.scopes import Variable, index
from ...editing.source import Edit, Source, last_name, nodes
from ...folder import Folder
from ...libraries import advice
from ...libraries.definitions import LIBRARIES
from ...libraries.history import span_of_import
from ...libraries.installed import Installed
from ...libraries.replacements import IMPORTS, Import
from ...repair import Defect, Severity, repair_list
from .assumed import gone_by_today
from .copies import copied_trainer
from .edits import (
    BY_HAND,
    Rewrite,
    add_keywords,
    import_line,
    remove_item,
    report,
    spread_keys,
    spread_names,
    use,
    without_comments,
)
from .flow import is_conditional, is_unbound, origin
from .guards import allows_for_versions

REPAIRS, repair = repair_list()
ADAPTED = {row.old: row for row in IMPORTS if row.shared}  # whose successors are called in another way
ONCE_IN = {row.old: row.library for row in IMPORTS}


@repair("update-imports", "import each name from where the libraries now have it", "从当前库中的新位置导入这些名称")
def update_imports(folder: Folder) -> Iterator[Defect]:
    yield from gone_by_today(folder)
    installed = folder.installed
    for script in folder.scripts:
        if not any(library in script.text for library in LIBRARIES):
            continue
        if not (lost := [*_lost(folder, script)]):
            continue
        if copy := copied_trainer(folder, script):
            yield copy
            continue
        adapted: dict[Variable, list[Edit] | None] = {}
        for node, module, names in lost:
            library = module.partition(".")[0]
            version = installed.version(library)
            known = {name: home for name in names if (home := _known_home(installed, module, name))}
            homes = {name: home for name in names if (home := known.get(name) or _namesake(installed, module, name))}
            rewrite, moved = _rewrite(folder, script, node, homes, adapted)
            rewrite = rewrite.safe_only_if(known.keys() >= {*moved})
            severity: Severity | None = "warning" if _may_never_run(script, node) else None
            for name in [*moved[:1], *(name for name in names if name not in moved)]:
                path = f"{module}.{name}"
                span = span_of_import(path)
                is_done = name in moved and rewrite.safe
                instead = None if is_done else advice.instead_of_import(path, homes.get(name), span, version)
                words = advice.sentences(advice.when(path, library, span, version), instead)
                yield report("removed-import", script, node, rewrite if name in moved else BY_HAND, words, severity)


def _lost(folder: Folder, script: Source) -> Iterator[tuple[ast.stmt | ast.expr, str, list[str]]]:
    installed = folder.installed
    for node, module, names in _uses(script, installed):
        library = module.partition(".")[0]
        if library in LIBRARIES and installed.version(library) and not folder.project.module_file(script.name, library):
            lost = [name for name in names if _lacks(installed, module, name)]
            if lost and not allows_for_versions(script, node):
                yield node, module, lost


def _may_never_run(script: Source, node: ast.stmt | ast.expr) -> bool:
    """An import that was put off until a feature needs it: one in the depths of a function."""
    names = index(script)
    function = names.blocks[node].scope.owner
    if not (isinstance(node, ast.stmt) and isinstance(function, ast.FunctionDef)):
        return False
    return is_conditional(script, node) or any(exit.lineno < node.lineno for exit in nodes(function, ast.Return))


def _uses(script: Source, installed: Installed) -> Iterator[tuple[ast.stmt | ast.expr, str, list[str]]]:
    for node in nodes(script.tree, ast.ImportFrom):
        if node.module and not node.level:
            yield node, node.module, [alias.name for alias in node.names]
    for plain in nodes(script.tree, ast.Import):
        paths = (alias.name.rpartition(".") for alias in plain.names)
        yield from ((plain, module, [name]) for module, _, name in paths if module)
    attributes = (node for node in nodes(script.tree, ast.Attribute) if last_name(node.value) != "self")
    members = {node: (origin(script, node.value), node.attr) for node in attributes}
    put_there = {member for node, member in members.items() if not isinstance(node.ctx, ast.Load)}
    modules = {module for module, _ in members.values() if module.startswith(LIBRARIES) and module.islower()}
    modules = {*filter(installed.has_module, modules)}
    for attribute, (module, name) in members.items():
        if module in modules and (module, name) not in put_there:
            yield attribute, module, [name]
    stars = {star.partition(".")[0] for star in index(script).stars}
    if stars <= {*LIBRARIES}:  # else another `import *` may bring the name
        for bare in nodes(script.tree, ast.Name):
            if ONCE_IN.get(bare.id) in stars and is_unbound(script, bare):
                yield bare, ONCE_IN[bare.id], [bare.id]


def _lacks(installed: Installed, module: str, name: str) -> bool:
    if name == "*":
        return installed.has_module(module) is False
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


def _known_home(installed: Installed, module: str, name: str) -> str | None:
    """The dotted path of what is sure to do the same job."""
    library = module.partition(".")[0]
    for home in (*advice.known_homes(module, name), f"{library}.{name}", f"{library}.utils.{name}"):
        if not home.startswith(library) or installed.has_name(*home.rsplit(".", 1)):
            return home
    return None


def _namesake(installed: Installed, module: str, name: str) -> str | None:
    """The same name in another module, which is most likely the same thing."""
    homes = advice.recorded_homes(module, name, installed.version(module.partition(".")[0]))
    return next((home for home in homes if installed.has_name(*home.rsplit(".", 1))), None)


def _rewrite(
    folder: Folder,
    script: Source,
    node: ast.stmt | ast.expr,
    homes: dict[str, str],
    adapted: dict[Variable, list[Edit] | None],
) -> tuple[Rewrite, list[str]]:
    """Also the names that it moves. `adapted` notes the variables whose calls an earlier import has seen to."""
    if isinstance(node, ast.Attribute) and homes:
        spelling = use(script, homes[node.attr], node)
        edits = _adapt_calls(script, ADAPTED[node.attr], [node]) if node.attr in ADAPTED else []
        if spelling and edits is not None and "#" not in script.segment(node):
            return Rewrite.of(script.replace(node, spelling[0]), *spelling[1], *edits), [node.attr]
    if not isinstance(node, ast.ImportFrom):
        return BY_HAND, []
    adaptations: list[Edit] = []
    homes = dict(homes)
    for alias in node.names:
        if alias.name not in homes or alias.name not in ADAPTED:
            continue
        variable = index(script).variables[alias]
        if variable not in adapted:
            # A variable that may be something else, or that another file imports, has calls that we cannot adapt.
            row, local = ADAPTED[alias.name], alias.asname or alias.name
            is_alone = not row.defaults or (variable.origin and not _is_imported(folder, script, local))
            adapted[variable] = _adapt_calls(script, row, variable.reads) if is_alone else None
            adaptations += adapted[variable] or ()
        if adapted[variable] is None:
            del homes[alias.name]
    if not homes or (script.margin(node) is None and "#" in script.segment(node)):
        return BY_HAND, []
    return Rewrite.of(script.replace(node, _import_text(script, node, homes)), *adaptations), [*homes]


def _is_imported(folder: Folder, script: Source, name: str) -> bool:
    wanted = {(posixpath.basename(script.name).removesuffix(".py"), word) for word in (name, "*")}
    return any(wanted & found for found in folder.project.ask_all([name, "import *"], _imported_names).values())


def _imported_names(script: Source) -> set[tuple[str, str]]:
    imports = nodes(script.tree, ast.ImportFrom)
    return {(str(node.module).rpartition(".")[2], alias.name) for node in imports for alias in node.names}


def _adapt_calls(script: Source, row: Import, uses: list[ast.expr]) -> list[Edit] | None:
    """What the uses of an old name need, so that its successor does the same; None if that cannot be had."""
    calls = [call for use in uses if (call := index(script).call_of(use))]
    if row.defaults and len(calls) < len(uses):
        return None
    edits: list[Edit] = []
    for call in calls:
        given = {*spread_keys(script, call), *(argument.arg for argument in call.keywords if argument.arg)}
        is_seen = spread_names(script, call, ()) is not None and ast.Starred not in map(type, call.args)
        if not is_seen or len(call.args) > row.positional or not given <= {*row.shared}:
            return None
        unset = [spelled for name, spelled in advice.spelled_defaults(row).items() if name not in given]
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
