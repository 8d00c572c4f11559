"""A repaired model's generation speed against the original's, on a stack where the original runs.

    python benchmarks/generation.py MODEL_FOLDER [--layers 2]

Both get the folder's real layer shapes, with fewer layers and the same random weights, in fp32 on the CPU.
It runs the folder's code.
"""

import argparse
import json
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import torch
import transformers

from glm_doctor_fixes.apply.journal import apply_plan
from glm_doctor_fixes.folder import read_files
from glm_doctor_fixes.plan import plan_repairs

NEW_TOKENS, ROUNDS = 16, 5


def copy_of(source, folder, repaired, **changes):
    """The model's folder without its weights, and with `changes` to those settings that its config has."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.bin", "*.safetensors", "*.index.json"))
    settings = json.loads((folder / "config.json").read_bytes())
    settings.update({name: value for name, value in changes.items() if name in settings})
    (folder / "config.json").write_text(json.dumps(settings))
    if repaired:
        apply_plan(folder, plan_repairs(read_files(folder)))
    return folder


def empty_model(folder):
    config = transformers.AutoConfig.from_pretrained(str(folder), trust_remote_code=True)
    auto = transformers.AutoModel if "AutoModel" in config.auto_map else transformers.AutoModelForCausalLM
    return auto.from_config(config, trust_remote_code=True).eval()


def build(source, folder, layers, repaired):
    model = empty_model(copy_of(source, folder, repaired, num_layers=layers, num_hidden_layers=layers)).float()
    torch.manual_seed(0)
    for _, parameter in sorted(model.named_parameters()):
        parameter.data.uniform_(-0.02, 0.02) if parameter.is_floating_point() else parameter.data.random_(-128, 128)
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        models = [build(options.folder, Path(scratch, f"copy{n}"), options.layers, repaired=n) for n in range(2)]
        tokenizer = transformers.AutoTokenizer.from_pretrained(str(Path(scratch, "copy1")), trust_remote_code=True)
    ids = tokenizer(["Tell me about the sea."], return_tensors="pt")["input_ids"]
    settings = {"max_length": ids.shape[1] + NEW_TOKENS, "do_sample": False}
    ways = {"generate": lambda model: model.generate(ids, **settings)}
    if hasattr(models[0], "stream_generate"):
        ways["stream_generate"] = lambda model: list(model.stream_generate(ids, **settings))[-1]
    for name, generate in ways.items():
        same = torch.equal(*map(generate, models))  # also the warm-up
        ratios = []
        for _ in range(ROUNDS):
            original, repaired = (seconds(generate, model) for model in models)
            ratios.append(original / repaired)
        print(
            f"{options.folder.name} {name}: {statistics.median(ratios):.2f}x the original's speed; same tokens: {same}"
        )


def seconds(generate, model):
    start = time.perf_counter()
    generate(model)
    return time.perf_counter() - start


if __name__ == "__main__":
    main()
