"""Failures that a training run's loss shows. A loss is noisy, so only what cannot be healthy is an error."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import takewhile

from glm_doctor_quant.common.text import Text

from ...facts.environment import Environment
from ...facts.target import Target
from ...facts.training import TrainingRun
from ...findings import Curve, Severity
from ..needs import Need
from ..signature import Sighting, error_if, signature_list

HAS_RUN = Need(
    lambda environment, target: target.training,
    Text("no target has a readable trainer_state.json", "目标中没有可读取的 trainer_state.json"),
    leaves_a_gap=False,
)
HAS_CURVE = Need(
    lambda environment, target: target.training and len(target.training.losses) >= FEWEST_POINTS,
    Text("the loss was logged too seldom; lower `logging_steps`", "记录的 loss 太少；请调小 `logging_steps`"),
)
SIGNATURES, define = signature_list(area="run", target_needs=(HAS_RUN, HAS_CURVE))

FEWEST_POINTS = 4
FEW_STEPS = 50
HARDLY, CLEARLY = 0.02, 0.1  # shares of the first loss
CONVERGED = 0.05  # Trainer rounds the loss, so one that is below this can reach 0 by itself
LOSS = Text("The loss of {name} at each step, from {source}:", "{name} 每一步的 loss（来自 {source}）：")
NOT_FINITE = Text("{source}: the loss is not finite from step {step} on", "{source}：从第 {step} 步起 loss 不是有限值")
RECOVERED = Text(
    "{source}: the loss is not finite at step {step}, and recovers",
    "{source}：第 {step} 步的 loss 不是有限值，之后恢复",
)
NO_GRADIENT = Text(
    "{source}: the gradient is not finite from step {step} on", "{source}：从第 {step} 步起梯度不是有限值"
)
ZERO = Text("{source}: the loss is 0 from step {step} on", "{source}：从第 {step} 步起 loss 为 0")
WENT = Text(
    "{source}: in {steps} steps the loss changed by {change:+.1%}",
    "{source}：{steps} 步之后，loss 的变化为 {change:+.1%}",
)
ONLY = Text("{source}: the run ended after {steps} steps", "{source}：训练只进行了 {steps} 步就结束了")


def loss_curves(targets: Iterable[Target]) -> Iterator[Curve]:
    for target in targets:
        if (run := target.training) and len(run.losses) > 1:
            values = {step: math.nan if loss is None else loss for step, loss in run.losses.items()}
            yield Curve("loss", LOSS.format(name=target.name, source=run.source), values)


def _of_run(test: Callable[[TrainingRun], Iterable[Sighting]]) -> Callable[[Environment, Target], Iterable[Sighting]]:
    return lambda environment, target: test(target.training) if target.training else ()


def _last_steps(series: Mapping[int, float | None], value: float | None) -> list[int]:
    """The steps at its end that all have this value."""
    return sorted(takewhile(lambda step: series[step] == value, reversed([*series])))


def non_finite_run(run: TrainingRun) -> Iterator[Sighting]:
    """One gradient that is not finite is a gradient scaler at work. So are several, while the loss is real."""
    overflowed = _last_steps(run.gradient_norms, None)
    if steps := _last_steps(run.losses, None):
        yield Sighting(
            error_if(len(steps) > 1 or bool(overflowed)), NOT_FINITE.format(source=run.source, step=steps[0])
        )
    elif overflowed and (zeros := _last_steps(run.losses, 0)) and run.objective != "reward":
        yield Sighting(error_if(len(zeros) > 1), NO_GRADIENT.format(source=run.source, step=overflowed[0]))
    elif step := next((step for step, loss in run.losses.items() if loss is None), None):
        yield Sighting("warning", RECOVERED.format(source=run.source, step=step))


def _zero(run: TrainingRun) -> Iterator[Sighting]:
    steps = _last_steps(run.losses, 0)
    if not steps or run.objective == "reward" or _last_steps(run.gradient_norms, None):
        return
    before = [loss for step, loss in run.losses.items() if step < steps[0] and loss is not None][-3:]
    has_gradient = any(run.gradient_norms.get(step) for step in steps)
    if not before or (min(before) > CONVERGED and not has_gradient):
        is_proof = len(steps) > 2 and not has_gradient and (not before or run.objective == "likelihood")
        yield Sighting(error_if(is_proof), ZERO.format(source=run.source, step=steps[0]))


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)


def _ends(run: TrainingRun) -> tuple[float, float, float] | None:
    """The loss at the start and at the end, and what noise alone can put between them."""
    losses = [loss for loss in run.losses.values() if loss is not None and loss > 0]
    if len(losses) < max(len(run.losses), 2) or run.objective == "reward":
        return None
    quarter = max(len(losses) // 4, 1)
    end = _mean(losses[-quarter:])
    jumps = sorted(abs(after - before) for before, after in zip(losses, losses[1:]))
    noise = jumps[len(jumps) // 2] if len(losses) >= FEWEST_POINTS else 0
    # Most of a fine-tune's fall can lie in its first few steps.
    for count in (1, 3, max(quarter // 4, 1)):
        if count < quarter and (start := _mean(losses[:count])) - end > 3 * noise / math.sqrt(count) + CLEARLY * end:
            return start, end, 0
    return _mean(losses[:quarter]), end, 2 * noise * math.sqrt(2 / quarter)


def _does_better_on_new_data(run: TrainingRun) -> bool:
    losses = [loss for loss in run.eval_losses.values() if loss]
    return bool(losses) and min(losses) < losses[0] * (1 - HARDLY / 2)


def _flat(run: TrainingRun) -> Iterator[Sighting]:
    ends = _ends(run)
    if not ends or run.steps < FEW_STEPS or len(run.losses) < FEWEST_POINTS:
        return
    start, end, noise = ends
    fall = start - end
    has_diverged = -fall - noise > start / 2
    if run.objective == "preference":
        is_flat = all(loss and abs(loss - math.log(2)) < 1e-3 for loss in run.losses.values())
    else:
        is_flat = fall < HARDLY * start and fall + noise < CLEARLY * start and not _does_better_on_new_data(run)
    if start > CONVERGED and (is_flat or has_diverged):
        yield Sighting("warning", WENT.format(source=run.source, steps=run.steps, change=end / start - 1))


def too_few_steps(run: TrainingRun) -> Iterator[Sighting]:
    if not run.is_finished or run.steps >= FEW_STEPS or run.objective == "reward":
        return
    severity: Severity = "info" if run.is_trial else "warning"
    if ends := _ends(run):
        start, end, _ = ends
        if start - end < CLEARLY * start:
            yield Sighting(severity, WENT.format(source=run.source, steps=run.steps, change=end / start - 1))
    elif all(run.losses.values()):  # a loss of 0 or NaN has its own finding
        yield Sighting(severity, ONLY.format(source=run.source, steps=run.steps))


define(
    "loss-is-zero",
    Text("The training loss is 0, so nothing was learnt", "训练 loss 为 0，模型没有学到东西"),
    Text(
        "Trainer logs a NaN loss as 0. Either no sample has a label left, as when the length limit cuts off each answer, or the model overflowed in fp16.",
        "Trainer 会把 NaN 的 loss 记成 0。要么所有样本都没有剩下任何标签（例如长度上限截掉了全部答案），要么模型在 fp16 下溢出了。",
    ),
    Text(
        "`glm-doctor verify MODEL --data FILE` shows which tokens are trained. If some are, train in bf16 or with a lower learning rate, from a checkpoint before that step.",
        "运行 `glm-doctor verify 模型 --data 数据文件` 查看哪些 token 参与训练。如果标签没有问题，请改用 bf16 或调低学习率，从该步之前的检查点重新训练。",
    ),
    Text("Taking it for convergence.", "把它当作已经收敛。"),
    in_target=_of_run(_zero),
)

define(
    "loss-not-falling",
    Text("The training loss does not fall", "训练 loss 没有下降"),
    Text(
        "If it is flat, the learning rate is too low, no update reaches the weights, or the model knew the data already. If it rises, the learning rate is too high.",
        "如果曲线是平的：学习率太低、更新没有作用到权重上，或者模型本来就会这些数据。如果曲线上升：学习率太高。",
    ),
    Text(
        "LoRA usually needs a learning rate near 1e-4, and full fine-tuning near 1e-5. Start the job with `glm-doctor run`, which notices weights that do not change.",
        "LoRA 的学习率通常在 1e-4 左右，全量微调在 1e-5 左右。用 `glm-doctor run` 启动任务，它能发现权重没有变化的情况。",
    ),
    Text("More epochs with the same settings.", "用同样的设置增加训练轮数。"),
    in_target=_of_run(_flat),
)

TOO_FEW_STEPS = define(
    "too-few-steps",
    Text("The run was so short that it may hardly have changed the model", "训练步数太少，模型可能几乎没有变化"),
    Text(
        "The steps are samples times epochs, divided by the batch size, the accumulation and the GPUs. A small dataset can give only a few.",
        "步数等于样本数乘以轮数，再除以批大小、梯度累积步数和 GPU 数。数据集很小时只有寥寥几步。",
    ),
    Text(
        "Unless this was a trial, train for some hundred steps: more epochs, or less `gradient_accumulation_steps`. `glm-doctor verify MODEL --adapter DIR --data FILE` measures what was learnt.",
        "如果不是试跑，请训练几百步：增加轮数，或调小 `gradient_accumulation_steps`。运行 `glm-doctor verify 模型 --adapter 目录 --data 数据文件` 可以测出学到了多少。",
    ),
    Text("Merging again, or changing the sampling settings.", "重新合并，或调整采样参数。"),
    in_target=_of_run(too_few_steps),
    target_needs=(HAS_RUN,),
)
