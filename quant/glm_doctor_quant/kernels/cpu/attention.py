"""Attention for one new token of each sequence, where several heads share their keys and values.

`mixed` holds a token's queries, keys and values, head after head. `turns` holds a cosine and a sine for each of the
first pairs of a head's values. A stream is one group of one sequence: its keys, or its values, token after token.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .jit import Kernel
from .product import totals_of
from .rowwise import exp, read, write
from .vectors import F32, I8, LoopVariable, Value, constant, loop, size_of, stack_memory, zeroed_memory

RUN_TOKENS = 32  # their values stay in the first cache
GRAIN_VALUES = 1 << 14
NOT_BLOCKED = torch.zeros(1, dtype=torch.bool, device="cpu")


@dataclass(frozen=True)
class Heads:
    lanes: int
    dtype: str
    count: int
    groups: int
    size: int  # fills whole pairs of registers
    turned: int  # how many of a head's values are rotated
    tokens_first: bool  # the cache is [tokens, batch, groups, size], and not [batch, groups, tokens, size]

    @property
    def together(self) -> int:
        """The heads of an item of work."""
        return math.gcd(self.count // self.groups, 4)

    def place(self, stream: Value, token: Value, streams: Value, tokens: Value) -> Value:
        return (token * streams + stream if self.tokens_first else stream * tokens + token) * self.size

    def mixed_place(self, sequence: Value, head: Value) -> Value:
        return (sequence * (self.count + 2 * self.groups) + head) * self.size


class Attention:
    def __init__(self, heads: Heads) -> None:
        self.heads, self.items = heads, heads.count // heads.together
        self.extend, self.attend = Kernel(extend, heads=heads), Kernel(attend, heads=heads)

    def fits(self, x: Tensor, turns: Tensor, blocked: Tensor | None, keys: Tensor, values: Tensor) -> bool:
        """Whether `x` is one token of each sequence, and the kernels would stay inside these tensors."""
        heads = self.heads
        if heads.tokens_first:
            (tokens, batch, groups, size), one_token = keys.shape, (1, keys.shape[1])
        else:
            (batch, groups, tokens, size), one_token = keys.shape, (keys.shape[0], 1)
        if blocked is not None and not _is_memory(blocked, torch.bool, (batch, 1, 1, tokens + 1)):
            return False
        return (
            (groups, size) == (heads.groups, heads.size)
            and x.shape[:-1] == one_token
            and _is_memory(turns, x.dtype, (*one_token, heads.turned // 2, 2))
            and all(_is_memory(cache, x.dtype, keys.shape) for cache in (keys, values))
        )

    def __call__(
        self, mixed: Tensor, turns: Tensor, blocked: Tensor | None, old_keys: Tensor, old_values: Tensor
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """The context, and a new cache that is one token longer."""
        heads, shape = self.heads, list(old_keys.shape)
        token_axis, batch_axis = (0, 1) if heads.tokens_first else (2, 0)
        shape[token_axis] += 1
        tokens, batch = shape[token_axis], shape[batch_axis]
        keys, values = mixed.new_empty(shape), mixed.new_empty(shape)
        context = mixed.new_empty((*mixed.shape[:-1], heads.count * heads.size))
        shared = mixed.data_ptr(), turns.data_ptr(), keys.data_ptr(), values.data_ptr(), batch * heads.groups, tokens
        grain = GRAIN_VALUES // (tokens * heads.size) + 1
        self.extend(batch * heads.groups, grain, *shared, old_keys.data_ptr(), old_values.data_ptr())
        mask = (NOT_BLOCKED.data_ptr(), 0) if blocked is None else (blocked.data_ptr(), 1)
        self.attend(batch * self.items, grain, *shared, *mask, context.data_ptr())
        return context, (keys, values)


def _is_memory(tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> bool:
    return tensor.dtype == dtype and tensor.shape == shape and tensor.is_cpu and tensor.is_contiguous()


def extend(
    stream: Value,
    mixed: Value,
    turns: Value,
    keys: Value,
    values: Value,
    streams: Value,
    tokens: Value,
    old_keys: Value,
    old_values: Value,
    *,
    heads: Heads,
) -> None:
    width, earlier = size_of(heads.dtype), tokens - 1
    for new, old in (keys, old_keys), (values, old_values):
        with loop(0, earlier) as token:
            row = (old + heads.place(stream, token, streams, earlier) * width).load(I8, heads.size * width)
            (new + heads.place(stream, token, streams, tokens) * width).store(row)
    sequence, head = stream // heads.groups, stream % heads.groups + heads.count
    last = heads.place(stream, earlier, streams, tokens)
    write(keys, last, heads.dtype, _rotated(mixed, turns, sequence, head, heads))
    value = read(mixed, heads.mixed_place(sequence, head + heads.groups), heads.dtype, heads.size)
    write(values, last, heads.dtype, value)


def attend(
    item: Value,
    mixed: Value,
    turns: Value,
    keys: Value,
    values: Value,
    streams: Value,
    tokens: Value,
    blocked: Value,
    blocked_stride: Value,
    context: Value,
    *,
    heads: Heads,
) -> None:
    """A few heads of one group. The softmax goes a run of tokens at a time, and rescales the sums so far."""
    together, size, lanes, dtype = heads.together, heads.size, heads.lanes, heads.dtype
    sequence, first_head = item * together // heads.count, item * together % heads.count
    stream = item * together // (heads.count // heads.groups)
    queries, sums = stack_memory(item, together * size * 4), zeroed_memory(item, together * size * 4)
    weights = stack_memory(item, RUN_TOKENS * together * 4)
    with loop(0, item.like(together)) as slot:
        write(queries, slot * size, "float32", _rotated(mixed, turns, sequence, first_head + slot, heads) * size**-0.5)
    largest, total = (LoopVariable(constant(item, F32, [start] * together)) for start in (-1e30, 0))
    with loop(0, tokens, RUN_TOKENS) as start:
        count, before = (tokens - start).at_most(RUN_TOKENS), largest.get()
        with loop(0, count) as token:
            scores = _scores(queries, keys, heads.place(stream, start + token, streams, tokens), heads)
            is_blocked = (blocked + (sequence * tokens + start + token) * blocked_stride).load(I8).compare("!=", 0)
            scores = scores.unless(is_blocked, -math.inf)
            write(weights, token * together, "float32", scores)
            largest.set(scores.at_least(largest.get()))
        shrink = exp(before - largest.get())
        total.set(total.get() * shrink)
        with loop(0, count) as token:
            shares = exp(read(weights, token * together, "float32", together) - largest.get())
            shares = shares.unless(shares.compare("<", 1e-20), 0)  # or the sums would be denormal, which is slow
            write(weights, token * together, "float32", shares)
            total.set(total.get() + shares)
        with loop(0, item.like(size), 2 * lanes) as column:
            places = [column + head * size for head in range(together)]
            parts = [read(sums, place, "float32", 2 * lanes) * shrink.lane(head) for head, place in enumerate(places)]
            running = [*map(LoopVariable, parts)]
            with loop(0, count) as token:
                row = read(values, heads.place(stream, start + token, streams, tokens) + column, dtype, 2 * lanes)
                for head, part in enumerate(running):
                    part.set(row.multiply_add(read(weights, token * together + head, "float32", 0), part.get()))
            for place, part in zip(places, running):
                write(sums, place, "float32", part.get())
    for head in range(together):
        result = read(sums, item.like(head * size), "float32", size) / total.get().lane(head)
        write(context, (item * together + head) * size, dtype, result)


def _rotated(mixed: Value, turns: Value, sequence: Value, head: Value, heads: Heads) -> Value:
    size, turned = heads.size, heads.turned
    x = read(mixed, heads.mixed_place(sequence, head), heads.dtype, size)
    pairs = read(turns, sequence * turned, heads.dtype, turned)
    cosines, sines = (pairs.pick(lane % turned // 2 * 2 + odd for lane in range(size)) for odd in (0, 1))
    partners = x.pick(lane ^ 1 for lane in range(size)) * constant(x, F32, [-1, 1] * (size // 2))
    return (x * cosines + partners * sines).pick([*range(turned), *range(size + turned, 2 * size)], x)


def _scores(queries: Value, keys: Value, place: Value, heads: Heads) -> Value:
    """One key by each of the queries."""
    sums = [constant(place, F32, [0] * heads.lanes)] * heads.together
    for column in range(0, heads.size, heads.lanes):
        key = read(keys, place + column, heads.dtype, heads.lanes)
        own = [
            read(queries, place.like(head * heads.size + column), "float32", heads.lanes) for head in range(len(sums))
        ]
        sums = [key.multiply_add(query, part) for query, part in zip(own, sums)]
    return totals_of(sums)[0].pick(range(heads.together))
