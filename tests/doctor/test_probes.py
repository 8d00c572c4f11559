import json
import pickle
import sys
import zipfile
from importlib.metadata import version
from types import SimpleNamespace

import pynvml
import pytest
import safetensors.torch
import torch

from glm_doctor.facts.environment import Gpu, Interpreter, Nvidia
from glm_doctor.probes.environment.hardware import probe_nvidia
from glm_doctor.probes.environment.interpreter import probe_interpreter, this_interpreter
from glm_doctor.probes.environment.kernels import probe_kernels
from glm_doctor.probes.environment.packages import probe_torch, probe_versions
from glm_doctor_fixes.libraries.installed import Installed
from glm_doctor_quant.checkpoint.files.headers import read_header
from support.models import edit, lay_out
from support.sites import install
from support.using import found

STATE = {"a": torch.ones(3, 5, dtype=torch.bfloat16), "b": torch.ones(2, dtype=torch.int8), "c": torch.tensor(1.0)}


def test_the_files_say_what_the_imported_libraries_say():
    build = probe_torch(Installed(this_interpreter().path))
    assert (build.version, build.cuda, build.hip) == (torch.__version__, torch.version.cuda, torch.version.hip)
    assert probe_versions(Installed(this_interpreter().path))["peft"] == version("peft")


def test_another_python_is_asked_for_its_own_path(tmp_path, monkeypatch):
    (tmp_path / "peft-9.9.dist-info").mkdir()
    (tmp_path / "peft-9.9.dist-info/METADATA").write_text("Name: peft\nVersion: 9.9\n")
    (tmp_path / "peft").mkdir()
    (tmp_path / "peft/__init__.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("VIRTUAL_ENV", sys.executable)
    monkeypatch.setattr(sys, "executable", "another")
    assert probe_versions(Installed(probe_interpreter(None).path))["peft"] == "9.9"


def test_windows_needs_dlls_from_bitsandbytes(tmp_path):
    (tmp_path / "bitsandbytes").mkdir()
    for name in ("__init__.py", "libbitsandbytes_cuda118.so", "libbitsandbytes_cpu.dll"):
        (tmp_path / "bitsandbytes" / name).touch()
    python = Interpreter("python", "3.10", "win32", (str(tmp_path),))
    assert probe_kernels(python, Installed(python.path)).bitsandbytes_binaries == ("cpu",)


def fail_with(code):
    def fail(*_):
        raise pynvml.NVMLError(code)

    return fail


@pytest.mark.parametrize(("code", "state"), [(12, "absent"), (9, "broken"), (18, "broken")])
def test_nvml_errors(monkeypatch, code, state):
    monkeypatch.setattr(pynvml, "nvmlInit", fail_with(code))
    assert probe_nvidia().state == state


def test_a_card_that_does_not_answer_every_query(monkeypatch):
    answers = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "SystemGetDriverVersion": lambda: b"535.104.05",
        "DeviceGetCount": lambda: 1,
        "DeviceGetHandleByIndex": lambda index: index,
        "DeviceGetUUID": fail_with(3),
        "DeviceGetName": lambda card: b"a card",
        "DeviceGetMemoryInfo": lambda card: SimpleNamespace(total=8, free=4),
        "DeviceGetCudaComputeCapability": fail_with(3),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", answer)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert probe_nvidia() == Nvidia("ready", "535.104.05", (Gpu("a card", None, 8, 4),), visible="0")


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("model.safetensors", safetensors.torch.save_file),
        ("model.bin", torch.save),
        ("model.bin", lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False)),
        (
            "model.bin",
            lambda state, path: torch.save(
                {name: torch.nn.Parameter(value, False) for name, value in state.items()}, path
            ),
        ),
    ],
)
def test_headers(tmp_path, name, save):
    save(STATE, tmp_path / name)
    assert {n: (t.dtype, t.bytes) for n, t in read_header(tmp_path / name).items()} == {
        "a": ("bfloat16", 30),
        "b": ("int8", 2),
        "c": ("float32", 4),
    }


def test_nothing_in_a_pickle_runs(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with zipfile.ZipFile(tmp_path / "model.bin", "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({"a": Payload()}))
    assert read_header(tmp_path / "model.bin") == {}
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize(
    "damage", [lambda data: data[:-10], lambda data: b"", lambda data: b"version https://git-lfs.github.com/spec/v1\n"]
)
def test_damaged_weights(tmp_path, name, damage):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    (torch.save if name.endswith(".bin") else safetensors.torch.save_file)(STATE, tmp_path / name)
    assert found(tmp_path) == {}
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    assert found(tmp_path) == {"weights-file-corrupt": "error"}


def test_a_missing_shard(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": {"a": "1.bin", "d": "2.bin"}}))
    torch.save(STATE, tmp_path / "1.bin")
    assert found(tmp_path) == {"weights-file-corrupt": "error"}


@pytest.mark.parametrize(
    ("id", "damage"),
    [
        (
            "quantization-bit-missing",
            lambda folder: edit(folder / "config.json", '"quantization_bit": 8', '"other": 8'),
        ),
        ("remote-code-file-missing-or-broken", lambda folder: (folder / "maths.py").unlink()),
        (
            "remote-code-file-missing-or-broken",
            lambda folder: (folder / "modeling_chatglm.py").write_text("<!DOCTYPE html>"),
        ),
        ("tokenizer-model-file-corrupt", lambda folder: (folder / "tokenizer.model").unlink()),
        (
            "tokenizer-model-file-corrupt",
            lambda folder: (folder / "tokenizer.model").write_text("version https://git-lfs"),
        ),
        (
            "auto-map-points-at-hub",
            lambda folder: edit(folder / "config.json", '"modeling_chatglm.', '"THUDM/glm--other.'),
        ),
    ],
)
def test_faults_of_a_folder(tmp_path, id, damage):
    folder = lay_out("glm2-int8", tmp_path / "model")
    assert id not in found(folder)
    damage(folder)
    assert id in found(folder)


@pytest.mark.parametrize("headers", ["include", "Library/include"])
def test_conda_forges_torch_has_its_headers_in_the_environment(tmp_path, headers):
    site = tmp_path / "lib/site-packages"
    install(site, "torch", "2.5.1", {"torch/version.py": "__version__ = '2.5.1'\ncuda = '12.6'\n"})
    (header := tmp_path / headers / "ATen/cuda/CUDAConfig.h").parent.mkdir(parents=True)
    header.write_text('#define NVCC_FLAGS_EXTRA "-gencode;arch=compute_80,code=sm_80"')
    assert probe_torch(Installed((str(site),))).architectures is None
    (tmp_path / "conda-meta").mkdir()
    assert probe_torch(Installed((str(site),))).architectures == ("sm_80",)
