"""What takes another path on a card, on a stand-in for one that is not NVIDIA's. It runs in a process of its own."""

import copy
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import glm_doctor
from glm_doctor.deep.child import devices
from glm_doctor.rehearsal import stages
from glm_doctor.rehearsal.twin_folder import lay_out_twin
from glm_doctor.rehearsal.twin_model import Twin
from glm_doctor_quant import QuantizedLinear
from support import journeys, second_device
from support.models import edit, lay_out, repair
from support.training import batch, finished
from support.using import DEVICE, add_lora, assert_close, doctor_json, load

IS_ON_IT = DEVICE == second_device.KIND
on_it = pytest.mark.skipif(not IS_ON_IT, reason="`test_on_the_stand_in` runs it")


@pytest.mark.skipif(IS_ON_IT or not second_device.CAN_INSTALL, reason="this is that run, or torch is too old")
def test_on_the_stand_in():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    done = finished(command, env={"GLM_DOCTOR_TEST_DEVICE": second_device.KIND})
    assert (done.returncode, " passed" in done.stdout) == (0, True), done.stdout[-6000:]


@on_it
def test_it_refuses_mixed_devices():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=DEVICE) + torch.ones(2)


@on_it
@pytest.mark.parametrize(("bits", "group_size"), [(4, 0), (4, 32), (8, 0), (8, 32)])
@pytest.mark.parametrize("tokens", [1, 40])
def test_the_layer_gives_the_cpus_codes_results_and_gradients(bits, group_size, tokens):
    linear, x = nn.Linear(64, 24), torch.randn(tokens, 64)
    seen = []
    for device in ("cpu", DEVICE):
        layer = QuantizedLinear.from_linear(copy.deepcopy(linear).to(device), bits, group_size=group_size)
        given = x.to(device, copy=True).requires_grad_()
        result = layer(given)
        result.square().sum().backward()
        assert layer.weight.device.type == result.device.type == device
        seen.append([tensor.detach().cpu() for tensor in (layer.weight, result, given.grad)])
    assert_close(*seen, 1e-4)


@on_it
@pytest.mark.parametrize(
    ("name", "journey"),
    [
        ("glm2-int4", journeys.lora_then_generate),
        ("glm2-int4", journeys.merge),
        ("glm2-int4", journeys.p_tuning_on_a_padded_batch),
        ("glm2", journeys.generate_with_virtual_tokens),
        ("glm1", journeys.generate_with_virtual_tokens),
        ("glm1", journeys.feed_embeddings),
        ("baichuan", journeys.resize),
        ("baichuan", journeys.quantize),
    ],
)
def test_repairs_make_their_tensors_on_the_card(model_folder, name, journey):
    journey(model_folder(name))


@on_it
def test_the_trial_step_runs_there_and_keeps_the_cards_random_state(model_folder):
    model = add_lora(load(model_folder("glm2-int4")), lora_dropout=0.5)
    state, on_cpu = torch.npu.get_rng_state(), {name: ids.cpu() for name, ids in batch().items()}
    report = glm_doctor.preflight(model, batch=on_cpu)
    assert (report.errors, "no-gradient-path" in report.passed) == ([], True)
    assert torch.equal(torch.npu.get_rng_state(), state)
    model.train()(**batch())
    assert not torch.equal(torch.npu.get_rng_state(), state)


@on_it
@pytest.mark.parametrize(("place", "errors"), [(0, []), ("npu:0", []), (1, ["device-map-device-absent"])])
def test_a_number_in_the_device_map_is_one_of_these_cards(model_folder, place, errors):
    model = load(model_folder("glm2"))
    model.hf_device_map = {"": place}
    assert [found.id for found in glm_doctor.preflight(model, raise_on_error=False).errors] == errors


@on_it
def test_every_rank_on_the_first_card(model_folder, monkeypatch):
    model = load(model_folder("glm2"))
    model.hf_device_map = {"": 0}
    monkeypatch.setattr(torch.npu, "device_count", lambda: 2)
    monkeypatch.setenv("LOCAL_RANK", "1")
    report = glm_doctor.preflight(model, args=SimpleNamespace(fp16=False, bf16=False))
    assert "device-map-under-distributed" in [found.id for found in report.findings]


@on_it
def test_the_deep_check_tries_it():
    assert devices(torch) == ["cpu", "npu:0"]


@on_it
def test_verify_uses_it_and_gives_the_cpus_numbers(model_folder, monkeypatch, tmp_path):
    quantized = glm_doctor.quantize(model_folder("glm4"), tmp_path / "int8", bits=8).out

    def verified():
        report = doctor_json("verify", quantized, "--against", model_folder("glm4"), "--trust-remote-code")
        return report["measurements"]

    there = verified()
    monkeypatch.setattr(torch.npu, "mem_get_info", lambda: (1 << 30, 16 << 30))
    here = verified()
    assert (there["run"]["device"], here["run"]["device"]) == ("npu", "cpu")
    assert there["against"]["kl"] == pytest.approx(here["against"]["kl"], rel=1e-2)
    assert there["activations"]["peak"] == pytest.approx(here["activations"]["peak"], rel=1e-4)


OWN_KERNEL = """assert x.dtype == self.weight_scale.dtype == torch.float16 and x.device.type != "cpu"
        weight = self.weight.to(x.dtype) * self.weight_scale[:, None]
        return torch.nn.functional.linear(x, weight, self.bias)"""


@on_it
@pytest.mark.parametrize("has_own_kernel", [False, True])
def test_rehearse_runs_there(tmp_path, has_own_kernel):
    """ChatGLM's own layers take only 16 bits on a card."""
    folder = lay_out("glm2-int8" if has_own_kernel else "glm2", tmp_path / "model")
    failure = 'raise RuntimeError(f"this needs a GPU kernel with blocks of {round_up(x.shape[-1], 32)}")'
    edit(folder / "quantization.py", failure, OWN_KERNEL)
    edit(folder / "quantization.py", "from cpm_kernels.kernels.base import round_up", "pass")
    repair(folder, without=("own-quantization",) if has_own_kernel else ())
    lay_out_twin(folder, tmp_path / "twin", True)
    twin = Twin(tmp_path / "twin", True)
    assert stages.load(twin).en.endswith("on npu")
    for stage in (stages.generate, stages.p_tuning, stages.save_reload):
        stage(twin)
    if not has_own_kernel:
        for stage in (stages.lora, stages.merge, stages.quantize):
            stage(twin)
