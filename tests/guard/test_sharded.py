"""Trainer under real DeepSpeed and FSDP on two CPU ranks, started by `glm-doctor run`, against one process.

The quick jobs share one launch. With GLM_DOCTOR_TEST_MODELS there is a launch more for each engine and real model.
"""

import json
import sys

import pytest
import torch

from support.models import REAL, lay_out, repair
from support.sharded import DEEPSPEED, Job, as_saved, in_one_process, run_jobs
from support.training import doctor_command
from support.using import assert_close, installed

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or installed("transformers", "<5") or not DEEPSPEED.exists(),
    reason="tests/run.py installs DeepSpeed for the current stack on Linux",
)

PREFIX = Job("zero3", "glm2-int4", "prefix")
HEALTHY = [
    PREFIX,
    Job("zero3", "baichuan-once", "resize+evaluate"),
    Job("zero3", "glm2", "quantize+lora+recompute"),
    Job("zero2", "glm1", "resize"),
    Job("fsdp1", "glm2", "lora+own-state"),
    Job("fsdp2-lazy", "baichuan-once", "quantize+lora+evaluate"),
]
STOPPED = {
    Job("zero3", "glm2", "prefix+spoil"): "prefix-uninitialised",
    Job("zero3", "glm2", "lora+idle"): "weights-not-changing",
    Job("fsdp1", "glm2-int4", "lora"): "fsdp-quantized-dtype",
}
WRAPPERS = {"zero": "DeepSpeedEngine", "fsdp1": "FullyShardedDataParallel", "fsdp2": "FSDP"}


def launched(home, jobs):
    for name in {job.model for job in jobs}:
        repair(lay_out(name, home / name))
    return run_jobs(home, jobs, under=doctor_command("run"))


def assert_as_in_one_process(home, job, ranks):
    for seen in ranks:
        assert "error" not in seen, seen["error"]
        assert (seen["found"], seen.get("stopped")) == ([], None)
    assert any(job.engine.startswith(name) and ranks[0]["wrapper"].startswith(WRAPPERS[name]) for name in WRAPPERS)
    losses, logits = in_one_process(home, job)
    assert losses[-1] < losses[0]
    assert ranks[0]["losses"] == pytest.approx(losses, abs=1e-3)
    assert_close(as_saved(home, job), logits, 1e-2)
    if "evaluate" in job.steps:
        assert ranks[0]["evaluated"][1] == pytest.approx(ranks[0]["evaluated"][0])


def test_quick_jobs(tmp_path, subtests):
    """One test, so that pytest's workers do not each launch the ranks."""
    seen = launched(tmp_path, [*HEALTHY, *STOPPED])
    for job in HEALTHY:
        with subtests.test(str(job)):
            assert_as_in_one_process(tmp_path, job, seen[job])
    with subtests.test("a new prefix is drawn"):
        [prefix] = torch.load(tmp_path / str(PREFIX) / "drawn.pt").values()
        assert 0.8 < prefix.std() < 1.2
    for job, id in STOPPED.items():
        with subtests.test(str(job)):
            assert [rank.get("stopped", rank) for rank in seen[job]] == [id, id]


@pytest.mark.parametrize("engine", ["zero2", "zero3", "fsdp1", "fsdp2", "fsdp2-lazy"])
@pytest.mark.parametrize("name", REAL)
def test_real_code(tmp_path, subtests, name, engine):
    config = json.loads((REAL[name] / "config.json").read_bytes())
    has_prefix = "pre_seq_len" in "".join(path.read_text("utf-8") for path in REAL[name].glob("modeling*.py"))
    steps = ["lora+recompute+evaluate", *["prefix"] * has_prefix]
    if not config.get("quantization_bit"):
        steps += ["resize+evaluate", *["quantize+lora"] * (engine != "fsdp1")]
    elif engine == "fsdp1":
        pytest.skip("FSDP 1 takes no integers")
    for job, ranks in launched(tmp_path, [Job(engine, name, each) for each in steps]).items():
        with subtests.test(str(job)):
            assert_as_in_one_process(tmp_path, job, ranks)
