"""`glm-doctor rehearse`, and the examples."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch

from glm_doctor.rehearsal.twin_folder import shrunk
from support.models import edit, lay_out, repair, snapshot
from support.training import finished
from support.using import doctor, doctor_json, installed

EXAMPLES = Path(__file__).parents[2] / "examples"


def rehearsed(folder):
    done = doctor("rehearse", folder, "--trust-remote-code", "--format", "json")
    report = json.loads(done.stdout)
    stages = {stage["name"]: stage["ids"] or stage["status"] for stage in report["stages"]}
    return done.exit_code, {name: outcome for name, outcome in stages.items() if outcome != "passed"}


def test_a_large_model_fails_as_it_is_and_passes_once_repaired(tmp_path):
    folder = lay_out("glm2", tmp_path / "模型 v2.0")
    (folder / "pytorch_model.bin").unlink()
    edit(folder / "config.json", '"model_type"', '"hidden_size": 65536, "num_layers": 96, "model_type"')
    before = snapshot(folder)
    status, stages = rehearsed(folder)
    assert status == 1 and snapshot(folder) == before
    if installed("transformers", ">=5"):
        assert (stages["load"], stages["merge"]) == (["config-attribute-missing"], "not-testable")
    assert rehearsed(repair(folder)) == (0, {})


def test_silent_faults_that_no_signature_knows(tmp_path):
    folder = repair(lay_out("glm2", tmp_path / "model"))
    edit(folder / "modeling_chatglm.py", '["position_ids"][:, -1:] + 1]', '["position_ids"][:, -1:] + 2]')
    edit(
        folder / "modeling_chatglm.py",
        "loss=next_token_loss(logits, labels)",
        "loss=next_token_loss(logits * 3, labels)",
    )
    assert (
        doctor_json("check", folder)["findings"]
        == doctor_json("check", repair(lay_out("glm2", tmp_path / "sound")))["findings"]
    )
    assert rehearsed(folder) == (1, {"generate": ["silent-wrong-result"], "lora": ["silent-wrong-result"]})


def test_remote_code_runs_only_if_trusted(tmp_path):
    folder = lay_out("glm2", tmp_path / "model")
    edit(
        folder / "configuration_chatglm.py",
        "from transformers",
        f"open({str(tmp_path / 'ran')!r}, 'w')\nfrom transformers",
    )
    done = doctor("rehearse", folder)
    assert (done.exit_code, "--trust-remote-code" in done.output, (tmp_path / "ran").exists()) == (2, True, False)


def test_a_twin_keeps_each_kind_of_layer():
    config = {"num_hidden_layers": 4, "mlp_layer_types": ["dense", "moe", "moe", "moe"], "eos_token_id": [1, 2, 3, 4]}
    config |= {"num_attention_heads": 96, "num_key_value_heads": 8, "vocab_size": 151552, "n_routed_experts": 160}
    assert shrunk(config) == config | {
        "num_hidden_layers": 2,
        "mlp_layer_types": ["dense", "moe"],
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "n_routed_experts": 4,
    }


@pytest.mark.skipif(torch.cuda.is_available(), reason="the small models compute on the CPU")
@pytest.mark.parametrize(("script", "name"), [("lora_int4.py", "glm2-int4"), ("p_tuning.py", "glm2")])
def test_the_examples_learn_from_unrepaired_folders(tmp_path, script, name):
    folder = lay_out(name, tmp_path / "model")
    edit(folder / "config.json", '"AutoModelForCausalLM"', '"AutoModel"')
    done = finished([sys.executable, EXAMPLES / script, folder, tmp_path / "out", 30])
    assert done.returncode == 0, done.stderr[-3000:]
    losses = [float(loss) for loss in re.findall(r"'loss': '?([\d.]+)", done.stdout)]
    assert losses[-1] < losses[0] - 0.3
    assert [path for path in (tmp_path / "out").glob("*_model.*") if path.stat().st_size > 1000]
