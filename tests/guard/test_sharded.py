"""Trainer under real DeepSpeed and FSDP on two CPU ranks, started by `glm-doctor run`, against one process.

The quick jobs share one launch. GLM_DOCTOR_TEST_SHARDING adds a launch for each engine with many more settings, and
GLM_DOCTOR_TEST_MODELS one for each real model.
"""

import os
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
    Job("zero3", "glm2-non-reentrant", "quantize+lora+head+recompute"),
    Job("zero2", "glm1", "resize"),
    Job("fsdp1", "glm2", "lora+own-state"),
    Job("fsdp2-lazy", "baichuan-once", "quantize+lora+evaluate"),
]
STOPPED = {
    Job("zero3", "glm2", "prefix+spoil"): "prefix-uninitialised",
    Job("zero3", "glm2", "lora+idle"): "weights-not-changing",
    Job("fsdp1", "glm2-int4", "lora"): "fsdp-quantized-dtype",
}
ENGINES = ("zero2", "zero3", "fsdp1", "fsdp2", "fsdp2-lazy")
WRAPPERS = {"zero": "DeepSpeedEngine", "fsdp1": "FullyShardedDataParallel", "fsdp2": "FSDP"}


def launched(home, jobs):
    for name, folder in {(job.model, home / job.folder) for job in jobs}:
        for path in lay_out(name, folder).glob("modeling*.py"):
            # At the corner of our models' ReLU, a last bit of rounding would change a whole gradient.
            path.write_bytes(path.read_bytes().replace(b".relu()", b".tanh()"))
        repair(folder)
    return run_jobs(home, jobs, under=doctor_command("run"))


def assert_as_in_one_process(home, job, ranks):
    for seen in ranks:
        assert "error" not in seen, seen["error"]
        assert (seen["found"], seen.get("stopped")) == ([], None)
    assert any(job.engine.startswith(name) and ranks[0]["wrapper"].startswith(WRAPPERS[name]) for name in WRAPPERS)
    losses, logits = in_one_process(home, job)
    assert losses[-1] < losses[0]
    if "bf16" in job.engine:
        assert ranks[0]["losses"] == pytest.approx(losses, rel=0.1)
    else:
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


def assert_all_healthy(home, jobs, subtests):
    for job, ranks in launched(home, [*filter(is_possible, jobs)]).items():
        with subtests.test(str(job)):
            assert_as_in_one_process(home, job, ranks)


def is_possible(job):
    """FSDP 1 takes no integers, and peft hangs under it while rank 0 saves a whole head."""
    if job.engine == "fsdp1-flat" and "prefix" in job.steps:  # it cannot flatten the prefix with frozen weights
        return False
    return not (job.engine.startswith("fsdp1") and any(word in str(job) for word in ("-int", "quantize", "head")))


@pytest.mark.skipif(not os.environ.get("GLM_DOCTOR_TEST_SHARDING"), reason="GLM_DOCTOR_TEST_SHARDING is not set")
@pytest.mark.parametrize("engine", [*ENGINES, "zero2-bf16", "zero3-bf16", "zero3-offload", "fsdp1-flat", "fsdp2-bf16"])
def test_more_settings(tmp_path, subtests, engine):
    scripts = [
        ("glm1", "lora+accumulate+resume"),
        ("glm2", "prefix+recompute+resume"),
        ("glm2-int8", "lora+resume"),
        ("glm4", "resize+lora+head"),
        ("glm2-non-reentrant", "lora+recompute"),
        ("baichuan-once", "accumulate+evaluate+resume"),
    ]
    if engine.startswith("fsdp1"):  # here Trainer resumes no model rightly under it, not even its own Llama
        scripts = [(name, steps.replace("+resume", "")) for name, steps in scripts]
    assert_all_healthy(tmp_path, [Job(engine, *script) for script in scripts], subtests)


@pytest.mark.parametrize("name", REAL)
def test_real_code(tmp_path, subtests, name):
    has_prefix = any(b"pre_seq_len" in path.read_bytes() for path in REAL[name].glob("modeling*.py"))
    steps = ["lora+recompute+evaluate", *["prefix"] * has_prefix]
    steps += [] if "-int" in name else ["resize+evaluate", "quantize+lora"]
    assert_all_healthy(tmp_path, [Job(engine, name, each) for engine in ENGINES for each in steps], subtests)
