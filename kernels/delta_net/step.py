"""What the decode and prefill kernels share."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from bringup.kernels.delta_net import L2_EPS, DeltaState, DeltaWeights
from bringup.kernels.tiles import inverse_rms, silu, store_rows

_L2_EPS = tl.constexpr(L2_EPS)


class Step(NamedTuple):
    qkvz: Tensor  # [rows, channels + heads x size]
    ab: Tensor  # [rows, 2 x heads]
    mixed: Tensor  # [rows, channels] q, k and v after the convolution; in decode, q and k only
    out: Tensor  # [rows, heads x size]
    fp8: tuple[Tensor, ...] | None  # room for its FP8 form


def head_sizes(weights: DeltaWeights, state: DeltaState) -> dict[str, int]:
    _, heads, size, _ = state.matrix.shape
    return {"KEY_HEADS": weights.key_heads, "HEADS": heads, "SIZE": size}


@triton.jit
def locate(Mixed, rows, head, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr):
    """Pointers to the start of a value head's q, k and v."""
    start = Mixed + rows * (2 * KEY_HEADS + HEADS) * SIZE
    q = start + head // (HEADS // KEY_HEADS) * SIZE
    return q, q + KEY_HEADS * SIZE, start + (2 * KEY_HEADS + head) * SIZE


@triton.jit
def convolve(
    Qkvz, Taps, Ring, part, places,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, TAPS: tl.constexpr,
):  # fmt: skip
    """One head of q, k or v through the convolution and SiLU; its inputs; and their ring cells.

    A row's `recent` earlier inputs are in the rows above it, and the others in the ring.
    """
    rows, slot, positions, recent, live = places
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * SIZE
    channels = part * SIZE + tl.arange(0, SIZE)[None, :]
    ring = Ring + slot.to(tl.int64) * TAPS * CHANNELS + channels
    newest = tl.load(Qkvz + rows * (CHANNELS + HEADS * SIZE) + channels, live, 0.0)
    total = newest * tl.load(Taps + (TAPS - 1) * CHANNELS + channels)
    for back in tl.static_range(1, TAPS):
        in_batch = Qkvz + (rows - back) * (CHANNELS + HEADS * SIZE) + channels
        in_ring = ring + (positions + TAPS - back) % TAPS * CHANNELS
        x = tl.load(tl.where(recent >= back, in_batch, in_ring), live & (positions >= back), 0.0)
        total += x * tl.load(Taps + (TAPS - 1 - back) * CHANNELS + channels)
    return silu(total), newest, ring + positions % TAPS * CHANNELS


@triton.jit
def unit(x):
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + _L2_EPS)


@triton.jit
def load_gates(Ab, DecayRate, DtBias, rows, head, live, HEADS: tl.constexpr):
    """Log decay and beta. Both are 0 where not `live`, which leaves the state as it is."""
    a = tl.load(Ab + rows * 2 * HEADS + head, live, 0.0).to(tl.float32) + tl.load(DtBias + head)
    b = tl.load(Ab + (rows * 2 + 1) * HEADS + head, live, 0.0).to(tl.float32)
    small = tl.exp(-tl.abs(a))
    softplus = tl.maximum(a, 0) + tl.where(small < 1e-3, small, tl.log(1 + small))
    log_decay = tl.load(DecayRate + head) * softplus
    return tl.where(live, log_decay, 0.0), tl.where(live, tl.sigmoid(b), 0.0)


@triton.jit
def store_gated(
    Out, Fp8, Qkvz, Norm, eps, out, rows, head, live,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    """out: [n, SIZE], the state times a query of unit length."""
    dims = tl.arange(0, SIZE)[None, :]
    z = Qkvz + (rows * 2 * (KEY_HEADS + HEADS) + 2 * KEY_HEADS + HEADS + head) * SIZE + dims
    out *= SIZE**-0.5
    out *= inverse_rms(out, eps) * tl.load(Norm + dims) * silu(tl.load(z, live).to(tl.float32))
    store_rows(Out, Fp8, (rows * HEADS + head) * SIZE, out, live)
