"""Trainer jobs under DeepSpeed and FSDP on CPU ranks, and the same jobs in one process.

Under torchrun, `main` runs each job of `jobs.json`, and leaves what it saw in a folder of the job's name.
"""

import json
import os
import sys
import traceback
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import peft
import torch
import transformers

import glm_doctor
from glm_doctor_quant.partitions import gathered, is_partitioned

from .training import losses, on_two_ranks
from .using import add_lora, load_as_saved, load_tokenizer, logits

# tests/run.py puts it in a folder of its own, since the libraries and our checks act on its presence.
DEEPSPEED = Path(sys.prefix, "deepspeed")
NEW_ROWS = 3


class Job(NamedTuple):
    # zero2, zero3, fsdp1 or fsdp2, and options such as `-bf16`. With `-lazy`, FSDP's rank 0 alone loads the weights.
    engine: str
    model: str
    steps: str  # what the script does between loading and training, joined by `+`

    def __str__(self):
        return "_".join(self)

    @property
    def folder(self):
        """Its code is changed, and transformers would give that code to another test's folder of the same name."""
        return f"sharded-{self.model}"


def rows_for(folder):
    """One step takes them all, however many ranks share them."""
    start = load_tokenizer(folder)("my box")["input_ids"]
    rows = [torch.tensor([*start, *range(first, first + 6)]) for first in (20, 30, 40, 50)]
    return [{"input_ids": ids, "labels": ids} for ids in rows]


def prepared(folder, steps):
    steps = steps.split("+")
    config = transformers.AutoConfig.from_pretrained(str(folder), trust_remote_code=True)
    if "prefix" in steps:
        config.pre_seq_len = 4
    torch.manual_seed(0)
    config.torch_dtype, config.use_cache = torch.float32, False
    model = load_as_saved(folder, config=config, torch_dtype=torch.float32)
    if not is_partitioned(next(model.parameters())):
        model.float()  # ChatGLM-6B builds its layers in fp16, whatever it is asked
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):  # the ranks would draw otherwise than one process
            module.p = 0.0
    if "resize" in steps:
        rows = model.resize_token_embeddings().num_embeddings
        model.resize_token_embeddings(rows + NEW_ROWS)
    if "quantize" in steps:
        model = model.quantize(4)
    if "spoil" in steps:
        with gathered(model.parameters(), to_change=True):
            model.transformer.prefix_encoder.embedding.weight.data[-1, -1] = 1e30
    if "prompt" in steps:
        return peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    if "lora" in steps:
        head = next(name for name, _ in model.named_modules() if name.endswith(("lm_head", "output_layer")))
        model = add_lora(model, modules_to_save=[head.rpartition(".")[2]] if "head" in steps else None)
    if "own-state" in steps:  # as many scripts of 2023 have it
        whole = model.state_dict
        model.state_dict = lambda *args, **kwargs: whole(*args, **kwargs)
    return model


def arguments(out, steps, **settings):
    usual = {"max_steps": 6, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True, "report_to": []}
    # With so large an epsilon, Adam's step shows a gradient that is wrongly scaled, and hides rounding.
    adam = {"optim": "adamw_torch", "learning_rate": 1e-2, "adam_epsilon": 1e-2, "max_grad_norm": 0}
    adam |= {"learning_rate": 0.0} if "idle" in steps else {}
    asked = {"gradient_checkpointing": "recompute" in steps, "remove_unused_columns": False}
    asked |= {"save_strategy": "steps", "save_steps": 3} if "resume" in steps else {}
    return transformers.TrainingArguments(str(out), **usual | adam | asked | settings)


def is_drawn(name):
    return any(part in name for part in ("lora_", "prefix_encoder", "prompt_encoder"))


def in_one_process(home, job):
    """The job's losses and last logits, from the values that the ranks drew for its new weights."""
    folder, out = home / job.folder, home / str(job)
    model, rows = prepared(folder, job.steps), rows_for(folder)
    assert not model.load_state_dict(torch.load(out / "drawn.pt"), strict=False).unexpected_keys
    args = arguments(out, job.steps, per_device_train_batch_size=4)
    trainer = transformers.Trainer(model, args, train_dataset=rows)
    trainer.train()
    return losses(trainer), logits(model, rows[0]["input_ids"][None])


def as_saved(home, job):
    """The logits of what the ranks saved."""
    folder, saved = home / job.folder, home / str(job) / "saved"
    if (saved / "adapter_config.json").exists():
        base = prepared(folder, job.steps.replace("lora", "").replace("prompt", ""))
        model = peft.PeftModel.from_pretrained(base, str(saved))
    else:
        model = load_as_saved(saved, torch_dtype=torch.float32)
    return logits(model, rows_for(folder)[0]["input_ids"][None])


def engine_settings(engine):
    options = engine.split("-")[1:]
    if engine.startswith("zero"):
        zero = {"stage": int(engine[4]), "stage3_gather_16bit_weights_on_model_save": True}
        zero |= {"offload_param": {"device": "cpu"}} if "offload" in options else {}
        # By default small weights stay whole, and all of a tiny model's are small.
        zero |= {"stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
        sizes = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
        config = {"zero_optimization": zero, "train_batch_size": "auto", "bf16": {"enabled": "auto"}, **sizes}
        return {"deepspeed": config, "bf16": "bf16" in options}
    is_lazy = "lazy" in options
    # As `accelerate launch` sets them.
    os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_CPU_RAM_EFFICIENT_LOADING=str(is_lazy))
    config = {"version": int(engine[4]), "cpu_ram_efficient_loading": is_lazy, "sync_module_states": is_lazy}
    config |= {"state_dict_type": "FULL_STATE_DICT"} | ({"use_orig_params": False} if "flat" in options else {})
    return {"fsdp": "full_shard auto_wrap", "fsdp_config": config, "bf16": "bf16" in options}


def on_this_rank(job, seen, checkpoint=None):
    out, batches = Path(str(job)), 2 if "accumulate" in job.steps else 1
    sizes = {"per_device_train_batch_size": 2 // batches, "gradient_accumulation_steps": batches}
    args = arguments(out, job.steps, **sizes, **engine_settings(job.engine))
    model = prepared(Path(job.folder), job.steps)
    with gathered(model.parameters()):
        drawn = {name: weight.detach().clone() for name, weight in model.named_parameters() if is_drawn(name)}
    if args.should_save and not checkpoint:
        torch.save(drawn, out / "drawn.pt")
    rows = rows_for(Path(job.folder))
    trainer = transformers.Trainer(model, args, train_dataset=rows, callbacks=[glm_doctor.DoctorCallback()])
    seen["found"] += [found.id for found in glm_doctor.preflight(trainer, raise_on_error=False).findings]
    try:
        trainer.train(checkpoint)
    except glm_doctor.PreflightError as error:
        seen["stopped"] = error.report.errors[0].id
        return
    seen["losses"], seen["wrapper"] = losses(trainer), type(trainer.model_wrapped).__name__
    if "evaluate" in job.steps:
        seen["evaluated"] = [trainer.evaluate(rows)["eval_loss"] for _ in range(2)]
    trainer.save_model(str(out / "saved"))


def as_on_nccl(gather):
    """gloo writes where autograd sees it, and ends gathers in any order. DeepSpeed waits only for the last."""

    @torch.no_grad()
    def in_order(*args, **kwargs):
        if work := gather(*args, **kwargs):
            work.wait()
        return work

    return in_order


def take_the_cpu_for_a_card():
    """accelerate starts DeepSpeed and FSDP only on cards. Both run on a CPU, over gloo."""
    import accelerate
    from torch.distributed.fsdp._flat_param import FlatParamHandle

    os.environ.update(ACCELERATE_TORCH_DEVICE="cpu", DS_ACCELERATOR="cpu")
    accelerate.PartialState._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_GPU)
    accelerate.PartialState.wait_for_everyone = lambda self: torch.distributed.barrier()
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    torch.cpu.current_device = lambda: "cpu"
    FlatParamHandle.to_cpu = lambda self: nullcontext()  # it frees what it takes for the card's copy
    if any(job.engine.startswith("zero") for job in listed_jobs()):
        import deepspeed

        sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # which would compile for a minute
        torch.distributed.all_gather_into_tensor = as_on_nccl(torch.distributed.all_gather_into_tensor)
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False)


def run_jobs(home, jobs, under=()):
    """What each of the two ranks saw of each job. The models' folders are in `home`."""
    (home / "jobs.json").write_text(json.dumps(jobs))
    (home / "train.py").write_text("from support.sharded import main\nmain()\n")
    with mock.patch.dict(os.environ, PYTHONPATH=str(DEEPSPEED)):
        done = on_two_ranks(home, under)
    (home / "log").write_text(done.stderr)
    assert (done.returncode, "a check of ours failed" in done.stderr) == (0, False), done.stderr[-6000:]
    return {job: [json.loads((home / str(job) / f"{rank}.json").read_text()) for rank in range(2)] for job in jobs}


def listed_jobs():
    return [Job(*job) for job in json.loads(Path("jobs.json").read_text())]


def main():
    take_the_cpu_for_a_card()
    environment = dict(os.environ)
    for job in listed_jobs():
        Path(str(job)).mkdir(exist_ok=True)
        seen = {"found": []}
        try:
            on_this_rank(job, seen)
            if "resume" in job.steps:
                on_this_rank(job, seen, f"{job}/checkpoint-3")
        except Exception:
            seen["error"] = traceback.format_exc()
        Path(str(job), f"{os.environ['RANK']}.json").write_text(json.dumps(seen))
        os.environ.clear()
        os.environ.update(environment)
        transformers.integrations.deepspeed.unset_hf_deepspeed_config()
        torch.distributed.barrier()
    torch.distributed.destroy_process_group()
