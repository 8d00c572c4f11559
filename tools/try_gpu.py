"""Try glm-doctor on this machine's NVIDIA card, in under ten minutes and with no network.

    python tools/try_gpu.py [--out FOLDER]

It records the machine's facts as test data, runs the tests that use a GPU, and times the kernels. Install the project
with the extras `ml` and `test` first.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import torch

PROJECT = Path(__file__).resolve().parents[1]
TESTS = (
    "tests/quant/test_gpu_kernels.py",
    "tests/fixes/test_journeys.py::test_repaired_model",
    "tests/fixes/test_accumulation.py",
    "tests/guard/test_callback.py",
    "tests/guard/test_healthy_jobs.py",
    "tests/guard/test_rehearse.py",
    "tests/checkpoint/test_glm_types.py",
)
LAYERS = (("4", "32"), ("4", "0"), ("8", "0"))  # the bits and the group size, where 0 is one scale a row
MEMORY_OF_A_WORKER = 3 * 2**30


def run(*arguments, **options):
    environment = os.environ | {"GLM_DOCTOR_TEST_DEVICE": "cuda", "HF_HUB_OFFLINE": "1"}
    return subprocess.run([sys.executable, *arguments], cwd=PROJECT, env=environment, **options)


def record(folder):
    """What `check --deep` saw. No path and no serial number is kept."""
    report = json.loads(run("-m", "glm_doctor", "check", "--deep", "--format", "json", stdout=subprocess.PIPE).stdout)
    seen = report["facts"]["environment"]
    cards = [{key: gpu[key] for key in ("name", "capability", "total_bytes")} for gpu in seen["nvidia"]["gpus"]]
    facts = {
        "driver": seen["nvidia"]["driver"],
        "cards": cards,
        "torch": seen["torch"],
        "packages": seen["packages"],
        "bitsandbytes_binaries": seen["kernels"]["bitsandbytes_binaries"],
        "trials": report["trials"],
    }
    name = re.sub(r"[^a-z0-9.]+", "-", f"{cards[0]['name']} torch {seen['torch']['version']}".lower())
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.json").write_text(json.dumps(facts, indent=1) + "\n", encoding="utf-8")
    print(f"Recorded {folder / name}.json", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=PROJECT / "tests/machines", help="for the machine's facts")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU; `glm-doctor check` says why")
    record(options.out)
    card = torch.cuda.get_device_properties(0)
    workers = max(1, min(os.cpu_count() or 1, 12, card.total_memory // MEMORY_OF_A_WORKER))
    statuses = [run("-m", "pytest", "-q", "--tb=short", "-n", str(workers), *TESTS).returncode]
    dtype = "bfloat16" if card.major >= 8 else "float16"
    for bits, group_size in LAYERS:
        layer = ("--dtype", dtype, "--bits", bits, "--group-size", group_size)
        statuses.append(run("benchmarks/layer.py", "--device", "cuda", *layer).returncode)
    sys.exit(max(statuses))


if __name__ == "__main__":
    main()
