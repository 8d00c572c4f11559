"""The rules about library versions, held against the libraries that are installed."""

import re
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version

from support.checkpoints import IDS, native_model
from support.outcomes import WORKS, outcome_of
from support.sites import Venv, install
from support.using import found, load_as_saved


def stated_floor(file, pattern):
    path = Path(transformers.__file__).parent / file
    if not (match := path.exists() and re.search(pattern, path.read_text("utf-8"))):
        pytest.skip("this transformers states no such floor")
    return Version(match[1])


def just_below(floor):
    if floor.micro:
        return f"{floor.major}.{floor.minor}.{floor.micro - 1}"
    return f"{floor.major}.{floor.minor - 1}.9"


@pytest.mark.parametrize(
    ("id", "library", "pattern"),
    [
        ("accelerate-skew", "accelerate", r'ACCELERATE_MIN_VERSION = "([\d.]+)"'),
        ("bnb-reported-unavailable", "bitsandbytes", r'BITSANDBYTES_MIN_VERSION = "([\d.]+)"'),
        ("torch-too-old", "torch", r"Disabling PyTorch because PyTorch >= ([\d.]+)"),
    ],
)
def test_a_floor_is_the_one_that_transformers_states(tmp_path, monkeypatch, id, library, pattern):
    monkeypatch.chdir(tmp_path)  # or this project would be the target
    floor = stated_floor("utils/import_utils.py", pattern)

    def floors_named(release):
        env = Venv(tmp_path / release, transformers=version("transformers"), torch=None)
        for name, each in {"torch": version("torch"), library: release}.items():
            install(env.site, name, each)
        evidence = env.findings().get(id, {}).get("evidence", [])
        return [Version(named) for named in re.findall(r">= ?([\d.]+)", "\n".join(evidence))]

    assert floors_named(just_below(floor)) == [floor]
    assert floors_named(str(floor)) == []


def assert_predicted(id, journey, folder):
    outcome = outcome_of(journey, folder)
    assert outcome in (WORKS, id)
    assert (found(folder).get(id) in ("error", "warning")) == (outcome == id)


def load_with_and_without_a_map(folder):
    load_as_saved(folder)
    load_as_saved(folder, device_map={"": "cpu"})


def test_packed_weights_are_given_gradients_where_check_says_so(model_folder):
    folder = model_folder("glm2-int4", without=("own-quantization",))
    assert_predicted("integer-tensor-requires-grad", load_with_and_without_a_map, folder)


def test_bin_weights_are_refused_where_check_says_so(model_folder):
    assert_predicted("torch-load-cve-gate", load_as_saved, model_folder("glm2"))


def test_a_stack_that_trains_and_resumes_has_no_finding_against_its_versions(tmp_path):
    model = native_model("llama", tmp_path / "model")
    samples = [{"input_ids": IDS[0], "labels": IDS[0]}] * 2
    for steps, resume in ((1, None), (2, True)):
        args = transformers.TrainingArguments(str(tmp_path / "run"), max_steps=steps, save_steps=1, report_to=[])
        result = transformers.Trainer(model, args, train_dataset=samples).train(resume_from_checkpoint=resume)
        assert result.global_step == steps
    assert torch.ones(1).numpy().tolist() == [1]
    rules = {
        "accelerate-skew",
        "dependency-pin-violated",
        "library-skew",
        "numpy2-abi",
        "peft-transformers-skew",
        "torch-load-weights-only",
        "torch-too-old",
    }
    assert rules & found(tmp_path / "model").keys() == set()
