"""Estimate how strongly each column of each layer is used, with no data and without the model's code.

A few columns carry far larger values than the rest, and their weights' errors do most of the harm. Which they are
cannot be read from a layer's own weights, but it hardly depends on the text. So a few tokens go through a sketch of
the model: its norms, attention and MLPs in their most usual form, with no rotation for positions.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from concurrent.futures import Executor

import torch
from torch import Tensor
from torch.nn import functional

from ...common.families import ALL_SIZES, EMBEDDINGS, GAINS_FROM_ONE, Norms, family_of
from ..adapter.base_model import leaf_of, size_of, transposed_weights
from ..files.reader import Checkpoint
from ..files.weight import Weight, tile_threads, transposed

Usage = dict[str, Tensor]  # for a weight's name, a number for each column. A weight that is left out is used evenly

TOKENS = 16  # 8 and 32 do as well
# The middle column has 1. So few tokens may miss a column, and no column may make the rest count for nothing.
FLOOR, CEILING = 0.3, 1000
TRUST = 0.75  # as a power. It is an estimate, and a wrong one should cost little
IN_A_BLOCK = re.compile(r"(.*?\.)(\d+)\.")
NOT_RUN = re.compile(r"\.\d+\.|vision")  # inside a block: experts, whose tokens a router picks


def estimate_usage(model: Checkpoint, linears: Collection[str]) -> Usage:
    """`linears` names the blocks' linear layers. Whatever the sketch cannot follow is passed over."""
    weights = model.weights
    tables = (weight for name, weight in weights.items() if leaf_of(name) in EMBEDDINGS and not IN_A_BLOCK.match(name))
    table = next((weight for weight in tables if len(weight.shape) == 2 and weight.rows and weight.is_float), None)
    if table is None or not family_of(model.config).has_usual_blocks:
        return {}
    with tile_threads() as pool:
        sketch = _Sketch(model, table, pool)
        for block, names in _blocks(linears):
            sketch.run_block(block, names)
    return sketch.usage


def sample_ids(rows: int) -> list[int]:
    """Common tokens have low ids, and the last rows may be padding."""
    return [int(0.95 * rows * (0.1 + 0.9 * index / (TOKENS - 1)) ** 3) for index in range(TOKENS)]


def _blocks(linears: Iterable[str]) -> list[tuple[str, list[str]]]:
    """Each block's prefix and layers, in their order. Of several stacks of blocks, the longest."""
    stacks: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in sorted(linears):
        if found := IN_A_BLOCK.match(name):
            stacks[found[1]][int(found[2])].append(name)
    stack = max(stacks, key=lambda name: len(stacks[name]), default="")
    return [(f"{stack}{index}.", names) for index, names in sorted(stacks[stack].items())]


class _Sketch:
    def __init__(self, model: Checkpoint, table: Weight, pool: Executor) -> None:
        self.config, self.pool = model.config, pool
        self.layers = family_of(model.config).layers
        turned = transposed_weights({name: weight.shape for name, weight in model.weights.items() if not weight.bits})
        self.weights = model.weights | {name: transposed(model.weights[name]) for name in turned}
        self.usage: Usage = {}
        self.width = table.shape[1]
        self.state = torch.cat([table.read(slice(id, id + 1)).float() for id in sample_ids(table.rows)])
        for name, weight in self.weights.items():
            if leaf_of(name) in self.layers.positions and weight.rows >= TOKENS and weight.shape[1:] == (self.width,):
                self.state += weight.read(slice(0, TOKENS))

    def run_block(self, block: str, names: list[str]) -> None:
        parts: dict[str, list[str]] = defaultdict(list)  # the attention, the MLP or each expert
        for name in names:
            parts[name.rsplit(".", 2)[0]].append(name)
        attention_names = (*self.layers.attention, *self.layers.attention_out)
        attention = [part for part in parts.values() if any(leaf_of(name) in attention_names for name in part)]
        mlps = [part for part in parts.values() if part not in attention]
        self._run_half(block, self.layers.attention_norms, attention, is_attention=True)
        self._run_half(block, self.layers.mlp_norms, mlps, is_attention=False)

    def _run_half(self, block: str, norms: Norms, parts: list[list[str]], is_attention: bool) -> None:
        if (x := self._normed(self.state, block + norms.before)) is None:
            return
        writer_names = (*self.layers.attention_out, *self.layers.mlp_out, *self.layers.other_outs)
        for part in parts:
            writer = next((name for name in part if leaf_of(name) in writer_names), None)
            readers = [name for name in part if leaf_of(name) not in writer_names]
            readers = [name for name in readers if self.weights[name].shape[1] == self.width]
            self._note(readers, x)
            if writer is None or self.weights[writer].rows != self.width or NOT_RUN.search(writer[len(block) :]):
                continue
            columns = self.weights[writer].shape[1]
            inner = self._attended(x, readers, columns) if is_attention else self._activated(x, readers, columns)
            if inner is None:
                continue
            self._note([writer], inner)
            change = self._linear(inner, writer)
            normed = self._normed(change, block + norms.after)
            self.state += change if normed is None else normed

    def _attended(self, x: Tensor, readers: list[str], columns: int) -> Tensor | None:
        names = [name for leaf in self.layers.attention for name in readers if leaf_of(name) == leaf]
        heads = size_of(self.config, ALL_SIZES.heads)
        shared = (sum(self.weights[name].rows for name in names) - columns) / 2  # the rows of the keys, or the values
        if len(names) != len(self.layers.attention) or type(heads) is not int or min(heads, shared) < 1:
            return None
        size, rest = divmod(columns, heads)
        if rest or shared % size or columns % shared:
            return None
        fused = torch.cat([self._linear(x, name) for name in names], dim=1).view(TOKENS, -1, size).transpose(0, 1)
        parts = [fused[:heads], *fused[heads:].repeat_interleave(int(columns // shared), dim=0).chunk(2)]
        for index, norm in enumerate(self.layers.head_norms):
            if (normed := self._normed(parts[index], f"{names[0].rsplit('.', 2)[0]}.{norm}")) is not None:
                parts[index] = normed
        queries, keys, values = parts
        return functional.scaled_dot_product_attention(queries, keys, values, is_causal=True).transpose(0, 1).flatten(1)

    def _activated(self, x: Tensor, readers: list[str], columns: int) -> Tensor | None:
        """A gate comes before what it gates, both in a fused layer and in the alphabet."""
        if sum(self.weights[name].rows for name in readers) not in (columns, 2 * columns):
            return None
        inner = torch.cat([self._linear(x, name) for name in readers], dim=1)
        if inner.shape[1] == columns:
            return functional.gelu(inner)
        return functional.silu(inner[:, :columns]) * inner[:, columns:]

    def _normed(self, x: Tensor, module: str) -> Tensor | None:
        if (gain := self._vector(f"{module}.weight", x.shape[-1])) is None:
            return None
        if str(self.config.get("model_type")).startswith(GAINS_FROM_ONE):
            gain += 1
        if (bias := self._vector(f"{module}.bias", len(gain))) is not None:
            return functional.layer_norm(x, gain.shape, gain, bias)
        return x * (x.square().mean(dim=-1, keepdim=True) + 1e-8).rsqrt() * gain

    def _linear(self, x: Tensor, name: str) -> Tensor:
        weight = self.weights[name]
        # Into one tensor: small results that lay between the freed tiles would make the heap as large as the layer.
        y = x.new_empty(weight.rows, TOKENS)
        list(self.pool.map(lambda rows: torch.mm(weight.read(rows).float(), x.T, out=y[rows]), weight.tiles()))
        y = y.T.contiguous()
        bias = self._vector(name.removesuffix("weight") + "bias", weight.rows)
        return y if bias is None else y + bias

    def _vector(self, name: str, length: int) -> Tensor | None:
        weight = self.weights.get(name)
        return weight.whole().float() if weight and weight.shape == (length,) else None

    def _note(self, names: list[str], x: Tensor) -> None:
        energy = x.square().mean(dim=0)
        usage = energy / energy.median()
        if usage.isfinite().all():
            self.usage |= dict.fromkeys(names, (usage + FLOOR).pow_(TRUST).clamp_(max=CEILING))
