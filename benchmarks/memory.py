"""The estimates of `check` against measured peaks, for a native GLM with random weights.

python benchmarks/memory.py [--device cuda] [--length N] [--batch N] [--layers N] [--hidden N] [--vocabulary N]

On a CPU the peak is of anonymous memory. RSS would add the pages of the mapped checkpoint, which the system can drop.
On a GPU it is the peak of torch's tensors, and what the process holds on the card outside torch.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from processes import measure

from glm_doctor.facts import Workload
from glm_doctor.fit import estimate_need
from glm_doctor.probes.target.probe import probe_targets

BUILD = """
import sys, torch, transformers
folder, layers, hidden, vocabulary = sys.argv[1], *map(int, sys.argv[2:])
config = transformers.GlmConfig(
    num_hidden_layers=layers, hidden_size=hidden, intermediate_size=hidden * 27 // 8, num_attention_heads=hidden // 128,
    vocab_size=vocabulary, pad_token_id=0, eos_token_id=1,
)
transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
"""
JOB = """
import os, sys, peft, pynvml, torch, transformers
folder, job, device, bits, length, batch = *sys.argv[1:4], *map(int, sys.argv[4:])
quantized = {4: {"load_in_4bit": True}, 8: {"load_in_8bit": True}}.get(bits)
model = transformers.AutoModelForCausalLM.from_pretrained(
    folder, dtype=torch.float32 if bits == 32 else torch.bfloat16, device_map={"": device},
    quantization_config=quantized and transformers.BitsAndBytesConfig(**quantized),
)
if device == "cpu":
    for weight in model.parameters():  # out of the mapped file
        weight.data = weight.data.clone()
ids = torch.randint(2, 1000, (batch, length), device=device)
if quantized and job == "training":
    model = peft.prepare_model_for_kbit_training(model)
if job in ("training", "merging"):
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
if job == "inference":
    model.generate(ids, max_new_tokens=2, do_sample=False)
elif job == "merging":
    model.merge_and_unload().save_pretrained(folder + "-merged")
else:
    model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
    for _ in range(2):  # the second step has the optimizer's state too
        model.train()(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
if device == "cuda":
    pynvml.nvmlInit()
    users = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    [held] = (user.usedGpuMemory for user in users if user.pid == os.getpid())
    print(held - torch.cuda.memory_reserved() + torch.cuda.max_memory_allocated())
"""


def peak_on_gpu(*arguments: object) -> int:
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return int(done.stdout.split()[-1])


def peak_anonymous(*arguments: object) -> int:
    child, peak = subprocess.Popen([sys.executable, *map(str, arguments)], stderr=subprocess.DEVNULL), 0
    while child.poll() is None:
        sizes = re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{child.pid}/status").read_text())
        peak = max(peak, *map(int, sizes), 0)
        time.sleep(0.005)
    assert child.returncode == 0
    return peak * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"layers": 10, "hidden": 2048, "vocabulary": 65024, "length": Workload.length, "batch": Workload.batch}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--at-once", type=int, default=1, help="so many jobs, if they fit together")
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    jobs = [(bits, job) for bits in (32, 16, 8, 4) for job in ("inference", "training") if on_gpu or bits != 8]
    jobs += [(bits, "full_training" if on_gpu else "merging") for bits in (32, 16)]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.at_once) as pool:
        folder = str(Path(scratch, "model"))
        measure("-c", BUILD, folder, options.layers, options.hidden, options.vocabulary)
        weights = probe_targets([folder])[0].weights
        assert weights and weights.size

        def peak_of(bits: int, job: str) -> int:
            arguments = "-c", JOB, folder, job, options.device, bits, options.length, options.batch
            return peak_on_gpu(*arguments) if on_gpu else peak_anonymous(*arguments)

        print("bits  job            estimate  measured  ratio")
        for (bits, job), peak in zip(jobs, pool.map(peak_of, *zip(*jobs))):
            estimate = getattr(estimate_need(weights.size, bits, Workload(options.length, options.batch)), job)
            print(f"{bits:4}  {job:13}  {estimate / 2**30:8.2f}  {peak / 2**30:8.2f}  {estimate / peak:5.2f}")


if __name__ == "__main__":
    main()
