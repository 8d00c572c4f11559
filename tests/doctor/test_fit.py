"""Will it fit? On headers of ChatGLM2-6B's real shapes, over files that are holes."""

from dataclasses import replace

import pytest

from glm_doctor.diagnose import diagnose
from glm_doctor.facts import Facts
from glm_doctor.fit import estimate_fit
from support.hollow import hollow_chatglm2
from support.machines import GIB, card, machine
from support.targets import probe_target
from support.using import doctor, doctor_json


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    return {bits: probe_target(str(hollow_chatglm2(tmp_path_factory.mktemp("model"), bits))) for bits in (16, 4)}


def with_card(free, count=1, available=64 * GIB):
    nvidia = card()
    return machine(
        nvidia=replace(nvidia, gpus=(replace(nvidia.gpus[0], free_bytes=free * GIB),) * count), available=available
    )


@pytest.mark.parametrize("bits", [16, 4])
def test_the_weights_are_counted_whatever_their_packing(targets, bits):
    size = targets[bits].weights.size
    assert (size.block_weights, size.other_weights, size.layers, size.bits) == (5_710_544_896, 532_676_608, 28, bits)


def test_a_quantized_checkpoint_has_only_its_own_row(targets):
    [need] = estimate_fit(machine(), targets[4]).needs
    assert need == estimate_fit(machine(), targets[16]).needs[-1]
    assert 4 * GIB < need.inference < 6 * GIB < need.training + GIB < 9 * GIB


@pytest.mark.parametrize(
    ("environment", "ids", "advice"),
    [
        (machine(), set(), None),
        (with_card(23), set(), None),
        (machine(available=8 * GIB), {"host-ram-exhausted"}, "In int8 it needs"),
        (with_card(23, available=8 * GIB), {"host-ram-exhausted"}, "In int8 it needs"),
        (with_card(6), {"cuda-oom"}, "In int4 it needs"),
        (with_card(3, count=2), {"cuda-oom"}, "If it fails"),
        (with_card(3), {"cuda-oom", "quantized-model-does-not-fit"}, "If it fails"),
    ],
)
def test_what_does_not_fit(targets, environment, ids, advice):
    findings = [f for f in diagnose(Facts(environment, (targets[16],)), "en").findings if f.area == "memory"]
    assert {finding.id for finding in findings} == ids
    assert not ids or findings[0].remedy.startswith(advice)


def test_the_table_in_each_format(targets):
    folder = targets[16].directory
    assert [need["precision"] for need in doctor_json("check", folder)["fit"][0]["needs"]] == [
        "fp32",
        "fp16/bf16",
        "int8",
        "int4",
    ]
    assert "\n  int4 " in doctor("check", folder).output
    assert "\n| int4 | " in doctor("check", folder, "--format", "markdown").output
