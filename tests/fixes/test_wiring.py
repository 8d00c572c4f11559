"""The two helper files that a repaired folder gains."""

import ast
from collections import defaultdict

import pytest

from glm_doctor_fixes.wiring import COMMON_FILE, HELPER_FOLDERS, MODELING_FILE, helper_files
from support.journeys import saved
from support.models import NAMES
from support.using import load, load_tokenizer, run_python

BOTH = [f"{COMMON_FILE}.py", f"{MODELING_FILE}.py"]
ALL_MODULES = [path.stem for path in HELPER_FOLDERS[0].glob("[a-z]*.py")]


def helpers(folder):
    return sorted(path.name for path in folder.glob("glm_doctor_*"))


def meanings(code):
    """For each name at the top of a file, the different statements that bind it."""
    found = defaultdict(set)
    for node in ast.parse(code).body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            found[node.name].add(ast.unparse(node))
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                found[alias.asname or alias.name].add(f"{node.module}.{alias.name}")
        elif isinstance(node, ast.Import):
            for alias in node.names:
                package = alias.name.partition(".")[0]
                found[alias.asname or package].add(alias.name if alias.asname else package)
        elif isinstance(node, (ast.Assign, ast.AnnAssign)):
            for name in ast.walk(node):
                if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store):
                    found[name.id].add(ast.unparse(node))
    return found


@pytest.mark.parametrize("file", BOTH)
def test_the_modules_of_a_file_agree_on_every_name(file):
    names = meanings(helper_files(ALL_MODULES)[file])
    assert len(names) > 20
    assert [name for name, statements in names.items() if len(statements) > 1] == []


def test_a_clash_is_seen():
    assert len(meanings("import copy\nfrom copy import copy\n")["copy"]) == 2


def test_a_model_and_what_is_saved_from_it_have_two_helpers(model_folder):
    folder = model_folder("glm2-int4")
    with saved(load(folder), load_tokenizer(folder)) as copy:
        assert helpers(folder) == helpers(copy) == BOTH


def test_any_tokenizer_can_be_saved_over_any_model(model_folder):
    assert len({(model_folder(name) / BOTH[0]).read_bytes() for name in NAMES}) == 1


def test_tokenizers_and_configs_need_no_torch(model_folder):
    for name in NAMES:
        for path in (*model_folder(name).glob("tokenization_*.py"), *model_folder(name).glob("configuration_*.py")):
            assert MODELING_FILE not in path.read_text(encoding="utf-8")
    code = """
        sys.modules["torch"] = None
        sys.path.insert(0, sys.argv[1])
        import glm_doctor_common
    """
    run_python(code, model_folder("glm4"))
