"""The package as users get it. These tests download its requirements."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from support.models import lay_out

PROJECT = Path(__file__).parents[1]
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*command, cwd=None, status=0):
    done = subprocess.run(
        [*map(str, command)], cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True, errors="replace"
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    if not shutil.which("git"):
        pytest.skip("no git")
    copy = tmp_path_factory.mktemp("repository")
    for name in ("doctor", "fixes", "quant", "pyproject.toml", "README.md", ".gitignore"):
        (shutil.copytree if (PROJECT / name).is_dir() else shutil.copy)(PROJECT / name, copy / name)
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run(
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.com",
        "commit",
        "--no-gpg-sign",
        "-m",
        "copy",
        cwd=copy,
    )
    return copy


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_alone_it_checks_and_fixes_another_environment(repository, tmp_path, source):
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, repository)
    venv.create(tmp_path / "venv", with_pip=True)
    scripts = tmp_path / "venv" / ("Scripts" if os.name == "nt" else "bin")
    run(scripts / "python", "-m", "pip", "install", next(tmp_path.glob("*.whl"), f"git+{repository.as_uri()}"))
    assert "torch" not in run(scripts / "python", "-m", "pip", "freeze")
    assert "library-missing" in run(scripts / "glm-doctor", "check", cwd=tmp_path)
    folder = lay_out("glm2-int4", tmp_path / "installed")
    run(scripts / "glm-doctor", "check", folder, "--python", sys.executable, cwd=tmp_path, status=1)
    run(scripts / "glm-doctor", "fix", folder, "--apply", "--python", sys.executable, cwd=tmp_path)
    assert (folder / "glm_doctor_modeling.py").is_file()
