"""`check` on a training run's output."""

import json
import math
import random

import pytest

from support.using import doctor, doctor_json

NAN = math.nan
OF_THE_LOSS = {"loss-is-zero", "loss-not-falling", "too-few-steps", "non-finite-loss-or-logits"}


def save(folder, losses, every=10, planned=None, epoch=3.0, **columns):
    history = [
        {"step": (index + 1) * every, "loss": loss, **{name: values[index] for name, values in columns.items()}}
        for index, loss in enumerate(losses)
    ]
    steps = len(losses) * every
    folder.mkdir(parents=True, exist_ok=True)
    state = {"log_history": history, "global_step": steps, "max_steps": planned or steps, "epoch": epoch}
    (folder / "trainer_state.json").write_text(json.dumps(state))
    return folder


def noisy(curve, spread, count=200):
    draw = random.Random(0)
    return [curve(index / count) * draw.lognormvariate(0, spread) for index in range(count)]


def verdict(folder):
    return {one["id"]: one["severity"] for one in doctor_json("check", folder)["findings"] if one["id"] in OF_THE_LOSS}


@pytest.mark.parametrize(
    ("losses", "options", "expected"),
    [
        (noisy(lambda t: 1 + math.exp(-4 * t), 0.3), {}, {}),
        (noisy(lambda t: 1 + 2 * math.exp(-300 * t), 0.1), {}, {}),
        (noisy(lambda t: 2.2 - 0.2 * t, 0.05), {}, {}),
        ([2.0] * 8, {"eval_loss": [2, 1.9, 1.9, 1.9, 1.9, 1.9, 1.9, 1.9]}, {}),
        ([2, 1, 0.1, 0.001, 0.0001, 0, 0, 0], {}, {}),
        ([2, 1.5, 1.2, 1, 0.9], {"grad_norm": [NAN, NAN, 1, 1, NAN]}, {}),
        ([0, 0, -0.01, 0, 0, 0], {"reward": [1] * 6}, {}),
        ([0.6931, 0.693, 0.69, 0.691, 0.688], {"rewards/chosen": [0] * 5}, {}),
        ([0.69, 0.3, 0, 0, 0], {"rewards/chosen": [0] * 5, "grad_norm": [1, 1, 1e-4, 1e-5, 1e-5]}, {}),
        ([2.0, 2.0], {"planned": 1000}, {}),
        ([3.0, 1.0], {}, {}),
        ([2.0, 2.0], {"epoch": 0.01}, {"too-few-steps": "info"}),
        ([11.58, 11.56, 11.55], {"every": 5}, {"too-few-steps": "warning"}),
        (noisy(lambda t: 2, 0.03), {}, {"loss-not-falling": "warning"}),
        ([2, 2, 3, 7, 8, 8, 8, 8], {}, {"loss-not-falling": "warning"}),
        ([0.6931] * 6, {"rewards/chosen": [0] * 6}, {"loss-not-falling": "warning"}),
        ([0] * 6, {}, {"loss-is-zero": "error"}),
        ([2, 1.8, 1.7, 0, 0, 0], {}, {"loss-is-zero": "error"}),
        ([2, 1.8, 0, 0], {"grad_norm": [1, 1, NAN, NAN]}, {"non-finite-loss-or-logits": "error"}),
        ([2, 1.8, NAN, math.inf], {}, {"non-finite-loss-or-logits": "error"}),
        ([2, NAN, 1.2, 1, 0.9], {}, {"non-finite-loss-or-logits": "warning"}),
    ],
)
def test_a_curve(tmp_path, losses, options, expected):
    assert verdict(save(tmp_path, losses, **options)) == expected


def test_the_latest_checkpoint_is_drawn(tmp_path):
    save(tmp_path / "checkpoint-100", [2, 1.5, NAN, NAN])
    save(tmp_path / "checkpoint-20", [2, 1.5])
    text = doctor("check", tmp_path, "--format", "json").stdout
    [picture] = json.loads(text, parse_constant=pytest.fail)["pictures"]
    assert picture["values"] == {"10": 2, "20": 1.5, "30": "nan", "40": "nan"}
    assert "checkpoint-100/trainer_state.json" in picture["title"] and "|*" in doctor("check", tmp_path).output


def test_a_run_resumed_at_its_end_has_no_zero_loss(tmp_path):
    state = {"global_step": 80, "log_history": [{"step": 80, "train_loss": 0.0, "train_runtime": 0.1}]}
    (tmp_path / "trainer_state.json").write_text(json.dumps(state), "utf-16")
    assert verdict(tmp_path) == {}


@pytest.mark.parametrize("text", ['{"log_history": [{"lo', '{"log_history": 1}'])
def test_a_damaged_state_is_refused_only_if_there_is_nothing_else(tmp_path, text):
    (tmp_path / "trainer_state.json").write_text(text)
    result = doctor("check", tmp_path)
    assert result.exit_code == 2 and "trainer_state.json" in result.output
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert "loss-is-zero" in doctor_json("check", tmp_path)["skipped"]
