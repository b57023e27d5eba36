"""Writes a checkpoint in other number formats, a few rows at a time."""

import json
import math
import shutil
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch

from bringup.errors import InputError
from bringup.kernels.formats import FORMATS
from bringup.runtime.checkpoint.layouts import FP8_BLOCK
from bringup.runtime.checkpoint.plan import Move, Plan, Shard
from bringup.runtime.checkpoint.reader import read_matrix, read_tensor
from bringup.runtime.checkpoint.shards import INDEX, Stored
from bringup.runtime.config import Progress

PIECE = 2**19  # elements encoded at once: few enough to stay in the processor's cache
COPY_BYTES = 2**23
# The tokenizer, chat templates, generation and preprocessor settings, and the licence.
SIDE_FILES = (
    *("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "LICENSE*", "NOTICE*"),
    "additional_chat_templates/*.jinja",
)


class Loss(NamedTuple):
    """Sums of squares over one weight: of what conversion changed, and of the source."""

    error: float
    source: float


def convert(plan: Plan, source: Path, output: Path, progress: Progress) -> dict[str, Loss]:
    """Fills the empty folder `output`. Returns the loss of each weight that changed format."""
    if any(output.iterdir()):
        raise InputError(f"{output} is not empty")
    side_files = _side_files(source)
    needed = plan.output_bytes + sum(len(shard.header) for shard in plan.shards)
    needed += sum(file.stat().st_size for file in side_files)
    if needed > (free := shutil.disk_usage(output).free):
        raise InputError(
            f"the converted checkpoint needs {needed / 1e9:.1f} GB, "
            f"but {output} has {free / 1e9:.1f} GB free"
        )

    losses = {}
    done, total = 0, plan.source_bytes
    with _workers() as workers:
        for shard in plan.shards:
            for move, loss in _write_shard(shard, output, workers):
                if loss is not None:
                    losses[move.name] = loss
                done += move.source.size
                progress(done, total)

    for file in side_files:
        copy = output / file.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)
    files = {tensor.name: tensor.file.name for tensor in plan.tensors}
    index = {"metadata": {"total_size": plan.output_bytes}, "weight_map": files}
    (output / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
    (output / "config.json").write_text(json.dumps(plan.config, indent=2) + "\n")
    return losses


def _side_files(source: Path) -> list[Path]:
    found = {file for pattern in SIDE_FILES for file in source.glob(pattern) if file.is_file()}
    return [f for f in found if f.name != "config.json" and not f.name.endswith(".index.json")]


@contextmanager
def _workers() -> Iterator[Executor]:
    """A weight to each core, which is quicker than all cores on each small piece."""
    # Once glibc has freed a block this large, it keeps smaller ones for reuse. Until then each
    # piece's temporaries are faulted in afresh, which takes longer than the arithmetic.
    torch.empty(2**24, dtype=torch.uint8)
    cores = torch.get_num_threads()
    pool = ThreadPoolExecutor(cores, initializer=torch.set_num_threads, initargs=(1,))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)


def _write_shard(
    shard: Shard, output: Path, workers: Executor
) -> Iterator[tuple[Move, Loss | None]]:
    (output / shard.file).write_bytes(shard.header)
    losses = workers.map(partial(_write_weight, output / shard.file), shard.moves)
    return zip(shard.moves, losses, strict=True)


def _write_weight(path: Path, move: Move) -> Loss | None:
    with path.open("r+b") as file:
        if move.source.format != move.target.format:
            return _encode(move, file)
        for source, target in zip(move.source.parts, move.target.parts, strict=True):
            _copy(source, target, file)
        return None


def _copy(source: Stored, target: Stored, file: BinaryIO) -> None:
    flat = source._replace(dtype="U8", shape=(source.size,))
    file.seek(target.start)
    for first in range(0, source.size, COPY_BYTES):
        file.write(read_tensor(flat.rows(first, COPY_BYTES)).numpy().data)


def _encode(move: Move, file: BinaryIO) -> Loss:
    rows, columns = move.shape
    step = max(1, PIECE // columns // FP8_BLOCK[0]) * FP8_BLOCK[0]
    error = norm = 0.0
    for first in range(0, rows, step):
        values = read_matrix(move.source.rows(first, step)).dequantize(torch.float32)
        matrix = FORMATS[move.target.format].quantize(values)
        for field, target in zip(fields(matrix), move.target.rows(first, step).parts, strict=True):
            file.seek(target.start)
            file.write(getattr(matrix, field.name).view(torch.uint8).numpy().data)
        error += float((matrix.dequantize(torch.float32) - values).norm()) ** 2
        norm += float(values.norm()) ** 2
    if not math.isfinite(norm):
        raise InputError(f"{move.name} holds NaN or infinite values")
    return Loss(error, norm)
