"""Damaged and odd files are named, never passed as healthy, and never made worse."""

import json
import os
import subprocess
import sys

import pytest
import transformers

from glm_doctor import __main__, cli
from support.caches import cache_on_hub
from support.models import edit_json, lay_out, repair, snapshot
from support.scripts import AUTOCAST_LOOP
from support.using import doctor, doctor_json, found

posix_only = pytest.mark.skipif(os.name == "nt", reason="links, pipes and #! lines")
needs_removed_arguments = pytest.mark.skipif(
    hasattr(transformers.TrainingArguments, "overwrite_output_dir"), reason="this release takes the argument"
)


@pytest.fixture
def model(tmp_path):
    return lay_out("glm2", tmp_path / "model")


@needs_removed_arguments
@pytest.mark.parametrize(
    ("data", "id"),
    [
        (b"output_dir: out\noverwrite_output_dir: &again true\noverwrite_cache: *again\n", "trainer-api-changed"),
        (b"output_dir: caf\xe9\noverwrite_output_dir: true\n", "script-unreadable"),
    ],
    ids=["anchor", "cp1252"],
)
def test_yaml_that_an_edit_would_damage_is_reported_and_left_alone(tmp_path, data, id):
    (tmp_path / "args.yaml").write_bytes(data)
    [finding] = doctor_json("fix", tmp_path, "--apply", "--unsafe")["findings"]
    assert (finding["id"], finding["repair"], snapshot(tmp_path)) == (id, None, {"args.yaml": data})


def test_json_with_characters_that_yaml_refuses_is_mended(model):
    edit_json(model / "tokenizer_config.json", auto_map=...)
    settings = (model / "tokenizer_config.json").read_text().replace("{", '{"name": "\x85\x9e",', 1)
    (model / "tokenizer_config.json").write_text(settings, "utf-8")
    assert doctor("fix", model, "--apply").exit_code == 0
    mended = json.loads((model / "tokenizer_config.json").read_bytes())
    assert (mended["name"], "auto_map" in mended) == ("\x85\x9e", True)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("gbk.py", "import transformers  # 训练\n".encode("gbk"), "save it as UTF-8"),
        ("wide.py", "import transformers\n".encode("utf-16"), "save it as UTF-8"),
        ("colab.py", b"import transformers\n!pip install peft\n", "line 2 is a notebook's command"),
        ("args.json", b'{"output_dir": "o", // mine\n"evaluation_strategy": "steps"}', "Expecting property name"),
        ("args.yaml", b"output_dir: [o\nevaluation_strategy: steps\n", "flow sequence"),
    ],
)
def test_a_file_that_cannot_be_parsed_is_named_alone_or_in_a_folder(tmp_path, name, data, cause):
    (tmp_path / "train.py").write_text("import transformers\n")
    (tmp_path / "data.json").write_text("{not arguments")
    assert found(tmp_path) == {}
    (tmp_path / name).write_bytes(data)
    alone = doctor("check", tmp_path / name)
    assert (alone.exit_code, cause in alone.output) == (2, True)
    [finding] = doctor_json("check", tmp_path)["findings"]
    [evidence] = finding["evidence"]
    assert (finding["id"], evidence.startswith(name), cause in evidence) == ("script-unreadable", True, True)


@pytest.mark.parametrize(
    ("damage", "id"),
    [
        (lambda model: (model / "config.json").unlink(), "model-path-or-hub-unreachable"),
        (lambda model: (model / "modeling_chatglm.py").write_text(""), "remote-code-file-missing-or-broken"),
        (lambda model: edit_json(model / "config.json", num_layers="2"), "mixed-revision-model-files"),
        (lambda model: edit_json(model / "config.json", hidden_size=None), "mixed-revision-model-files"),
        (lambda model: edit_json(model / "config.json", num_attention_heads=10**400), "mixed-revision-model-files"),
    ],
)
def test_a_model_that_cannot_load_is_not_called_healthy(model, damage, id):
    assert found(repair(model)) == {}
    damage(model)
    assert found(model)[id] == "error"


@pytest.mark.parametrize("command", ["check", "undo"])
def test_a_tilde_before_a_name_that_is_no_user(command):
    assert "does not exist" in doctor(command, "~chatglm2-6b").output


@posix_only
def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "train.py")
    assert doctor("check", tmp_path / "train.py").exit_code == 2


@posix_only
def test_a_link_in_a_journal_is_not_followed_into_a_copy(model, tmp_path):
    (tmp_path / "private").mkdir()
    (tmp_path / "private/note").write_text("mine")
    (repair(model) / ".glm-doctor/extra").symlink_to(tmp_path / "private")
    assert doctor("fix", model, "--apply", "--out", tmp_path / "copy").exit_code == 0
    assert not any("note" in files for _, _, files in os.walk(tmp_path / "copy"))


def test_a_script_in_the_cache_is_not_edited(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    (model / "train.py").write_text(AUTOCAST_LOOP)
    script = cache_on_hub(model, tmp_path / "cache", "THUDM/tiny") / "train.py"
    before = snapshot(tmp_path)
    result = doctor("fix", script, "--apply")
    assert (result.exit_code, "download cache" in result.output, snapshot(tmp_path)) == (2, True, before)


def test_a_reader_that_leaves_does_not_stop_the_work(model, tmp_path):
    second, (reading, writing) = lay_out("glm2", tmp_path / "second"), os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "glm_doctor", "fix", model, second, "--apply"]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr, found(model, second)) == (0, b"", {})


@posix_only
def test_a_shell_script_with_windows_line_ends(tmp_path):
    (tmp_path / "train.sh").write_bytes(b"#!/bin/sh\r\necho\r\n")
    (tmp_path / "train.sh").chmod(0o755)
    assert "CRLF" in doctor("run", tmp_path / "train.sh").output


def test_a_fault_of_our_own_does_not_read_as_errors_found(monkeypatch, capsys):
    monkeypatch.setattr(cli, "main", lambda *_, **__: {}["\x1b"])
    monkeypatch.setattr(__main__.gc, "set_threshold", lambda _: None)
    with pytest.raises(SystemExit, match="2"):
        __main__.run()
    assert "KeyError('\\x1b')" in capsys.readouterr().err


def test_a_usage_error_keeps_arguments_as_text():
    assert "\\x1b]0;t" in doctor("undo", "a", "\x1b]0;t\x07").output
