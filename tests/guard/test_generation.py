"""The guard, in a script that generates or trains briefly. Its hooks stay, so all of it runs in one child."""

from pathlib import Path

from support.checkpoints import native_model
from support.models import edit_json
from support.using import run_python

JOB = """
import logging, os, torch, transformers, glm_doctor.guard
from transformers import AutoModelForCausalLM, LogitsProcessorList, Trainer, TrainingArguments
os.chdir(sys.argv[1])
ids = torch.tensor([[5, 9, 17]])

def load(name):
    return AutoModelForCausalLM.from_pretrained(name)

def end_the_turn(ids, scores):
    return scores.index_fill(1, torch.tensor([7]), 1e4)

def new_tokens(model, **options):
    processors = LogitsProcessorList([end_the_turn])
    count = model.generate(ids, max_new_tokens=5, logits_processor=processors, **options).shape[1] - 3
    assert len(processors) == 1
    return count

def sample():
    torch.manual_seed(0)
    return load("whole").generate(ids, max_new_tokens=8, do_sample=True, min_new_tokens=8, top_k=5)

assert new_tokens(load("lost")) == 5
unguarded = sample()
said = []
logging.getLogger("glm_doctor").addFilter(lambda record: said.append(record.getMessage()))
glm_doctor.guard.install_repairs()

def says(*words):
    assert len(said) == len(words) and all(word in line for word, line in zip(words, said)), said
    said.clear()

assert torch.equal(sample(), unguarded) and new_tokens(load("whole")) == 1
says()
model = load("lost")
assert new_tokens(model) == new_tokens(model) == 1 and model.generation_config.eos_token_id == 2
says("now also stops at <|user|>")
assert new_tokens(load("whole"), eos_token_id=2) == 5
says("went on after <|user|>")
model.lm_head.weight.data[3] = torch.nan
model.generate(ids, max_new_tokens=3)
says("non-finite-loss-or-logits")

def train(**options):
    arguments = TrainingArguments("out", save_strategy="no", report_to=[], disable_tqdm=True, **options)
    rows = [{"input_ids": [5, 9, 17], "labels": [5, 9, 17]}] * 16
    Trainer(load("whole"), arguments, train_dataset=rows, callbacks=[glm_doctor.DoctorCallback()]).train()

train(learning_rate=1e-2)
train(learning_rate=1e-6, max_steps=6)
says()
train(learning_rate=1e-6)
says("too-few-steps")
"""


def test_generation_and_a_short_run(tmp_path):
    tokens = {"2": "<|endoftext|>", "7": "<|user|>", "8": "<|observation|>"}
    for name, stops in (("whole", [2, 7, 8]), ("lost", 2)):
        folder = Path(tmp_path, name)
        native_model("llama", folder)
        edit_json(folder / "generation_config.json", eos_token_id=stops, _from_model_config=False)
        added = {id: {"content": token} for id, token in tokens.items()}
        edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added, eos_token="<|user|>", chat_template="x")
    run_python(JOB, tmp_path)
