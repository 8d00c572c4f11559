"""`fix --apply --packages` and `undo`, with the real pip and uv on made-up wheels."""

import json
import os
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from glm_doctor.packages import records
from support.models import lay_out, snapshot
from support.sites import TORCH, build_wheel, install, isolated_venv
from support.systems import CAN_LINK
from support.using import doctor

FIX = ("fix", "--apply", "--packages")


@pytest.fixture
def env(tmp_path, monkeypatch, request):
    env, wheels = isolated_venv(tmp_path, monkeypatch), tmp_path / "wheels"
    if getattr(request, "param", "pip") == "pip":
        pip = find_spec("pip") or pytest.skip("no pip")
        link = os.symlink if CAN_LINK else shutil.copytree
        link(Path(pip.origin).parent, env.site / "pip")
    elif not shutil.which("uv"):
        pytest.skip("no uv")
    install(env.site, "numpy", "2.2.6")
    build_wheel(wheels, "numpy", "2.2.6")
    build_wheel(wheels, "numpy", "1.26.4", requires=["helper"])
    build_wheel(wheels, "helper", "1.0")
    build_wheel(wheels, "torch", "2.1.2", TORCH)
    for name, value in {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": wheels, "UV_OFFLINE": 1, "UV_FIND_LINKS": wheels}.items():
        monkeypatch.setenv(name, str(value))
    return env


@pytest.mark.parametrize("env", ["pip", "uv"], indirect=True)
def test_apply_and_undo(env):
    before = env.versions()
    assert (env.doctor("fix", "--apply").exit_code, env.doctor("fix", "--packages").exit_code, env.versions()) == (
        1,
        1,
        before,
    )
    result = env.doctor(*FIX, "--format", "json")
    assert (result.exit_code, json.loads(result.stdout)["findings"]) == (0, [])
    assert env.versions() == {**before, "numpy": "1.26.4", "helper": "1.0"}
    assert "No package was changed" in env.doctor(*FIX).output
    assert (doctor("undo").exit_code, env.versions()) == (0, before)
    assert doctor("undo").exit_code == 2


def test_the_printed_command_works_in_a_shell(env, tmp_path):
    install(env.site, "transformers", "4.38.2", requires=["helper>=0.12.0"])
    (command,) = json.loads(env.doctor("fix", "--format", "json").stdout)["packages"]["commands"]
    assert command in env.findings()["numpy2-abi"]["remedy"]
    assert "helper>=0.12.0" in command
    subprocess.run(command, shell=True, check=True, capture_output=True)
    assert (env.severities(), [*(tmp_path / "work").iterdir()]) == ({}, [])


def test_files_and_packages_of_one_fix_are_undone_together(env, tmp_path):
    model = lay_out("glm2", tmp_path / "model")
    files, versions = snapshot(model), env.versions()
    build_wheel(tmp_path / "wheels", "sentencepiece", "0.2.0")
    assert env.doctor(*FIX, model).exit_code == 0
    assert doctor("undo").exit_code == 2  # it belongs to the model
    assert (doctor("undo", model).exit_code, snapshot(model), env.versions()) == (0, files, versions)


def test_a_later_change_stops_undo(env, tmp_path, monkeypatch):
    env.doctor(*FIX)
    (env.site / "numpy-1.26.4.dist-info").rename(env.site / "numpy-1.25.0.dist-info")
    monkeypatch.chdir(tmp_path)
    result = env.doctor("undo")
    assert (result.exit_code, env.versions()["numpy"]) == (2, "1.25.0")
    assert "numpy was changed after the fix" in result.output


def test_torch_needs_unsafe(env):
    (env.site / "torch/__init__.py").unlink()
    assert "--unsafe" in env.findings()["package-files-damaged"]["remedy"]
    assert (env.doctor(*FIX).exit_code, (env.site / "torch/__init__.py").exists()) == (1, False)
    assert (env.doctor(*FIX, "--unsafe").exit_code, (env.site / "torch/__init__.py").exists()) == (0, True)


def test_the_installer_may_not_move_torch_by_the_way(env, tmp_path):
    build_wheel(tmp_path / "wheels", "helper", "1.0", requires=["torch>=2.6"])
    build_wheel(tmp_path / "wheels", "torch", "2.6.0")
    before, result = env.versions(), env.doctor(*FIX)
    assert (result.exit_code, env.versions(), records.recorded()) == (2, before, {})
    assert "failed with status" in result.output


def test_with_no_installer_nothing_changes(env, tmp_path, monkeypatch):
    (env.site / "pip").rename(tmp_path / "gone")
    monkeypatch.setenv("PATH", "")
    model = lay_out("glm2", tmp_path / "model")
    before, result = snapshot(model), env.doctor(*FIX, model)
    assert (result.exit_code, snapshot(model)) == (2, before)
    assert "ensurepip" in result.output


def test_an_ignored_finding_moves_nothing(env):
    assert (env.doctor(*FIX, "--ignore", "numpy2-abi").exit_code, env.versions()["numpy"]) == (0, "2.2.6")


def test_a_downloaded_journal_runs_no_command(env, tmp_path, monkeypatch):
    model = lay_out("glm2", tmp_path / "model")
    env.doctor("fix", model, "--apply")
    place = {str(model.resolve()): {"latest_fix": 1, "was_repaired": True}}
    record = {"python": str(env.python), "places": place, "before": {"numpy": "1.26.4"}, "after": {"numpy": "2.2.6"}}
    journal = model / ".glm-doctor/0001/applied.json"
    journal.write_text(json.dumps({**json.loads(journal.read_text()), **record, "packages": record}))
    for folder in (model / ".glm-doctor/package-changes", model / "glm-doctor/package-changes"):
        folder.mkdir(parents=True)
        (folder / "1.json").write_text(json.dumps({"format": 1, **record}))
    monkeypatch.chdir(model)
    monkeypatch.setenv("XDG_CONFIG_HOME", "")
    monkeypatch.setattr(subprocess, "Popen", None)
    assert (doctor("undo").exit_code, env.versions()["numpy"]) == (0, "2.2.6")


@pytest.mark.parametrize(
    ("change", "words"), [({"before": {"--index-url=x": "1"}}, "damaged"), ({"format": 2}, "later glm-doctor")]
)
def test_bad_records_are_refused(env, change, words):
    records.folder().mkdir(parents=True)
    record = {"format": 1, "python": str(env.python), "places": {}, "before": {}, "after": None, **change}
    (records.folder() / "1.json").write_text(json.dumps(record))
    result = env.doctor("undo")
    assert result.exit_code == 2
    assert words in result.output
