"""Compile a kernel with Numba, and share its items out between threads."""

from __future__ import annotations

import hashlib
import inspect
import platform
from array import array
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from . import team
from .vectors import I64, Processor, Value, loop

# Writes the code for one item of work, from (item, *arguments, **settings). Addresses are integers like the rest.
Body = Callable[..., None]
SOURCES = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))).hexdigest()

_writers: dict[str, Callable[[Value], None]] = {}


@cache
def features() -> frozenset[str]:
    """What Numba compiles for: this CPU, unless NUMBA_CPU_FEATURES says otherwise."""
    listed = get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
    return frozenset(feature[1:] for feature in listed.split(",") if feature.startswith("+"))


def is_arm() -> bool:
    return platform.machine().lower() in ("arm64", "aarch64")


@cache
def processor() -> Processor:
    if {"avx512f", "avx512bw", "avx512vl"} <= features():
        return Processor(16, 32, has_bf16_dot="avx512bf16" in features(), has_byte_dot="avx512vnni" in features())
    if "avx2" in features():
        return Processor(8, 16, has_byte_dot="avxvnni" in features())
    return Processor(4, 32 if is_arm() else 16)


class Kernel:
    """`body` as machine code, for the settings that are known when it is compiled."""

    def __init__(self, body: Body, **settings: Any) -> None:
        self.team = team.best_team()
        # Numba's cache misses edits to other modules, and processes that add to one of its index files can mix up
        # the entries. So whatever the code depends on is in its name, which gives it files of its own.
        identity = SOURCES, sorted(features()), self.team.job_position, settings
        name = f"{body.__name__}_{hashlib.sha256(repr(identity).encode()).hexdigest()[:20]}"
        _writers[name] = lambda job: _share_out(job, body, settings)
        self.compiled = _compile(name, self.team.job_position)
        self.work = self.compiled.ctypes

    def __call__(self, items: int, grain: int, *arguments: int) -> None:
        """Run `items` items. A thread takes at least `grain` at a time."""
        threads = min(team.thread_count(), items // grain)
        job = array("q", (0, items, grain, 2 * threads if threads > 1 else 1, *arguments))
        address = job.buffer_info()[0]
        if threads > 1:
            self.team.run(self.work, address, threads)
        else:
            self.work(address, 0, address)


def _share_out(job: Value, body: Body, settings: dict[str, Any]) -> None:
    """Threads take ever smaller shares: long runs stream well, and short ones let unequal cores end together."""
    count = len(inspect.signature(body).parameters) - len(settings) - 1
    items, grain, shares, *arguments = ((job + 8 * index).load(I64) for index in range(1, 4 + count))
    builder = job.builder
    take, done = builder.append_basic_block(), builder.append_basic_block()
    builder.branch(take)
    builder.position_at_end(take)
    share = ((items - job.add_atomically(job.like(0))) // shares).at_least(grain)
    start = job.add_atomically(share)
    with loop(start, (start + share).at_most(items)) as item:
        body(item, *arguments, **settings)
    builder.cbranch((start + share).compare("<", items).ir, take, done)
    builder.position_at_end(done)


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _write(typing_context: Any, name: Any, job: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _writers[name.literal_value](Value(builder, arguments[1]))
        return context.get_dummy_value()

    return numba.void(name, job), generate


def _compile(name: str, job_position: int) -> Any:
    def work(first: int, second: int, third: int) -> None:
        _write(name, third if job_position else first)

    work.__qualname__ = name
    signature = numba.void(numba.int64, numba.int64, numba.int64)
    try:
        return numba.cfunc(signature, cache=True)(work)
    except Exception:  # no folder can be written, the disk is full, or a cached file is damaged
        return numba.cfunc(signature)(work)
