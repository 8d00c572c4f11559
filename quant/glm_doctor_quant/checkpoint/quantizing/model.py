"""Choose the layers to quantize, by their names."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from ...common.text import DoctorError
from ..adapter.base_model import transposed_weights
from ..files.quantized_config import with_quantization
from ..files.reader import Checkpoint
from ..files.tensors import FLOAT_DTYPES, is_block_linear
from ..files.weight import Weight, in_floats, quantized, transposed
from .usage import Usage, estimate_usage

DEFAULT_GROUP_SIZE = {4: 32, 8: 0}  # int8 is close enough with one scale a row


def block_linears(weights: Mapping[str, Weight]) -> list[str]:
    return [name for name, weight in weights.items() if len(weight.shape) == 2 and is_block_linear(name)]


def conv1d_weights(weights: Mapping[str, Weight]) -> set[str]:
    return transposed_weights({name: weight.shape for name, weight in weights.items() if not weight.bits})


def chosen_group_size(model: Checkpoint, bits: int, asked: int | None) -> int:
    """A quantized model keeps its own, so that its codes are not rounded again."""
    if asked is None:
        return model.group_size if 0 < model.bits <= bits else DEFAULT_GROUP_SIZE.get(bits, 0)
    if type(asked) is not int or asked < 0 or asked % 2:
        raise DoctorError(
            f"the group size must be an even number, or 0 for one scale a row, not {asked!r}",
            f"分组大小必须是偶数，或用 0 表示每行一个缩放系数，不能是 {asked!r}",
        )
    if not bits:
        raise DoctorError("--group-size needs --bits", "--group-size 需要与 --bits 一起使用")
    return asked


def require_bits(bits: int) -> None:
    if bits not in (4, 8):
        raise DoctorError(f"bits must be 4 or 8, not {bits!r}", f"位数只能是 4 或 8，不能是 {bits!r}")


def require_quantizable(model: Checkpoint, bits: int) -> None:
    require_bits(bits)
    if not (names := block_linears(model.weights)):
        raise DoctorError(
            f"{model.folder} has no layers that glm-doctor can quantize; it knows models like GLM, Llama and GPT-2",
            f"{model.folder} 中没有 glm-doctor 能量化的层；目前支持 GLM、Llama 和 GPT-2 这几类模型",
        )
    conv1d = conv1d_weights(model.weights)
    for name in names:
        weight = model.weights[name]
        inputs = weight.shape[0 if name in conv1d else 1]
        if not weight.is_float or inputs * bits % 8:
            raise DoctorError(
                f"{name} ({weight.dtype}, {list(weight.shape)}) cannot be stored as int{bits}",
                f"{name}（{weight.dtype}，{list(weight.shape)}）无法存为 int{bits}",
            )


def usage_for(model: Checkpoint, bits: int, group_size: int) -> Usage:
    """Only new int4 codes in groups are chosen by it. It takes a pass over the weights."""
    if bits != 4 or not group_size or model.bits == 4:
        return {}
    return estimate_usage(model, block_linears(model.weights))


def quantize_checkpoint(
    model: Checkpoint,
    bits: int,
    group_size: int | None = None,
    keep: Collection[str] = (),
    usage: Usage | None = None,
) -> Checkpoint:
    """`keep` names the weights that stay in floats. `usage` is estimated if it is not given."""
    require_quantizable(model, bits)
    group_size = chosen_group_size(model, bits, group_size)
    usage = usage_for(model, bits, group_size) if usage is None else usage
    weights = dict(model.weights)
    conv1d = conv1d_weights(model.weights)
    names = block_linears(model.weights)
    for name in {name for name, weight in weights.items() if weight.bits} - {*names}:
        weights[name] = quantized(name, weights[name], bits, 0)  # ChatGLM-6B's tables have one scale a row
    for name in names:
        if name in keep:
            weights[name] = in_floats(weights[name])
        else:
            weight = transposed(weights[name]) if name in conv1d else weights[name]
            weights[name] = quantized(name, weight, bits, group_size, usage.get(name))
    layers = [name.removesuffix(".weight") for name in names]
    floats = [layer for layer in layers if f"{layer}.weight" in keep]
    if not any(weight.bits for weight in weights.values()):
        bits = 0
    return replace(model, weights=weights, config=with_quantization(model.config, bits, group_size, layers, floats))


def require_a_dtype(dtype: str) -> None:
    if dtype not in FLOAT_DTYPES:
        choices = ", ".join(FLOAT_DTYPES)
        raise DoctorError(f"dtype must be one of {choices}, not {dtype!r}", f"dtype 只能是 {choices}，不能是 {dtype!r}")


def with_dtype(model: Checkpoint, dtype: str | None) -> Checkpoint:
    if dtype is None:
        return model
    require_a_dtype(dtype)
    weights = {
        name: replace(weight, dtype=dtype) if weight.is_float else weight for name, weight in model.weights.items()
    }
    config = model.config | {"torch_dtype": dtype}
    if "dtype" in config:
        config["dtype"] = dtype
    return replace(model, weights=weights, config=config)
