"""Short Trainer runs, for the tests of the guard."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import torch
import transformers

from .using import DEVICE

IDS = torch.arange(10, 22)
ROWS = [{"input_ids": IDS + shift, "labels": IDS + shift} for shift in range(8)]


def batch(**changes):
    return {"input_ids": IDS[None].to(DEVICE, copy=True), "labels": IDS[None].to(DEVICE, copy=True), **changes}


def native(kind="Llama", **settings):
    """A tiny model of transformers' own."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "pad_token_id": 0}
    config = getattr(transformers, f"{kind}Config")(**sizes, num_attention_heads=2, **settings)
    return transformers.AutoModelForCausalLM.from_config(config).to(DEVICE)


def trainer(model, out, rows=ROWS, callbacks=(), optimizer=None, kind=transformers.Trainer, **settings):
    usual = {"max_steps": 6, "learning_rate": 1e-2, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    args = transformers.TrainingArguments(str(out), per_device_train_batch_size=2, report_to=[], **usual | settings)
    return kind(model, args, train_dataset=rows, callbacks=[*callbacks], optimizers=(optimizer, None))


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def doctor_command(*arguments):
    return [sys.executable, "-m", "glm_doctor", *map(str, arguments)]


def finished(command, **options):
    """Run a command whose Pythons can import `support`."""
    paths = filter(None, (os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **options.pop("env", {})}
    return subprocess.run(
        [*map(str, command)], capture_output=True, text=True, errors="replace", env=environment, timeout=240, **options
    )


def on_two_ranks(home, under=()):
    """Run `home`/train.py under torchrun, with gloo on loopback. `under` is a command that starts the launcher."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={port}"]
    interface = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "HF_MODULES_CACHE": str(home / "modules")}
    return finished([*under, sys.executable, *launcher, "train.py"], cwd=home, env=interface)
