"""Carries out a plan of conversion, shard by shard, from wherever an earlier attempt stopped."""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bringup.errors import InputError
from bringup.runtime.checkpoint.encode import Encoder, Loss
from bringup.runtime.checkpoint.layouts import LAYOUTS
from bringup.runtime.checkpoint.plan import Plan
from bringup.runtime.checkpoint.schemes import MODELOPT_FILE
from bringup.runtime.checkpoint.shards import INDEX
from bringup.runtime.config import Progress
from bringup.runtime.documents import read_json

JOURNAL = "conversion.json"
VERSION = 1
MOST_WORKERS = {"cpu": 32, "cuda": 4}  # more would add memory, and wait for the interpreter's lock
# The tokenizer, chat templates, generation and preprocessor settings, and the licence.
SIDE_FILES = (
    *("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "LICENSE*", "NOTICE*"),
    "additional_chat_templates/*.jinja",
)
NOT_CARRIED = ("config.json", MODELOPT_FILE, "quant_cfg.json", JOURNAL)


def convert(
    plan: Plan,
    output: Path,
    progress: Progress,
    ranges: Mapping[str, float] | None = None,
    by_error: bool = True,
    device: str = "cpu",
) -> dict[str, Loss]:
    """Fills `output`, and returns each layer's loss. `ranges` are those of a `Recording`."""
    encoder = Encoder(by_error, _input_ranges(plan, ranges or {}), device)
    journal = _Journal(plan, encoder, output)
    shards = [shard for shard in plan.shards if not journal.has(shard.file, shard.size)]
    for shard in shards:
        (output / shard.file).unlink(missing_ok=True)
    side_files = _side_files(plan.source)
    needed = sum(shard.size for shard in shards) + sum(file.stat().st_size for file in side_files)
    if needed > (free := shutil.disk_usage(output).free):
        raise InputError(
            f"the converted checkpoint needs {needed / 1e9:.4g} GB, "
            f"but {output} has {free / 1e9:.4g} GB free"
        )

    journal.save()
    total = plan.source_bytes
    done = total - sum(move.source.size for shard in shards for move in shard.moves)
    with _workers(device) as workers:
        for shard in shards:
            path, losses = output / shard.file, dict[str, Loss]()
            path.write_bytes(shard.header)
            os.truncate(path, shard.size)  # so that any part of it can be mapped
            written = workers.map(partial(encoder.write, path), shard.groups)
            for group, group_losses in zip(shard.groups, written, strict=True):
                for move, loss in zip(group, group_losses, strict=True):
                    if loss.weights:
                        losses[move.layer] = loss.merge(losses.get(move.layer, Loss()))
                    done += move.source.size
                progress(done, total)
            _flush(path)
            journal.add(shard.file, losses)

    for file in side_files:
        copy = output / file.relative_to(plan.source)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)
    files = {tensor.name: tensor.file.name for tensor in sorted(plan.tensors)}
    index = {"metadata": {"total_size": plan.output_bytes}, "weight_map": files}
    for name, content in {INDEX: index, **plan.documents}.items():
        (output / name).write_text(json.dumps(content, indent=2) + "\n")
    return journal.losses()


def _input_ranges(plan: Plan, ranges: Mapping[str, float]) -> dict[str, float]:
    """The largest input of any weight that shares a scale, so unrouted experts get one too."""
    seen: dict[str, list[float]] = {}
    for shard in plan.shards:
        for move in shard.moves:
            if LAYOUTS[move.target.format].calibrated:
                seen.setdefault(move.input, []).extend(
                    [ranges[move.name]] if move.name in ranges else []
                )
    for name, values in seen.items():
        if not any(values) or not all(map(math.isfinite, values)):
            raise InputError(f"{name} needs an input scale, but its recorded ranges are {values}")
    return {name: max(values) for name, values in seen.items()}


class _Journal:
    """The shards that are whole, each with the loss of its layers."""

    def __init__(self, plan: Plan, encoder: Encoder, output: Path) -> None:
        self._file, self._draft = output / JOURNAL, output / f".{JOURNAL}.partial"
        job = hashlib.sha256(json.dumps([encoder.by_error, encoder.input_ranges]).encode())
        for shard in plan.shards:
            job.update(shard.header)
        self._stamp = {"version": VERSION, "job": job.hexdigest()}
        self._shards: dict[str, Any] = {}
        if any(file != self._draft for file in output.iterdir()):
            stored = read_json(self._file) if self._file.exists() else {}
            self._shards = stored.pop("shards", {})
            if stored != self._stamp or output.samefile(plan.source):
                raise InputError(f"{output} is not empty, nor an earlier try at this conversion")

    def has(self, shard: Path, size: int) -> bool:
        path = self._file.parent / shard
        whole = path.exists() and path.stat().st_size == size
        if not whole:  # or a kill while it is written again could leave it listed
            self._shards.pop(shard.name, None)
        return shard.name in self._shards

    def add(self, shard: Path, losses: Mapping[str, Loss]) -> None:
        self._shards[shard.name] = {layer: loss._asdict() for layer, loss in losses.items()}
        self.save()

    def save(self) -> None:
        content = {**self._stamp, "shards": self._shards}
        self._draft.write_text(json.dumps(content, indent=1, sort_keys=True) + "\n")
        _flush(self._draft)
        self._draft.replace(self._file)

    def losses(self) -> dict[str, Loss]:
        layers: dict[str, Loss] = {}
        for _, losses in sorted(self._shards.items()):
            for layer, loss in losses.items():
                layers[layer] = Loss(**loss).merge(layers.get(layer, Loss()))
        return layers


def _flush(path: Path) -> None:
    """To the disk, so that the journal still holds after a node has crashed."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _side_files(source: Path) -> list[Path]:
    found = {file for pattern in SIDE_FILES for file in source.glob(pattern) if file.is_file()}
    return [f for f in found if f.name not in NOT_CARRIED and not f.name.endswith(".index.json")]


@contextmanager
def _workers(device: str) -> Iterator[Executor]:
    """A weight to each core, which is quicker than all cores on each small piece."""
    # Once glibc has freed a block this large, it keeps smaller ones for reuse. Until then each
    # piece's temporaries are faulted in afresh, which takes longer than the arithmetic.
    torch.empty(2**24, dtype=torch.uint8)
    cores = torch.get_num_threads()
    count = min(cores, MOST_WORKERS[device])
    pool = ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(1,))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)
