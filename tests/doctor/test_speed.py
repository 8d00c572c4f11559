"""`check` says which code will run a quantized model."""

from dataclasses import replace

import pytest

from glm_doctor.signatures.model.speed import QUANTIZED_KERNEL_PATH
from support.machines import card, machine
from support.models import lay_out
from support.targets import probe_target

FAST = {"glm-doctor": "0.1.0", "numba": "0.60.0"}
NUMBA, TRITON = ("CPU: glm-doctor's Numba kernels", ""), ("a GeForce: glm-doctor's Triton kernels", "")
PLAIN_GPU = "a GeForce: plain torch"


def assert_says(environment, target, *expected):
    sightings = list(QUANTIZED_KERNEL_PATH.in_target(environment, target))
    assert [(seen.severity, seen.evidence.en) for seen in sightings] == [("info", path) for path, _ in expected]
    for seen, (_, advice) in zip(sightings, expected):
        assert advice in seen.advice.en if advice else seen.advice is None


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (machine(FAST), [NUMBA]),
        (machine({"numba": "0.60.0"}), [("CPU: plain torch", "install glm-doctor")]),
        (machine(FAST | {"numba": None}), [("CPU: plain torch", "numba>=")]),
        (machine(FAST | {"numba": "0.57.1"}), [("CPU: plain torch", "numba>=")]),
        (machine(FAST | {"triton": "3.1.0"}, nvidia=card()), [TRITON, NUMBA]),
        (machine(FAST | {"triton-windows": "3.3.0.post19"}, nvidia=card(), has_gcc=False), [TRITON, NUMBA]),
        (machine(FAST | {"triton": "2.1.0"}, nvidia=card()), [(PLAIN_GPU, "Triton 3.0"), NUMBA]),
        (machine(FAST | {"triton": "3.1.0"}, nvidia=card(), has_gcc=False), [(PLAIN_GPU, "gcc"), NUMBA]),
        (machine(FAST | {"triton": "3.1.0"}, nvidia=card((6, 1))), [(PLAIN_GPU, "capability 7.5"), NUMBA]),
    ],
)
def test_a_repaired_model(model_folder, environment, expected):
    assert_says(environment, probe_target(str(model_folder("glm2-int4"))), *expected)


def test_no_kernels_are_promised_for_bf16_on_a_card_without_it(model_folder):
    target, environment = (
        probe_target(str(model_folder("glm2-int4"))),
        machine(FAST | {"triton": "3.1.0"}, nvidia=card((7, 5))),
    )
    assert_says(environment, replace(target, dtype="bfloat16"), (PLAIN_GPU, "float16"), NUMBA)
    assert_says(environment, replace(target, dtype="float16"), TRITON, NUMBA)


def test_a_model_that_needs_fix_first(tmp_path):
    folder = lay_out("glm2-int4", tmp_path / "model")
    assert_says(machine(FAST), probe_target(str(folder)), ("the model's own code", "repaired and up to date"))


def test_nothing_is_said_of_other_models(model_folder):
    int4 = probe_target(str(model_folder("glm2-int4")))
    assert_says(machine(FAST), probe_target(str(model_folder("glm2"))))
    assert_says(machine(FAST), replace(int4, is_bitsandbytes=True))
    assert_says(machine(FAST), replace(int4, unrecognised=("quantization.py",)))
