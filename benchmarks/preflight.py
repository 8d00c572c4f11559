"""What the guard costs a job.

    python benchmarks/preflight.py [start] [model] [callback]

start     a process that calls `preflight()`, and one under `run`, against an empty one
model     `preflight(model)` on LoRA over a bf16 model of ChatGLM3-6B's size, which needs 13 GiB of RAM
callback  the time inside `DoctorCallback` as a share of Trainer's steps, on a model small enough to make that hard
"""

import statistics
import sys
import tempfile
import time

from processes import measure

ROUNDS = 7


def start():
    ways = {
        "empty": ["-c", "pass"],
        "preflight()": ["-c", "import glm_doctor; glm_doctor.preflight(raise_on_error=False)"],
        "run": ["-m", "glm_doctor", "run", sys.executable, "-c", "pass"],
        "import torch": ["-c", "import torch"],
    }
    rounds = [{name: measure(*arguments).seconds for name, arguments in ways.items()} for _ in range(ROUNDS)]
    added = {name: statistics.median(times[name] - times["empty"] for times in rounds) for name in ways}
    for name in ("preflight()", "run"):
        print(f"{name} adds {added[name]:.3f} s, {added[name] / added['import torch']:.2f} of importing torch")


def with_lora(model):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"]))


def model():
    import torch
    import transformers

    import glm_doctor

    config = transformers.LlamaConfig(vocab_size=65024, num_hidden_layers=28, intermediate_size=11008)
    with torch.device("meta"):
        large = transformers.LlamaForCausalLM(config).bfloat16()
    large.to_empty(device="cpu")
    for tensor in (*large.parameters(), *large.buffers()):
        tensor.data.fill_(0.01)
    large = with_lora(large)
    began = time.perf_counter()
    report = glm_doctor.preflight(large)
    first, began = time.perf_counter() - began, time.perf_counter()
    sum(weight.detach().sum() for weight in large.parameters())
    reading = time.perf_counter() - began
    size = sum(weight.numel() for weight in large.parameters())
    print(f"preflight(model), first call, {size / 1e9:.1f}B parameters, {len(report.passed)} checks passed:", end=" ")
    print(f"{first:.2f} s, {first / reading:.2f} of reading the weights once")


def callback():
    import torch
    import transformers

    import glm_doctor
    from glm_doctor.guard.callback import _Tap
    from glm_doctor.guard.updates import Updates

    spent = []

    def timed(function):
        def call(*args, **kwargs):
            began = time.perf_counter()
            result = function(*args, **kwargs)
            spent.append(time.perf_counter() - began)
            return result

        return call

    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1000, (64, 64))]
    # The callback also works in two hooks: on the model's forward pass, and on the optimizer's step.
    _Tap.__call__ = timed(_Tap.__call__)
    Updates._stepped = timed(Updates._stepped)
    for name, prepare in {"LoRA": with_lora, "full": lambda model: model}.items():
        doctor = glm_doctor.DoctorCallback()
        for event in filter(lambda event: event.startswith("on_"), vars(glm_doctor.DoctorCallback)):
            setattr(doctor, event, timed(getattr(doctor, event)))
        small = prepare(transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=1000, **sizes)))
        with tempfile.TemporaryDirectory() as out:
            args = transformers.TrainingArguments(
                out, max_steps=200, per_device_train_batch_size=4, report_to=[], save_strategy="no", disable_tqdm=True
            )
            trainer = transformers.Trainer(small, args, train_dataset=rows, callbacks=[doctor])
            trainer.remove_callback(transformers.PrinterCallback)
            spent.clear()
            began = time.perf_counter()
            trainer.train()
            whole = time.perf_counter() - began
        share = sum(spent) / (whole - sum(spent))
        print(f"callback, {name}: {sum(spent) / 200 * 1e6:.0f} us in a step of {whole / 200 * 1e3:.0f} ms, {share:.2%}")


if __name__ == "__main__":
    for part in (start, model, callback):
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            part()
