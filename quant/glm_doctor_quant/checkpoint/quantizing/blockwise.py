"""Run a model one block at a time, so that a block's weights can be changed before the next block sees its result."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ...common.text import DoctorError
from ...matmul import dense_multiplier
from ..files.weight import Weight, require_finite
from ..running.streamed import Streamed

Call = tuple[tuple[Any, ...], dict[str, Any]]  # what a block is given besides the hidden state


class _Enough(Exception):
    pass


class Blockwise(Streamed):
    """The model's own `forward` does all that is not a block, over stand-ins for the blocks."""

    def __init__(self, code: Path, weights: Mapping[str, Weight], trust_remote_code: bool) -> None:
        super().__init__(code, weights, trust_remote_code)
        if self.lacks:
            raise DoctorError(
                f"cannot calibrate: the checkpoint has no {self.lacks[0]} as the model wants it; "
                "quantize without --calibration",
                f"无法校准：权重文件中没有模型所需的 {self.lacks[0]}；请去掉 --calibration",
            )
        for layer in self.model.get_submodule(self.prefix).modules():
            if type(layer) is nn.Linear or type(layer).__name__ == "Conv1D":
                layer.forward = partial(_linear, layer)
        self.output: Any = None  # a block's result, for its form

    @contextmanager
    def block(self, index: int) -> Iterator[None]:
        """A context in which that block has its weights in memory."""
        names = [name for name in self.stored if name.startswith(f"{self.prefix}.{index}.")]
        self.load(names)
        for name, values in self.blocks[index].named_parameters(f"{self.prefix}.{index}"):
            require_finite(name, values)
        yield
        self.leave_on_disk(names)

    def enter(self, ids: Tensor) -> tuple[Tensor, list[Call]]:
        """The first block's hidden state, and each block's other arguments. It needs the first block."""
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
        output = last_state if isinstance(self.output, Tensor) else (last_state, *self.output[1:])
        return self._forward(ids, lambda *args, **kwargs: output).logits[0]

    def _forward(self, ids: Tensor, stand_in: Callable[..., Any]) -> Any:
        for block in self.blocks:
            block.forward = stand_in
        try:
            return self.forward(ids[None])
        finally:
            for block in self.blocks:
                del block.forward


def _linear(layer: Any, x: Tensor) -> Tensor:
    multiply = dense_multiplier(x.reshape(-1, x.shape[-1]).contiguous(), backward=type(layer) is not nn.Linear)
    y = multiply(layer.weight).unflatten(0, x.shape[:-1])
    return y if layer.bias is None else y.add_(layer.bias)
