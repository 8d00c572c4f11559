import os
import pickle
from types import SimpleNamespace

import accelerate
import pytest
import torch
from torch import nn

from glm_doctor import PreflightError, preflight
from support.caches import cache_on_hub
from support.models import lay_out, snapshot
from support.using import add_lora, installed, load, run_python

PLAIN, FP16, BF16 = (SimpleNamespace(fp16=mode == 1, bf16=mode == 2) for mode in range(3))


def findings(model, args=None):
    report = preflight(model, args=args, repair=False, raise_on_error=False)
    return {finding.id: finding.severity for finding in report.findings}


def network():
    return nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 8))


def test_code_is_repaired_as_it_loads_and_no_file_changes(tmp_path):
    folders = [lay_out("glm2-int4", tmp_path / "a/模型 v1.5"), lay_out("glm1", tmp_path / "b/模型 v1.5")]
    before = snapshot(tmp_path)
    code = """
        import glm_doctor
        glm_doctor.preflight(), glm_doctor.preflight()
        assert "torch" not in sys.modules and "transformers" not in sys.modules
        from support import journeys, using
        for folder in map(Path, sys.argv[1:]):
            for journey in (journeys.load_with_device_map, journeys.generate_batch, journeys.merge):
                journey(folder)
            assert glm_doctor.preflight(using.load(folder)).findings == []
    """
    log = run_python(code, *folders).stderr
    assert (log.count("[mend-p-tuning]"), log.count("[cast-at-norms]")) == (1, 1)
    assert "could not repair" not in log
    assert snapshot(tmp_path) == before


@pytest.mark.skipif(os.name == "nt", reason="needs symbolic links")
def test_a_hub_model_is_repaired_and_its_saved_copy_stands_alone(tmp_path, monkeypatch):
    cache_on_hub(lay_out("glm2-int4", tmp_path / "download"), tmp_path / "home", "THUDM/tiny")
    before = snapshot(tmp_path / "home/hub/models--THUDM--tiny")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    code = """
        import transformers.dynamic_module_utils
        import glm_doctor
        glm_doctor.preflight()
        for auto in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM):
            auto.from_pretrained("THUDM/tiny", trust_remote_code=True).save_pretrained(sys.argv[1])
    """
    run_python(code, tmp_path / "from_hub")
    assert snapshot(tmp_path / "home/hub/models--THUDM--tiny") == before
    assert b"THUDM/tiny--" not in b"".join(path.read_bytes() for path in (tmp_path / "from_hub").glob("*.json"))
    from support.journeys import generate

    generate(tmp_path / "from_hub")


def test_without_repair_nothing_is_installed():
    run_python("""
        import transformers.dynamic_module_utils as modules
        from glm_doctor import preflight
        before = modules.get_cached_module_file, list(sys.meta_path)
        preflight(repair=False)
        assert (modules.get_cached_module_file, sys.meta_path) == before
    """)


@pytest.mark.parametrize("name", ["glm1", "glm2-int4", "baichuan"])
def test_healthy_models_have_no_findings(model_folder, name):
    assert findings(add_lora(load(model_folder(name)).bfloat16()), PLAIN) == {}


def test_a_model_loaded_too_early(model_folder):
    assert findings(load(model_folder("glm2", without=("mend-p-tuning",)))) == {"model-loaded-unrepaired": "warning"}


def test_meta_tensors_raise_with_the_report():
    model = network()
    model[2].to("meta")
    with pytest.raises(PreflightError, match=r"never loaded: 2\.weight") as raised:
        preflight(model, repair=False)
    assert [finding.id for finding in pickle.loads(pickle.dumps(raised.value)).report.findings] == ["meta-tensor-copy"]


def test_offloading_is_an_error_only_for_what_is_trained(tmp_path):
    model = accelerate.dispatch_model(
        network(), {"0": "cpu", "1": "cpu", "2": "cpu", "3": "disk"}, offload_dir=tmp_path
    )
    assert findings(model) == {"meta-tensor-copy": "warning"}
    assert findings(model, PLAIN) == {"meta-tensor-copy": "error"}
    model[3].requires_grad_(False)
    assert findings(model, PLAIN) == {"meta-tensor-copy": "warning"}


@pytest.mark.parametrize(
    ("device_map", "world_size", "expected"),
    [
        ({"": "cpu"}, 2, {}),
        ({"0": "cpu", "1": "cpu", "2.weight": "cpu", "2.bias": "cpu", "3": "disk"}, 1, {}),
        ({"0": "cpu", "1": "cpu", "2": "cpu", "3": "disk"}, 2, {"device-map-under-distributed": "error"}),
        ({"0": "cpu", "layers.1": "cpu"}, 1, {"device-map-wrong-module-names": "error"}),
        ({"": 99}, 1, {"device-map-device-absent": "error"}),
    ],
)
def test_dispatch_maps(monkeypatch, device_map, world_size, expected):
    monkeypatch.setenv("WORLD_SIZE", str(world_size))
    model = network()
    model.hf_device_map = device_map
    assert findings(model, PLAIN) == expected


def test_dtype_mixes_against_the_precision_flags():
    model = network().bfloat16().requires_grad_(False)
    model[1].float()
    model.lora_A = nn.Parameter(torch.ones(8))
    assert [findings(model, args).get("half-float-mismatch") for args in (PLAIN, None, BF16)] == [
        "error",
        "warning",
        None,
    ]
    model[1].bfloat16(), model[3].float()
    assert findings(model, PLAIN) == {"half-float-mismatch": "warning"}
    assert "grad-scaler-dtype" not in findings(model, FP16)
    assert "grad-scaler-dtype" in findings(model.requires_grad_(), FP16)


@pytest.mark.parametrize("casts_back", [False, True])
def test_a_models_own_norm_is_asked_what_it_returns(monkeypatch, casts_back):
    class OwnNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.full((8,), 2.0))

        def forward(self, x):
            return (self.weight * x).to(x.dtype) if casts_back else self.weight * x

    monkeypatch.setattr("glm_doctor.guard._repairs_installed", True)
    model, x = network().bfloat16(), torch.ones(8).bfloat16()
    model[1] = OwnNorm()
    assert [finding.repaired for finding in preflight(model, args=PLAIN).findings] == [True] * (not casts_back)
    assert torch.equal(model(x), model[2:](2 * model[0](x)))


@pytest.mark.skipif(torch.cuda.is_available(), reason="the model may yet move to the GPU")
def test_fp16_on_a_cpu_is_an_error_only_where_torch_cannot_do_it():
    assert ("half-on-cpu" in findings(network().half())) == installed("torch", "<2.2")


def test_inside_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert findings(network()) == {"whole-loop-autocast": "warning"}


def test_a_path_is_not_a_model():
    with pytest.raises(TypeError, match="glm-doctor check"):
        preflight("THUDM/chatglm2-6b")
