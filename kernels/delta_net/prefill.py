"""Prompts, a chunk at a time. What does not need the state is solved for all chunks at once."""

import torch
import triton
import triton.language as tl

from bringup.kernels import batch as layout
from bringup.kernels.batch import Batch
from bringup.kernels.delta_net import DeltaState, DeltaWeights
from bringup.kernels.delta_net.step import Step, head_sizes, load_gates, locate, store_gated
from bringup.kernels.launch import await_inputs, launch

CHUNK = tl.constexpr(layout.CHUNK)
_LEVELS = tl.constexpr(layout.CHUNK.bit_length() - 1)
_BLOCK_VALUES = 32


def advance(step: Step, weights: DeltaWeights, state: DeltaState, batch: Batch) -> None:
    sizes = head_sizes(weights, state)
    heads, chunks = sizes["HEADS"], len(batch.chunks)
    if not chunks:
        return
    solved = (
        step.out.new_empty(chunks, heads, layout.CHUNK, layout.CHUNK),  # errors to updates
        step.out.new_empty(chunks, heads, layout.CHUNK, layout.CHUNK),  # updates to outputs
        step.out.new_empty(chunks, heads, layout.CHUNK, dtype=torch.float32),  # log decay so far
    )
    gates = (step.ab, weights.decay_rate, weights.dt_bias)
    launch(_solve, (heads, chunks), step.mixed, *gates, batch.chunks, *solved, **sizes)
    launch(
        _scan,
        (sizes["SIZE"] // _BLOCK_VALUES, heads, len(batch.spans)),
        step.mixed,
        *solved,
        state.matrix,
        step.out,
        batch.spans,
        batch.positions,
        BLOCK_VALUES=_BLOCK_VALUES,
        num_stages=3,
        **sizes,
    )
    norm = (weights.norm.weight, weights.norm.eps)
    outputs = step.out, step.fp8
    launch(_gate, (heads, chunks), *outputs, step.qkvz, *norm, batch.chunks, num_warps=8, **sizes)


@triton.jit
def _solve(
    Mixed, Ab, DecayRate, DtBias, Chunks, Solutions, Scores, Totals,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    head, chunk = tl.program_id(0), tl.program_id(1)
    first, length = tl.load(Chunks + 4 * chunk + 1), tl.load(Chunks + 4 * chunk + 2)
    if length == 0:
        return
    tokens, dims = tl.arange(0, CHUNK), tl.arange(0, SIZE)
    rows, live = first.to(tl.int64) + tokens, tokens < length
    q_at, k_at, _ = locate(Mixed, rows[:, None], head, KEY_HEADS, HEADS, SIZE)
    q, k = tl.load(q_at + dims, live[:, None], 0.0), tl.load(k_at + dims, live[:, None], 0.0)
    log_decay, beta = load_gates(Ab, DecayRate, DtBias, rows, head, live, HEADS)
    total = tl.cumsum(log_decay)
    i, j = tokens[:, None], tokens[None, :]
    between = tl.where(i >= j, tl.exp(tl.minimum(total[:, None] - total[None, :], 0)), 0.0)
    own = chunk.to(tl.int64) * HEADS + head
    tl.store(Totals + own * CHUNK + tokens, total)
    tl.store(Scores + (own * CHUNK + i) * CHUNK + j, tl.dot(q, tl.trans(k)) * between)

    # Inverts I + lower, doubling the size of the solved diagonal blocks each time. All entries
    # lie within [-1, 1], so fp16 is safe, and has the three bits of mantissa that bf16 lacks.
    PRECISION: tl.constexpr = tl.float32 if k.dtype == tl.float32 else tl.float16
    lower = tl.where(i > j, tl.dot(k, tl.trans(k)) * between * beta[:, None], 0.0)
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
    for level in tl.static_range(1, _LEVELS):
        link = tl.where((i ^ j) >> level == 1, -lower, 0.0).to(PRECISION)
        solved = inverse.to(PRECISION)
        inverse = tl.dot(tl.dot(solved, link).to(PRECISION), solved, inverse)
    tl.store(Solutions + (own * CHUNK + i) * CHUNK + j, inverse * beta[None, :])


@triton.jit
def _scan(
    Mixed, Solutions, Scores, Totals, Matrix, Out, Spans, Positions,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_VALUES: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Carries some columns of one head's state through a prompt's chunks."""
    await_inputs(PDL)
    head, span = tl.program_id(1), Spans + 4 * tl.program_id(2)
    slot, first = tl.load(span).to(tl.int64), tl.load(span + 1).to(tl.int64)
    length, first_chunk = tl.load(span + 2), tl.load(span + 3).to(tl.int64)
    if length == 0:
        return
    tokens, dims = tl.arange(0, CHUNK)[:, None], tl.arange(0, SIZE)
    columns = tl.program_id(0) * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES)
    matrix = Matrix + ((slot * HEADS + head) * SIZE + dims[:, None]) * SIZE + columns
    state = tl.load(matrix, tl.load(Positions + first) > 0, 0.0)
    for chunk in tl.range(tl.cdiv(length, CHUNK), num_stages=3):
        rows, live = first + chunk * CHUNK + tokens, chunk * CHUNK + tokens < length
        q_at, k_at, v_at = locate(Mixed, rows, head, KEY_HEADS, HEADS, SIZE)
        q, k = tl.load(q_at + dims, live, 0.0), tl.load(k_at + dims, live, 0.0)
        v = tl.load(v_at + columns, live, 0.0)
        own = ((first_chunk + chunk) * HEADS + head) * CHUNK
        square = (own + tokens) * CHUNK + tl.arange(0, CHUNK)
        total, last = tl.load(Totals + own + tokens), tl.load(Totals + own + CHUNK - 1)

        rounded = state.to(k.dtype)
        errors = v - tl.exp(total) * tl.dot(k, rounded)
        updates = tl.dot(tl.load(Solutions + square), errors.to(k.dtype))
        faded = (updates * tl.exp(last - total)).to(k.dtype)
        state = tl.dot(tl.trans(k), faded, state * tl.exp(last))
        out = tl.dot(
            tl.load(Scores + square), updates.to(k.dtype), tl.exp(total) * tl.dot(q, rounded)
        )
        tl.store(Out + (rows * HEADS + head) * SIZE + columns, out, live)
    tl.store(matrix, state)


@triton.jit
def _gate(
    Out, Fp8, Qkvz, Norm, eps, Chunks,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    head, chunk = tl.program_id(0), Chunks + 4 * tl.program_id(1)
    tokens, length = tl.arange(0, CHUNK)[:, None], tl.load(chunk + 2)
    rows, live = tl.load(chunk + 1).to(tl.int64) + tokens, tokens < length
    if length == 0:
        return
    out = tl.load(Out + (rows * HEADS + head) * SIZE + tl.arange(0, SIZE), live, 0.0).to(tl.float32)
    store_gated(Out, Fp8, Qkvz, Norm, eps, out, rows, head, live, KEY_HEADS, HEADS, SIZE)
