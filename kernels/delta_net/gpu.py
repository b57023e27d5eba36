import triton
import triton.language as tl
from torch import Tensor

from bringup.kernels.batch import Batch
from bringup.kernels.delta_net import L2_EPS, DeltaState, DeltaWeights, decode, prefill
from bringup.kernels.delta_net.step import Step
from bringup.kernels.launch import await_inputs, launch
from bringup.kernels.table import Table
from bringup.kernels.tiles import silu

_L2_EPS = tl.constexpr(L2_EPS)


def delta_net(
    qkvz: Tensor, ab: Tensor, weights: DeltaWeights, state: DeltaState, batch: Batch, table: Table
) -> Tensor:
    rows, (taps, channels), (_, heads, size, _) = len(qkvz), weights.conv.shape, state.matrix.shape
    step = Step(qkvz, ab, qkvz.new_empty(rows, channels), qkvz.new_empty(rows, heads * size))
    sizes = {"CHANNELS": channels, "WIDTH": qkvz.shape[1], "TAPS": taps}
    block_rows = 4 if rows <= 256 else 16
    launch(
        _convolve,
        (channels // size, triton.cdiv(rows, block_rows)),
        qkvz,
        weights.conv,
        state.inputs,
        step.mixed,
        batch.slots,
        batch.positions,
        batch.offsets,
        batch.ages,
        rows,
        len(batch.ages),
        KEY_HEADS=weights.key_heads,
        SIZE=size,
        BLOCK_ROWS=block_rows,
        num_warps=block_rows // 4,
        **sizes,
    )
    launch(
        _keep_inputs,
        (triton.cdiv(channels, 1024), len(batch.spans)),
        qkvz,
        state.inputs,
        batch.spans,
        batch.positions,
        BLOCK=1024,
        **sizes,
    )
    decode.advance(step, weights, state, batch, table)
    prefill.advance(step, weights, state, batch)
    return step.out


@triton.jit(do_not_specialize=["count", "decodes"])
def _convolve(
    X, Taps, Ring, Mixed, Slots, Positions, Offsets, Ages, count, decodes,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr,
    KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One head of q, k or v through the convolution and SiLU; q and k then get unit length."""
    await_inputs(PDL)
    channels = tl.program_id(0) * SIZE + tl.arange(0, SIZE)[None, :]
    rows = tl.program_id(1).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    slots = tl.load(Slots + rows, rows < count, -1)
    positions, offsets = (
        tl.load(Positions + rows, rows < count),
        tl.load(Offsets + rows, rows < count),
    )
    decoding = tl.load(Ages + rows, rows < decodes, -1) >= 0
    ring, live = Ring + slots.to(tl.int64) * TAPS * CHANNELS + channels, slots >= 0

    newest = tl.load(X + rows * WIDTH + channels, live, 0.0)
    total = newest * tl.load(Taps + (TAPS - 1) * CHANNELS + channels)
    for back in tl.static_range(1, TAPS):
        in_batch = X + (rows - back) * WIDTH + channels
        in_ring = ring + (positions + TAPS - back) % TAPS * CHANNELS
        x = tl.load(tl.where(offsets >= back, in_batch, in_ring), live & (positions >= back), 0.0)
        total += x * tl.load(Taps + (TAPS - 1 - back) * CHANNELS + channels)
    tl.store(ring + positions % TAPS * CHANNELS, newest, decoding)

    total = silu(total)
    if tl.program_id(0) < 2 * KEY_HEADS:
        total *= tl.rsqrt(tl.sum(total * total, 1, keep_dims=True) + _L2_EPS)
    tl.store(Mixed + rows * CHANNELS + channels, total, live)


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
