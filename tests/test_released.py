"""What the first release stored still opens. That release is taken from git's history, and run in its own process."""

import io
import os
import shutil
import subprocess
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import glm_doctor
import glm_doctor_quant  # noqa: F401  native checkpoints load through it
from support import convertible
from support.checkpoints import IDS, native_model, save_adapter
from support.models import NAMES, lay_out, snapshot
from support.using import doctor, found, installed, load, logits, run_python

RELEASE = "102f1d0"
PACKAGES = ("doctor", "fixes", "quant")
REMOTE = ["quantized-int4", "quantized-int8", "merged", "merged-int4"]
NATIVE = ["native-int4", "native-int8"] if find_spec("transformers.quantizers") else []
CONVERTED = ["converted"] if installed("transformers", ">=4.46") else []
WRITE = """
import os
release, home, *names = map(Path, sys.argv[1:])
sys.path[:0] = map(str, release.iterdir())
import torch, transformers, glm_doctor
from support.checkpoints import IDS
from support.using import doctor, load, logits, prompt
assert Path(glm_doctor.__file__).is_relative_to(release)
os.chdir(home)
for folder in Path().glob("repaired-*"):
    assert doctor("fix", folder, "--apply").exit_code == 0
assert doctor("fix", "base", "--apply", "--out", "linked").exit_code == 0
for bits in (4, 8):
    glm_doctor.quantize("base", f"quantized-int{bits}", bits=bits)
    glm_doctor.quantize("llama", f"native-int{bits}", bits=bits)
glm_doctor.merge("base", "adapter", "merged")
glm_doctor.merge("base", "adapter", "merged-int4", bits=4)
glm_doctor.convert("convertible", "converted")
for folder in names:
    if folder.name.startswith(("native", "converted")):
        model, ids = transformers.AutoModelForCausalLM.from_pretrained(folder), IDS
    else:
        model, ids = load(folder), prompt(folder)
    torch.save((ids, logits(model, ids)), f"{folder}.pt")
"""


@pytest.fixture(scope="module")
def stored(tmp_path_factory, model_folder):
    """A folder of all that the release wrote, with the logits that each model had under it."""
    release, home = tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("stored")
    if not shutil.which("git"):
        pytest.skip("no git")
    command = ["git", "archive", "--format=zip", RELEASE, *PACKAGES]
    archive = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True)
    if archive.returncode and not os.environ.get("CI"):
        pytest.skip("this checkout lacks git's history")
    zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(release)
    repaired = [lay_out(name, home / f"repaired-{name}").name for name in NAMES]
    lay_out("glm2", home / "base")
    save_adapter(load(model_folder("glm2")), home / "adapter", target_modules=["query_key_value"])
    native_model("llama", home / "llama")
    convertible.remote_model(home / "convertible")
    run_python(WRITE, release, home, *repaired, "linked", *REMOTE, *NATIVE, *CONVERTED)
    return home


def assert_same_logits(model, stored, name):
    ids, expected = torch.load(stored / f"{name}.pt")
    assert torch.equal(logits(model, ids), expected)


def copy_of(folder, name):
    """transformers 4 caches code by the folder's name."""
    return shutil.copytree(folder, folder.with_name(f"{folder.name}-{name}"))


def without_journal(folder):
    return {name: data for name, data in snapshot(folder).items() if not name.startswith(".glm-doctor")}


@pytest.mark.parametrize("name", NAMES)
def test_a_repaired_folder_loads_upgrades_and_undoes(stored, tmp_path, name):
    folder, fresh = stored / f"repaired-{name}", lay_out(name, tmp_path / "fresh")
    published, released = snapshot(fresh), snapshot(folder)
    assert_same_logits(load(folder), stored, folder.name)

    assert doctor("fix", folder, "--apply").exit_code == 0
    doctor("fix", fresh, "--apply")
    upgraded = without_journal(folder)
    for file, data in without_journal(fresh).items():
        # The release's own helpers stay for `undo`, and so does its stand-in for GLM-4's import.
        assert upgraded[file] == data.replace(b"npu_available(*args, **kwargs)", b"npu_available()")
    assert_same_logits(load(copy_of(folder, "upgraded")), stored, folder.name)

    if snapshot(folder) != released:
        doctor("undo", folder)
        assert snapshot(folder) == released
    doctor("undo", folder)
    assert snapshot(folder) == published


@pytest.mark.parametrize("name", REMOTE)
def test_a_checkpoint_with_its_own_code_loads_upgrades_and_undoes(stored, name):
    folder = stored / name
    released = snapshot(folder)
    assert_same_logits(load(folder), stored, name)
    assert doctor("fix", folder, "--apply").exit_code == 0
    assert_same_logits(load(copy_of(folder, "upgraded")), stored, name)
    doctor("undo", folder)
    assert snapshot(folder) == released


@pytest.mark.parametrize("name", NATIVE + CONVERTED)
def test_a_native_checkpoint_loads_upgrades_and_undoes(stored, name):
    from transformers import AutoModelForCausalLM

    folder = stored / name
    released = snapshot(folder)
    assert_same_logits(AutoModelForCausalLM.from_pretrained(folder), stored, name)
    assert doctor("fix", folder, "--apply").exit_code == 0
    assert_same_logits(AutoModelForCausalLM.from_pretrained(folder), stored, name)
    doctor("undo", folder)
    assert snapshot(folder) == released


def test_a_quantized_checkpoint_is_still_a_base_to_merge_into(stored, tmp_path):
    from peft import PeftModel

    merged = glm_doctor.merge(stored / "quantized-int8", stored / "adapter", tmp_path / "merged_into_released").out
    expected = logits(PeftModel.from_pretrained(load(stored / "quantized-int8"), str(stored / "adapter")), IDS)
    torch.testing.assert_close(logits(load(merged), IDS), expected, atol=1e-3, rtol=0)


def test_a_linked_copy_gets_its_own_weights(stored):
    copy, original = stored / "linked", snapshot(stored / "base")
    assert "weights-linked-to-original" in found(copy)
    assert doctor("fix", copy, "--apply").exit_code == 0
    assert_same_logits(load(copy), stored, "linked")
    (copy / "pytorch_model.bin").write_bytes(b"trained")
    assert snapshot(stored / "base") == original
