import os
import tempfile
from functools import cache
from pathlib import Path

import pynvml
import pytest

# Before transformers is imported: the tests use no network, and leave the user's caches alone.
HOME = tempfile.TemporaryDirectory()
os.environ.update(HF_HOME=HOME.name, MODELSCOPE_CACHE=f"{HOME.name}/modelscope", HF_HUB_OFFLINE="1")
os.environ.update(LC_ALL="C.UTF-8", OMP_NUM_THREADS="1")
for variable in ("VIRTUAL_ENV", "CONDA_PREFIX", "HF_HUB_CACHE", "HF_MODULES_CACHE", "TRANSFORMERS_CACHE", "COLUMNS"):
    os.environ.pop(variable, None)
pytest.register_assert_rewrite("support")

# The tests give the same results on a machine with a GPU, which only tools/try_gpu.py lets them see.
USES_GPU = os.environ.get("GLM_DOCTOR_TEST_DEVICE") == "cuda"
if not USES_GPU:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
if os.environ.get("GLM_DOCTOR_TEST_DEVICE") == "npu":
    from support import second_device

    second_device.install()


@pytest.fixture(autouse=True)
def no_driver(monkeypatch):
    """NVML pays no heed to CUDA_VISIBLE_DEVICES."""
    from support.nvml import Driver

    if not USES_GPU:
        Driver(init_error=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND).install(monkeypatch)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """`model_folder(name)`, repaired except for the repairs in `without`. Shared between tests, so do not change it."""
    from support.models import lay_out, repair

    @cache
    def make(name, without=()):
        # transformers 4 caches code by the folder's name.
        folder = tmp_path_factory.mktemp("model")
        return repair(lay_out(name, Path(folder, folder.name)), without)

    return make
