"""Which binary bitsandbytes will load, and whether it has that one."""

import sys
from dataclasses import replace

import pytest

from glm_doctor.diagnose import diagnose
from glm_doctor.facts import Facts
from glm_doctor.facts.environment import Interpreter
from glm_doctor.packages.goals import covers_the_gpu
from glm_doctor.probes.environment import kernels
from glm_doctor_fixes.libraries import Installed
from support.machines import CU121, card, machine
from support.sites import install

ID = "bnb-native-library-missing"
CU117 = replace(CU121, version="2.0.1", cuda="11.7")
BINARIES = {f"bitsandbytes/libbitsandbytes_{name}.so": "" for name in ("cpu", "cuda117", "cuda118")}


@pytest.mark.skipif(sys.platform != "linux", reason="these releases run only on Linux")
@pytest.mark.parametrize(
    ("version", "in_conda", "on_the_system", "expected"),
    [
        ("0.39.1", None, "12.4.127", "has no libbitsandbytes_cuda124"),
        ("0.39.1", None, None, "finds no libcudart.so"),
        ("0.39.1", None, "11.8.89", "passed"),
        ("0.39.1", "11.7.99", "12.4.127", "passed"),
        ("0.39.1", None, "13", "skipped"),
        ("0.40.1", None, "12.4.127", "passed"),
    ],
)
def test_an_early_release_goes_by_the_system(tmp_path, monkeypatch, version, in_conda, on_the_system, expected):
    monkeypatch.setattr(kernels.os, "environ", {"CONDA_PREFIX": str(tmp_path / "conda")})
    monkeypatch.setattr(kernels, "USUAL_TOOLKIT", tmp_path / "cuda")
    for folder, runtime in ((tmp_path / "conda/lib", in_conda), (tmp_path / "cuda/lib64", on_the_system)):
        if runtime:
            folder.mkdir(parents=True)
            (folder / f"libcudart.so.{runtime}").touch()
            (folder / "libcudart.so").symlink_to(f"libcudart.so.{runtime}")
    install(site := tmp_path / "site", "bitsandbytes", version, BINARIES)
    found = kernels.probe_kernels(Interpreter("python", "3.10.13", "linux", (str(site),)), Installed((str(site),)))
    environment = replace(machine({"bitsandbytes": version}, CU117, card()), kernels=found)
    report = diagnose(Facts(environment), "en")
    if expected in ("passed", "skipped"):
        assert ID in getattr(report, expected)
    else:
        assert expected in str(next(finding for finding in report.findings if finding.id == ID).evidence)


def test_a_plan_that_moves_torch_goes_by_the_new_torchs_cuda():
    environment = machine({"bitsandbytes": "0.41.0"}, CU117, card(), bitsandbytes_binaries=("cuda117", "cuda121"))
    is_met = covers_the_gpu(environment).is_met
    assert is_met({"torch": "2.0.1", "bitsandbytes": "0.41.0"}) and is_met({"torch": "2.4.1", "bitsandbytes": "0.41.0"})
    assert not is_met({"torch": "2.6.0", "bitsandbytes": "0.41.0"})
    assert not is_met({"torch": "2.6.0", "bitsandbytes": "0.42.0"})
    assert is_met({"torch": "2.6.0", "bitsandbytes": "0.45.5"})
