"""A step's plan as one int32 buffer, so that one copy brings all of it to the device."""

from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bringup.kernels.batch import CHUNK, Batch
from bringup.kernels.sample import Draws
from bringup.kernels.sizes import PAGE
from bringup.runtime.request import MIN_TEMPERATURE
from bringup.runtime.scheduler import Plan, Sequence

ON_DEVICE = -1  # stands for the token that the sequence sampled last


class Shape(NamedTuple):
    """How many of each thing a buffer has room for."""

    rows: int
    decodes: int
    spans: int
    chunks: int
    samples: int

    @classmethod
    def of(cls, plan: Plan) -> "Shape":
        chunks = sum(-(-work.rows // CHUNK) for work in plan.prefills)
        # A rank with nothing to do still runs one row of padding, to serve the others' tokens.
        rows, samples = max(plan.rows, 1), len(plan.sampled)
        return cls(rows, len(plan.decodes), len(plan.prefills), chunks, samples)

    def holds(self, other: "Shape") -> bool:
        return all(mine >= theirs for mine, theirs in zip(self, other, strict=True))


class Inputs(NamedTuple):
    tokens: Tensor  # [rows]
    row_pages: Tensor  # [rows] the page that takes the row's keys and values
    batch: Batch
    sample_rows: Tensor  # [samples]
    sample_slots: Tensor  # [samples]; -1 in padding
    draws: Draws

    def note_pages(self) -> None:
        """Brings the page table up to date from the rows, so that it is never uploaded."""
        self.batch.pages[self.batch.slots, self.batch.positions // PAGE] = self.row_pages


class _Field(NamedTuple):
    start: int
    stop: int
    padding: int


@lru_cache(maxsize=256)
def _layout(shape: Shape) -> dict[str, _Field]:
    one = int(np.float32(1).view(np.int32))
    sections = (
        (shape.rows, {"tokens": 0, "row_pages": 0, "slots": -1, "positions": 0}),
        (shape.decodes, {"ages": -1}),
        (4 * shape.spans, {"spans": 0}),
        (4 * shape.chunks, {"chunks": 0}),
        (shape.samples, {"sample_rows": 0, "sample_slots": -1}),
        (shape.samples, {"temperature": one, "top_k": 1, "top_p": one, "uniform": 0}),
    )
    fields, start = {}, 0
    for size, paddings in sections:
        for name, padding in paddings.items():
            fields[name] = _Field(start, start + size, padding)
            start += size + -size % 4  # Triton compiles anew for pointers that are not aligned
    return fields


def encode(plan: Plan, shape: Shape, vocab_size: int) -> np.ndarray:
    layout = _layout(shape)
    buffer = np.zeros(layout["uniform"].stop, np.int32)
    for name, values in (_rows(plan) | _samples(plan, vocab_size)).items():
        start, stop, padding = layout[name]
        buffer[start:stop] = padding
        buffer[start:stop][: len(values)] = values
    return buffer


def decode(buffer: Tensor, shape: Shape, pages: Tensor, widest: int) -> Inputs:
    """Views of an encoded buffer."""
    part = {name: buffer[start:stop] for name, (start, stop, _) in _layout(shape).items()}
    batch = Batch(
        **{name: part[name] for name in ("slots", "positions", "ages")},
        spans=part["spans"].view(shape.spans, 4),
        chunks=part["chunks"].view(shape.chunks, 4),
        pages=pages,
        widest=widest,
    )
    floats = {name: part[name].view(torch.float32) for name in ("temperature", "top_p", "uniform")}
    draws = Draws(top_k=part["top_k"], **floats)
    return Inputs(
        part["tokens"], part["row_pages"], batch, part["sample_rows"], part["sample_slots"], draws
    )


def _rows(plan: Plan) -> dict[str, Any]:
    decodes = plan.decodes
    tokens = [ON_DEVICE] * len(decodes)
    slots = [work.sequence.slot for work in decodes]
    positions = [work.start for work in decodes]
    row_pages = [work.sequence.pages[work.start // PAGE] for work in decodes]
    spans: list[int] = []
    chunks: list[int] = []
    for sequence, start, count, _ in plan.prefills:
        row, covered = len(tokens), range(start, start + count)
        spans += sequence.slot, row, count, len(chunks) // 4
        for offset in range(0, count, CHUNK):
            chunks += sequence.slot, row + offset, min(CHUNK, count - offset), start + offset
        tokens += sequence.tokens[start : start + count]
        slots += [sequence.slot] * count
        positions += covered
        row_pages += [sequence.pages[position // PAGE] for position in covered]
    return {
        "tokens": tokens,
        "row_pages": row_pages,
        "slots": slots,
        "positions": positions,
        "ages": [work.start - work.sequence.prompt_end for work in decodes],
        "spans": spans,
        "chunks": chunks,
    }


def _samples(plan: Plan, vocab_size: int) -> dict[str, Any]:
    works, sampled = plan.decodes + plan.prefills, plan.sampled
    ends = accumulate(work.rows for work in works)
    draws = np.array([_draw(sequence, vocab_size) for sequence in sampled]).reshape(-1, 4)
    temperature, _, top_p, uniform = draws.astype(np.float32).view(np.int32).T
    return {
        "sample_rows": [end - 1 for end, work in zip(ends, works, strict=True) if work.samples],
        "sample_slots": [sequence.slot for sequence in sampled],
        "temperature": temperature,
        "top_k": draws[:, 1],
        "top_p": top_p,
        "uniform": uniform,
    }


def _draw(sequence: Sequence, vocab_size: int) -> tuple[float, int, float, float]:
    sampling = sequence.request.sampling
    if sampling.temperature < MIN_TEMPERATURE or sampling.top_k == 1:
        return 1.0, 1, 1.0, 0.0
    top_k = sampling.top_k if 0 < sampling.top_k < vocab_size else vocab_size
    uniform = sequence.rng.getrandbits(24) / 2**24  # exact in fp32, so it stays below 1
    return sampling.temperature, top_k, sampling.top_p, uniform
