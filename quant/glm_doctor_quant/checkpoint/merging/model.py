"""Decide how a merged model is stored, so that the fine-tune is still in it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ...common.families import VOCABULARY_FILES, family_of
from ...common.text import DoctorError, Text
from ..adapter.reader import Adapter
from ..files.reader import Checkpoint, other_files
from ..files.settings import json_bytes, read_settings
from ..files.weight import Weight, in_floats, in_tiles, quantized, transposed
from ..quantizing.model import (
    block_linears,
    chosen_group_size,
    quantize_checkpoint,
    require_quantizable,
    usage_for,
    with_dtype,
)
from ..quantizing.usage import Usage
from .survival import Pair, Survival, measure_survival
from .weights import Merge

ENOUGH = 0.8  # of the adapter's change
MUCH_NOISE = 5  # times that change
BESIDE_THE_VOCABULARY = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")

KEPT_IN_FLOATS = Text(
    "The {count} adapted layers stay in floats ({size:,.0f} MiB), because int{bits} would round the fine-tune away.",
    "被适配的 {count} 层保留为浮点（{size:,.0f} MiB），因为 int{bits} 的舍入会抹掉微调结果。",
)
FROM_FLOATS = Text(
    "To have them quantized too, merge into the original float model with --bits {bits}.",
    "如需全部量化，请以原始浮点模型为基座，并加上 --bits {bits}。",
)
MOSTLY_LOST = Text(
    "Warning: the adapter's change is too small for this dtype, and much of it is lost. Merge with --dtype float32.",
    "警告：适配器的改动对当前精度而言太小，很大一部分已丢失。请加上 --dtype float32 重新合并。",
)
WIDENED = Text(
    "The result is in float32, because {dtype} would keep only {share:.0%} of the adapter's change. "
    "Load it in float32 too: a cast to {dtype} rounds the fine-tune away.",
    "结果以 float32 保存，因为 {dtype} 只能保留适配器改动的 {share:.0%}。"
    "加载时也请使用 float32：转换为 {dtype} 会把微调结果舍入掉。",
)
NOISY = Text(
    "int4's error is much larger than the fine-tune, and will weaken it; test the result. Closer are --bits 8, or a "
    "merge without --bits followed by `glm-doctor quantize --calibration` on your training text.",
    "int4 的误差远大于微调带来的改动，会削弱微调效果，请测试结果。更接近的做法：使用 --bits 8；"
    "或先不加 --bits 合并，再用训练文本运行 `glm-doctor quantize --calibration`。",
)
ITS_TOKENIZER = Text("The tokenizer is the one saved with the adapter.", "分词器取自适配器目录。")


def merged_model(
    base: Checkpoint, adapter: Adapter, bits: int | None, group_size: int | None, dtype: str | None, block: int = 1
) -> tuple[Checkpoint, Survival | None]:
    """A quantized base gives a quantized result, even without `bits`. Only rows of whole `block`s get new codes."""
    with in_tiles():
        merge = Merge(base, adapter)
    asked = bits, group_size
    bits = base.bits if bits is None else bits
    group_size = chosen_group_size(base, bits, group_size)
    is_new_form = (bits, group_size) != (base.bits, base.group_size)
    model = with_dtype(with_its_tokenizer(merge.result, adapter.folder), dtype)
    if bits:
        require_quantizable(model, bits)
        linears = set(block_linears(merge.weights))
        _require_mergeable(merge, linears)
        misfits = {
            name for name, one in model.weights.items() if not one.bits and one.shape[1:] and one.shape[1] % block
        }
        # The base's usage: it is read faster, and the adapter is then all that differs from a quantized base.
        usage = {merge.full_name(name): columns for name, columns in usage_for(base, bits, group_size).items()}
        # Float weights lie anywhere between two codes, so a small change tips its share of them over.
        # Quantized weights lie on the codes, and fall back onto them.
        if is_new_form:
            survival = _survival(merge, merge.adapted.keys() & linears, dtype, bits, group_size, usage)
            if survival is None or survival.share >= ENOUGH:
                is_noisy = bits == 4 and survival is not None and survival.noise > MUCH_NOISE
                model = quantize_checkpoint(
                    model.noting(NOISY) if is_noisy else model, bits, group_size, misfits, usage
                )
                return model, survival or _survival(merge, merge.adapted.keys() - linears, dtype)
        floats = merge.changed if is_new_form else {name for name in linears if not merge.weights[name].bits}
        keep = {merge.full_name(name) for name in floats & linears}
        model = quantize_checkpoint(model, bits, group_size, keep | misfits, usage)
        if keep:
            size = sum(model.weights[name].bytes for name in keep) / 2**20
            model = model.noting(KEPT_IN_FLOATS.format(count=len(keep), size=size, bits=bits))
            if base.bits:
                model = model.noting(FROM_FLOATS.format(bits=bits))
    survival = _survival(merge, merge.adapted, dtype)
    stored = {dtype or weight.dtype for weight, _ in merge.adapted.values()}
    if survival is None or survival.share >= ENOUGH or not stored & {"float16", "bfloat16"}:
        return model, survival
    if dtype:
        return model.noting(MOSTLY_LOST), survival
    wider, kept = merged_model(base, adapter, *asked, "float32", block)
    return wider.noting(WIDENED.format(dtype=min(stored), share=survival.share)), kept


def _require_mergeable(merge: Merge, linears: set[str]) -> None:
    base = merge.base
    if tables := [name for name in merge.changed - linears if name in base.weights and base.weights[name].bits]:
        raise DoctorError(
            f"the adapter changes {tables[0]}, a quantized table; merge it into the float model",
            f"适配器修改了已量化的 {tables[0]}；请合并到浮点模型",
        )
    family = family_of(base.config)
    if base.bits and family.layers.transposed:  # its float layers lie the other way round
        raise DoctorError(
            f"a quantized {family.name} cannot take a merge; merge into the float model, with --bits",
            f"已量化的 {family.name} 无法直接合并；请以浮点模型为基座，并加上 --bits",
        )


@in_tiles()
def _survival(
    merge: Merge,
    names: Iterable[str],
    dtype: str | None,
    bits: int = 0,
    group_size: int = 0,
    usage: Usage | None = None,
) -> Survival | None:
    def pair(name: str, weight: Weight) -> Pair:
        exact = transposed(weight) if bits and name in merge.conv1d else in_floats(weight)
        rounded = replace(exact, dtype=dtype or exact.dtype)
        columns = usage.get(merge.full_name(name)) if usage else None
        return Pair(exact, quantized(name, rounded, bits, group_size, columns) if bits else rounded)

    changes = ((name, *merge.adapted[name]) for name in sorted(names))
    return measure_survival((pair(name, before), pair(name, after)) for name, before, after in changes)


def with_its_tokenizer(model: Checkpoint, folder: Path) -> Checkpoint:
    """Training saves the tokenizer that it used beside the adapter, with any new tokens and chat template."""
    theirs = {
        name: file
        for name, file in other_files(folder).items()
        if name in (*VOCABULARY_FILES, *BESIDE_THE_VOCABULARY) or name.startswith("additional_chat_templates/")
    }
    if not (settings := read_settings(folder / "tokenizer_config.json")):
        return model
    # A file of the base's would override the adapter's: tokenizer.json its added tokens, and a .jinja its template.
    files = dict(model.files)
    if theirs.keys() & VOCABULARY_FILES:
        files.pop("tokenizer.json", None)
    if settings.get("chat_template"):
        files.pop("chat_template.jinja", None)
    own = read_settings(model.folder / "tokenizer_config.json")
    if "chat_template" in own:
        settings = {"chat_template": own["chat_template"]} | settings
    if "auto_map" in own:
        # A tokenizer with its own code may not save its own numbers and switches, such as GLM-4V's `image_size`.
        settings = {name: value for name, value in own.items() if isinstance(value, int)} | settings
        settings |= {name: own[name] for name in ("auto_map", "tokenizer_class") if name in own}
    files |= theirs | {"tokenizer_config.json": json_bytes(settings)}
    return replace(model, files=files).noting(ITS_TOKENIZER)
