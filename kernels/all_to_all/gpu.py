import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

from bringup.kernels.all_to_all import OPERATIONS, Link, Mailbox
from bringup.kernels.launch import await_inputs, launch
from bringup.kernels.linear import Rows
from bringup.kernels.route import Routes
from bringup.kernels.terms import Terms
from bringup.kernels.tiles import sum_terms


def dispatch(x: Rows, routes: Routes, widest: int, link: Link) -> tuple[Rows, Routes]:
    """All ranks' [widest x ranks] rows. Only those with a route to this rank hold anything."""
    sizes, cells = link.sizes, link.cells
    payload = (x.fp8[0], cells.codes) if x.fp8 else (x.values, cells.values)
    scales = (x.fp8[1], cells.scales) if x.fp8 else (None, None)
    groups = link.mailbox.scales.shape[2]
    launch(
        _dispatch,
        (widest,),
        *payload,
        *scales,
        routes.slots,
        cells.slots,
        routes.weights,
        cells.weights,
        link.sent,
        len(x.values),
        RANKS=sizes.ranks,
        SLOTS=sizes.slots,
        TOP_K=sizes.top_k,
        HIDDEN=sizes.hidden,
        GROUPS=groups,
        BLOCK_R=triton.next_power_of_2(sizes.ranks),
        BLOCK_K=triton.next_power_of_2(sizes.top_k),
        BLOCK=triton.next_power_of_2(sizes.hidden),
        BLOCK_G=triton.next_power_of_2(groups),
        num_warps=2 if payload[0].itemsize * sizes.hidden <= 2048 else 4,
    )
    _meet_all(link, "dispatch")
    got = Mailbox(*(part[:widest].flatten(0, 1) for part in link.mailbox))
    arrived = Rows(got.values, (got.codes, got.scales) if x.fp8 else None)
    return arrived, Routes(got.slots, got.weights, sizes.ranks)


def combine(results: Terms, rows: int, link: Link) -> Terms:
    """Sums each dispatched row's weighted results, and returns this rank's `rows` from all."""
    (count, terms, hidden), ranks = results.values.shape, link.sizes.ranks
    launch(
        _combine,
        (count,),
        *results,
        link.cells.results,
        RANKS=ranks,
        TERMS=terms,
        HIDDEN=hidden,
        BLOCK_K=triton.next_power_of_2(terms),
        BLOCK=min(triton.next_power_of_2(hidden), 2048),
    )
    _meet_all(link, "combine")
    return Terms(link.mailbox.results[:rows], link.sent[:rows])


def _meet_all(link: Link, operation: str) -> None:
    launch(
        _meet,
        (1,),
        link.cells.flags,
        link.mailbox.flags,
        link.clock,
        link.missing,
        OPERATION=1 + OPERATIONS.index(operation),
        RANKS=link.sizes.ranks,
        BLOCK=max(triton.next_power_of_2(link.sizes.ranks), 32),
        num_warps=1,
    )


@triton.jit
def _pointer(addresses, Like):
    return addresses.to(tl.pointer_type(Like.dtype.element_ty))


@triton.jit
def _row_pointer(address, Like):
    """The hint gives 16-byte stores. On the result of `_pointer`, inlining would drop it."""
    return tl.multiple_of(address.to(tl.pointer_type(Like.dtype.element_ty)), 16)


@triton.jit(do_not_specialize=["count"])
def _dispatch(
    X, XCells, Scales, ScaleCells, Slots, SlotCells, Weights, WeightCells, Sent, count,
    RANKS: tl.constexpr, SLOTS: tl.constexpr, TOP_K: tl.constexpr, HIDDEN: tl.constexpr,
    GROUPS: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK: tl.constexpr,
    BLOCK_G: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Every rank gets a row's routes, but its values go once to each rank that needs them."""
    await_inputs(PDL)
    row, places = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_K)
    columns, groups = tl.arange(0, BLOCK), tl.arange(0, BLOCK_G)
    x = tl.load(X + row * HIDDEN + columns, (columns < HIDDEN) & (row < count))
    if Scales is not None:
        scales = tl.load(Scales + row * GROUPS + groups, (groups < GROUPS) & (row < count))
    live = (places < TOP_K) & (row < count)
    slots = tl.load(Slots + row * TOP_K + places, live, -1)
    weights = tl.load(Weights + row * TOP_K + places, live, 0.0)
    owners = tl.where(weights != 0, slots // SLOTS, -1)

    peers = tl.arange(0, BLOCK_R)[:, None]
    theirs, real = owners == peers, peers < RANKS
    at, room = row * RANKS * TOP_K + places, real & (places < TOP_K)
    slot_cells, weight_cells = tl.load(SlotCells + peers, real), tl.load(WeightCells + peers, real)
    tl.store(_pointer(slot_cells, Slots) + at, tl.where(theirs, slots % SLOTS, -1), room)
    tl.store(_pointer(weight_cells, Weights) + at, tl.where(theirs, weights, 0.0), room)
    tl.store(Sent + row * RANKS + peers, tl.max(theirs.to(tl.float32), 1, keep_dims=True), real)

    peer = tl.max(owners)
    while peer >= 0:
        cell = _row_pointer(tl.load(XCells + peer), X)
        tl.store(cell + row * RANKS * HIDDEN + columns, x, columns < HIDDEN)
        if Scales is not None:
            scale_cell = _pointer(tl.load(ScaleCells + peer), Scales)
            tl.store(scale_cell + row * RANKS * GROUPS + groups, scales, groups < GROUPS)
        peer = tl.max(tl.where(owners < peer, owners, -1))


@triton.jit
def _combine(
    Results, Weights, Cells,
    RANKS: tl.constexpr, TERMS: tl.constexpr, HIDDEN: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    row, places = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_K)
    cell = _row_pointer(tl.load(Cells + row % RANKS), Results)
    if tl.max((tl.load(Weights + row * TERMS + places, places < TERMS, 0.0) != 0).to(tl.int32)):
        for start in range(0, HIDDEN, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            total = sum_terms(Results, Weights, row, columns, TERMS, HIDDEN)
            tl.store(cell + row // RANKS * RANKS * HIDDEN + columns, total, columns < HIDDEN)


@triton.jit
def _meet(
    Cells, Flags, Clock, Missing,
    OPERATION: tl.constexpr, RANKS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Tells the peers that all earlier kernels have finished, and waits to hear the same."""
    await_inputs(PDL)
    peers = tl.arange(0, BLOCK)
    real, meeting, patience = peers < RANKS, tl.load(Clock) + 1, tl.load(Clock + 1)
    theirs = _pointer(tl.load(Cells + peers, real), Flags)
    tl.atomic_xchg(theirs, meeting + tl.zeros_like(peers), real, sem="release", scope="sys")
    deadline, late, waiting = globaltimer() + patience, real, 1
    while waiting > 0:
        late = real & (tl.atomic_add(Flags + peers, 0, real, sem="acquire", scope="sys") < meeting)
        waiting = tl.max((late & (globaltimer() < deadline)).to(tl.int32))
    tl.store(Clock, meeting)
    if (tl.max(late.to(tl.int32)) > 0) & (patience > 0):
        tl.store(Missing + peers, OPERATION, late)
        tl.store(Clock + 1, 0)  # the rest of the step waits for no one, so the host soon hears
