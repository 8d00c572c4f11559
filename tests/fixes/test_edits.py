"""However a call, an import or a settings file is laid out, an edit changes what it should and nothing else."""

import ast
import json
import re

import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from glm_doctor_fixes.editing.document import Document
from glm_doctor_fixes.editing.source import Source
from glm_doctor_fixes.repairs.scripts.edits import add_keywords, remove_keyword, rename_keyword, use
from glm_doctor_fixes.repairs.scripts.imports import _import_text

seeded = settings(derandomize=True, deadline=None, max_examples=300)
GAPS = st.sampled_from(["", " ", "\n    ", "  # 注释, (a) b=1\n    ", "\n\n\t"])
VALUES = st.sampled_from(["1", "'值, #)'", "(2)", "f(x,\n y)", "[\n 3,\n]", "x if y else z"])
NEWLINES = st.sampled_from(["\n", "\r\n"])
NAMES = st.lists(st.sampled_from("abcd"), unique=True, min_size=1)


@st.composite
def listed(draw, items):
    spaced = [f"{draw(GAPS)}{item}{draw(st.one_of(st.just(''), GAPS))}" for item in items]
    return f"({','.join(spaced)}{draw(st.sampled_from(['', ','])) if items else ''}{draw(GAPS)})"


@st.composite
def scripts(draw, names=NAMES):
    arguments = [*draw(st.lists(VALUES, max_size=2)), *(f"{name}={draw(VALUES)}" for name in draw(names))]
    return Source("x.py", f"from a import f\n名 = f{draw(listed(arguments))}\n".replace("\n", draw(NEWLINES)).encode())


def call_of(source):
    return source.tree.body[-1].value


def meaning(source):
    call = call_of(source)
    return [*map(ast.unparse, call.args)], {argument.arg: ast.unparse(argument.value) for argument in call.keywords}


def edited(source, edits):
    after = Source(source.name, source.edited(edits))
    assert after.text.count("注释") == source.text.count("注释")
    assert {*re.findall("\r?\n", after.text)} == {source.newline}
    return after


@seeded
@given(scripts(), NAMES)
def test_removing_keywords(source, names):
    arguments, keywords = meaning(source)
    after = edited(source, [remove_keyword(source, k) for k in call_of(source).keywords if k.arg in names])
    assert meaning(after) == (arguments, {name: value for name, value in keywords.items() if name not in names})


@seeded
@given(scripts(st.one_of(st.just([]), NAMES)))
def test_adding_and_renaming_keywords_and_importing(source):
    (arguments, keywords), call = meaning(source), call_of(source)
    renames = [edit for k in call.keywords for edit in rename_keyword(source, call, k, k.arg.upper()).edits]
    after = edited(source, [*add_keywords(source, call, "y=1", "z=2"), *renames, *use(source, "os", call.func)[1]])
    assert meaning(after) == (
        arguments,
        {"y": "1", "z": "2", **{name.upper(): value for name, value in keywords.items()}},
    )
    assert ast.unparse(after.tree.body[1]) == "import os"


@seeded
@given(st.data(), NAMES, NAMES)
def test_moving_imported_names(data, names, moved):
    source = Source("x.py", f"from old import {data.draw(listed(names))}\n".encode())
    [statement], homes = source.tree.body, {name: f"new.{name}" for name in moved if name in names}
    after = edited(source, [source.replace(statement, _import_text(source, statement, homes))])
    origins = {alias.name: node.module for node in after.tree.body for alias in node.names}
    assert origins == {name: "new" if name in moved else "old" for name in names}


@seeded
@given(
    st.dictionaries(st.sampled_from("abcd"), st.sampled_from([1, None, "值, #", [1, 2], {"z": "😀"}]), min_size=1),
    st.sampled_from("abcd"),
    st.sampled_from([None, 0, 2, "\t", "block", "flow"]),
    NEWLINES,
)
def test_removing_a_setting(values, key, layout, newline):
    values = {**values, key: True, "kept": 0} if key < "c" else {"kept": 0, **values, key: True}
    is_yaml = layout in ("block", "flow")
    text = (
        yaml.dump(values, default_flow_style=layout == "flow", sort_keys=False)
        if is_yaml
        else json.dumps(values, indent=layout)
    )
    document = Document("x.yaml" if is_yaml else "x.json", text.replace("\n", newline).encode())
    after = document.edited([document.remove(document.tables[0][key])])
    assert (yaml.safe_load if is_yaml else json.loads)(after) == {
        name: value for name, value in values.items() if name != key
    }
