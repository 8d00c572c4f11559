"""Bad input and interrupted runs: the inputs stay as they are, and no folder looks finished unless it is."""

import errno
import json
import os
import shutil
import threading
from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from glm_doctor.checkpoints import merge
from glm_doctor_quant.checkpoint.files import writer
from glm_doctor_quant.common.text import DoctorError
from support.checkpoints import edit_json, native_model, save_adapter
from support.models import lay_out, snapshot
from support.using import doctor, run_python

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and resource limits")


@pytest.fixture
def job(tmp_path):
    save_adapter(native_model("llama", tmp_path / "base"), tmp_path / "adapter")
    (tmp_path / "base/LICENSE").write_text("terms")
    return tmp_path / "base", tmp_path / "adapter", tmp_path / "out"


def refused(folder, *arguments):
    before = snapshot(folder)
    result = doctor(*arguments)
    assert result.exit_code == 2 and snapshot(folder) == before
    return result.output


def shard(base, state):
    for path in (*base.glob("*.bin"), *base.glob("*.safetensors")):
        path.unlink()
    places = {name: f"part-{index % 2}.bin" for index, name in enumerate(state)}
    for part in set(places.values()):
        torch.save({name: state[name] for name in state if places[name] == part}, base / part)
    (base / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    return places


@pytest.fixture
def sharded(tmp_path):
    base = lay_out("glm2", tmp_path / "base")
    state = torch.load(base / "pytorch_model.bin")
    return base, state, shard(base, state)


def quantizing(base):
    return refused(base.parent, "quantize", base, "--bits", 8, "--out", base.parent / "out")


@pytest.mark.parametrize("name", ["../outside.bin", "sub/../../outside.bin", "..\\outside.bin", "C:outside.bin", None])
def test_an_index_cannot_name_a_file_outside_its_folder(sharded, monkeypatch, name):
    base, _, places = sharded
    outside = shutil.copy(base / "part-0.bin", base.parent / "outside.bin")
    (base / "sub").mkdir()
    edit_json(base / "pytorch_model.bin.index.json", weight_map=places | {"x": name or str(outside)})
    assert "outside its folder" in quantizing(base)
    opened, original = [], Path.open
    monkeypatch.setattr(Path, "open", lambda path, *a, **k: opened.append(path.name) or original(path, *a, **k))
    doctor("quantize", base, "--bits", 8, "--out", base.parent / "out")
    assert "pytorch_model.bin.index.json" in opened and "outside.bin" not in opened


@posix_only
def test_links_to_folders_lead_neither_reading_nor_clearing_outside(sharded, tmp_path):
    base, _, places = sharded
    shutil.copytree(base, tmp_path / "other/model")
    (tmp_path / ".out.glm-doctor-partial").symlink_to("other")
    assert "in the way" in quantizing(base)
    (base / "up").symlink_to(tmp_path / "other/model")
    edit_json(base / "pytorch_model.bin.index.json", weight_map={name: f"up/{part}" for name, part in places.items()})
    assert "outside its folder" in quantizing(base)


@posix_only
def test_a_damaged_tokenizer_is_not_passed_on(sharded):
    base, *_ = sharded
    (base / "tokenizer.model").unlink()
    (base / "tokenizer.model").symlink_to("gone")
    assert "tokenizer.model is a link to a missing file" in quantizing(base)
    (base / "tokenizer_config.json").write_text("")
    assert "tokenizer_config.json is not valid JSON" in quantizing(base)


def test_a_cut_off_missing_or_incomplete_shard(sharded):
    base, _, places = sharded
    edit_json(base / "pytorch_model.bin.index.json", weight_map=places | {"lost.weight": "part-0.bin"})
    assert "part-0.bin lacks lost.weight" in quantizing(base)
    (base / "part-1.bin").write_bytes((base / "part-1.bin").read_bytes()[:-100])
    assert "part-1.bin: cut off" in quantizing(base)
    (base / "part-1.bin").unlink()
    assert "part-1.bin is missing" in quantizing(base)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("name", ["transformer.output_layer.weight", "transformer.layers.1.dense_4h_to_h.weight"])
def test_weights_that_are_not_finite(sharded, name, value, dtype):
    base, state, _ = sharded
    state[name][-1, -1] = value
    shard(base, {key: tensor.to(dtype) for key, tensor in state.items()})
    assert f"{name} holds NaN" in quantizing(base)


def test_a_mask_of_infinities_and_a_transposed_view_are_copied(sharded):
    from safetensors.torch import load_file

    base, state, _ = sharded
    extra = {"masked_bias": torch.tensor(-torch.inf).half(), "view.weight": torch.rand(3, 5).T, "none": torch.ones(0)}
    shard(base, state | extra)
    assert doctor("quantize", base, "--bits", 8, "--out", base.parent / "out").exit_code == 0
    stored = load_file(base.parent / "out/model.safetensors")
    assert all(torch.equal(stored[name], value) for name, value in extra.items())


def test_wrong_places(job, tmp_path):
    base, adapter, out = job
    assert "lies inside" in refused(tmp_path, "merge", base, adapter, "--out", base / "merged")
    assert "lies inside" in refused(tmp_path, "merge", base, adapter, "--out", out / "../adapter/merged")
    assert "holds an adapter" in refused(tmp_path, "merge", adapter, base, "--out", out)
    assert "not a peft adapter" in refused(tmp_path, "merge", base, base, "--out", out)
    assert "不是目录" in refused(tmp_path, "merge", base, "nobody/nothing", "--out", out, "--lang", "zh")
    out.mkdir()
    assert "exists already" in refused(tmp_path, "merge", base, adapter, "--out", out)


def test_another_kind_of_quantization(job, tmp_path):
    base, adapter, out = job
    edit_json(base / "config.json", quantization_config={"quant_method": "gptq"})
    assert "quantized by gptq" in refused(tmp_path, "merge", base, adapter, "--out", out)


def test_settings_saved_by_windows_tools_give_the_same_model(job, tmp_path):
    base, adapter, out = job
    merge(base, adapter, out)
    for path, encoding in ((base / "config.json", "utf-8-sig"), (adapter / "adapter_config.json", "utf-16")):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert snapshot(merge(base, adapter, tmp_path / "again").out) == snapshot(out)


def test_too_little_disk_is_found_first(job, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(50_000))
    assert "MiB free" in refused(tmp_path, "merge", *job[:2], "--out", job[2])


def test_a_disk_that_fails_while_shards_are_flushed_leaves_nothing(job, tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(writer, "FLUSH_BYTES", 1)
    monkeypatch.setattr(writer, "os", SimpleNamespace(fsync=fail))
    assert "space" in refused(tmp_path, "merge", *job[:2], "--out", job[2])


def test_without_torch_the_error_says_what_to_install(job):
    code = "sys.modules['torch'] = None\nfrom glm_doctor.cli import main\ntry: main()\nexcept SystemExit as e: print(e)"
    done = run_python(code, "merge", *job[:2], "--out", job[2])
    assert done.stdout == "2\n" and "pip install torch" in done.stderr


def test_ctrl_c_leaves_nothing(job, tmp_path):
    def interrupt(stage, done, total):
        if done:
            raise KeyboardInterrupt

    before, threads = snapshot(tmp_path), threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        merge(*job, progress=interrupt)
    assert snapshot(tmp_path) == before and threading.active_count() <= threads


def test_a_second_run_at_once_is_refused_and_does_not_disturb_the_first(job, tmp_path):
    answers = []

    def run_again(stage, done, total):
        if done == total:
            code = "from glm_doctor.cli import main\ntry: main()\nexcept SystemExit as status: print(status)"
            answers.append(run_python(code, "merge", *job[:2], "--out", job[2]))

    merge(*job, progress=run_again)
    assert [answer.stdout for answer in answers] == ["2\n"] and "another glm-doctor is writing" in answers[0].stderr
    assert snapshot(job[2]) == snapshot(merge(*job[:2], tmp_path / "alone").out)


def test_a_folder_made_meanwhile_is_not_overwritten(job):
    def take_the_name(stage, done, total):
        job[2].mkdir(exist_ok=True)
        (job[2] / "mine").write_text("data")

    with pytest.raises(DoctorError, match="exists already"):
        merge(*job, progress=take_the_name)
    assert snapshot(job[2]) == {"mine": b"data"}


@posix_only
def test_a_kill_or_a_full_disk_at_each_step_is_recovered_from(job):
    steps = json.loads(run_python("from support.interruptions import interrupt_merge; interrupt_merge()", *job).stdout)
    assert steps["kill"] > 25 and steps["full disk"] > 15 and steps["size limit"] == 1
