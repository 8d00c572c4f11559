"""A model id is found wherever the hubs' own clients would find it."""

import os

import pytest

from glm_doctor.probes.target.caches import find_cached, is_in_a_cache


@pytest.fixture(autouse=True)
def empty_home(tmp_path, monkeypatch):
    for name in ("HF_HOME", "MODELSCOPE_CACHE", "MS_CACHE_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    for name in ("HOME", "USERPROFILE", "DISK"):
        monkeypatch.setenv(name, str(tmp_path))


def model_in(folder):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text("{}")
    return folder


@pytest.mark.parametrize(
    ("variable", "value", "id", "place"),
    [
        (None, None, "gpt2", ".cache/huggingface/hub/models--gpt2/snapshots/a"),
        (None, None, "THUDM/glm", ".cache/huggingface/hub/models--zai-org--glm/snapshots/a"),
        ("HF_HOME", "$DISK/hf", "a/b", "hf/hub/models--a--b/snapshots/a"),
        ("HF_HUB_CACHE", "${DISK}/hub", "a/b", "hub/models--a--b/snapshots/a"),
        ("XDG_CACHE_HOME", "~/x", "a/b", "x/huggingface/hub/models--a--b/snapshots/a"),
        ("PYTORCH_TRANSFORMERS_CACHE", "~/old", "a/b", "old/models--a--b/snapshots/a"),
        ("MS_CACHE_HOME", "~/ms", "a/b", "ms/models/a--b/snapshots/master"),
        ("MS_CACHE_HOME", "~/ms", "a/b", ".cache/modelscope/hub/a/b"),
        ("MODELSCOPE_CACHE", "~/ms", "a/b.1", "ms/models/a/b___1"),
    ],
)
def test_layouts(tmp_path, monkeypatch, variable, value, id, place):
    if variable:
        monkeypatch.setenv(variable, value)
    assert find_cached(id) is None
    folder = model_in(tmp_path / place)
    assert find_cached(id) == folder and is_in_a_cache(folder)
    assert find_cached(f"./{id}") is None


def test_modelscopes_master_wins_over_a_newer_revision(tmp_path):
    snapshots = tmp_path / ".cache/modelscope/models/a--b/snapshots"
    master, _ = model_in(snapshots / "master"), model_in(snapshots / "v1.0")
    os.utime(master, (0, 0))
    assert find_cached("a/b") == master
