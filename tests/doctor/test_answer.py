"""A report leads with the verdict and the command to run. The findings follow by file, and the environment is last."""

import os
import sys
import venv
from pathlib import Path

import pytest
import yaml

from glm_doctor.probes.environment.interpreter import active_environment
from support.models import lay_out, repair
from support.using import doctor, doctor_json

OLD_SCRIPT = "from transformers import AdamW, TrainingArguments\nTrainingArguments('out', evaluation_strategy='no')\n"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLUMNS", raising=False)


@pytest.fixture
def no_libraries(tmp_path, monkeypatch):
    """The report then assumes one release, whichever stack runs the tests."""
    venv.create(tmp_path / "empty", symlinks=os.name != "nt")
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "empty"))


@pytest.mark.parametrize("options", [(), ("-v",), ("--lang", "zh"), ("--format", "markdown")])
def test_the_command_stands_once_and_before_the_findings(tmp_path, no_libraries, options):
    lay_out("glm2", tmp_path / "model")
    text = doctor("check", "model", *options).stdout
    command = "`glm-doctor fix model --apply`"
    assert text.count(command) == 1
    assert command in [line for line in text.splitlines() if line][1]
    parts = ("model/tokenization_chatglm.py", "tokenizer-init-order", "beam-cache-not-reordered", "Python")
    *before, last = (text.rindex(part) if part == "Python" else text.index(part) for part in parts)
    assert [*before, last] == sorted([*before, last])
    assert all(
        found["id"] in text for found in doctor_json("check", "model")["findings"] if found["severity"] != "info"
    )


def test_what_fix_repairs_takes_a_line(tmp_path, no_libraries):
    lay_out("glm2", tmp_path / "model")
    lines = doctor("check", "model").stdout.splitlines()
    errors = [found for found in doctor_json("check", "model")["findings"] if found["severity"] == "error"]
    assert lines[0].startswith(f"This will fail or give wrong results: {len(errors)} errors and ")
    section = lines[lines.index("Errors") + 1 : lines.index("Warnings, which may not affect your job") - 1]
    files = [line for line in section if not line.startswith("  error ")]
    assert (len(section) - len(files), len(set(files))) == (len(errors), len(files))
    assert all(Path(file).is_file() for file in files)


def test_one_command_repairs_several_targets(tmp_path, no_libraries):
    for name in ("one", "two"):
        lay_out("glm2", tmp_path / name)
    assert doctor("check", "one", "two").stdout.splitlines()[1].startswith("Run `glm-doctor fix one two --apply`.")
    assert doctor("fix", "one", "two", "--apply").exit_code == 0


def test_what_fix_cannot_repair_may_come_first(tmp_path, no_libraries):
    [weights] = [
        file for file in lay_out("glm2", tmp_path / "model").iterdir() if file.suffix in (".bin", ".safetensors")
    ]
    weights.write_bytes(weights.read_bytes()[:200])
    first = doctor_json("check", "model")["findings"][0]
    _, one, two, *_ = doctor("check", "model").stdout.splitlines()
    assert one == f"1. {first['message']}. {first['remedy']}"
    assert two.startswith("2. Run `glm-doctor fix model --apply`.")


def test_a_healthy_model(tmp_path):
    repair(lay_out("glm2", tmp_path / "model"))
    lines = doctor("check", "model").stdout.splitlines()
    assert lines[0].startswith(("No fault was found.", "No error was found"))
    assert [line for line in lines if "Python" in line] == [line for line in lines if line.startswith("Environment: ")]


def test_an_environment_that_is_the_cause_comes_first(tmp_path):
    Path("train.py").write_text("import transformers\n")
    Path("transformers.py").write_text("")
    text = doctor("check", "train.py").stdout
    assert text.index("[x]  Libraries") < text.index("error package-shadowed")


def test_a_log_begins_with_its_cause_and_remedy():
    log = "ValueError: We need an `offload_dir` to dispatch this model"
    [found] = doctor_json("explain", "-", input=log)["findings"]
    text = doctor("explain", "-", input=log).stdout
    assert text.splitlines()[:2] == [
        f"The likely cause: {found['message']} ({found['id']}).",
        f"Next: {found['remedy']}",
    ]
    assert text.count(found["remedy"]) == 1


def test_scripts_without_transformers(no_libraries):
    Path("old.py").write_text(OLD_SCRIPT)
    Path("new.py").write_text(
        "from transformers import TrainingArguments\nTrainingArguments('out', eval_strategy='no')"
    )
    old, new = (doctor_json("fix", name, "--apply") for name in ("old.py", "new.py"))
    assert {found["id"] for found in old["findings"]} == {"removed-import", "trainer-api-changed", "library-missing"}
    assert Path("old.py").read_text() == OLD_SCRIPT  # it may be run on an older release elsewhere
    assert [found["id"] for found in new["findings"]] == ["library-missing"]
    assert ([item["kind"] for item in new["unread"]], "removed-import" in new["passed"]) == (["no-library"], False)
    assert "assumes today's release" in doctor("check", "old.py").stdout


@pytest.mark.skipif(os.name == "nt", reason="its programs are named otherwise")
def test_the_hook_examines_the_users_python_and_not_its_own(tmp_path, monkeypatch):
    [hook] = yaml.safe_load((Path(__file__).parents[2] / ".pre-commit-hooks.yaml").read_text())
    assert (hook["entry"], hook["pass_filenames"]) == ("glm-doctor check", False)
    ours, theirs = tmp_path / "py_env-python3", tmp_path / "theirs"
    for folder in (ours, theirs):
        venv.create(folder, symlinks=True)
    monkeypatch.setattr(sys, "prefix", str(ours))
    monkeypatch.setenv("VIRTUAL_ENV", str(ours))
    monkeypatch.setenv("PATH", f"{ours}/bin:{theirs}/bin")
    monkeypatch.delenv("PRE_COMMIT", raising=False)
    assert active_environment() == str(ours)
    monkeypatch.setenv("PRE_COMMIT", "1")
    assert active_environment() == f"{theirs}/bin/python"
