"""Talk to the other ranks through the job's key-value store.

A collective would hang if one rank never came, and under NCCL it would initialise CUDA.
"""

from __future__ import annotations

import json
import os
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from functools import cache
from importlib import import_module
from typing import Any

from glm_doctor_quant.common.text import Text

from ..findings import Finding, Report
from ..signatures.live.distributed import ranks_named
from .messages import reported_elsewhere, say, say_findings

PATIENCE_SECONDS = 60
ABSENT = Text(
    "not every rank reached the pre-flight in {seconds:g} s, so rank {rank} goes on without comparing them",
    "并非所有进程都在 {seconds:g} 秒内到达预检，rank {rank} 将跳过比对继续运行",
)
_uses: Counter[str] = Counter()


@dataclass(frozen=True)
class JobStore:
    keys: Any
    rank: int
    size: int

    def section(self, name: str) -> Any:
        """Keys for this use alone. Ranks count their uses alike, and a restarted job starts afresh."""
        _uses[name] += 1
        prefix = f"glm_doctor/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}/{_uses[name]}"
        return sys.modules["torch.distributed"].PrefixStore(prefix, self.keys)


def job_store() -> JobStore | None:
    """The process group's store; or torchrun's own, before there is a group."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        size = distributed.get_world_size()
        if size == 1:
            return None
        return JobStore(distributed.distributed_c10d._get_default_store(), distributed.get_rank(), size)
    size = int(os.environ.get("WORLD_SIZE") or 1)
    if size == 1 or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True" or _is_worker_of_a_rank():
        return None
    # On one machine the launcher ends every rank if one fails, so a script's first line need not import torch.
    if not distributed and size == int(os.environ.get("LOCAL_WORLD_SIZE") or size):
        return None
    return JobStore(_launcher_store(), int(os.environ["RANK"]), size)


class Meeting:
    def __init__(self, store: JobStore, subject: str) -> None:
        self.store = store
        self.keys = store.section(subject)

    def gather(self, answer: dict[str, Any]) -> list[dict[str, Any]] | None:
        """Every rank's answer, or None if one does not come."""
        self.keys.set(f"answer/{self.store.rank}", json.dumps(answer))
        names = [f"answer/{rank}" for rank in range(self.store.size)]
        try:
            self.keys.wait(names, _patience())
            return [json.loads(self.keys.get(name)) for name in names]
        except RuntimeError:
            say(ABSENT.format(seconds=_patience().total_seconds(), rank=self.store.rank))
            with suppress(RuntimeError):
                self.keys.set(f"left/{self.store.rank}", "early")
            return None

    def leave(self, report: Callable[[], None]) -> bool:
        """Have rank 0 `report` before any rank can exit, and say whether it did. If it has gone on, each does."""
        if self.store.rank == 0:
            report()
            with suppress(RuntimeError):
                self.keys.set("left/0", "reported")
                self.keys.wait([f"left/{rank}" for rank in range(self.store.size)], _patience())
            return True
        reported = False
        with suppress(RuntimeError):  # the store ends with the process that holds it, which may be rank 0
            self.keys.wait(["left/0"], _patience())
            reported = self.keys.get("left/0") == b"reported"
            self.keys.set(f"left/{self.store.rank}", "reported")
        if not reported:
            report()
        return reported


class StopOrder:
    """Ends every rank's training at the same step, for one read of the store a step.

    The rank that gives the order trains one step more. Its gradients reach the others only after the order is
    written, so all have seen it by the end of that step, and none is left waiting in a collective.
    """

    def __init__(self, store: JobStore) -> None:
        self.rank = store.rank
        self.keys = store.section("training")

    def give(self, step: int, errors: list[Finding]) -> None:
        """Only the first rank to give it is heard, and logs its errors."""
        if self.keys.add("givers", 1) == 1:
            errors = [on_ranks(found, [self.rank]) for found in errors]
            self.keys.set("reason", json.dumps([*map(asdict, errors)]))
            self.keys.add("last step", step + 1)
            say_findings(errors)

    def obey(self, step: float) -> None:
        if 0 < self.keys.add("last step", 0) <= step:
            errors = [*map(received, json.loads(self.keys.get("reason")))]
            raise reported_elsewhere(Report(errors), rank=errors[0].evidence[0])


def on_ranks(found: Finding, ranks: list[int]) -> Finding:
    return replace(found, evidence=(ranks_named(ranks), *found.evidence))


def received(fields: dict[str, Any]) -> Finding:
    """A finding that another rank sent as JSON."""
    return replace(Finding(**fields), evidence=tuple(fields["evidence"]))


def _patience() -> timedelta:
    return timedelta(seconds=float(os.environ.get("GLM_DOCTOR_RANK_TIMEOUT") or PATIENCE_SECONDS))


def _is_worker_of_a_rank() -> bool:
    """A spawned data loader has its rank's variables, and runs the top of the script again."""
    processes = sys.modules.get("multiprocessing.process")
    return bool(processes and processes.current_process().name != "MainProcess")


@cache
def _launcher_store() -> Any:
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return import_module("torch.distributed").TCPStore(*address, is_master=False, timeout=_patience())
