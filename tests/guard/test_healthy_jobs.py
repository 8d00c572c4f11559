"""Unusual jobs that learn. The guard may warn of them, and must let each finish."""

import copy
from types import SimpleNamespace

import accelerate
import peft
import pytest
import torch
import transformers
from torch import nn

from glm_doctor import DoctorCallback, RunWatcher, preflight
from support.training import IDS, ROWS, batch, native, trainer
from support.using import DEVICE, add_lora, installed, load, run_python

PLAIN = SimpleNamespace(fp16=False, bf16=False)
MASKED = {"input_ids": IDS, "labels": torch.full_like(IDS, -100)}


@pytest.fixture(autouse=True)
def no_check_of_ours_fails(caplog):
    yield
    assert not [record for record in caplog.get_records("call") if "a check of ours failed" in record.getMessage()]


def lora(**options):
    return add_lora(native(), **{"target_modules": ["q_proj"], **options})


def weights(model, part=""):
    named = model.named_parameters()
    return {name: weight.detach().to("cpu", copy=True) for name, weight in named if part in name and not weight.is_meta}


def learns(run, part="", **options):
    """Whether the guarded run ends, with a change in the weights that have `part` in their names."""
    before = weights(run.model, part)
    run.add_callback(DoctorCallback())
    preflight(run)
    run.train(**options)
    after = weights(run.model, part)
    assert all(weight.isfinite().all() for name, weight in after.items() if "mask" not in name)
    return any(not torch.equal(after[name], weight) for name, weight in before.items())


def with_loss(loss):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return loss(model, inputs, self.state.global_step)

    return Own


def before_each_step(action):
    class Schedule(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            action(state.global_step)

    return Schedule()


def likelihood(model, ids):
    return model(input_ids=ids).logits.log_softmax(-1)[:, -1, 5].mean()


@pytest.mark.parametrize("decay", [0.0, 0.1])
def test_rewards_that_are_equal_at_first(tmp_path, decay):
    def policy(model, inputs, step):
        return -(step >= 8) * likelihood(model, inputs["input_ids"])

    def without_backward(model, inputs, step):
        return policy(model, inputs, step) if step >= 8 else torch.zeros((), device=DEVICE, requires_grad=True)

    for loss in (policy, without_backward):
        assert learns(trainer(lora(), tmp_path, kind=with_loss(loss), max_steps=10, weight_decay=decay), "lora_B")


@pytest.mark.parametrize("way", ["rate", "frozen", "optimizer", "detached"])
def test_lora_that_starts_late_while_the_head_learns(tmp_path, way):
    model = lora(modules_to_save=["lm_head"])
    late = [weight for name, weight in model.named_parameters() if "lora_" in name]
    head = [weight for name, weight in model.named_parameters() if weight.requires_grad and "lora_" not in name]
    optimizer = torch.optim.AdamW([{"params": head}, {"params": [] if way == "optimizer" else late}], 1e-2)
    hooks = []

    def schedule(step):
        if way == "rate":
            optimizer.param_groups[1]["lr"] = 1e-2 * (step >= 8)
        elif way == "frozen":
            for weight in late:
                weight.requires_grad = step >= 8
        elif way == "optimizer" and step == 8:
            optimizer.param_groups[1]["params"] += late
        elif way == "detached" and step == 0:
            hooks.append(model.base_model.model.model.norm.register_forward_hook(lambda _, __, out: out.detach()))
        elif way == "detached" and step == 8:
            hooks[0].remove()

    run = trainer(model, tmp_path, callbacks=[before_each_step(schedule)], optimizer=optimizer, max_steps=10)
    assert learns(run, "lora_B")


def test_a_rate_of_zero_for_a_long_time(tmp_path):
    model = lora()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 0.0)
    schedule = before_each_step(lambda step: optimizer.param_groups[0].update(lr=1e-2 * (step >= 12)))
    assert learns(trainer(model, tmp_path, callbacks=[schedule], optimizer=optimizer, max_steps=14))


def test_a_flat_warm_up_that_bf16_rounds_away(tmp_path):
    model = native().bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, weight_decay=0)
    run = trainer(model, tmp_path, optimizer=optimizer, max_steps=10)
    run.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 if step >= 8 else 1e-14)
    assert learns(run)


def test_a_model_that_is_unfrozen_bit_by_bit(tmp_path):
    model = native().requires_grad_(False)
    thaw = before_each_step(lambda step: (model.lm_head if step < 7 else model).requires_grad_())
    run = trainer(model, tmp_path, callbacks=[thaw], optimizer=torch.optim.AdamW(model.parameters()), max_steps=9)
    assert learns(run, "q_proj")


@pytest.mark.parametrize("when", ["before the step", "after the step"])
@pytest.mark.parametrize("starts_frozen", [True, False])
def test_another_layer_at_each_step(when, starts_frozen):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(9))).requires_grad_(False)
    model[0].requires_grad_(not starts_frozen)
    optimizer = torch.optim.AdamW(model.parameters())
    watcher = RunWatcher(model, optimizer)
    for layer in model:
        model.requires_grad_(False), layer.requires_grad_()
        before, loss = layer.bias.clone(), model(torch.ones(2)).sum()
        loss.backward(), optimizer.step(), optimizer.zero_grad()
        layer.requires_grad_(when == "before the step"), watcher.step(loss)
        assert not torch.equal(layer.bias, before)
    watcher.finish()


def test_an_optimizer_that_clears_the_gradients_as_it_steps():
    class Tidy(torch.optim.Optimizer):
        def step(self):
            model.bias.data -= model.bias.grad
            model.bias.grad.zero_()

    model = nn.Linear(2, 1)
    optimizer = Tidy([model.bias], {"lr": 1, "weight_decay": 0.1})
    watcher, first = RunWatcher(model, optimizer), model.bias.item()
    for _ in range(6):
        model(torch.ones(2)).sum().backward(), optimizer.step(), watcher.step()
    watcher.finish()
    assert model.bias.item() == pytest.approx(first - 6)


def test_an_optimizer_that_waits_for_its_turn_and_a_burst_of_nan():
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    watcher, first = RunWatcher(model, optimizer), model.bias.item()
    for step in range(150):
        loss = model(torch.ones(2)).sum() * (torch.nan if 130 <= step < 140 else 1)
        loss.backward()
        if step >= 120 and loss.isfinite():
            optimizer.step()
        optimizer.zero_grad(), watcher.step(loss)
    watcher.finish()
    assert model.bias.item() == pytest.approx(first - 2, abs=1e-4) and not model.weight._backward_hooks


def test_a_soft_prompt_outside_the_model():
    model, prompt = native(), nn.Parameter(torch.ones(1, 12, 32))
    optimizer = torch.optim.Adam([prompt], 1e-2)
    watcher = RunWatcher(model, optimizer)
    for _ in range(8):
        loss = model(inputs_embeds=prompt, labels=IDS[None]).loss
        loss.backward(), optimizer.step(), optimizer.zero_grad(), watcher.step(loss)
    watcher.finish()
    assert (prompt != 1).any()


@pytest.mark.skipif(installed("peft", "<0.13"), reason="it cannot save pruned ranks")
def test_adalora_that_prunes_a_layer_to_rank_0(tmp_path):
    schedule = {"init_r": 8, "target_r": 1, "tinit": 1, "tfinal": 3, "deltaT": 1, "total_step": 8}
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
    model = peft.get_peft_model(native(), peft.AdaLoraConfig(target_modules=targets, task_type="CAUSAL_LM", **schedule))

    class Allocate(transformers.TrainerCallback):
        def on_optimizer_step(self, args, state, control, **_):
            model.base_model.update_and_allocate(state.global_step)

    assert learns(trainer(model, tmp_path, callbacks=[Allocate()], max_steps=8, save_strategy="steps", save_steps=8))
    assert any(not weight.numel() for weight in peft.get_peft_model_state_dict(model).values())


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("IA3Config", {"feedforward_modules": []}),
        ("LoHaConfig", {}),
        ("LoKrConfig", {}),
        ("VeraConfig", {"r": 4}),
        ("LoraConfig", {"use_dora": True}),
        ("LoraConfig", {"target_modules": ["embed_tokens"]}),
    ],
)
@pytest.mark.skipif(installed("peft", "<0.13"), reason="it lacks most of them")
def test_other_methods_on_a_model_with_a_device_map(tmp_path, method, options):
    base = native()
    base.hf_device_map = {name: DEVICE for name, _ in base.named_parameters()}
    config = getattr(peft, method)(**{"target_modules": ["v_proj"], "task_type": "CAUSAL_LM", **options})
    run = trainer(peft.get_peft_model(base, config), tmp_path, save_strategy="steps", save_steps=6)
    assert preflight(run).findings == preflight().findings and learns(run)


def test_a_fresh_frozen_adapter_as_the_reference(tmp_path):
    model = lora()
    frozen = peft.LoraConfig(target_modules=["q_proj"], r=4, lora_alpha=8, lora_dropout=0.0, inference_mode=True)
    model.add_adapter("reference", frozen)
    model.set_adapter("default")
    for name, weight in model.named_parameters():
        weight.requires_grad = "lora_" in name and "default" in name

    def preference(model, inputs, step):
        with torch.no_grad():
            model.set_adapter("reference")
            reference = likelihood(model, inputs["input_ids"])
        model.set_adapter("default")
        return -nn.functional.logsigmoid(likelihood(model, inputs["input_ids"]) - reference)

    assert learns(trainer(model, tmp_path, kind=with_loss(preference)), "lora_B.default")
    assert preflight(lora(inference_mode=True)).errors == []


@pytest.mark.skipif(installed("peft", "<0.4"), reason="it does not say which keys it missed")
def test_a_reference_that_was_saved_new_and_loads_whole(tmp_path):
    lora().save_pretrained(tmp_path)
    script = """
        import glm_doctor, peft
        from support.training import native
        glm_doctor.preflight()
        report = glm_doctor.preflight(peft.PeftModel.from_pretrained(native(), sys.argv[1]))
        print([found.severity for found in report.findings if found.id == "adapter-loads-as-no-op"])
    """
    assert run_python(script, tmp_path).stdout.splitlines()[-1] == "['warning']"


class Wrapper(nn.Module):
    def __init__(self, loss, **parts):
        super().__init__()
        self.loss = loss
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, input_ids, labels):
        return {"loss": self.loss(self, input_ids, labels)}


def test_ids_that_the_model_hashes(tmp_path):
    model = Wrapper(lambda self, ids, labels: self.inner(ids % 128, labels=labels % 128).loss, inner=native())
    run = trainer(model, tmp_path, [{"input_ids": IDS + 10**6, "labels": IDS + 10**6}] * 4)
    assert "token-id-out-of-range" in preflight(run).passed and learns(run)


def test_a_small_head_on_a_quantized_base(model_folder, tmp_path):
    base = load(model_folder("glm2-int4")).requires_grad_(False)
    head = nn.Sequential(nn.Linear(128, 4), nn.ReLU(), nn.Linear(4, 1))
    model = Wrapper(lambda self, ids, _: self.head(self.base(ids).logits).square().mean(), base=base, head=head)
    assert learns(trainer(model, tmp_path), "head")
    model.base = add_lora(base)
    model.lora_gate = nn.Parameter(torch.ones(1))
    assert learns(trainer(model, tmp_path), "lora_B")


def test_full_fine_tuning_beside_lora(tmp_path):
    assert learns(trainer(lora().requires_grad_(), tmp_path), "mlp")


def test_a_head_added_after_the_device_map():
    model = native()
    model.hf_device_map = {"model": "cpu", "lm_head": "cpu"}
    model.value_head = nn.Linear(32, 1)
    assert preflight(model, args=PLAIN, batch=batch()).errors == []


def test_distillation_with_every_label_masked(tmp_path):
    teacher = native().requires_grad_(False)

    def distance(student, ids, labels):
        return (student(input_ids=ids, labels=labels).logits - 2 * teacher(ids).logits).square().mean()

    own_loss = with_loss(lambda model, inputs, _: distance(model, inputs["input_ids"], inputs["labels"]))
    assert learns(trainer(lora(), tmp_path, [MASKED] * 2, kind=own_loss, max_steps=12))
    model = Wrapper(lambda self, ids, labels: distance(self.student, ids, labels), student=lora())
    assert learns(trainer(model, tmp_path, [MASKED] * 2, max_steps=12))


@pytest.mark.parametrize("place", ["meta", "disk"])
def test_a_teacher_that_is_not_in_memory(tmp_path, place):
    teacher = native()
    if place == "meta":
        teacher.to("meta").requires_grad_(False)
        assert preflight(teacher).errors == []
    else:
        accelerate.disk_offload(teacher, str(tmp_path), torch.device("cpu"))
    model = Wrapper(lambda self, ids, labels: self.student(ids, labels=labels).loss, student=lora(), teacher=teacher)
    checked = preflight(model, args=PLAIN, batch=batch())
    assert (checked.errors, "no-gradient-path" in checked.passed) == ([], True)


def test_a_long_stretch_of_samples_with_no_label(tmp_path):
    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    rows = [MASKED] * 61 + ROWS[:1] + [MASKED] * 2
    assert learns(trainer(lora(), tmp_path, rows, kind=InOrder, max_steps=32))


def test_one_sample_that_gives_nan(tmp_path):
    def loss(self, ids, labels):
        return self.inner(ids, labels=labels).loss * (torch.nan if ids[0, 0] == IDS[0] else 1)

    checked = preflight(trainer(Wrapper(loss, inner=native()), tmp_path))
    assert {found.id: found.severity for found in checked.findings}["non-finite-loss-or-logits"] == "warning"


def test_masks_and_statistics_that_are_not_finite(tmp_path):
    model = native()
    model.register_buffer("mask", torch.full((4,), -torch.inf))
    model.register_buffer("best_loss", torch.tensor(torch.nan))
    model.banned_mask = nn.Parameter(torch.full((4,), -torch.inf), requires_grad=False)
    assert learns(trainer(model, tmp_path))


def test_a_prefix_that_starts_at_zero(model_folder, tmp_path):
    model = load(model_folder("glm2"), pre_seq_len=4)
    nn.init.zeros_(model.transformer.prefix_encoder.embedding.weight)
    assert learns(trainer(model, tmp_path), "prefix_encoder")


def test_evaluation_alone(tmp_path):
    model = native().requires_grad_(False).eval()
    assert preflight(model, batch=batch()).errors == []
    assert preflight(trainer(model, tmp_path, rows=None)).errors == []
    assert preflight(model, args=trainer(model, tmp_path, do_eval=True).args).errors == []


@pytest.mark.skipif(installed("transformers", ">=4.52") and installed("torch", "<2.6"), reason="it cannot resume")
def test_a_resumed_run_whose_last_steps_change_nothing(tmp_path):
    first = trainer(native(), tmp_path, save_strategy="steps", save_steps=2, max_steps=2)
    first.train()
    model, checkpoint = native(), str(tmp_path / "checkpoint-2")
    model.lm_head.weight.data.fill_(torch.nan)  # the checkpoint replaces it
    idle = with_loss(lambda model, inputs, _: torch.zeros((), device=DEVICE, requires_grad=True))
    run = trainer(model, tmp_path, callbacks=[DoctorCallback()], kind=idle, resume_from_checkpoint=checkpoint)
    assert "non-finite-loss-or-logits" in preflight(run).skipped
    run.train(checkpoint)
    assert run.state.global_step == 6 and torch.equal(model.lm_head.weight, first.model.lm_head.weight)


def test_a_loop_that_brings_its_own_autocast():
    model = native().bfloat16()
    model.lm_head.float()
    assert preflight(model.train(), batch=batch()).errors == []
    with torch.autocast(DEVICE, torch.bfloat16):
        assert model(**batch()).loss.isfinite()


def test_an_fp32_head_under_the_launchers_mixed_precision(monkeypatch):
    model, args = native().bfloat16(), SimpleNamespace(fp16=False, bf16=False)
    model.lm_head.float()
    assert [found.id for found in preflight(model, args=args).findings] == ["half-float-mismatch"]
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert preflight(model, args=args, batch=batch()).findings == []


def test_the_hooks_of_the_table_stay_while_the_model_runs(tmp_path):
    """DataParallel's threads share them, and another thread may be going through them."""
    model, counts = lora(), []
    table = model.get_input_embeddings()
    model.register_forward_pre_hook(lambda *_: counts.append(len(table._forward_pre_hooks)))
    model.register_forward_hook(lambda *_: counts.append(len(table._forward_pre_hooks)))
    trainer(model, tmp_path, callbacks=[DoctorCallback()], max_steps=2).train()
    assert counts == [1, 1, 0, 0]


def test_a_model_that_has_yet_to_move_to_the_gpu(monkeypatch):
    def needs_a_gpu(self, ids, labels):
        raise RuntimeError("\"addmm_impl_cpu_\" not implemented for 'Half'")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    checked = preflight(Wrapper(needs_a_gpu, inner=native().half()), batch=batch())
    assert (checked.errors, "addmm_impl_cpu_" in checked.skipped["no-gradient-path"]) == ([], True)


def test_each_rank_splits_its_own_replica(monkeypatch):
    model = native()
    model.hf_device_map = {"model": "cpu", "lm_head": "disk"}
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert preflight(model.train(), batch=batch()).errors == []
    monkeypatch.setenv("ACCELERATE_BYPASS_DEVICE_MAP", "true")
    assert preflight(model, args=PLAIN).errors == []


def test_a_copy_of_the_model_made_as_training_begins(tmp_path):
    model, copies = lora(), []
    keep = before_each_step(lambda step: copies.append(copy.deepcopy(model)))
    assert learns(trainer(model, tmp_path, callbacks=[keep], max_steps=2)) and copies[0](**batch()).loss.isfinite()
