"""Trainer's loss under label smoothing, against torch's own smoothed cross entropy."""

import sys

import peft
import pytest
import torch
import transformers
from transformers.trainer_pt_utils import LabelSmoother

from glm_doctor_fixes.folder import Folder, read_files
from glm_doctor_fixes.plan import open_defects
from support.journeys import add_lora, one_step
from support.models import NAMES, REAL, edit, lay_out
from support.using import assert_close, installed, load, prompt

SMOOTHING = 0.2


def smoothed(logits, labels):
    logits = logits.flatten(0, -2).float()
    return torch.nn.functional.cross_entropy(logits, labels.flatten(), label_smoothing=SMOOTHING).item()


def batch(folder):
    ids = prompt(folder)
    labels = ids.clone()
    labels[:, :2] = -100
    return {"input_ids": ids, "labels": labels}


def next_token_loss(model, inputs):
    logits = model.eval()(input_ids=inputs["input_ids"]).logits[:, -inputs["labels"].shape[1] :]
    return pytest.approx(smoothed(logits[:, :-1], inputs["labels"][:, 1:]), rel=1e-5)


def trainer_for(model, out, kind=transformers.Trainer):
    options = {"label_smoothing_factor": SMOOTHING, "predict_with_generate": True, "report_to": []}
    return kind(model.eval(), transformers.Seq2SeqTrainingArguments(str(out), **options))


def trainers_loss(model, inputs, out, kind=transformers.Trainer):
    return trainer_for(model, out, kind).compute_loss(model, dict(inputs)).item()


def classifier(folder):
    return sys.modules[type(load(folder)).__module__].ChatGLMForSequenceClassification.from_pretrained(folder).float()


@pytest.mark.parametrize("adapt", [lambda model: model, add_lora], ids=["plain", "lora"])
@pytest.mark.parametrize("name", [*NAMES, *REAL])
def test_the_labels_are_shifted(model_folder, tmp_path, name, adapt):
    model, inputs = adapt(load(model_folder(name))), batch(model_folder(name))
    assert trainers_loss(model, inputs, tmp_path) == next_token_loss(model, inputs)


def test_code_that_takes_shifted_labels_is_left_alone(tmp_path):
    def is_reported():
        return "smoothed-labels-not-shifted" in {found.id for _, found in open_defects(Folder(read_files(folder)))}

    folder = lay_out("glm2", tmp_path / "model")
    code = folder / "modeling_chatglm.py"
    edit(code, "loss=next_token_loss(logits, labels)", "loss=cross_entropy(logits[:, :-1].mT, labels[:, 1:])")
    assert is_reported()
    edit(code, "logits[:, :-1].mT, labels[:, 1:]", "logits.mT, labels")
    assert not is_reported()


def test_evaluation_that_generates(model_folder, tmp_path):
    model, inputs = load(model_folder("glm2")), batch(model_folder("glm2"))
    trainer = trainer_for(model, tmp_path, transformers.Seq2SeqTrainer)
    metrics = trainer.evaluate([{name: rows[0] for name, rows in inputs.items()}], max_length=40)
    assert metrics["eval_loss"] == next_token_loss(model, inputs)


@pytest.mark.parametrize("name", ["glm2", *REAL])
def test_virtual_tokens(model_folder, tmp_path, name):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    model, inputs = peft.get_peft_model(load(model_folder(name)), config), batch(model_folder(name))
    if installed("transformers", ">=4.38") and not hasattr(model.base_model, "model"):
        with pytest.raises(ValueError, match="label smoothing with peft's prompt methods"):
            trainers_loss(model, inputs, tmp_path)
    else:
        assert trainers_loss(model, inputs, tmp_path) == next_token_loss(model, inputs)


@pytest.mark.filterwarnings("error:Trainer in transformers")
@pytest.mark.parametrize("kind", ["plain", "lora", "classifier"])
def test_accumulation_changes_nothing(model_folder, kind):
    folder = model_folder("glm2")
    sample = {name: rows[0] for name, rows in batch(folder).items()}
    if kind == "classifier":
        sample["labels"] = torch.tensor(1)

    def step(steps):
        torch.manual_seed(0)
        model = classifier(folder) if kind == "classifier" else load(folder)
        return one_step(add_lora(model) if kind == "lora" else model, sample, steps, label_smoothing_factor=SMOOTHING)

    (whole, loss), (parts, logged) = step(1), step(4)
    assert_close(parts, whole)
    assert logged == pytest.approx(loss, rel=1e-4)
    if kind != "classifier":
        assert loss == next_token_loss(load(folder), batch(folder))


def test_a_classifier_is_not_shifted(model_folder, tmp_path):
    model, ids, labels = classifier(model_folder("glm2")).eval(), prompt(model_folder("glm2")), torch.tensor([1])
    expected = smoothed(model(input_ids=ids).logits, labels)
    assert trainers_loss(model, {"input_ids": ids, "labels": labels}, tmp_path) == pytest.approx(expected, rel=1e-5)


def test_a_script_that_shifts_by_itself_is_left_alone(model_folder, tmp_path):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs):
            return self.label_smoother([model(inputs["input_ids"]).logits[:, :-1]], inputs["labels"][:, 1:])

    model, inputs = load(model_folder("glm2")), batch(model_folder("glm2"))
    assert trainers_loss(model, inputs, tmp_path, Own) == next_token_loss(model, inputs)


def test_another_model_is_left_alone(model_folder, tmp_path):
    inputs = batch(model_folder("glm2"))
    trainers_loss(load(model_folder("glm2")), inputs, tmp_path)
    config = transformers.BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, vocab_size=70000)
    model = transformers.BertForMaskedLM(config)
    trainer = trainer_for(model, tmp_path)
    expected = smoothed(model(inputs["input_ids"]).logits, inputs["labels"])
    assert trainer.compute_loss(model, inputs).item() == pytest.approx(expected, rel=1e-5)
    assert type(trainer.label_smoother) is LabelSmoother
