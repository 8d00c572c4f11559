import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.models import edit, lay_out, snapshot
from support.systems import not_on_windows
from support.using import doctor, found, run_python

MODELING = "modeling_chatglm.py"


@pytest.fixture
def folder(tmp_path):
    return lay_out("glm2", tmp_path / "model")


def journal_of(folder):
    return folder / ".glm-doctor/0001/applied.json"


def test_undo_refuses_an_edited_file_and_restores_nothing(folder):
    before = snapshot(folder)
    doctor("fix", folder, "--apply")
    edit(folder / MODELING, "import copy", "import copy  # mine")
    edited = snapshot(folder)
    result = doctor("undo", folder)
    assert (result.exit_code, snapshot(folder)) == (2, edited)
    assert f"{MODELING} was edited" in result.output
    (folder / MODELING).unlink()  # as the message says
    assert (doctor("undo", folder).exit_code, snapshot(folder)) == (0, before)


@pytest.mark.parametrize("command", [("fix", "--apply"), ("undo",)])
@pytest.mark.parametrize("killed", [False, True], ids=["disk-full", "killed"])
def test_failure_at_each_step_loses_nothing(folder, monkeypatch, command, killed):
    original = snapshot(folder)
    doctor("fix", folder, "--apply")
    repaired = snapshot(folder)
    if command[0] == "fix":
        doctor("undo", folder)
    start, replace = shutil.copytree(folder, folder.with_name("start")), Path.replace
    for failing in range(100):
        calls = []

        def fail(path, target, calls=calls, failing=failing):
            calls.append(target)
            if len(calls) == failing + 1 or (killed and len(calls) > failing):  # a killed process cannot roll back
                raise OSError(28, "No space left on device", str(target))
            return replace(path, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", fail)
            if doctor(*command, folder).exit_code == 0:
                break
        now = snapshot(folder)
        assert all(now[name] in (original[name], repaired[name]) for name in original)
        if command[0] == "fix" and not killed:
            assert now == original
        if failing % 4 == 0 or command[0] == "undo":
            assert doctor(*command, folder).exit_code == 0
            assert snapshot(folder) == (repaired if command[0] == "fix" else original)
        shutil.rmtree(folder)
        shutil.copytree(start, folder)
    assert 4 < failing < 99


@pytest.mark.skipif(os.name == "nt", reason="forks")
def test_a_kill_at_each_step_is_recovered_from(tmp_path):
    script = "from support.interruptions import interrupt_fix_and_undo; interrupt_fix_and_undo()"
    steps = json.loads(run_python(script, lay_out("baichuan", tmp_path / "model")).stdout)
    assert steps["fix"] > 40 and steps["undo"] > 20


def test_runs_at_once_take_turns_or_refuse(folder):
    def race(*command):
        start = [sys.executable, "-m", "glm_doctor", *command, folder]
        runs = [subprocess.Popen(start, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) for _ in range(4)]
        outputs = [run.communicate()[0] for run in runs]
        assert not any("Traceback" in output or "interrupted" in output for output in outputs), outputs
        return [run.returncode for run in runs]

    original = snapshot(folder)
    doctor("fix", folder, "--apply")
    repaired = snapshot(folder)
    assert (sorted(race("undo")), snapshot(folder)) == ([0, 2, 2, 2], original)
    assert (race("fix", "--apply"), snapshot(folder)) == ([0, 0, 0, 0], repaired)


@pytest.mark.skipif(os.name == "nt", reason="POSIX links and modes")
def test_links_are_not_written_through_and_come_back(folder, tmp_path):
    blob = (folder / MODELING).rename(tmp_path / "blob")
    (folder / MODELING).symlink_to("../blob")
    (folder / "quantization.py").chmod(0o750)
    shared = blob.read_bytes()
    doctor("fix", folder, "--apply")
    assert (blob.read_bytes(), (folder / "quantization.py").stat().st_mode & 0o777) == (shared, 0o750)
    doctor("undo", folder)
    assert ((folder / MODELING).readlink(), (folder / "quantization.py").stat().st_mode & 0o777) == (
        Path("../blob"),
        0o750,
    )


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("name", "../outside.py"),
        ("name", "..\\outside.py"),
        ("name", ".."),
        ("before", "../../../outside.py"),
        ("mode", 0o4777),
        ("mode", 1.5),
        pytest.param("name", "\ud800", marks=not_on_windows("name that cannot be encoded")),
    ],
)
def test_a_journal_cannot_reach_outside(folder, tmp_path, field, value):
    doctor("fix", folder, "--apply")
    journal = json.loads(journal_of(folder).read_text())
    journal["files"][-1][field] = value
    journal_of(folder).write_text(json.dumps(journal))
    before = snapshot(tmp_path)
    result = doctor("undo", folder)
    assert (result.exit_code, snapshot(tmp_path)) == (2, before)
    assert "damaged" in result.output


def test_later_formats_are_refused(folder):
    doctor("fix", folder, "--apply")
    edit(journal_of(folder), '"format": 1', '"format": 3')
    assert "later glm-doctor" in doctor("undo", folder).output
    edit(folder / MODELING, "repairs, format 2", "repairs, format 3")
    assert "later glm-doctor" in doctor("fix", folder, "--apply").output


def test_earlier_repairs_are_refreshed_and_each_fix_is_undone_in_turn(folder):
    doctor("fix", folder, "--apply")
    current = {path.name: path.read_bytes() for path in folder.glob("*.py")}
    edit(folder / "glm_doctor_modeling.py", "def bridge_generation", "def bridge")
    edit(folder / MODELING, "bridge_generation", "bridge")
    (folder / "glm_doctor_common.py").unlink()
    earlier = snapshot(folder)
    assert {"repairs-outdated": "error", "generate-without-cache-wrong": "warning"}.items() <= found(folder).items()
    doctor("fix", folder, "--apply")
    assert {path.name: path.read_bytes() for path in folder.glob("*.py")} == current
    assert "Earlier fixes left: 1" in doctor("undo", folder).output
    assert snapshot(folder) == earlier


def test_scripts_in_one_folder_are_undone_apart(tmp_path):
    from support.scripts import AUTOCAST_LOOP

    first, second = tmp_path / "first.py", tmp_path / "second.py"
    for script in (first, second):
        script.write_text(AUTOCAST_LOOP)
    doctor("fix", first, second, "--apply")
    doctor("undo", first)
    assert (first.read_text() == AUTOCAST_LOOP, second.read_text() == AUTOCAST_LOOP) == (True, False)
