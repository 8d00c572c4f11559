"""What every registered repair promises."""

import codecs
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from glm_doctor_fixes.apply.journal import DIRECTORY, apply_plan, undo
from glm_doctor_fixes.apply.staging import stage_remote_code
from glm_doctor_fixes.folder import HELPER_PREFIX, SETTINGS_FILES, Folder, read_files
from glm_doctor_fixes.plan import open_defects, plan_repairs
from glm_doctor_fixes.registry import REPAIRS
from support import scripts
from support.models import edit, lay_out, snapshot
from support.using import bitsandbytes_runs_on_cpu, doctor, doctor_json, installed

PATIENTS = (
    "glm1",
    "glm2",
    "glm2-first",
    "glm2-early",
    "glm4",
    "baichuan",
    "okapi-cache",
    "resaved",
    "scripts",
    "glm4v",
)
REPORT_ONLY = {"report-meta-move"}  # the pre-flight mends this one inside bitsandbytes
# The others need the installed libraries, weights or a second target, and are tested through the commands.
IN_CODE = [
    repair
    for repair in REPAIRS
    if not re.search(r"\.(settings|saved_by_5|adapters|scripts\.(?!autocast|serving))", repair.find.__module__)
    or repair.name == "merge-on-cpu"
]


def patient(name, root, newline):
    folder = root / "模型 v1.5"
    if name == "scripts":
        folder.mkdir()
        for file in ("MERGE", "AUTOCAST_TRAINER", "AUTOCAST_LOOP", "META_MOVE"):
            (folder / f"{file.lower()}.py").write_bytes(getattr(scripts, file).encode())
    else:
        lay_out("glm2" if name == "resaved" else name, folder)
    if name == "glm4v":
        edit(folder / "tokenizer_config.json", '"image_size"', '"other_size"')
    if name == "resaved":
        edit(folder / "config.json", '"modeling_chatglm.', '"THUDM/chatglm2-6b--modeling_chatglm.')
        tokenizer = folder / "tokenization_chatglm.py"
        tokenizer.write_bytes(codecs.BOM_UTF8 + tokenizer.read_bytes())
    for file, data in read_files(folder).items():
        (folder / file).write_bytes(data.replace(b"\r\n", b"\n").replace(b"\n", newline))
    return folder


def staged_files(folder, entry):
    """What the pre-flight hands to transformers."""
    seen = {}
    library = SimpleNamespace(
        HF_MODULES_CACHE=str(folder.parent / "modules"),
        get_cached_module_file=lambda path, file: seen.update(read_files(Path(path))),
    )
    stage_remote_code(library, print, print)
    library.get_cached_module_file(str(folder), entry)
    return seen


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"], ids=["lf", "crlf"])
@pytest.mark.parametrize("repair", IN_CODE, ids=lambda repair: repair.name)
def test_each_repair_alone(tmp_path_factory, repair, newline):
    folders = (
        patient(name, tmp_path_factory.mktemp("patient"), newline)
        for name in (*PATIENTS, "baichuan-once", "okapi-flash", "okapi-fast", "okapi-llama", "okapi-neox")
    )
    folder = next(folder for folder in folders if any(repair.find(Folder(read_files(folder)))))
    before = snapshot(folder)
    plan = plan_repairs(read_files(folder), [repair])
    assert snapshot(folder) == before
    assert bool(plan.changes) == (repair.name not in REPORT_ONLY)
    apply_plan(folder, plan)
    left = {owner.name for owner, _ in open_defects(Folder(read_files(folder)))}
    assert (repair.name in left) == (repair.name in REPORT_ONLY)
    assert plan_repairs(read_files(folder), [repair]).changes == ()
    undo(folder)
    assert snapshot(folder) == before


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"], ids=["lf", "crlf"])
@pytest.mark.parametrize("name", PATIENTS)
def test_all_repairs_through_the_commands(tmp_path, name, newline):
    if name == "okapi-cache" and installed("transformers", "<4.36"):
        pytest.skip("this transformers has no cache objects")
    folder = patient(name, tmp_path, newline)
    before = snapshot(folder)
    planned = doctor_json("fix", folder)["fixes"][0]
    entry = next((path.name for path in folder.glob("modeling*.py")), None)
    staged = staged_files(folder, entry) if entry else None
    assert doctor("fix", folder).exit_code in (0, 1)
    assert snapshot(folder) == before

    applied = doctor_json("fix", folder, "--apply")
    after = snapshot(folder)
    changed = {file for file in after if after[file] != before.get(file) and not file.startswith(DIRECTORY)}
    assert changed == {file["name"] for file in planned["files"]}
    left = {
        "dynamic-module-bad-path",
        "params4bit-rewrapped",
        "model-code-unproven",
        *["torch-cannot-use-gpu"] * (not bitsandbytes_runs_on_cpu()),
    }
    assert {finding["id"] for finding in applied["findings"]} <= left
    if staged:
        assert staged == {file: data for file, data in read_files(folder).items() if file not in SETTINGS_FILES}
    for file in changed - {"quantization.py"}:
        if not file.startswith(HELPER_PREFIX):
            assert {line[len(line.rstrip(b"\r\n")) :] for line in after[file].splitlines(keepends=True)} <= {
                newline,
                b"",
            }

    assert doctor_json("fix", folder, "--apply")["fixes"][0]["files"] == []
    assert snapshot(folder) == after
    assert json.loads(doctor("undo", folder, "--format", "json").stdout)["earlier_fixes"] == 0
    assert snapshot(folder) == before


def test_repairs_in_any_order_end_in_the_same_bytes(tmp_path):
    files = read_files(lay_out("glm2", tmp_path / "model"))
    one_by_one = dict(files)
    for repair in reversed(REPAIRS):
        one_by_one.update({change.name: change.after for change in plan_repairs(one_by_one, [repair]).changes})
    assert one_by_one == files | {change.name: change.after for change in plan_repairs(files).changes}
