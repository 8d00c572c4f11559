"""`glm-doctor merge` as a whole process: its time and its peak memory. The weights are random. Linux only.

    python benchmarks/merge.py [--layers 8]        against peft, on a native GLM of GLM-4-9B's widths
    python benchmarks/merge.py --chatglm FOLDER    ChatGLM2 or 3 at full size, from .bin shards to int4; then generate

The adapter has rank 16 on every linear layer. FOLDER needs code, config and tokenizer, and no weights; its code is run.
The files go in the temporary folder: 10 GB for the first, 17 GB for the second.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from glm_doctor_fixes.apply.atomic import flush_tree

RANK, LAYERS_A_SHARD = 16, 4
SIZE, INNER, KEYS, VOCABULARY = 4096, 13696, 256, 65024
PEFT = """
import sys, peft, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], torch_dtype=torch.bfloat16)
peft.PeftModel.from_pretrained(model, sys.argv[2]).merge_and_unload().save_pretrained(sys.argv[3])
"""
GENERATE = """
import sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=True)
model = transformers.AutoModel.from_pretrained(sys.argv[1], trust_remote_code=True).eval()
ids = tokenizer(["你好"], return_tensors="pt")["input_ids"]
assert model(ids).logits.isfinite().all()
assert model.generate(ids, min_new_tokens=4, max_new_tokens=4, do_sample=False).shape[1] == ids.shape[1] + 4
"""


def shapes(layers, native):
    """The tensors of each shard."""
    up, down = (2 * INNER, SIZE), (SIZE, INNER)
    block = {"input_layernorm.weight": (SIZE,), "post_attention_layernorm.weight": (SIZE,)}
    if native:
        prefix, ends = "model.layers", ("model.embed_tokens", "lm_head", "model.norm")
        biased = {f"self_attn.{letter}_proj": rows for letter, rows in zip("qkv", (SIZE, KEYS, KEYS))}
        others = {"self_attn.o_proj": (SIZE, SIZE), "mlp.gate_up_proj": up, "mlp.down_proj": down}
    else:
        prefix = "transformer.encoder.layers"
        ends = [
            f"transformer.{name}" for name in ("embedding.word_embeddings", "output_layer", "encoder.final_layernorm")
        ]
        biased = {"self_attention.query_key_value": SIZE + 2 * KEYS}
        others = {"self_attention.dense": (SIZE, SIZE), "mlp.dense_h_to_4h": up, "mlp.dense_4h_to_h": down}
    for name, rows in biased.items():
        block |= {f"{name}.weight": (rows, SIZE), f"{name}.bias": (rows,)}
    block |= {f"{name}.weight": shape for name, shape in others.items()}
    yield {f"{name}.weight": shape for name, shape in zip(ends, [(VOCABULARY, SIZE)] * 2 + [(SIZE,)])}
    for first in range(0, layers, LAYERS_A_SHARD):
        indices = range(first, min(first + LAYERS_A_SHARD, layers))
        yield {f"{prefix}.{index}.{name}": shape for index in indices for name, shape in block.items()}


def build(home, layers, code):
    import torch
    from safetensors.torch import save_file

    base, adapter = home / "base", home / "adapter"
    if code:
        shutil.copytree(code, base, ignore=shutil.ignore_patterns("*.bin", "*.safetensors", "*.index.json"))
    else:
        base.mkdir()
        config = {"model_type": "glm", "num_hidden_layers": layers, "vocab_size": VOCABULARY, "pad_token_id": 0}
        config |= {"torch_dtype": "bfloat16", "eos_token_id": 2, "tie_word_embeddings": False}
        (base / "config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    pool = (0.02 * torch.randn(9_999_991)).to(torch.float16 if code else torch.bfloat16)
    kind, places, lora, weights = "pytorch_model.bin" if code else "model.safetensors", {}, {}, 0
    for number, shard in enumerate(shapes(layers, native=not code)):
        state = {}
        for name, shape in shard.items():
            count = torch.Size(shape).numel()
            state[name] = torch.cat([pool] * (count // len(pool)) + [pool[: count % len(pool)]]).view(shape)
            places[name], weights = f"{number}-{kind}", weights + count
            if "norm" in name:
                state[name] += 1
            elif number and len(shape) == 2:
                key = f"base_model.model.{name.removesuffix('.weight')}"
                lora[f"{key}.lora_A.weight"] = 0.01 * torch.randn(RANK, shape[1])
                lora[f"{key}.lora_B.weight"] = 0.005 * torch.randn(shape[0], RANK)
        path = base / f"{number}-{kind}"
        torch.save(state, path) if code else save_file(state, path, {"format": "pt"})
    (base / f"{kind}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    adapter.mkdir()
    save_file(lora, adapter / "adapter_model.safetensors")
    targets = sorted({name.split(".")[-3] for name in lora})
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": RANK, "lora_alpha": 32, "target_modules": targets}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    print(f"{weights / 1e9:.1f} B parameters", flush=True)


class Run(NamedTuple):
    seconds: float
    late: float  # of those, spent waiting for the disk after the process ended
    own_work: float  # CPU seconds in the process's own code
    systems_work: float  # and in the system's: copying to and from the file cache, and handing out memory
    peak: float  # GiB


def measure(command, source, out):
    """The run, and what it printed. A child starts with its parent's peak, so this process imports no torch."""
    for path in source.iterdir():  # the run before may have pushed the input out of the file cache
        if path.is_file():
            with path.open("rb") as file:
                while file.read(1 << 20):
                    pass
    os.sync()
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        child = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        _, status, usage = os.wait4(child.pid, 0)
        ended = time.perf_counter()
        log.seek(0)
        assert status == 0, log.read()
        flush_tree(out)  # glm-doctor waits for the disk, so the others must too; but not for other programs' files
        flushed = time.perf_counter()
        return Run(
            flushed - start, flushed - ended, usage.ru_utime, usage.ru_stime, usage.ru_maxrss / 2**20
        ), log.read()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chatglm", type=Path, metavar="FOLDER")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        home, layers = Path(scratch), 28 if options.chatglm else options.layers or 8
        builder = multiprocessing.Process(target=build, args=(home, layers, options.chatglm))
        builder.start()
        builder.join()
        base, adapter, out = home / "base", home / "adapter", home / "merged"
        ours = [sys.executable, "-m", "glm_doctor", "merge", base, adapter, "--out", out]
        if options.chatglm:
            run, printed = measure([*ours, "--bits", 4], base, out)
            print(f"{printed}merge --bits 4: {run.seconds:.1f} s, {run.peak:.2f} GiB", flush=True)
            run, _ = measure([sys.executable, "-c", GENERATE, out], out, out)
            print(f"load and generate: {run.seconds:.1f} s, {run.peak:.2f} GiB")
            return
        ways = {
            "glm-doctor": ours,
            "peft": [sys.executable, "-c", PEFT, base, adapter, out],
            "cp": ["cp", "-r", base, out],
        }
        results = {name: [] for name in ways}
        for _ in range(options.rounds):
            for name, command in ways.items():
                results[name].append(measure(command, base, out)[0])
                shutil.rmtree(out)
    medians = {name: Run(*map(statistics.median, zip(*runs))) for name, runs in results.items()}
    for name, run in medians.items():
        print(
            f"{name:10} {run.seconds:5.1f} s ({run.late:4.1f} after its end)  {run.peak:5.2f} GiB  "
            f"CPU {run.own_work:4.1f} s own, {run.systems_work:4.1f} s system  "
            f"{medians['peft'].seconds / run.seconds:4.1f}x peft's speed"
        )


if __name__ == "__main__":
    main()
