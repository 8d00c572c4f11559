"""`glm-doctor run` makes code for older libraries work, and says so in one line."""

import json
import sys

import pytest
import torch

from support import old_code
from support.models import lay_out, snapshot
from support.training import doctor_command, finished
from support.using import installed, load, logits


@pytest.fixture(scope="module")
def old_run(tmp_path_factory):
    home = tmp_path_factory.mktemp("old")
    done = finished(doctor_command("run", sys.executable, "-m", old_code.__name__, "failures.json"), cwd=home)
    assert done.returncode == 0, done.stderr
    return json.loads((home / "failures.json").read_text()), done.stderr


@pytest.mark.parametrize("name", old_code.CASES)
def test_old_code(old_run, name):
    assert name not in old_run[0], old_run[0][name]


def test_one_line_says_it_all(old_run):
    [line] = (line for line in old_run[1].splitlines() if line.startswith("glm-doctor:") and "[" not in line)
    assert "`labels=None`" in line or line.endswith(" more. `run -v` lists all.")
    assert ("`transformers.deepspeed`" in line) == installed("transformers", ">=4.46")


def test_a_lora_that_applies_twice_is_named(old_run):
    assert old_run[1].count("[merged-beside-adapter]") == installed("transformers", ">=5.4")


def test_a_projects_own_copy_of_the_model_is_repaired_as_it_is_imported(tmp_path):
    folder = lay_out("glm2", tmp_path / "glm2")
    before = snapshot(folder)
    code = """if True:
        from glm2.modeling_chatglm import ChatGLMForConditionalGeneration as Model
        import torch
        model = Model.from_pretrained("glm2").float().eval()
        model.save_pretrained("saved")
        torch.save(model(torch.arange(10, 20)[None]).logits.detach(), "logits.pt")
    """
    done = finished(doctor_command("run", "-v", sys.executable, "-B", "-c", code), cwd=tmp_path)
    assert (done.returncode, done.stderr.count("[mend-p-tuning]")) == (0, 1), done.stderr
    assert snapshot(folder) == before
    model = load(tmp_path / "saved")  # in this process, which has no bridge
    assert torch.allclose(
        logits(model, torch.arange(10, 20)[None]).cpu(), torch.load(tmp_path / "logits.pt"), atol=1e-4
    )
