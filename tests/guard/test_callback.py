"""The callback and the watcher stop dead runs, and leave live ones the same to the last bit."""

import peft
import pytest
import torch
import transformers

from glm_doctor import DoctorCallback, PreflightError, RunWatcher, preflight
from support.training import IDS, ROWS, batch, losses, native, trainer
from support.using import add_lora, bitsandbytes_runs_on_cpu, installed, load

MASKED = {"input_ids": IDS, "labels": torch.full_like(IDS, -100)}


@pytest.fixture
def model(model_folder):
    torch.manual_seed(0)
    return add_lora(load(model_folder("glm2")))


def stopped(run):
    """The id that stops a run, and the step."""
    run.add_callback(DoctorCallback())
    with pytest.raises(PreflightError) as raised:
        run.train()
    return raised.value.report.errors[0].id, run.state.global_step


@pytest.mark.parametrize("kind", ["lora", "lora-int4", "qlora", "full", "p-tuning"])
def test_healthy_runs_are_bit_identical(model_folder, tmp_path, kind):
    if kind == "qlora" and not bitsandbytes_runs_on_cpu():
        pytest.skip("this bitsandbytes needs a GPU")

    def build():
        if kind == "qlora":
            settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
            native().save_pretrained(tmp_path / "base")
            base = transformers.AutoModelForCausalLM.from_pretrained(
                tmp_path / "base", quantization_config=settings, device_map={"": "cpu"}
            )
            return add_lora(peft.prepare_model_for_kbit_training(base), target_modules=["q_proj"], lora_dropout=0.3)
        if kind.startswith("lora"):
            return add_lora(load(model_folder(kind.replace("lora", "glm2"))), lora_dropout=0.3)
        return native("GPT2") if kind == "full" else load(model_folder("glm2"), pre_seq_len=4)

    def outcome(guarded):
        torch.manual_seed(0)
        model, seen = build(), []
        run = trainer(
            model, tmp_path, gradient_accumulation_steps=2, warmup_steps=2, callbacks=[DoctorCallback()] * guarded
        )
        if guarded:
            assert "trial" not in preflight(run).skipped
            preflight(model, batch=batch())
        model.register_forward_hook(lambda _, __, output: seen.append(output["loss"].item()))
        run.train()
        return seen, model.state_dict()

    (expected, weights), (actual, guarded_weights) = outcome(False), outcome(True)
    assert actual == expected and len(set(expected)) == 12
    torch.testing.assert_close(guarded_weights, weights, atol=0, rtol=0)


def overflow_from(model, call):
    calls = iter(range(1, 1000))
    head = model.base_model.model.transformer.output_layer
    head.register_forward_hook(lambda _, __, output: output * torch.inf if next(calls) >= call else output)
    return model


def test_a_nan_loss_that_trainer_logs_as_zero(model_folder, model, tmp_path):
    unguarded = trainer(overflow_from(add_lora(load(model_folder("glm2"))), 3), tmp_path)
    unguarded.train()
    assert losses(unguarded)[2:] == [0.0] * 4
    assert stopped(trainer(overflow_from(model, 3), tmp_path, logging_steps=500)) == ("non-finite-loss-or-logits", 3)


def test_a_nan_loss_that_the_script_computes_itself(model, tmp_path):
    class OwnLoss(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(input_ids=inputs["input_ids"]).logits.square().mean()

    assert stopped(trainer(overflow_from(model, 3), tmp_path, kind=OwnLoss)) == ("non-finite-loss-or-logits", 3)


@pytest.mark.skipif(installed("torch", "<2.3"), reason="its scaler needs a GPU")
@pytest.mark.parametrize(("overflows", "is_dead"), [(False, False), (True, True)])
def test_the_scalers_warm_up(overflows, is_dead):
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 1)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu", init_scale=2.0**32)
    watcher, scales = RunWatcher(model, optimizer), []
    if overflows:
        model.weight.register_hook(lambda gradient: gradient * torch.inf)

    def train():
        for _ in range(120):
            with torch.autocast("cpu", torch.float16):
                loss = model(torch.ones(8)).float().square().mean()
            optimizer.zero_grad(), scaler.scale(loss).backward(), scaler.step(optimizer), scaler.update()
            watcher.step(loss), scales.append(scaler.get_scale())

    if is_dead:
        with pytest.raises(PreflightError, match="weights-not-changing"):
            train()
    else:
        train()
    assert scales[10] == 2.0**21


def test_weights_that_do_not_change(model_folder, model, tmp_path):
    other = torch.optim.AdamW(add_lora(load(model_folder("glm2"))).parameters(), 1e-2)
    assert stopped(trainer(model, tmp_path, optimizer=other, max_steps=50)) == ("weights-not-changing", 5)
    assert stopped(trainer(model, tmp_path, learning_rate=0.0, max_steps=3)) == ("weights-not-changing", 3)


def test_a_run_that_cannot_be_judged_early_ends_in_the_error(model, tmp_path, caplog):
    class NoAdvantage(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return 0 * model(input_ids=inputs["input_ids"]).logits.mean()

    assert stopped(trainer(model, tmp_path, kind=NoAdvantage, max_steps=9)) == ("weights-not-changing", 9)
    assert stopped(trainer(model, tmp_path, learning_rate=0.0, max_steps=9)) == ("weights-not-changing", 9)
    assert caplog.text.count("warning [weights-not-changing]") == 2
    assert stopped(trainer(model, tmp_path, [MASKED] * 99, max_steps=12)) == ("labels-all-masked", 12)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD])
def test_decay_does_not_hide_gradients_that_are_all_zero(tmp_path, kind):
    model = add_lora(native(), target_modules=["q_proj"], lora_alpha=0)
    optimizer = kind(model.parameters(), 1e-2, weight_decay=0.1)
    assert stopped(trainer(model, tmp_path, optimizer=optimizer, max_steps=7)) == ("weights-not-changing", 7)


def test_a_run_that_ends_in_its_warm_up_is_stopped_only_on_proof(model, tmp_path):
    other = torch.optim.AdamW(native().parameters())
    assert stopped(trainer(model, tmp_path, optimizer=other, max_steps=3, warmup_steps=9))[0] == "weights-not-changing"
    assert stopped(trainer(model, tmp_path, learning_rate=0.0, max_steps=1)) == ("weights-not-changing", 1)
    assert trainer(model, tmp_path, max_steps=1, warmup_steps=9, callbacks=[DoctorCallback()]).train().global_step == 1


@pytest.mark.parametrize(("warmup_steps", "last_step"), [(0, 5), (4, 10)])
def test_updates_that_rounding_loses(tmp_path, warmup_steps, last_step):
    model = native().bfloat16().requires_grad_(False)
    model.model.norm.requires_grad_()  # all ones, whose neighbours in bf16 are 0.004 away
    run = trainer(model, tmp_path, learning_rate=1e-4, warmup_steps=warmup_steps, max_steps=50)
    assert stopped(run) == ("weights-not-changing", last_step)


def test_a_loss_that_was_made_to_require_a_gradient(model, tmp_path):
    class Detached(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss.requires_grad_()

    model.base_model.model.transformer.register_forward_hook(lambda _, __, output: (output[0].detach(), output[1]))
    assert stopped(trainer(model, tmp_path, kind=Detached, max_steps=50)) == ("no-gradient-path", 5)


def test_a_loss_that_overflows_for_good_while_its_steps_are_skipped():
    model = torch.nn.Linear(2, 1)
    watcher = RunWatcher(model, torch.optim.SGD(model.parameters(), 0.1))
    with pytest.raises(PreflightError, match="non-finite-loss-or-logits"):
        for _ in range(99):
            watcher.step(torch.nan)
    assert watcher.steps == 25


def test_a_warm_up_too_slow_for_bf16_weights_is_alive(tmp_path):
    model = native().bfloat16()
    before = model.lm_head.weight.clone()
    trainer(model, tmp_path, learning_rate=1e-12, warmup_steps=99, max_steps=12, callbacks=[DoctorCallback()]).train()
    assert torch.equal(model.lm_head.weight, before)


def test_lora_cut_off_while_the_head_trains(model_folder, tmp_path):
    model = add_lora(load(model_folder("glm2", without=("keep-gradient-path",))), modules_to_save=["output_layer"])
    model.base_model.model.transformer.gradient_checkpointing = True
    assert stopped(trainer(model, tmp_path, max_steps=50)) == ("no-gradient-path", 5)


def test_autocast_around_the_whole_loop(model, tmp_path):
    with torch.autocast("cpu", torch.bfloat16):
        assert stopped(trainer(model, tmp_path)) == ("whole-loop-autocast", 2)


def test_autocast_around_each_step_of_a_hand_written_loop(model):
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    watcher, seen = RunWatcher(model, optimizer), []
    for _ in range(8):
        with torch.autocast("cpu", torch.bfloat16):
            seen.append(model(**batch()).loss)
            optimizer.zero_grad(), seen[-1].backward(), optimizer.step(), watcher.step(seen[-1])
    watcher.finish()
    assert seen[-1] < seen[0] - 0.5


def test_masked_labels(model, tmp_path, caplog):
    assert stopped(trainer(model, tmp_path, [MASKED] * 8, max_steps=50)) == ("labels-all-masked", 10)
    caplog.clear()
    trainer(model, tmp_path, [MASKED] * 6 + ROWS[:2], max_steps=12, callbacks=[DoctorCallback()]).train()
    assert caplog.text.count("[labels-all-masked]") == 1


def test_a_line_in_chinese_is_all_chinese(model, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("glm_doctor.guard.messages.settings.language", "zh")
    with pytest.raises(PreflightError, match=r"^错误 \[labels-all-masked\] \w+（第 1 步：仅有的一步没有任何标签）。\w"):
        trainer(model, tmp_path, [MASKED] * 2, max_steps=1, callbacks=[DoctorCallback()]).train()
    assert "glm-doctor: 警告 [labels-all-masked]" in caplog.text


def test_ids_beyond_the_vocabulary(model, tmp_path):
    assert stopped(trainer(model, tmp_path, [{"input_ids": IDS + 200, "labels": IDS}])) == ("token-id-out-of-range", 0)


def test_the_first_saved_adapter(model, tmp_path):
    class SavesAdapter(transformers.TrainerCallback):  # as scripts did before Trainer knew peft
        def on_save(self, args, state, control, **_):
            model.save_pretrained(f"{args.output_dir}/checkpoint-{state.global_step}/adapter_model", state_dict=weights)

    def run(name):
        return trainer(model, tmp_path / name, callbacks=[SavesAdapter()], save_strategy="steps", save_steps=2)

    healthy, weights = run("healthy"), None
    healthy.add_callback(DoctorCallback())
    healthy.train()
    assert not model._forward_hooks and not model._forward_pre_hooks
    weights = {name: value[:0] for name, value in model.state_dict().items()}  # as ZeRO-3 leaves them
    assert stopped(run("empty")) == ("adapter-weights-empty", 2)


def test_a_fault_of_ours_stops_nothing(model, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("glm_doctor.guard.losses.Losses.after_step", lambda *_: 1 / 0)
    run = trainer(model, tmp_path, callbacks=[DoctorCallback()])
    run.train()
    assert (len(losses(run)), caplog.text.count("ZeroDivisionError")) == (6, 1)
