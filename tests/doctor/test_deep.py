"""`check --deep`: each way in which a child process can end."""

import os
import shutil

import pytest

from glm_doctor.deep import run as trials
from glm_doctor.probes.environment.interpreter import this_interpreter
from glm_doctor.probes.environment.probe import probe_environment
from support.sites import TORCH, install, isolated_venv


@pytest.fixture
def env(tmp_path, monkeypatch):
    env = isolated_venv(tmp_path, monkeypatch)
    for path in [*env.site.iterdir()]:
        shutil.rmtree(path)
    return env


def deeply(env):
    return {
        id: found
        for id, found in env.findings("--deep", "--timeout", "2").items()
        if found["confidence"] == "confirmed"
    }


@pytest.mark.parametrize(
    ("code", "id", "words"),
    [
        ("print('a banner'); raise OSError('no luck')", "import-fails", "OSError: no luck"),
        ("import not_there", "import-fails", "not_there"),
        ("import pkg_resources", "pkg-resources-missing", "pkg_resources"),
        ("import os; os.abort()", "import-crashes", "SIGABRT" if os.name == "posix" else "exit"),
        ("import os; os._exit(0)", "import-crashes", "exit 0x0"),
        ("import time; time.sleep(600)", "import-crashes", "did not finish in 2 s"),
    ],
)
def test_an_installed_library_that_fails_is_not_called_absent(env, code, id, words):
    install(env.site, "sentencepiece", "0.2.0", {"sentencepiece/__init__.py": code})
    found = deeply(env)
    assert [(id, "error")] == [(id, finding["severity"]) for id, finding in found.items()]
    assert words in found[id]["evidence"][0]


def test_a_library_that_imports_and_cannot_compute(env):
    install(env.site, "torch", "2.1.2", {**TORCH, "torch/__init__.py": "def arange(_): raise RuntimeError('bad')"})
    assert [*deeply(env)] == ["kernel-fails"]


def test_a_cut_source_file(env):
    install(
        env.site, "tiktoken", "0.7.0", {"tiktoken/__init__.py": "from . import core", "tiktoken/core.py": "a = (1, 2)"}
    )
    (env.site / "tiktoken/core.py").write_text("a = 1")  # edited, and it works
    assert deeply(env) == {}
    (env.site / "tiktoken/core.py").write_text("a = (1,")
    assert "--force-reinstall" in deeply(env)["package-files-damaged"]["remedy"]


def test_no_local_file_is_run(env, tmp_path):
    install(env.site, "tiktoken", "0.7.0")
    (tmp_path / "work/tiktoken.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "package-shadowed" in env.findings("--deep")
    assert not (tmp_path / "ran").exists()


def test_the_real_kernels(monkeypatch):
    for name, modules in {"NEED_NO_TORCH": ("torch",), "NEED_TORCH": ("bitsandbytes",)}.items():
        monkeypatch.setattr(trials, name, modules)
    assert [(t.module, t.outcome) for t in trials.run_trials(probe_environment(this_interpreter()), 300)] == [
        ("torch", "ok"),
        ("bitsandbytes", "ok"),
    ]
