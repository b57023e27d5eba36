import triton
import triton.language as tl
from torch import Tensor

from bringup.kernels.batch import CHUNK, Batch
from bringup.kernels.delta_net import DeltaState, DeltaWeights, decode, prefill
from bringup.kernels.delta_net.step import Step, convolve, head_sizes, unit
from bringup.kernels.gemm.fp8 import empty_rows
from bringup.kernels.launch import await_inputs, launch
from bringup.kernels.linear import Rows
from bringup.kernels.table import Table
from bringup.kernels.tiles import GROUP

_BLOCK_ROWS = tl.constexpr(16)


def delta_net(
    qkvz: Tensor, ab: Tensor, weights: DeltaWeights, state: DeltaState, batch: Batch, table: Table
) -> Rows:
    rows, (taps, channels), (_, heads, size, _) = len(qkvz), weights.conv.shape, state.matrix.shape
    out = empty_rows(rows, heads * size, qkvz, weights.norm.fp8_output and size % GROUP.value == 0)
    step = Step(qkvz, ab, qkvz.new_empty(rows, channels), *out)
    launch(
        _convolve,
        (channels // size, CHUNK // _BLOCK_ROWS.value, len(batch.chunks)),
        qkvz,
        weights.conv,
        state.inputs,
        step.mixed,
        batch.chunks,
        batch.slots,
        TAPS=taps,
        **head_sizes(weights, state),
    )
    launch(
        _keep_inputs,
        (triton.cdiv(channels, 1024), len(batch.spans)),
        qkvz,
        state.inputs,
        batch.spans,
        batch.positions,
        CHANNELS=channels,
        WIDTH=qkvz.shape[1],
        TAPS=taps,
        BLOCK=1024,
    )
    decode.advance(step, weights, state, batch, table)
    prefill.advance(step, weights, state, batch)
    return out


@triton.jit
def _convolve(
    Qkvz, Taps, Ring, Mixed, Chunks, Slots,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, TAPS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """One head of q, k or v, for some rows of a prompt."""
    await_inputs(PDL)
    part, chunk = tl.program_id(0), Chunks + 4 * tl.program_id(2)
    slot, first = tl.load(chunk), tl.load(chunk + 1).to(tl.int64)
    skipped, length = tl.program_id(1) * _BLOCK_ROWS, tl.load(chunk + 2)
    if skipped >= length:
        return
    tokens = skipped + tl.arange(0, _BLOCK_ROWS)[:, None]
    rows, live = first + tokens, tokens < length
    follows = tl.load(Slots + first - 1, first > 0, -1) == slot  # another chunk of its prompt
    places = rows, slot, tl.load(chunk + 3) + tokens, tl.where(follows, TAPS, tokens), live
    mixed, _, _ = convolve(Qkvz, Taps, Ring, part, places, KEY_HEADS, HEADS, SIZE, TAPS)
    if part < 2 * KEY_HEADS:
        mixed = unit(mixed)
    at = (rows * (2 * KEY_HEADS + HEADS) + part) * SIZE + tl.arange(0, SIZE)
    tl.store(Mixed + at, mixed, live)


@triton.jit
def _keep_inputs(
    X, Ring, Spans, Positions,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Saves a prompt's last rows. `_convolve` cannot: its first rows still read the old ones."""
    await_inputs(PDL)
    span, channels = Spans + 4 * tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slot, first, length = tl.load(span).to(tl.int64), tl.load(span + 1), tl.load(span + 2)
    for row in range(first + tl.maximum(length - TAPS, 0), first + length):
        x = tl.load(X + tl.cast(row, tl.int64) * WIDTH + channels, channels < CHANNELS)
        place = slot * TAPS + tl.load(Positions + row) % TAPS
        tl.store(Ring + place * CHANNELS + channels, x, channels < CHANNELS)
