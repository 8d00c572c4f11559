"""The README's example is honest: it prints what the README shows, fails as reported, and trains once repaired."""

import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from support.using import doctor, doctor_json, installed

PROJECT = Path(__file__).parents[1]
EXAMPLE = "examples/old_project"


@pytest.fixture(autouse=True)
def clone(tmp_path, monkeypatch):
    shutil.copytree(PROJECT / EXAMPLE, tmp_path / EXAMPLE, ignore=shutil.ignore_patterns("output", ".glm-doctor"))
    monkeypatch.chdir(tmp_path)


def typed(page="README.md"):
    blocks = re.findall(r"(?ms)^```sh\n(.*?)^```", (PROJECT / page).read_text("utf-8"))
    return [line.split() for block in blocks for line in block.splitlines()]


def type_in(program, *arguments):
    start = [sys.executable, "-m", "glm_doctor"] if program == "glm-doctor" else [sys.executable]
    environment = os.environ | {"VIRTUAL_ENV": sys.prefix}
    return subprocess.run([*start, *arguments], env=environment, capture_output=True, text=True, errors="replace")


def assert_learns(done):
    losses = [float(loss) for loss in re.findall(r"'loss': '?([\d.]+)", done.stdout)]
    assert done.returncode == 0, done.stderr[-2000:]
    assert losses[0] > 1 > 0.1 > losses[-1]
    shutil.rmtree(f"{EXAMPLE}/output")


@pytest.mark.parametrize(("page", "language"), [("README.md", "en"), ("README.zh.md", "zh")])
def test_the_first_command_prints_what_the_readme_shows(tmp_path, monkeypatch, page, language):
    venv.create(tmp_path / "empty", symlinks=os.name != "nt")
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "empty"))
    monkeypatch.delenv("COLUMNS", raising=False)
    shown = re.search(r"(?ms)^```text\n(.*?)^```", (PROJECT / page).read_text("utf-8"))[1]
    done = doctor(*typed(page)[1][1:], "--lang", language)
    assert done.exit_code == 1
    assert re.fullmatch("(?s:.*)".join(map(re.escape, shown.split("...\n"))), done.stdout), done.stdout


def test_the_commands_need_no_shell_of_one_kind():
    assert all(re.fullmatch(r"[\w./-]+", word) for words in typed() for word in words)


@pytest.mark.skipif(not installed("transformers", ">=5"), reason="the README speaks of today's release")
def test_it_fails_as_reported_and_then_trains():
    _, check, run, fix, train, undo, *_ = typed()
    errors = [found["id"] for found in doctor_json(*check[1:])["findings"] if found["severity"] == "error"]
    assert sorted(errors) == ["remote-code-transformers-5", "tokenizer-init-order", "trainer-api-changed"]
    assert "TinyTokenizer has no attribute tokens" in type_in(*train).stderr
    assert_learns(type_in(*run))
    assert doctor(*fix[1:]).exit_code == 0
    assert_learns(type_in(*train))
    assert doctor(*undo[1:]).exit_code == 0
    assert Path(train[1]).read_bytes() == (PROJECT / train[1]).read_bytes()


@pytest.mark.skipif(not installed("transformers", "<4.34"), reason="it was written for 4.30")
def test_it_trains_on_the_release_of_its_time():
    assert_learns(type_in("python", f"{EXAMPLE}/train.py"))
