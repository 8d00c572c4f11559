"""Run a transformers model with one block's weights in memory at a time, in fp32."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...common.families import auto_class
from ...common.text import DoctorError
from ...matmul import dense_multiplier
from ...unstack import unstack_experts
from ..adapter.names import Names
from ..files.weight import Weight, require_finite

Call = tuple[tuple[Any, ...], dict[str, Any]]  # what a block is given besides the hidden state


class _Enough(Exception):
    pass


class Blockwise:
    """The model's own `forward` does all that is not a block, over stand-ins for the blocks."""

    def __init__(self, code: Path, weights: Mapping[str, Weight], trust_remote_code: bool) -> None:
        self.model = _skeleton(code, trust_remote_code)
        self.weights = weights
        if any(".experts.0.gate_proj." in name for name in weights):
            unstack_experts(self.model)
        lists = [(name, module) for name, module in self.model.named_modules() if isinstance(module, nn.ModuleList)]
        self.prefix, blocks = max(lists, key=lambda item: sum(p.numel() for p in item[1].parameters()))
        self.blocks: list[Any] = list(blocks)
        for layer in blocks.modules():
            if type(layer) is nn.Linear or type(layer).__name__ == "Conv1D":
                layer.forward = partial(_linear, layer)
        names = Names(weights)
        found = {}
        parameters = dict(self.model.named_parameters(remove_duplicate=False))
        for name, parameter in parameters.items():
            if stored := names.find(name):
                found[id(parameter)] = stored  # a tied head has the embeddings' entry
        self.stored = {name: names.find(name) or found.get(id(parameter)) for name, parameter in parameters.items()}
        for name, stored in self.stored.items():
            if stored is None or weights[stored].shape != parameters[name].shape:
                raise DoctorError(
                    f"cannot calibrate: the checkpoint has no {name} as the model wants it; "
                    "quantize without --calibration",
                    f"无法校准：权重文件中没有模型所需的 {name}；请去掉 --calibration",
                )
        for name, buffer in self.model.named_buffers():
            if (stored := names.find(name)) and weights[stored].shape == buffer.shape:
                buffer.copy_(weights[stored].whole())
        self._place(list(self.stored), _on_meta)
        self.output: Any = None  # a block's result, for its form

    def block(self, index: int) -> Any:
        """A context in which that block has its weights."""
        return self._loaded([name for name in self.stored if name.startswith(f"{self.prefix}.{index}.")])

    def ends(self) -> Any:
        """A context in which all but the blocks has its weights."""
        return self._loaded([name for name in self.stored if not name.startswith(f"{self.prefix}.")])

    def enter(self, ids: Tensor) -> tuple[Tensor, list[Call]]:
        """The first block's hidden state, and each block's other arguments. It needs `ends` and the first block."""
        states: list[Tensor] = []
        calls: list[Call] = []
        first = self.blocks[0].forward

        def record(*args: Any, **kwargs: Any) -> Any:
            states.append(args[0] if args else kwargs.pop("hidden_states"))
            calls.append((args[1:], kwargs))
            if self.output is None:
                self.output = first(states[0], *args[1:], **kwargs)
            if len(calls) == len(self.blocks):
                raise _Enough
            return self.output

        with suppress(_Enough):
            self._forward(ids, record)
        return states[0], calls

    def run(self, index: int, state: Tensor, calls: list[Call]) -> Tensor:
        args, kwargs = calls[index]
        output = self.blocks[index](state, *args, **kwargs)
        return output if isinstance(output, Tensor) else output[0]

    def logits(self, ids: Tensor, last_state: Tensor) -> Tensor:
        """It needs `ends`."""
        output = last_state if isinstance(self.output, Tensor) else (last_state, *self.output[1:])
        return self._forward(ids, lambda *args, **kwargs: output).logits[0]

    def _forward(self, ids: Tensor, stand_in: Callable[..., Any]) -> Any:
        for block in self.blocks:
            block.forward = stand_in
        try:
            return self.model(input_ids=ids[None], use_cache=False, return_dict=True)
        finally:
            for block in self.blocks:
                del block.forward

    @contextmanager
    def _loaded(self, names: list[str]) -> Iterator[None]:
        self._place(names, _in_fp32)
        for name in names:
            require_finite(name, self.model.get_parameter(name).data)
        yield
        self._place(names, _on_meta)

    def _place(self, names: list[str], make: Callable[[Weight], Tensor]) -> None:
        made = {stored: make(self.weights[stored]) for stored in {self.stored[name] for name in names} if stored}
        for name in names:
            module, _, leaf = name.rpartition(".")
            self.model.get_submodule(module)._parameters[leaf] = nn.Parameter(made[self.stored[name] or ""], False)


def _linear(layer: Any, x: Tensor) -> Tensor:
    multiply = dense_multiplier(x.reshape(-1, x.shape[-1]).contiguous(), backward=type(layer) is not nn.Linear)
    y = multiply(layer.weight).unflatten(0, x.shape[:-1])
    return y if layer.bias is None else y.add_(layer.bias)


def _on_meta(weight: Weight) -> Tensor:
    return torch.empty(weight.shape, device="meta")


def _in_fp32(weight: Weight) -> Tensor:
    values = torch.empty(weight.rows, *weight.shape[1:])
    for rows in weight.tiles():
        values[rows] = weight.read(rows)
    return values.view(weight.shape)


def _skeleton(code: Path, trust_remote_code: bool) -> Any:
    import transformers
    from accelerate import init_empty_weights

    config = transformers.AutoConfig.from_pretrained(str(code), trust_remote_code=trust_remote_code)
    config.torch_dtype = torch.float32
    auto = getattr(transformers, auto_class(config.to_dict()))
    with init_empty_weights(include_buffers=False):
        model = auto.from_config(config, trust_remote_code=trust_remote_code)
    model.tie_weights()
    for module in model.modules():  # not `float()`, which would fill any weights that the code made off the meta device
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            if buffer.is_floating_point():
                module._buffers[name] = buffer.float()
    return model.eval()
