"""Real cards, drivers and builds of torch, through the real probe over a stand-in for NVIDIA's library."""

import json
from dataclasses import replace
from pathlib import Path

import pynvml
import pytest

from glm_doctor.diagnose import diagnose
from glm_doctor.facts import Facts
from glm_doctor.facts.environment import TorchBuild
from glm_doctor.logs import explain_log
from glm_doctor.packages.advice import with_package_plan
from glm_doctor.probes.environment import hardware
from glm_doctor.report.areas import environment_lines
from glm_doctor.shell import shell_command
from support.machines import CPU_BUILD, machine
from support.models import lay_out, repair
from support.nvml import MIB, Card, Driver, uuid_of
from support.sites import Venv
from support.targets import probe_target

GTX_1060 = Card("NVIDIA GeForce GTX 1060 6GB", (6, 1), 6144)
P100 = Card("Tesla P100-PCIE-16GB", (6, 0), 16384)
V100 = Card("Tesla V100-SXM2-32GB", (7, 0), 32768)
T4 = Card("Tesla T4", (7, 5), 15360)
RTX_3060 = Card("NVIDIA GeForce RTX 3060", (8, 6), 12288)
ORIN = Card("Orin (nvgpu)", (8, 7), 30696)
RTX_4090 = Card("NVIDIA GeForce RTX 4090", (8, 9), 24564)
H100 = Card("NVIDIA H100 80GB HBM3", (9, 0), 81559)
RTX_5090 = Card("NVIDIA GeForce RTX 5090", (12, 0), 32607)
# From the headers of the wheels.
CU117 = TorchBuild("2.0.1+cu117", "11.7", None, ("sm_37", "sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86"))
CU121 = TorchBuild("2.1.2+cu121", "12.1", None, ("sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"))
CU130 = TorchBuild("2.11.0+cu130", "13.0", None, ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"))
NO_CODE, NO_GPU = "gpu-arch-not-in-torch-build", "torch-cannot-use-gpu"
RECORDED = sorted(Path(__file__).parents[1].glob("machines/*.json"))


@pytest.fixture
def probed(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def probe(driver, torch=CU121, packages=None, **variables):
        driver.install(monkeypatch)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return machine(packages, torch, hardware.probe_nvidia())

    return probe


def about_gpus(environment):
    return [finding for finding in diagnose(Facts(environment), "en").findings if finding.area == "gpu"]


def gpu_line(environment):
    return next(line.words.en for line in environment_lines(diagnose(Facts(environment), "en")) if line.area == "gpu")


@pytest.mark.parametrize(
    ("card", "driver", "torch", "expected"),
    [
        *((card, "535.104.05", CU121, None) for card in (GTX_1060, P100, V100, T4, RTX_3060, RTX_4090, H100)),
        *((card, "580.178.04", CU130, None) for card in (T4, RTX_3060, RTX_4090, H100, RTX_5090)),
        *((card, "580.178.04", CU130, (NO_CODE, "error", "cu126")) for card in (GTX_1060, P100, V100)),
        (RTX_4090, "525.60.13", CU117, None),
        (H100, "535.104.05", CU117, (NO_CODE, "error", "cu126")),
        (RTX_5090, "572.16", CU121, (NO_CODE, "error", "cu128")),
        (RTX_5090, "580.178.04", CU121, (NO_CODE, "error", "cu130")),
        (ORIN, "540.4.0", CU121, (NO_CODE, "error", None)),
        (RTX_3060, "470.82.01", CU121, (NO_GPU, "warning", "cu118")),
        (RTX_3060, "551.86", CU130, (NO_GPU, "warning", "cu126")),
        (RTX_4090, "580.178.04", CPU_BUILD, (NO_GPU, "warning", "cu130")),
    ],
)
def test_card_driver_and_torch(probed, card, driver, torch, expected):
    findings = about_gpus(probed(Driver(driver, (card,)), torch))
    builds = [finding.remedy.partition("--torch-backend=")[2][:5] or None for finding in findings]
    assert [(finding.id, finding.severity, build) for finding, build in zip(findings, builds)] == (
        [expected] if expected else []
    )


@pytest.mark.parametrize("path", RECORDED, ids=lambda path: path.stem)
def test_a_recorded_machine(probed, path):
    """`check`, which imports no torch, must agree with what really ran there."""
    seen = json.loads(path.read_bytes())
    cards = tuple(Card(gpu["name"], gpu["capability"], gpu["total_bytes"] // MIB) for gpu in seen["cards"])
    environment = probed(Driver(seen["driver"], cards), TorchBuild(**seen["torch"]), seen["packages"])
    kernels = replace(environment.kernels, bitsandbytes_binaries=seen["bitsandbytes_binaries"])
    report = diagnose(Facts(replace(environment, kernels=kernels)), "en")
    assert [gpu.total_bytes for gpu in environment.nvidia.visible_gpus] == [gpu["total_bytes"] for gpu in seen["cards"]]
    assert ({NO_CODE, NO_GPU} <= {*report.passed}) == (seen["trials"]["torch"] == "ok")
    assert ("bnb-native-library-missing" in report.passed) == (seen["trials"].get("bitsandbytes") == "ok")


def test_a_second_card_that_torch_cannot_use(probed):
    driver = Driver(cards=(RTX_4090, GTX_1060))
    assert [finding.severity for finding in about_gpus(probed(driver, CU130))] == ["warning"]
    assert about_gpus(probed(driver, CU130, CUDA_VISIBLE_DEVICES="0")) != []  # CUDA may number them otherwise
    assert about_gpus(probed(driver, CU130, CUDA_DEVICE_ORDER="PCI_BUS_ID")) == []


@pytest.mark.parametrize(("visible", "free"), [(uuid_of(1), [300]), ("GPU-0", [24564]), ("GPU-f", [24564, 300])])
def test_a_card_that_is_chosen_by_its_uuid(probed, visible, free):
    driver = Driver(cards=(RTX_4090, RTX_4090._replace(used=24264)))
    assert [gpu.free_bytes // MIB for gpu in probed(driver, CUDA_VISIBLE_DEVICES=visible).nvidia.visible_gpus] == free


@pytest.mark.parametrize("fault", [{"garbles_names": True}, {"lost": 1}, {"memory_error": pynvml.NVML_ERROR_UNKNOWN}])
def test_a_fault_of_nvml_is_an_unknown_fact(probed, fault):
    environment = probed(Driver("555.85", (RTX_3060, RTX_3060), **fault))
    assert (environment.can_use_cuda, about_gpus(environment)) == (True, [])


@pytest.mark.parametrize(
    ("code", "is_certain"),
    [
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, True),
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, True),
        (pynvml.NVML_ERROR_OPERATING_SYSTEM, False),
        (pynvml.NVML_ERROR_NO_PERMISSION, False),
        (pynvml.NVML_ERROR_UNKNOWN, False),
    ],
)
def test_only_a_dead_driver_proves_that_there_is_no_gpu(probed, code, is_certain):
    environment = probed(Driver(init_error=code))
    report = diagnose(Facts(environment), "en")
    assert (environment.is_cpu_only, NO_GPU in report.skipped) == (is_certain, not is_certain)
    assert str(pynvml.NVMLError(code)) in gpu_line(environment)


@pytest.mark.parametrize(
    ("card", "torch", "ending"),
    [
        (GTX_1060, CU121, "; too old for bf16, flash-attn 2"),
        (V100, CU121, "; too old for bf16, flash-attn 2"),
        (RTX_5090, CU130, "; fit for bf16, flash-attn 2, bitsandbytes"),
        (RTX_5090, CU121, "; driver 580.178.04"),
    ],
)
def test_what_a_card_is_called_fit_for(probed, card, torch, ending):
    assert gpu_line(probed(Driver(cards=(card,)), torch)).endswith(ending)


def test_cuda_compat_lifts_the_drivers_limit(probed, tmp_path):
    (tmp_path / "compat").mkdir()
    driver, path = Driver("470.82.01", (V100,)), str(tmp_path / "compat")
    assert not probed(driver, LD_LIBRARY_PATH=path).can_use_cuda
    (tmp_path / "compat/libcuda.so.1").touch()
    assert probed(driver, LD_LIBRARY_PATH=path).can_use_cuda


def test_a_jetson_without_nvml_is_not_called_cpu_only(probed, monkeypatch, tmp_path):
    driver = Driver(init_error=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    assert probed(driver).is_cpu_only
    monkeypatch.setattr(hardware, "JETSON_RELEASE", tmp_path)
    assert not probed(driver).is_cpu_only


@pytest.mark.parametrize(("card", "is_advised"), [(GTX_1060, False), (V100, False), (RTX_3060, True)])
def test_the_newest_torch_is_advised_only_for_a_card_that_it_has_code_for(probed, card, is_advised):
    environment = probed(Driver(cards=(card,)), None, {"torch": None})
    report = with_package_plan(diagnose(Facts(environment), "en"), "en")
    assert (
        any("pip install" in finding.remedy and "--unsafe" in finding.remedy for finding in report.findings)
        == is_advised
    )
    ending = shell_command(["--torch-backend=cu126", "torch"])
    assert any(f"{ending}`" in finding.remedy for finding in report.findings) != is_advised


@pytest.mark.parametrize(("card", "is_found"), [(P100, True), (H100, True), (RTX_5090, True), (RTX_4090, False)])
def test_chatglms_own_kernels(probed, tmp_path, card, is_found):
    environment, folder = probed(Driver(cards=(card,)), packages={"cpm_kernels": "1.0.11"}), tmp_path / "model"

    def remedies():
        errors = diagnose(Facts(environment, (probe_target(str(folder)),)), "en").errors
        return ["--apply" in finding.remedy for finding in errors if finding.id == "int4-kernels-lack-the-gpu"]

    lay_out("glm2-int4", folder)
    assert remedies() == ([True] if is_found else [])
    repair(folder)
    assert remedies() == []


@pytest.mark.parametrize(("package", "id"), [("cpm_kernels", "int4-kernels-lack-the-gpu"), ("torch", NO_CODE)])
def test_a_log_shows_whose_kernels_lack_the_card(package, id):
    log = (
        f'Traceback (most recent call last):\n  File "/env/site-packages/{package}/cuda.py", line 216, in check\n'
        "RuntimeError: CUDA Error: no kernel image is available for execution on the device"
    )
    assert [finding.id for finding in explain_log(log, "en").findings] == [id]


def test_deep_fails_when_torch_cannot_reach_a_card_that_nvml_lists(probed, tmp_path, monkeypatch):
    """As with nvidia_uvm unloaded."""
    monkeypatch.chdir(tmp_path)
    code = "class cuda:\n    def init(): raise RuntimeError('No CUDA GPUs are available')\n"
    torch = {"torch/__init__.py": code, "torch/version.py": "__version__ = '2.1.2+cu121'\ncuda = '12.1'\n"}
    probed(Driver(cards=(RTX_3060,)))
    venv = Venv(tmp_path / "venv", transformers=None, torch=torch)
    assert (venv.severities().get(NO_GPU), venv.severities("--deep")[NO_GPU]) == (None, "error")
