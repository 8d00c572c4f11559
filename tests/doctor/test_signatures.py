"""Signatures on facts: when each fires, how hard, and its near misses."""

from dataclasses import replace

import pytest

from glm_doctor.diagnose import diagnose
from glm_doctor.facts import Facts
from glm_doctor.facts.environment import Nvidia
from glm_doctor.signatures import SIGNATURES
from support.machines import CPU_BUILD, CU121, card, machine
from support.models import edit, lay_out
from support.targets import probe_target

NEW_BITSANDBYTES = {"bitsandbytes": "0.50.0", "peft": "0.14.0", "transformers": "4.46.3", "accelerate": "1.1.1"}


def severities(environment, *targets):
    return {finding.id: finding.severity for finding in diagnose(Facts(environment, targets), "en").findings}


@pytest.fixture(scope="module")
def int4(tmp_path_factory):
    folder = lay_out("glm2-int4", tmp_path_factory.mktemp("int4") / "model")
    edit(folder / "config.json", "float32", "float16")
    return probe_target(str(folder))


@pytest.mark.parametrize(
    ("environment", "ids"),
    [
        (machine(), set()),
        (machine(torch=CPU_BUILD), set()),
        (machine(nvidia=card()), set()),
        (machine(nvidia=card(driver="525.60.13")), set()),
        (machine(nvidia=card((12, 0), visible="")), {"torch-cannot-use-gpu"}),
        (
            machine(nvidia=card((12, 0)), torch=replace(CU121, architectures=("sm_90", "compute_90"))),
            {"bnb-int8-cublaslt"},
        ),
        (machine(NEW_BITSANDBYTES, nvidia=card(), bitsandbytes_binaries=("cuda124",)), set()),
        (machine({"bitsandbytes": None}, nvidia=card(), bitsandbytes_binaries=None), set()),
        (machine(nvidia=card(), torch=CPU_BUILD), {"torch-cannot-use-gpu"}),
        (machine(nvidia=card(driver="470.82.01")), {"torch-cannot-use-gpu"}),
        (machine(nvidia=Nvidia("broken", error="Driver/library version mismatch")), {"torch-cannot-use-gpu"}),
        (machine(nvidia=card((12, 0))), {"gpu-arch-not-in-torch-build", "bnb-int8-cublaslt"}),
        (machine(nvidia=card((3, 7))), {"gpu-arch-not-in-torch-build"}),
        (machine(nvidia=card(), bitsandbytes_binaries=("cuda124",)), {"bnb-native-library-missing"}),
        (machine(nvidia=card(), bitsandbytes_binaries=()), {"bnb-native-library-missing"}),
        (
            machine(NEW_BITSANDBYTES, nvidia=card(), bitsandbytes_override="122"),
            {"bnb-native-library-missing"},
        ),
        (machine({"torch": None}, torch=None), {"library-missing"}),
    ],
)
def test_environments(environment, ids):
    assert severities(environment).keys() == ids


def test_an_unknown_fact_is_skipped_and_never_passed():
    report = diagnose(Facts(machine(nvidia=Nvidia("unknown"))), "en")
    assert "torch-cannot-use-gpu" in report.skipped
    assert "torch-cannot-use-gpu" not in report.passed


@pytest.mark.parametrize(
    ("id", "environment", "severity"),
    [
        ("integer-tensor-requires-grad", machine(), "error"),
        ("integer-tensor-requires-grad", machine({"accelerate": "0.27.0"}), "info"),
        (
            "integer-tensor-requires-grad",
            machine({"accelerate": "1.1.1", "transformers": "4.46.3", "torch": "2.1.2"}),
            "error",
        ),
        (
            "integer-tensor-requires-grad",
            machine({"accelerate": "1.1.1", "transformers": "4.46.3", "torch": "2.5.1"}),
            "info",
        ),
        ("cpm-kernels-not-loaded", machine(nvidia=card()), "error"),
        ("cpm-kernels-not-loaded", machine({"cpm_kernels": "1.0.11"}, nvidia=card()), "info"),
        ("cpm-kernels-not-loaded", machine({"cpm_kernels": "1.0.11"}, nvidia=card(), has_pkg_resources=False), "error"),
        ("quantize-weights-not-on-cuda", machine(), "error"),
        ("quantize-weights-not-on-cuda", machine(nvidia=card()), "warning"),
        ("tokenizer-init-order", machine({"transformers": "4.33.3"}), "info"),
        ("tokenizer-init-order", machine({"transformers": "4.34.0.dev0"}), "error"),
        ("kv-cache-tuple-drift", machine({"transformers": "4.42.4"}), "error"),
        ("kv-cache-tuple-drift", machine({"transformers": "4.44.0"}), "info"),
        ("extract-past-api-drift", machine({"transformers": "4.44.0"}), "error"),
        ("half-on-cpu", machine(), "warning"),
        ("half-on-cpu", machine(nvidia=card()), None),
        ("half-on-cpu", machine({"torch": "2.2.0"}), None),
        ("torch-load-cve-gate", machine({"transformers": "4.52.1", "torch": "2.5.1"}), "error"),
        ("torch-load-cve-gate", machine({"transformers": "4.52.1", "torch": "2.6.0"}), None),
        ("library-missing", machine({"sentencepiece": None}), "error"),
    ],
)
def test_an_int4_model_on_each_machine(int4, id, environment, severity):
    assert severities(environment, int4).get(id) == severity


@pytest.mark.parametrize(
    ("id", "changes", "packages", "near_miss"),
    [
        ("dynamic-module-bad-path", {"directory": "/models/glm-v1.1"}, {}, {"transformers": "4.57.1"}),
        ("params4bit-rewrapped", {"is_bitsandbytes": True}, {"lmdeploy": "0.4.0"}, {}),
    ],
)
def test_faults_of_a_model_and_its_surroundings(int4, id, changes, packages, near_miss):
    assert id in severities(machine(packages), replace(int4, **changes))
    assert id not in severities(machine(packages), int4)
    assert id not in severities(machine(near_miss), replace(int4, **changes))


@pytest.mark.parametrize("signature", SIGNATURES.values(), ids=SIGNATURES)
def test_each_signature_speaks_both_languages(signature):
    for text in filter(None, (signature.message, signature.cause, signature.remedy, signature.wrong_remedy)):
        assert text.en.isascii()
        assert text.zh != text.en
        text.zh.encode("gbk")
