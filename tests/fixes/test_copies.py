"""No write reaches an original."""

import os
import shutil
from types import SimpleNamespace

import pytest

from support.caches import cache_on_hub
from support.models import lay_out, repair, snapshot
from support.using import doctor, doctor_json, found

ID = "weights-linked-to-original"
needs_symlinks = pytest.mark.skipif(os.name == "nt", reason="needs symbolic links")
each_link = pytest.mark.parametrize("link", [pytest.param(os.symlink, marks=needs_symlinks), os.link])


@pytest.fixture
def original(tmp_path):
    return lay_out("glm2", tmp_path / "original")


def linked_copy(original, link, linked="*.bin"):
    copy = shutil.copytree(original, original.with_name("copy"))
    for path in original.glob(linked):
        (copy / path.name).unlink()
        link(path, copy / path.name)
    return copy


def overwrite(folder):
    """In place, as `torch.save` and `json.dump` do."""
    for path in folder.iterdir():
        if path.is_file():
            path.write_bytes(b"trained")


def with_free_space(monkeypatch, free):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free))


def test_saving_into_a_copy_leaves_the_original_alone(original, tmp_path):
    before = snapshot(original)
    assert "Copying: 100%" in doctor("fix", original, "--apply", "--out", tmp_path / "copy").output
    assert (tmp_path / "copy/pytorch_model.bin").read_bytes() == before["pytorch_model.bin"]
    assert ID in doctor_json("check", tmp_path / "copy")["passed"]
    overwrite(tmp_path / "copy")
    assert snapshot(original) == before


@needs_symlinks
def test_saving_into_a_copy_leaves_the_cache_alone(original, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    cache_on_hub(original, tmp_path / "cache", "THUDM/tiny")
    before = snapshot(tmp_path / "cache")
    assert ID not in found("THUDM/tiny")
    doctor("fix", "THUDM/tiny", "--apply")
    overwrite(tmp_path / "tiny-fixed")
    assert snapshot(tmp_path / "cache") == before


@needs_symlinks
def test_a_folder_of_links_into_the_cache_gets_its_own_files(original, tmp_path):
    cached, folder = cache_on_hub(original, tmp_path / "cache", "THUDM/tiny"), tmp_path / "local"
    folder.mkdir()
    for path in cached.iterdir():
        (folder / path.name).symlink_to(os.path.relpath(path.resolve(), folder))
    before = snapshot(tmp_path / "cache")
    assert found(folder)[ID] == "warning"
    doctor("fix", folder, "--apply")
    for name in ("pytorch_model.bin", "tokenizer.model"):
        (folder / name).write_bytes(b"trained")
    assert snapshot(tmp_path / "cache") == before


def test_a_subfolder_of_a_cached_snapshot_is_not_edited(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inner = lay_out("glm2", tmp_path / "hub/models--a--b/snapshots/abc/text_encoder")
    before = snapshot(inner)
    assert doctor_json("fix", inner, "--apply")["fixes"][0]["out"] == "text_encoder-fixed"
    assert snapshot(inner) == before


@needs_symlinks
def test_undo_in_a_copy_makes_no_link_to_the_original(original, tmp_path):
    before = snapshot(original)
    linked = repair(linked_copy(original, os.symlink, "*.py"))
    doctor("fix", linked, "--apply", "--out", tmp_path / "second")
    doctor("undo", tmp_path / "second")
    assert snapshot(tmp_path / "second") == before
    overwrite(tmp_path / "second")
    assert snapshot(original) == before


def test_a_copy_that_does_not_fit_is_refused_before_any_write(original, tmp_path, monkeypatch):
    with_free_space(monkeypatch, 1000)
    before = snapshot(tmp_path)
    result = doctor("fix", original, "--apply", "--out", tmp_path / "copy")
    assert (result.exit_code, "MiB free" in result.output, snapshot(tmp_path)) == (2, True, before)


@each_link
@pytest.mark.parametrize("is_repaired", [True, False])
def test_linked_weights_are_found_and_replaced(original, link, is_repaired):
    copy, before = linked_copy(original, link), snapshot(original)
    if is_repaired:
        repair(copy)
    assert found(copy)[ID] == "warning"
    assert "copy-linked-weights" in doctor("fix", copy).output
    assert ID in found(copy)
    result = doctor("fix", copy, "--apply")
    assert "its own weights" in result.output
    assert "nothing to repair" not in result.output
    assert ID not in found(copy) | found(original)
    doctor("undo", copy)
    assert snapshot(copy) == before
    overwrite(copy)
    assert snapshot(original) == before


@each_link
def test_links_stay_when_there_is_no_room_or_the_user_wants_them(original, link, monkeypatch):
    copy = linked_copy(original, link)
    with_free_space(monkeypatch, 1000)
    before = snapshot(copy)
    result = doctor("fix", copy, "--apply")
    assert (result.exit_code, f"--ignore {ID}" in result.output, snapshot(copy)) == (2, True, before)
    assert doctor("fix", copy, "--apply", "--ignore", ID).exit_code == 0
    assert (copy / "pytorch_model.bin").samefile(original / "pytorch_model.bin")


@each_link
def test_a_folder_that_the_user_linked_whole_is_left_alone(original, link):
    copy = linked_copy(original, link, "*")
    for _ in range(2):
        assert ID not in found(copy)
        doctor("fix", copy, "--apply")
    assert (copy / "pytorch_model.bin").samefile(original / "pytorch_model.bin")


def test_every_byte_is_flushed_before_a_folder_gets_its_name(original, tmp_path, monkeypatch):
    out, flushed, fsync = tmp_path / "out", {}, os.fsync

    def record(descriptor):
        status = os.fstat(descriptor)
        if not out.exists():
            flushed[status.st_ino] = status.st_size
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record)
    assert doctor("quantize", original, "--out", out, "--bits", "8").exit_code == 0
    written = {path.stat().st_ino: path.stat().st_size for path in out.iterdir()}
    assert written.items() <= flushed.items()
