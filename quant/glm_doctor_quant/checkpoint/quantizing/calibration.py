"""Quantize with GPTQ on a user's text, a block at a time, and measure the result on text that was held out."""

from __future__ import annotations

import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...common.decoding import decode
from ...common.families import ALL_SIZES
from ...common.text import DoctorError
from ...packing import dequantize_weight
from ..files.reader import Checkpoint, joined, read_file
from ..files.weight import Weight, from_packed
from ..files.writer import Progress, write_files, write_other_files
from ..running.tokens import divergences, load_tokenizer, marks_round_a_text
from .blockwise import Blockwise
from .gptq import Inputs, gptq
from .observing import Run, Sample, last_layer, matrix_of, observe_last, observe_layers

WINDOW = 512
MOST_WINDOWS = 36
RANDOM_WINDOWS = 4
FEWEST_TOKENS = 256
HELD_OUT = slice(2, None, 9)  # of the windows
LARGEST_TEXT = 64 << 20
CHARACTERS_A_WINDOW = 8 * WINDOW  # more than enough in any language


class Calibrated(NamedTuple):
    model: Checkpoint
    kl: float  # from the float model to the quantized one, in nats a token
    held_out_tokens: int


def read_calibration_text(path: Path) -> str:
    if not path.is_file():
        raise DoctorError(f"{path} is not a file", f"{path} 不是文件")
    if path.stat().st_size > LARGEST_TEXT:
        raise DoctorError(
            f"{path} is over {LARGEST_TEXT >> 20} MiB; calibration needs about 100 KB of text",
            f"{path} 超过 {LARGEST_TEXT >> 20} MiB；校准只需要约 100 KB 文本",
        )
    with suppress(UnicodeError):
        if "\0" not in (text := decode(path.read_bytes())):
            return text.replace("\r\n", "\n")
    raise DoctorError(
        f"{path} is not a text file in UTF-8, UTF-16 or GBK", f"{path} 不是 UTF-8、UTF-16 或 GBK 编码的文本文件"
    )


@torch.no_grad()
def calibrate(
    floats: Checkpoint, target: Checkpoint, text: str, scratch: Path, trust_remote_code: bool, progress: Progress
) -> Calibrated:
    """Give `target`, the quantized `floats`, better codes. `scratch` is a new folder for the work."""
    scratch.mkdir()
    write_other_files(floats, scratch)
    tokenizer = load_tokenizer(scratch, trust_remote_code)
    longest = (floats.config.get(name) for name in ALL_SIZES.positions)
    used = _windows(tokenizer, text, min([WINDOW, *filter(None, longest)]))
    held_out = used[HELD_OUT]
    del used[HELD_OUT]
    runner = Blockwise(scratch, floats.weights, trust_remote_code)
    used += _random_windows(tokenizer, runner.size(ALL_SIZES.vocabulary), len(used[0]))
    weights = dict(target.weights)

    def settle(name: str, layer: Any, inputs: Inputs) -> None:
        if not inputs.upper.diagonal().isfinite().all():
            raise DoctorError(
                f"the model gives NaN or infinity before {name}", f"模型在 {name} 之前产生了 NaN 或无穷大"
            )
        matrix, old = matrix_of(layer), weights[name]
        codes, scales = gptq(matrix, inputs, old.bits, old.group_size, old.torch_dtype)
        matrix.copy_(dequantize_weight(codes, scales.float(), old.bits))
        weights[name] = _set_aside(old, codes, scales, scratch / f"{name}.safetensors")

    with runner.block(0):
        samples = [Sample(state, state, calls) for state, calls in map(runner.enter, used + held_out)]
    for index in range(len(runner.blocks)):
        progress(index, len(runner.blocks))
        with runner.block(index):
            layers = {
                stored: runner.model.get_submodule(name.removesuffix(".weight"))
                for name, stored in runner.stored.items()
                if name.startswith(f"{runner.prefix}.{index}.") and weights[stored].bits
            }
            _calibrate_block(layers, partial(runner.run, index), samples, len(used), settle)
    progress(len(runner.blocks), len(runner.blocks))
    pairs = ((ids, sample.exact, sample.state) for ids, sample in zip(held_out, samples[len(used) :]))
    total = sum(sum(divergences(runner.logits(ids, one), runner.logits(ids, other))) for ids, one, other in pairs)
    tokens = sum(map(len, held_out))
    return Calibrated(replace(target, weights=weights), total / tokens, tokens)


def _windows(tokenizer: Any, text: str, size: int) -> list[Tensor]:
    """Runs of tokens of one length, spread over the text, each with the marks that the tokenizer puts round a text."""
    step = max(CHARACTERS_A_WINDOW, len(text) // MOST_WINDOWS)
    pieces = (text[start : start + CHARACTERS_A_WINDOW] for start in range(0, len(text), step))
    ids = [id for piece in pieces for id in tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"]]
    if len(ids) < FEWEST_TOKENS:
        raise DoctorError(
            f"the calibration text has {len(ids)} tokens; it needs {FEWEST_TOKENS}, and about 20,000 are best",
            f"校准文本只有 {len(ids)} 个 token；至少需要 {FEWEST_TOKENS} 个，约 20,000 个最佳",
        )
    before, after = marks_round_a_text(tokenizer)
    length = min(size - len(before + after), len(ids) // 4)
    count = min(MOST_WINDOWS, len(ids) // length)
    starts = (index * (len(ids) // count) for index in range(count))
    return [_marked(ids[start : start + length], before, after) for start in starts]


def _random_windows(tokenizer: Any, rows: int, size: int) -> list[Tensor]:
    """GPTQ moves errors to what its text never uses, such as another language. These tokens use everything."""
    before, after = marks_round_a_text(tokenizer)
    known = range(min(tokenizer.vocab_size, rows or tokenizer.vocab_size))
    ordinary = sorted(set(known) - {*tokenizer.all_special_ids, *before, *after})
    generator, length = random.Random(0), size - len(before + after)
    return [_marked(generator.choices(ordinary, k=length), before, after) for _ in range(RANDOM_WINDOWS)]


def _marked(ids: list[int], before: list[int], after: list[int]) -> Tensor:
    """Marks after a text are ChatGLM-6B's, where the prompt ends and the answer begins."""
    middle = len(ids) // 2
    return torch.tensor(before + ids[:middle] + after + ids[middle:])


def _calibrate_block(
    layers: dict[str, Any], run: Run, samples: list[Sample], used: int, settle: Callable[[str, Any, Inputs], None]
) -> None:
    """Quantize its layers by the first `used` samples, and move all the samples on to the next block."""
    last = last_layer(layers, run, samples[0])
    others = {name: layer for name, layer in layers.items() if name != last}
    inputs, results = observe_layers(others, run, samples[:used])
    results += [run(sample.exact, sample.calls) for sample in samples[used:]]
    samples[:] = [sample._replace(exact=result) for sample, result in zip(samples, results)]
    for name, layer in others.items():
        settle(name, layer, inputs.pop(name))
    if last:
        settle(last, layers[last], observe_last(layers[last], run, samples[:used]))
    for place, sample in enumerate(samples):
        samples[place] = sample._replace(state=run(sample.state, sample.calls))


def _set_aside(like: Weight, codes: Tensor, scales: Tensor, path: Path) -> Weight:
    """Keep a layer's codes on disk until the shards are written."""
    in_memory = from_packed(
        like.dtype, like.shape, like.bits, lambda rows: (codes[rows], scales[rows]), like.group_size
    )
    write_files({path: {"weight": in_memory}}, lambda done, total: None)
    file = read_file(path)
    return joined(file["weight"], file["weight_scale"], like.bits)
