"""What a user does with a model, in plain transformers and peft calls."""

import json
import os
import subprocess
import sys
import textwrap
from importlib.metadata import version
from pathlib import Path

import peft
import torch
import transformers
from click.testing import CliRunner
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from glm_doctor.cli import main

TEXTS = ["the quick brown fox jumps", "my box"]
DEVICE = os.environ.get("GLM_DOCTOR_TEST_DEVICE", "cpu")


def installed(package, releases):
    return any(Version(version(package)).base_version in SpecifierSet(choice) for choice in releases.split("|"))


def bitsandbytes_runs_on_cpu():
    return installed("bitsandbytes", ">=0.46")


def load_tokenizer(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(str(folder), trust_remote_code=True)
    tokenizer.padding_side = "left"
    return tokenizer


def load_as_saved(folder, **options):
    auto_map = json.loads((folder / "config.json").read_bytes())["auto_map"]
    auto = transformers.AutoModel if "AutoModel" in auto_map else transformers.AutoModelForCausalLM
    return auto.from_pretrained(str(folder), trust_remote_code=True, **options)


def load(folder, **options):
    model = load_as_saved(folder, **options).float().eval()
    return model if DEVICE == "cpu" or "device_map" in options else model.to(DEVICE)


def prompt(folder):
    return load_tokenizer(folder)(TEXTS[:1], return_tensors="pt")["input_ids"].to(DEVICE)


@torch.no_grad()
def logits(model, ids):
    return model.eval()(input_ids=ids.to(DEVICE)).logits.float()


def assert_close(actual, expected, tolerance=1e-3):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0, check_device=False)


def add_lora(model, **options):
    target = "W_pack" if any(name.endswith("W_pack") for name, _ in model.named_modules()) else "query_key_value"
    options = {
        "task_type": "CAUSAL_LM",
        "r": 4,
        "lora_alpha": 8,
        "lora_dropout": 0.0,
        "target_modules": [target],
        **options,
    }
    return peft.get_peft_model(model, peft.LoraConfig(**options))


def randomise_lora(model):
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.2)
    return model


def train(model, ids, steps=5):
    optimizer, losses = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=1e-2), []
    for _ in range(steps):
        loss = model.train()(input_ids=ids, labels=ids).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def doctor(*arguments, input=None):
    """Run the command in this process."""
    return CliRunner().invoke(main, [*map(str, arguments)], input=input, catch_exceptions=False)


def doctor_json(*arguments, input=None):
    return json.loads(doctor(*arguments, "--format", "json", input=input).stdout)


def found(*arguments):
    """The severity of each id that `check` reports."""
    return {finding["id"]: finding["severity"] for finding in doctor_json("check", *arguments)["findings"]}


def run_python(code, *arguments):
    """Run `code` in a new process, for what changes a process for good. It can import `support`."""
    start = f"import sys; from pathlib import Path; sys.path.append({str(Path(__file__).parents[1])!r})\n"
    command = [sys.executable, "-c", start + textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-4000:]
    return done
