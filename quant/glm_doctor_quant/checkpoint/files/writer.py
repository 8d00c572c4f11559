"""Write a model as sharded safetensors, on several cores, with only a tile for each in memory."""

from __future__ import annotations

import math
import os
import shutil
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from threading import Event

import torch

from .headers import safetensors_header
from .reader import Checkpoint
from .settings import json_bytes
from .stored_config import config_files
from .tensors import ITEM_BYTES
from .weight import Weight, require_finite, tile_threads

SHARD_BYTES = 2_000_000_000  # transformers 4 holds a whole shard while it loads
FLUSH_BYTES = 256 << 20

Progress = Callable[[int, int], object]  # done, of how many
Job = Callable[[Event], int]  # writes until it is done or the event is set, and returns its bytes


def write_model(model: Checkpoint, folder: Path, progress: Progress) -> None:
    _write_shards(folder, model.weights, progress)
    write_other_files(model, folder)


def write_other_files(model: Checkpoint, folder: Path) -> None:
    # config.json last: it is what makes a folder a model.
    configs = {name: json_bytes(config) for name, config in config_files(model.config).items()}
    for name, file in {**model.files, **configs}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        if isinstance(file, bytes):
            (folder / name).write_bytes(file)
        else:
            shutil.copyfile(file, folder / name)


def _write_shards(folder: Path, weights: Mapping[str, Weight], progress: Progress) -> None:
    groups: list[dict[str, Weight]] = [{}]
    filled = 0
    for name, weight in weights.items():
        if filled and filled + weight.bytes > SHARD_BYTES:
            groups.append({})
            filled = 0
        groups[-1][name] = weight
        filled += weight.bytes
    if len(groups) == 1:
        write_files({folder / "model.safetensors": weights}, progress)
        return
    shards = {f"model-{n:05}-of-{len(groups):05}.safetensors": group for n, group in enumerate(groups, 1)}
    write_files({folder / shard: group for shard, group in shards.items()}, progress)
    places = {key: shard for shard, group in shards.items() for name in group for key in group[name].layout(name)}
    index = {"metadata": {"total_size": sum(weight.bytes for weight in weights.values())}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_bytes(json_bytes(index))


def write_files(files: Mapping[Path, Mapping[str, Weight]], progress: Progress) -> None:
    headers = {}
    tasks = []
    for path, weights in files.items():
        layout = {key: form for name, weight in weights.items() for key, form in weight.layout(name).items()}
        headers[path], offsets = safetensors_header(layout)
        path.touch()
        tasks += [(path, offsets, name, weight) for name, weight in weights.items()]
    # Neighbouring tasks go to different files, because writes to one file wait for each other.
    tasks.sort(key=lambda task: task[1][task[2]])
    in_parallel([partial(_write, *task) for task in tasks], sum(weight.bytes for *_, weight in tasks), progress, files)
    for path, header in headers.items():  # last, so that no unfinished file can be loaded
        with path.open("r+b") as file:
            file.write(header)


def in_parallel(jobs: Sequence[Job], total: int, progress: Progress, paths: Collection[Path]) -> None:
    """A weight a thread. The system would let gigabytes wait, so `paths` are flushed while the threads go on."""
    done = flushed = 0
    progress(done, total)
    with closing(_sizes_written(jobs)) as sizes:
        for size in sizes:
            progress(done := done + size, total)
            if done - flushed >= FLUSH_BYTES:
                flushed = done
                for path in paths:
                    with path.open("r+b") as file:  # Windows flushes only what is open for writing
                        os.fsync(file.fileno())


def _sizes_written(jobs: Sequence[Job]) -> Generator[int, None, None]:
    stop = Event()
    with tile_threads() as pool:
        try:
            yield from pool.map(lambda job: job(stop), jobs)
        finally:
            stop.set()


def _write(path: Path, offsets: dict[str, int], name: str, weight: Weight, stop: Event) -> int:
    layout = weight.layout(name)
    with path.open("r+b") as file:
        for rows in weight.tiles():
            if stop.is_set():
                break
            parts = weight.read_packed(rows) if weight.read_packed else [weight.read(rows)]
            for (key, (dtype, shape)), part in zip(layout.items(), parts):
                values = part.to(getattr(torch, dtype)).contiguous()
                require_finite(key, values)
                file.seek(offsets[key] + rows.start * ITEM_BYTES[dtype] * math.prod(shape[1:]))
                file.write(values.view(-1).view(torch.uint8).numpy().data)
    return weight.bytes
