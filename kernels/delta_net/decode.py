"""One token for each sequence. The state is read in every step, but written once in `JOURNAL`.

In between, the true state is `exp(total) S + sum_j exp(total - decay_j) key_j value_j'`, over the
journal's entries j, where `total` is the newest entry's decay.
"""

import triton
import triton.language as tl

from bringup.kernels import sizes as cache_sizes
from bringup.kernels.batch import Batch
from bringup.kernels.delta_net import DeltaState, DeltaWeights
from bringup.kernels.delta_net.step import (
    Step,
    convolve,
    head_sizes,
    load_gates,
    locate,
    store_gated,
    unit,
)
from bringup.kernels.launch import await_inputs, launch
from bringup.kernels.table import Settings, Table

JOURNAL = tl.constexpr(cache_sizes.JOURNAL)


def table_key(state: DeltaState) -> str:
    return "delta_net heads={} size={}".format(*state.matrix.shape[1:3])


def default_settings(sequences: int) -> Settings:
    warps = 4 if sequences <= 4 else 2 if sequences <= 8 else 1
    return {"keys_per_warp": 32 if warps == 4 else 16, "warps": warps}


def advance(
    step: Step, weights: DeltaWeights, state: DeltaState, batch: Batch, table: Table
) -> None:
    sequences, sizes = len(batch.ages), head_sizes(weights, state)
    use = table.settings(table_key(state), sequences) or default_settings(sequences)
    launch(
        _advance,
        (sizes["HEADS"], sequences),
        *step,
        *state,
        weights.conv,
        weights.decay_rate,
        weights.dt_bias,
        weights.norm.weight,
        weights.norm.eps,
        batch.slots,
        batch.ages,
        batch.positions,
        TAPS=len(weights.conv),
        KEYS=min(use["keys_per_warp"], sizes["SIZE"] // use["warps"]),
        WARPS=use["warps"],
        maxnreg=128 if use["warps"] == 1 else None,  # so that 16 programs share an SM
        num_warps=use["warps"],
        **sizes,
    )


@triton.jit
def _advance(
    Qkvz, Ab, Mixed, Out, Fp8, Ring, Matrix, Keys, Values, Decays, Taps,
    DecayRate, DtBias, Norm, eps, Slots, Ages, Positions, TAPS: tl.constexpr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, KEYS: tl.constexpr,
    WARPS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    head, row = tl.program_id(0), tl.program_id(1)
    age, slot = tl.load(Ages + row), tl.load(Slots + row)
    if age < 0:
        return
    own = slot.to(tl.int64) * HEADS + head
    matrix, decays = Matrix + own * SIZE * SIZE, Decays + own * JOURNAL
    keys, values = Keys + own * JOURNAL * SIZE, Values + own * JOURNAL * SIZE
    q_at, k_at, _ = locate(Mixed, row, head, KEY_HEADS, HEADS, SIZE)
    dims, entries = tl.arange(0, SIZE), tl.arange(0, JOURNAL)[:, None]

    held = age % JOURNAL
    live = entries < held
    log_decay, beta = load_gates(Ab, DecayRate, DtBias, row, head, age >= 0, HEADS)
    total = tl.load(decays + held - 1, held > 0, 0.0) + log_decay
    fading = tl.where(live, tl.exp(total - tl.load(decays + entries, live, 0.0)), 0.0)
    past_keys = tl.load(keys + entries * SIZE + dims, live, 0.0).to(tl.float32)
    past_values = tl.load(values + entries * SIZE + dims, live, 0.0) * fading
    places = row, slot, tl.load(Positions + row), 0, age >= 0
    q, k, v = _mix(Qkvz, Taps, Ring, q_at, k_at, head, places, KEY_HEADS, HEADS, SIZE, TAPS)
    past_q = tl.sum(tl.sum(past_keys * q, 1)[:, None] * past_values, 0)
    past_k = tl.sum(tl.sum(past_keys * k, 1)[:, None] * past_values, 0)

    if (held == 0) & (age > 0):
        FEWER: tl.constexpr = min(KEYS, 8)  # more would spill, and take long to compile
        by_q, by_k = _read(matrix, q_at, k_at, keys, values, decays, SIZE, FEWER, WARPS, True)
        tl.debug_barrier()  # the journal's first entry is about to be overwritten
    else:
        by_q, by_k = _read(matrix, q_at, k_at, keys, values, decays, SIZE, KEYS, WARPS, False)
    by_q, by_k = by_q * tl.exp(total) + past_q, by_k * tl.exp(total) + past_k

    update = beta * (v - by_k)
    tl.store(keys + held * SIZE + dims, k)
    tl.store(values + held * SIZE + dims, update)
    tl.store(decays + held, total)
    out = (by_q + tl.sum(q * k) * update)[None, :]
    store_gated(Out, Fp8, Qkvz, Norm, eps, out, row, head, age >= 0, KEY_HEADS, HEADS, SIZE)


@triton.jit
def _mix(
    Qkvz, Taps, Ring, q_at, k_at, head, places,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, TAPS: tl.constexpr,
):  # fmt: skip
    """A head's q, k and v. Heads that share q and k all store the same values."""
    key_head = head // (HEADS // KEY_HEADS)
    k_part, v_part = KEY_HEADS + key_head, 2 * KEY_HEADS + head
    q, q_input, q_cells = convolve(Qkvz, Taps, Ring, key_head, places, KEY_HEADS, HEADS, SIZE, TAPS)
    k, k_input, k_cells = convolve(Qkvz, Taps, Ring, k_part, places, KEY_HEADS, HEADS, SIZE, TAPS)
    v, v_input, v_cells = convolve(Qkvz, Taps, Ring, v_part, places, KEY_HEADS, HEADS, SIZE, TAPS)
    tl.store(q_cells, q_input)
    tl.store(k_cells, k_input)
    tl.store(v_cells, v_input)
    dims = tl.arange(0, SIZE)
    query, key = unit(q).reshape(SIZE).to(q_input.dtype), unit(k).reshape(SIZE).to(k_input.dtype)
    tl.store(q_at + dims, query)  # `_read` needs them an element at a time
    tl.store(k_at + dims, key)
    tl.debug_barrier()
    return query.to(tl.float32), key.to(tl.float32), v.reshape(SIZE)


@triton.jit
def _read(
    matrix, q_at, k_at, keys, values, decays,
    SIZE: tl.constexpr, KEYS: tl.constexpr, WARPS: tl.constexpr, FOLD: tl.constexpr,
):  # fmt: skip
    """S'q and S'k in one pass over S. With `FOLD`, that pass first adds a full journal to S.

    Each warp takes `KEYS` whole rows at a time, so that none waits for another until the end.
    """
    dims = tl.arange(0, SIZE)[None, :]
    if FOLD:
        total = tl.load(decays + JOURNAL - 1)
        faded = ()  # type: tuple
        for j in tl.static_range(JOURNAL):
            faded += (tl.load(values + j * SIZE + dims) * tl.exp(total - tl.load(decays + j)),)
    by_q, by_k = tl.zeros((WARPS, SIZE), tl.float32), tl.zeros((WARPS, SIZE), tl.float32)
    for start in range(0, SIZE, KEYS * WARPS):
        first = start + tl.arange(0, WARPS)[:, None] * KEYS
        cells = matrix + first * SIZE + dims
        rows, past = (), ()  # type: tuple, tuple
        for i in tl.static_range(KEYS):
            rows += (tl.load(cells + i * SIZE, eviction_policy="evict_first"),)
        q, k = _load_run(q_at + first, KEYS), _load_run(k_at + first, KEYS)
        if FOLD:
            for j in tl.static_range(JOURNAL):
                past += (_load_run(keys + j * SIZE + first, KEYS),)
        for i in tl.static_range(KEYS):
            row = rows[i]
            if FOLD:
                row *= tl.exp(total)
                for j in tl.static_range(JOURNAL):
                    row += past[j][i] * faded[j]
                tl.store(cells + i * SIZE, row)
            by_q += row * q[i]
            by_k += row * k[i]
    return tl.sum(by_q, 0), tl.sum(by_k, 0)


@triton.jit
def _load_run(X, COUNT: tl.constexpr):
    """A tuple of the values from these pointers on, in fp32. One load brings 64 bits of them."""
    BITS: tl.constexpr = X.dtype.element_ty.primitive_bitwidth
    run = ()  # type: tuple
    for place in tl.static_range(COUNT * BITS // 64):
        word = tl.load(X.to(tl.pointer_type(tl.uint64)) + place)
        for shift in tl.static_range(0, 64, BITS):
            bits = (word >> shift).to(tl.uint16 if BITS == 16 else tl.uint32)
            run += (bits.to(X.dtype.element_ty, bitcast=True).to(tl.float32),)
    return run
