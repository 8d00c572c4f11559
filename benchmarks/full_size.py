"""ChatGLM2-6B or ChatGLM3-6B at full size in int4, beside llama.cpp's Q4_0 of the same random weights. Linux only.

    python benchmarks/full_size.py MODEL_FOLDER --llama PROGRAMS --converter convert_hf_to_gguf.py [--no-avx512]

PROGRAMS is the folder of llama-bench and llama-quantize. With --no-avx512, give one that was built for AVX2.
MODEL_FOLDER needs code, config and tokenizer, and no weights; its code is run.
The two take turns, and a ratio is the median over those rounds. Above 1, ours is the faster.
It takes 12 GiB of RAM and 36 GB of disk.
"""

import argparse
import json
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import processes
from merge import build, measure

PROMPT_TOKENS, NEW_TOKENS, TRAINING_TOKENS = 512, 48, 512
DOCTOR = "-m", "glm_doctor"


def make_floats(options):
    build(options.work, options.layers, options.folder)
    path = options.work / "base" / "config.json"
    # llama.cpp's converter knows the tokenizer of both models only by this name.
    changes = {"num_layers": options.layers, "_name_or_path": "THUDM/chatglm3-6b"}
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))
    processes.measure(*DOCTOR, "fix", path.parent, "--apply")  # the converter loads the tokenizer


def convert_with_llama(options):
    """Seconds and peak GiB of both steps. Only the second waits for the disk, as the file between them is not kept."""
    base, floats = options.work / "base", options.work / "floats"
    with tempfile.TemporaryDirectory(dir=options.work) as out:
        floats.mkdir(exist_ok=True)
        between, target = floats / "f16.gguf", Path(out, "q4_0.gguf")
        first, _ = measure([sys.executable, options.converter, base, "--outtype=f16", "--outfile", between], base, base)
        second, _ = measure(
            [options.llama / "llama-quantize", between, target, "Q4_0", options.threads], floats, Path(out)
        )
        target.replace(options.work / target.name)
    between.unlink()
    return first.seconds + second.seconds, max(first.peak, second.peak)


def convert_with_doctor(options):
    base = options.work / "base"
    with tempfile.TemporaryDirectory(dir=options.work) as out:
        command = [sys.executable, *DOCTOR, "convert", base, "--to=gguf", "--bits=4", "--out", Path(out, "model.gguf")]
        run, _ = measure(command, base, Path(out))
    return run.seconds, run.peak


def conversion(options):
    rounds = [(convert_with_doctor(options), convert_with_llama(options)) for _ in range(options.rounds)]
    for name, runs in zip(("convert --to gguf --bits 4", "llama.cpp's convert and quantize"), zip(*rounds)):
        seconds, peaks = zip(*runs)
        print(f"{name}: {statistics.median(seconds):.1f} s, peak {max(peaks):.2f} GiB")
    show_ratio("conversion", [theirs[0] / ours[0] for ours, theirs in rounds])


def show_ratio(name, ratios):
    print(f"{name}: {statistics.median(ratios):.2f}x (from {min(ratios):.2f} to {max(ratios):.2f})", flush=True)


def llama_speed(options, prompt=0, new=0, depth=0):
    """Tokens a second, with llama-bench's own defaults."""
    settings = {"-m": options.work / "q4_0.gguf", "-t": options.threads, "-p": prompt, "-n": new, "-d": depth, "-r": 1}
    command = [options.llama / "llama-bench", "-o", "json", *(part for pair in settings.items() for part in pair)]
    [result] = json.loads(subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout)
    return result["avg_ts"]


def load(options, **settings):
    import transformers

    folder = str(options.work / "int4")
    return transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, **settings).eval()


def doctor_speeds(model, prompt, new):
    """Tokens a second: of the prompt until the first new token, and of the new tokens after that."""
    import torch

    times = [time.perf_counter()]

    def note_time(ids, scores):
        times.append(time.perf_counter())
        return scores

    ids = torch.arange(100, 100 + prompt)[None]
    model.generate(ids, max_new_tokens=new + 1, min_new_tokens=new + 1, do_sample=False, logits_processor=[note_time])
    assert len(times) == new + 2
    return prompt / (times[1] - times[0]), new / (times[-1] - times[1])


def generation(options):
    model = load(options, torch_dtype=options.dtype)
    for prompt in 1, PROMPT_TOKENS:  # llama-bench warms up too
        doctor_speeds(model, prompt, 2)
    names = "generation", f"a prompt of {PROMPT_TOKENS} tokens", "generation after that prompt"
    rounds = []
    for _ in range(options.rounds):
        short = doctor_speeds(model, 1, NEW_TOKENS)[1], llama_speed(options, new=NEW_TOKENS)
        their_prompt = llama_speed(options, prompt=PROMPT_TOKENS)
        prompt, long = doctor_speeds(model, PROMPT_TOKENS, NEW_TOKENS)
        rounds.append((short, (prompt, their_prompt), (long, llama_speed(options, 0, NEW_TOKENS, PROMPT_TOKENS))))
    for name, pairs in zip(names, zip(*rounds)):
        ours, theirs = map(statistics.median, zip(*pairs))
        show_ratio(f"{name}, {ours:.2f} against {theirs:.2f} tokens/s", [ours / theirs for ours, theirs in pairs])
    print(f"{model.dtype}, {options.threads} threads, peak {peak():.2f} GiB", flush=True)


def training(options):
    import peft
    import torch

    model = load(options, torch_dtype=torch.bfloat16)
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["query_key_value"])
    model = peft.get_peft_model(model, config).train()
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], 1e-3)
    ids, losses = torch.arange(100, 100 + TRAINING_TOKENS)[None], []
    for _ in range(2):
        start = time.perf_counter()
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(round(loss.item(), 2))
    took = time.perf_counter() - start
    print(f"LoRA, {TRAINING_TOKENS} tokens, checkpointed: {took:.1f} s a step, losses {losses}, peak {peak():.2f} GiB")


def peak():
    """Linux's own count: getrusage would include the parent's peak."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20


def settings_without_avx512():
    from layer import without_avx512

    return without_avx512()


def in_new_process(function, *arguments):
    """A child starts with its parent's peak, so this process imports no torch."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--llama", type=Path, required=True, metavar="PROGRAMS")
    parser.add_argument("--converter", type=Path, required=True)
    jobs = "conversion", "generation", "training"
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=jobs)
    parser.add_argument("--dtype", choices=("auto", "bfloat16", "float16", "float32"), default="auto")
    parser.add_argument("--no-avx512", action="store_true")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--work", type=Path, help="keep the models in this folder, and use those that are there")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(options.threads)
    if options.no_avx512:
        os.environ.update(in_new_process(settings_without_avx512))
    with tempfile.TemporaryDirectory() as scratch:
        options.work = work = options.work or Path(scratch)
        work.mkdir(exist_ok=True)
        if not (work / "base").exists():
            in_new_process(make_floats, options)
        if "conversion" in options.jobs:
            conversion(options)
        if not (work / "int4").exists():
            processes.measure(*DOCTOR, "quantize", work / "base", "--bits", 4, "--out", work / "int4")
        if "generation" in options.jobs:
            if not (work / "q4_0.gguf").exists():
                convert_with_llama(options)
            in_new_process(generation, options)
        if "training" in options.jobs:
            in_new_process(training, options)


if __name__ == "__main__":
    main()
