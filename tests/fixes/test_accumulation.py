"""Gradient accumulation beyond the journeys: other ways to train, and the models that no repair reaches."""

import sys
import types
import warnings

import peft
import pytest
import torch
import transformers

from glm_doctor.facts.environment import Environment, Interpreter, Kernels, Nvidia
from glm_doctor.facts.packages import Installation
from glm_doctor.facts.target import Target
from glm_doctor.probes.environment.packages import takes_label_count
from glm_doctor.signatures.model.training import TRAINER_SUMS_GRADIENTS
from glm_doctor.signatures.signature import UnknownError
from glm_doctor_fixes.libraries.installed import Installed
from support.journeys import assert_accumulation_changes_nothing, one_step
from support.using import assert_close, installed, load, prompt

needs_an_affected_release = pytest.mark.skipif(
    not installed("transformers", ">=4.46,<4.48"), reason="this Trainer averages by itself"
)


def sample(folder):
    return dict.fromkeys(("input_ids", "labels"), prompt(folder)[0])


@pytest.mark.parametrize("name", ["glm2", "baichuan"])
def test_full_training(model_folder, name):
    assert_accumulation_changes_nothing(lambda: load(model_folder(name)), sample(model_folder(name)))


def test_virtual_tokens(model_folder):
    folder, config = model_folder("glm2"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    assert_accumulation_changes_nothing(lambda: peft.get_peft_model(load(folder), config), sample(folder))


def test_classifier(model_folder):
    folder = model_folder("glm2")
    classifier = sys.modules[type(load(folder)).__module__].ChatGLMForSequenceClassification
    assert_accumulation_changes_nothing(
        lambda: classifier.from_pretrained(str(folder)).float(), {**sample(folder), "labels": torch.tensor(1)}
    )


@needs_an_affected_release
def test_a_loss_of_the_scripts_own_is_left_alone_with_a_warning(model_folder):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, num_items_in_batch=None):
            return model(**inputs).loss / self.args.gradient_accumulation_steps

    folder = model_folder("glm2")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="Trainer in transformers")
        whole, _ = one_step(load(folder), sample(folder), 1, Own)
    with pytest.warns(UserWarning, match="4 times too large"):
        parts, _ = one_step(load(folder), sample(folder), 4, Own)
    assert_close(parts, whole)


@pytest.mark.skipif(not installed("transformers", ">=4.46.2,<4.48"), reason="this Trainer allows for DeepSpeed")
def test_the_gradient_is_left_for_deepspeed_to_divide(model_folder):
    folder = model_folder("glm2")
    helper = sys.modules[f"{type(load(folder)).__module__.rpartition('.')[0]}.glm_doctor_modeling"]
    trainer = types.SimpleNamespace(
        args=types.SimpleNamespace(gradient_accumulation_steps=4), is_deepspeed_enabled=True
    )
    loss = torch.tensor(8.0, requires_grad=True)
    logged = helper._averaged(loss, {"training_step": trainer, "compute_loss": trainer})
    logged.backward()
    assert (logged.item(), loss.grad.item()) == (2, 1)


def sightings(site, release, model_type, **facts):
    for name, parameters in (("glm", "labels, **loss_kwargs"), ("gpt2", "labels")):
        (site / "transformers/models" / name).mkdir(parents=True, exist_ok=True)
        (site / f"transformers/models/{name}/modeling_{name}.py").write_text(f"def forward({parameters}): ...")
    python, kernels = Interpreter("python", "3.11.0", "linux", (str(site),)), Kernels(None, None, True, True)
    installation = Installation(takes_label_count=takes_label_count(Installed(python.path), [model_type]))
    environment = Environment(python, {"transformers": release}, None, Nvidia("absent"), None, kernels, installation)
    return list(
        TRAINER_SUMS_GRADIENTS.in_target(environment, Target("m", "model", "m", model_type=model_type, **facts))
    )


@pytest.mark.parametrize(
    ("release", "affected"),
    [
        ("4.45.2", []),
        ("4.46.0", ["gpt2"]),
        ("4.46.3", ["gpt2"]),
        ("4.47.0", ["glm", "gpt2"]),
        ("4.47.1", ["gpt2"]),
        ("4.48.0", ["glm"]),
        ("4.48.1", []),
    ],
)
def test_native_models_are_reported_where_they_are_affected(tmp_path, release, affected):
    assert [name for name in ("glm", "gpt2") if sightings(tmp_path, release, name)] == affected
    assert not sightings(tmp_path, release, "chatglm", code_files=("modeling_chatglm.py",))


def test_code_that_was_not_read_does_not_pass(tmp_path):
    with pytest.raises(UnknownError):
        sightings(tmp_path, "4.46.3", "qwen", unrecognised=("modeling_qwen.py",))
