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
    """All ranks' [ranks x widest] rows. Only those with a route to this rank hold anything.

    Every rank must give the same `widest`, or their cells would overlap.
    """
    sizes, peers = link.sizes, link.peers
    payload = (x.fp8[0], peers.codes) if x.fp8 else (x.values, peers.values)
    scales = (x.fp8[1], peers.scales) if x.fp8 else (None, None)
    groups = link.mailbox.scales.shape[2]
    launch(
        _dispatch,
        (widest,),
        *payload,
        *scales,
        routes.slots,
        peers.slots,
        routes.weights,
        peers.weights,
        link.places,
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
    count, terms, hidden = results.values.shape
    launch(
        _combine,
        (count,),
        *results,
        link.peers.results,
        link.places,
        RANKS=link.sizes.ranks,
        TERMS=terms,
        HIDDEN=hidden,
        BLOCK_K=triton.next_power_of_2(terms),
        BLOCK=1024 if hidden < 4096 else 2048,
    )
    _meet_all(link, "combine")
    return Terms(link.mailbox.results[:rows], link.sent[:rows])


def _meet_all(link: Link, operation: str) -> None:
    launch(
        _meet,
        (1,),
        link.peers.flags,
        link.places,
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
    X, PeerX, Scales, PeerScales, Slots, PeerSlots, Weights, PeerWeights, Places, Sent, count,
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
    cells = tl.load(Places + peers, real) * tl.num_programs(0) + row
    at, room = cells * TOP_K + places, real & (places < TOP_K)
    their_slots, their_weights = (
        tl.load(PeerSlots + peers, real),
        tl.load(PeerWeights + peers, real),
    )
    tl.store(_pointer(their_slots, Slots) + at, tl.where(theirs, slots % SLOTS, -1), room)
    tl.store(_pointer(their_weights, Weights) + at, tl.where(theirs, weights, 0.0), room)
    tl.store(Sent + row * RANKS + peers, tl.max(theirs.to(tl.float32), 1, keep_dims=True), real)

    peer = tl.max(owners)
    while peer >= 0:
        cell = tl.load(Places + peer) * tl.num_programs(0) + row
        values = _row_pointer(tl.load(PeerX + peer), X)
        tl.store(values + cell * HIDDEN + columns, x, columns < HIDDEN)
        if Scales is not None:
            their_scales = _pointer(tl.load(PeerScales + peer), Scales)
            tl.store(their_scales + cell * GROUPS + groups, scales, groups < GROUPS)
        peer = tl.max(tl.where(owners < peer, owners, -1))


@triton.jit
def _combine(
    Results, Weights, Peers, Places,
    RANKS: tl.constexpr, TERMS: tl.constexpr, HIDDEN: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    row, places = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_K)
    widest = tl.num_programs(0) // RANKS
    sender = tl.program_id(0) // widest
    cell = (row - sender * widest) * RANKS + tl.load(Places + sender)
    sums = _row_pointer(tl.load(Peers + sender), Results) + cell * HIDDEN
    if tl.max((tl.load(Weights + row * TERMS + places, places < TERMS, 0.0) != 0).to(tl.int32)):
        for start in range(0, HIDDEN, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            total = sum_terms(Results, Weights, row, columns, TERMS, HIDDEN)
            tl.store(sums + columns, total, columns < HIDDEN)


@triton.jit
def _meet(
    Peers, Places, Flags, Clock, Missing,
    OPERATION: tl.constexpr, RANKS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Tells the peers that all earlier kernels have finished, and waits to hear the same."""
    await_inputs(PDL)
    peers = tl.arange(0, BLOCK)
    real, meeting, patience = peers < RANKS, tl.load(Clock) + 1, tl.load(Clock + 1)
    theirs = _pointer(tl.load(Peers + peers, real), Flags) + tl.load(Places + peers, real)
    tl.atomic_xchg(theirs, meeting + tl.zeros_like(peers), real, sem="release", scope="sys")
    deadline, late, waiting = globaltimer() + patience, real, 1
    while waiting > 0:
        late = real & (tl.atomic_add(Flags + peers, 0, real, sem="acquire", scope="sys") < meeting)
        waiting = tl.max((late & (globaltimer() < deadline)).to(tl.int32))
    tl.store(Clock, meeting)
    if (tl.max(late.to(tl.int32)) > 0) & (patience > 0):
        tl.store(Missing + peers, OPERATION, late)
        tl.store(Clock + 1, 0)  # the rest of the step waits for no one, so the host soon hears
