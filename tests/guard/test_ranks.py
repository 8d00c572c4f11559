"""Two ranks on gloo and loopback, under torchrun."""

import json
import shutil
import sys
import textwrap

import pytest

from glm_doctor.signatures.live.distributed import disagreements
from support.models import edit, lay_out
from support.training import native, on_two_ranks
from support.using import installed

JOB = """
    import json, os, sys, torch, glm_doctor
    from pathlib import Path
    glm_doctor.preflight()
    from support.training import IDS, ROWS, losses, trainer
    from support.using import add_lora, installed, load
    vars(torch.cpu).setdefault("set_device", id)  # accelerate 1.1 calls it, and torch 2.1 lacks it
    rank, seen = int(os.environ["RANK"]), {}

    def stopped(action):
        try:
            action()
        except glm_doctor.PreflightError as error:
            return [error.report.errors[0].id, *error.report.errors[0].evidence]

    def job(model, rows=ROWS, **settings):
        cpu = {"no_cuda" if installed("transformers", "<4.32") else "use_cpu": True}
        return trainer(model, "out", rows, [glm_doctor.DoctorCallback()], ddp_backend="gloo", **cpu, **settings)

    model = add_lora(load(Path("a/model")))
    healthy = job(model, max_steps=8, gradient_checkpointing=True)
    seen["repaired"] = [found.id for found in glm_doctor.preflight(healthy).findings if found.repaired]
    healthy.train()
    seen["losses"] = losses(healthy)
    seen["weights"] = sum(weight.sum().item() for weight in model.parameters() if weight.requires_grad)

    seen["files"] = stopped(lambda: glm_doctor.preflight(load(Path("ab"[rank], "model"))))
    model = add_lora(load(Path("a/model")))
    seen["one rank"] = stopped(lambda: glm_doctor.preflight(job(model, [{"input_ids": IDS + 200 * rank, "labels": IDS}])))

    dead = job(model, [{"input_ids": IDS, "labels": IDS * 0 - 100}] * 8 if rank else ROWS, max_steps=50)
    seen["in training"] = [stopped(dead.train), dead.state.global_step]

    if rank == 0:
        os.environ["GLM_DOCTOR_RANK_TIMEOUT"] = "0.5"
        seen["alone"] = glm_doctor.preflight(model).errors
        del os.environ["GLM_DOCTOR_RANK_TIMEOUT"]
    Path(f"{rank}.json").write_text(json.dumps(seen))
    torch.distributed.barrier()
    sys.modules["peft"].__version__ += ".post1" * rank
    glm_doctor.preflight()
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    home = tmp_path_factory.mktemp("job")
    shutil.copytree(lay_out("glm2", home / "a/model"), home / "b/model")
    edit(home / "b/model/config.json", '"pad_token_id": 0', '"pad_token_id": 1')
    (home / "train.py").write_text(textwrap.dedent(JOB))
    done = on_two_ranks(home)
    assert (home / "1.json").exists(), done.stderr[-6000:]
    return done, *(json.loads((home / f"{rank}.json").read_text()) for rank in range(2))


pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the job has been tried on Linux alone")


def test_two_ranks_train_a_model_that_both_repair(job):
    done, first, second = job
    assert first["repaired"] == second["repaired"] == ["ddp-marked-ready-twice"]
    assert sum(first["losses"][-2:]) < sum(first["losses"][:2]) and first["weights"] == second["weights"]
    assert (done.stderr.count("[mend-p-tuning]"), done.stderr.count("[ddp-marked-ready-twice]")) == (1, 1)


def test_other_files_are_named_on_every_rank(job):
    _, first, second = job
    assert first["files"] == second["files"]
    assert first["files"][0] == "ranks-disagree" and first["files"][1].startswith("config.json is")
    assert "on rank 1" in first["files"][1]


def test_an_error_on_one_rank_stops_both(job):
    done, first, second = job
    assert first["one rank"] == second["one rank"] and first["one rank"][:2] == ["token-id-out-of-range", "rank 1"]
    assert first["in training"] == second["in training"]
    assert (first["in training"][0][:2], first["in training"][1]) == (["labels-all-masked", "rank 1"], 11)
    assert [done.stderr.count(f"error [{id}]") for id in ("token-id-out-of-range", "labels-all-masked")] == [1, 1]


def test_a_rank_that_calls_alone_goes_on(job):
    assert job[1]["alone"] == [] and "not every rank reached the pre-flight" in job[0].stderr


def test_other_versions_are_one_warning(job):
    assert (job[0].returncode, job[0].stderr.count(".post1 on rank 1")) == (0, 1)


def test_the_odd_rank_out_is_named_even_if_it_is_the_first():
    [odd] = disagreements([{"torch": "2.1"}, {"torch": "2.2", "peft": "0.4"}, {"torch": "2.2"}], "warning")
    assert odd.evidence.en == "torch is 2.1 on rank 0, and 2.2 elsewhere"


SHARDED_JOB = """
    import json, os, torch, transformers, glm_doctor
    from pathlib import Path
    from types import SimpleNamespace
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from support.training import batch
    from support.using import add_lora, load
    torch.distributed.init_process_group("gloo")
    glm_doctor.preflight()
    rank, seen, args = int(os.environ["RANK"]), {}, SimpleNamespace(fp16=False, bf16=False)
    model = add_lora(load(Path("int4")))

    os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_CPU_RAM_EFFICIENT_LOADING="true", FSDP_VERSION="2")
    for name in ("garbage", "meta"):
        lazy = transformers.AutoModelForCausalLM.from_pretrained("native")
        if rank:  # the worst that the loader's `torch.empty` can hold, and what it does with a quantized model
            lazy.to("meta") if name == "meta" else lazy.lm_head.weight.data.fill_(torch.nan)
        report = glm_doctor.preflight(lazy, args=args, batch=batch())
        seen[name] = [[found.id for found in report.findings], report.skipped, report.passed]

    glm_doctor.preflight(model, args=args)
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], 1e-2)
    watcher, seen["losses"] = glm_doctor.RunWatcher(model.train(), optimizer), []
    for _ in range(8):
        loss = model(**batch()).loss
        loss.backward(), optimizer.step(), optimizer.zero_grad(), watcher.step(loss)
        seen["losses"].append(loss.item())
    watcher.finish()
    Path(f"{rank}.json").write_text(json.dumps(seen))
    torch.distributed.destroy_process_group()
"""


@pytest.mark.skipif(installed("torch", "<2.13"), reason="its FSDP 2 is absent, or takes no integers")
def test_fsdp_with_weights_on_rank_0_alone_and_fsdp_2_on_int4(tmp_path):
    native().save_pretrained(tmp_path / "native")
    lay_out("glm2-int4", tmp_path / "int4")
    (tmp_path / "train.py").write_text(textwrap.dedent(SHARDED_JOB))
    done = on_two_ranks(tmp_path)
    assert (done.returncode, "a check of ours failed" in done.stderr) == (0, False), done.stderr[-6000:]
    seen = json.loads((tmp_path / "0.json").read_text())
    assert seen["garbage"][0] == seen["meta"][0] == []
    assert seen["meta"][1]["meta-tensor-copy"].startswith("rank 1:") and "meta-tensor-copy" not in seen["meta"][2]
    assert seen["losses"][-1] < seen["losses"][0] - 0.5
