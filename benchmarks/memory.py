"""The estimates of `check` against measured peaks, for a native GLM with random weights on the CPU.

python benchmarks/memory.py [--layers N] [--hidden N] [--vocabulary N]

The peak is of anonymous memory. RSS would add the pages of the mapped checkpoint, which the system can drop.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from processes import measure

from glm_doctor.fit import TOKENS, estimate_need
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
import sys, peft, torch, transformers
folder, job, bits, tokens = *sys.argv[1:3], *map(int, sys.argv[3:])
quantized = transformers.BitsAndBytesConfig(load_in_4bit=True) if bits == 4 and job != "merging" else None
dtype = torch.float32 if bits == 32 else torch.bfloat16
model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, quantization_config=quantized)
for weight in model.parameters():  # out of the mapped file
    weight.data = weight.data.clone()
ids = torch.randint(2, 1000, (1, tokens))
if job == "inference":
    model.generate(ids, max_new_tokens=2, do_sample=False)
    sys.exit()
if quantized:
    model = peft.prepare_model_for_kbit_training(model)
model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
if job == "merging":
    model.merge_and_unload().save_pretrained(folder + "-merged")
    sys.exit()
model.gradient_checkpointing_enable({"use_reentrant": False})
model.train()(input_ids=ids, labels=ids).loss.backward()
torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad]).step()
"""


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
    for name, default in (("layers", 10), ("hidden", 2048), ("vocabulary", 65024)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = str(Path(scratch, "model"))
        measure("-c", BUILD, folder, options.layers, options.hidden, options.vocabulary)
        weights = probe_targets([folder])[0].weights
        assert weights and weights.size
        print("bits  job        estimate  measured  ratio")
        for bits in (32, 16, 4):
            for job in ("inference", "training", "merging")[: 2 if bits == 4 else 3]:
                estimate = getattr(estimate_need(weights.size, bits), job)
                peak = peak_anonymous("-c", JOB, folder, job, bits, TOKENS)
                print(f"{bits:4}  {job:9}  {estimate / 2**30:8.2f}  {peak / 2**30:8.2f}  {estimate / peak:5.2f}")


if __name__ == "__main__":
    main()
