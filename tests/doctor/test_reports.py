"""Markdown for a bug report, and silenced findings."""

import getpass
import re
import sys

import pytest
from click.testing import CliRunner

from glm_doctor.cli import main
from glm_doctor.report.pasting.redact import redact
from support.models import lay_out
from support.using import doctor, doctor_json, found

TOKEN = "hf_" + "aB3" * 12
LOG = "ValueError: We need an `offload_dir` to dispatch this model"


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ("/home/wang/glm/x.py", "~/glm/x.py"),
        ("/data/home/wang/glm", "~/glm"),
        ("C:\\Users\\Li Hua\\.cache\\x.py", "~\\.cache\\x.py"),
        ("C:\\\\Users\\\\张三\\\\x.py", "~\\\\x.py"),
        ("/Users/wang/x and /mnt/c/Users/wang/y", "~/x and ~/y"),
        ("/scratch/xiaoming/out", "/scratch/<user>/out"),
        ("eos_token_id=151329, pad_token='<unk>', token=args.token, /opt/homebrew/lib", None),
    ],
)
def test_redaction(monkeypatch, text, redacted):
    monkeypatch.setattr(getpass, "getuser", lambda: "xiaoming")
    assert redact(text) == (redacted or text)


def test_markdown_holds_no_home_name_token_or_stray_variable(tmp_path, monkeypatch):
    home = tmp_path / "xiaoming"
    for name, value in {"HOME": home, "USERPROFILE": home, "LOGNAME": "xiaoming", "MY_SECRET": "hunter2"}.items():
        monkeypatch.setenv(name, str(value))
    folder = lay_out("glm2", home / "model")
    (folder / "train.py").write_text(
        f"import torch\nwith torch.autocast('cuda', key='{TOKEN}'):\n    trainer.train()\n"
    )
    for command in ("check", "fix"):
        report = doctor(command, folder, "--format", "markdown").output
        assert "with torch.autocast('…', key='…'):" in report
        assert not any(secret in report for secret in (TOKEN, "xiaoming", str(tmp_path), "hunter2"))


def test_a_logs_text_is_not_markup():
    log = "ValueError: Can't find 'adapter_config.json' at '![x](http://x.example) <b>'"
    lines = doctor("explain", "-", "--format", "markdown", input=log).output.splitlines()
    assert any("adapter_config.json" in line for line in lines)
    assert not any(mark in re.sub(r"`[^`]*`", "", line) for line in lines for mark in ("<b>", "!["))


def test_silencing_on_the_command_line(tmp_path):
    report = doctor_json("explain", "-", "--ignore", "cuda-oom,offload-dir-required", input=LOG)
    assert (report["findings"], report["ignored"]) == ([], ["offload-dir-required"])
    assert doctor("explain", "-", "--ignore", "offload-dir-required", input=LOG).exit_code == 0
    assert doctor("explain", "-", "--ignore", "cuda-oom", input=LOG).exit_code == 1
    result = doctor("explain", "-", "--ignore", "cuda-om", input=LOG)
    assert (result.exit_code, "cuda-oom?" in result.output) == (2, True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_silencing_in_pyproject(tmp_path, monkeypatch, encoding):
    script = tmp_path / "src/train.py"
    script.parent.mkdir()
    script.write_text("import torch\nwith torch.autocast('cuda'):\n    trainer.train()\n")
    monkeypatch.chdir(script.parent)
    assert "whole-loop-autocast" in found(script)
    (tmp_path / "pyproject.toml").write_text('[tool.glm-doctor]\nignore = ["whole-loop-autocast"]\n', encoding)
    assert "whole-loop-autocast" not in found(script)
    assert "Ignored: whole-loop-autocast" in doctor("check", script).output
    assert doctor_json("fix", script)["fixes"][0]["files"] == []


@pytest.mark.parametrize("text", ['[tool.glm-doctor]\nignore = "cuda-oom"', "[tool.glm-doctor"])
def test_a_bad_pyproject_is_named(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pyproject.toml").write_text(text)
    result = doctor("explain", "-", input=LOG)
    assert (result.exit_code, "pyproject.toml" in result.output) == (2, True)


@pytest.mark.parametrize("language", ["en", "zh"])
def test_a_narrow_terminal_keeps_the_words_and_whole_commands(monkeypatch, language):
    wide = doctor("explain", "cuda-oom", "--lang", language).output
    monkeypatch.setenv("COLUMNS", "80")
    narrow = doctor("explain", "cuda-oom", "--lang", language).output
    assert max(len(line.encode("gbk")) for line in narrow.splitlines()) < 80
    assert ("".join(narrow.split()), "`glm-doctor check MODEL`" in narrow) == ("".join(wide.split()), True)


def test_check_and_fix_fit_a_narrow_terminal(tmp_path, monkeypatch):
    monkeypatch.chdir(lay_out("glm2", tmp_path / "model"))
    monkeypatch.setenv("COLUMNS", "80")
    lines = (doctor("check").output + doctor("fix", "--apply").output).splitlines()
    assert [line for line in lines if len(line) > 80 and sys.executable not in line] == []


@pytest.mark.parametrize(
    ("words", "offer"),
    [
        ("me", "plain,merge"),
        ("explain cuda-o", "plain,cuda-oom"),
        ("run --ignore cuda-o", "plain,cuda-oom"),
        ("merge x", "file,x"),
    ],
)
def test_completion(words, offer):
    variables = {"COMP_WORDS": f"glm-doctor {words}", "COMP_CWORD": str(len(words.split()))}
    result = CliRunner().invoke(main, prog_name="glm-doctor", env=variables | {"_GLM_DOCTOR_COMPLETE": "bash_complete"})
    assert result.output.splitlines() == [offer]
