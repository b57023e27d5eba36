"""Places experts so that every rank gets the same number of tokens.

A load is [layers, experts]: the tokens routed to each. Replicas share their expert's evenly.
"""

import numpy as np

from bringup.errors import InputError
from bringup.runtime.eplb.placement import Placement

GOOD_ENOUGH = 1.0001  # busiest rank over mean rank; finer than any recording can tell


def default_slots(experts: int, ranks: int, spares: bool) -> int:
    """Spares are an eighth of the experts, as in 576 slots for 512. One rank has no use for any."""
    wanted = experts + (-(-experts // 8) if spares and ranks > 1 else 0)
    return -(-wanted // ranks) * ranks


def check_slots(slots: int, experts: int, ranks: int) -> None:
    if slots < experts:
        fault = f"fewer than the model's {experts} experts"
    elif slots > experts * ranks:
        fault = f"more than {ranks} rank(s) can fill with one copy each of {experts} experts"
    elif slots % ranks:
        fault = f"which does not divide among {ranks} ranks"
    else:
        return
    raise InputError(f"eplb.slots is {slots}, {fault}; try {default_slots(experts, ranks, True)}")


def plan(load: np.ndarray, slots: int, ranks: int) -> Placement:
    """Every expert gets a slot, and no rank holds two copies of one."""
    check_slots(slots, load.shape[1], ranks)
    layers = []
    for tokens in load:
        copies = _replicate(tokens, slots, ranks)
        share = tokens / copies
        held = _deal(share, copies, ranks)
        _swap(held, share)
        layers.append(np.sort(held).ravel())
    return Placement(np.stack(layers), ranks)


def balance(load: np.ndarray, placement: Placement) -> np.ndarray:
    """[layers] tokens of the busiest rank over those of the mean rank. 1 is perfect."""
    ratios = []
    for tokens, experts in zip(load, placement.experts, strict=True):
        share = tokens[experts] / np.bincount(experts)[experts]
        totals = share.reshape(placement.ranks, -1).sum(1)
        ratios.append(totals.max() / totals.mean() if totals.any() else 1.0)
    return np.array(ratios)


def _replicate(tokens: np.ndarray, slots: int, ranks: int) -> np.ndarray:
    """[experts] copies. Each spare slot goes to the expert whose copies are then the busiest."""
    shares = tokens[:, None] / np.arange(1, ranks)  # before an expert's second copy, third, ...
    busiest = np.argsort(-shares, axis=None, kind="stable")[: slots - len(tokens)]
    return 1 + np.bincount(busiest // max(ranks - 1, 1), minlength=len(tokens))


def _deal(share: np.ndarray, copies: np.ndarray, ranks: int) -> np.ndarray:
    """[ranks, slots a rank] experts. Each round deals one to every rank, heaviest to lightest."""
    heaviest = np.argsort(-share, kind="stable")
    rounds = np.repeat(heaviest, copies[heaviest]).reshape(-1, ranks)
    held = np.full((ranks, len(rounds)), -1)
    totals = np.zeros(ranks)
    for slot, experts in enumerate(rounds):
        order = np.argsort(totals, kind="stable")
        # Only a round's first expert can have copies from the round before. It avoids their ranks.
        free = order[held[order, slot - 1] != experts[0]]
        first = free[: np.count_nonzero(experts == experts[0])]
        held[first, slot] = experts[0]
        held[order[held[order, slot] < 0], slot] = experts[len(first) :]
        totals += share[held[:, slot]]
    return held


def _swap(held: np.ndarray, share: np.ndarray) -> None:
    """Trades an expert of the busiest rank for a lighter one, for as long as that helps."""
    ranks = np.arange(len(held))[:, None]
    while True:
        totals = share[held].sum(1)
        busiest = totals.argmax()
        if totals[busiest] <= GOOD_ENOUGH * totals.mean():
            return
        holds = np.zeros((len(held), len(share)), bool)
        holds[ranks, held] = True
        # [slot of the busiest rank, other rank, its slot]
        moved = share[held[busiest], None, None] - share[held]
        gain = np.minimum(moved, (totals[busiest] - totals)[:, None] - moved)
        gain[holds[:, held[busiest]].T[:, :, None] | holds[busiest, held]] = 0
        mine, rank, theirs = np.unravel_index(gain.argmax(), gain.shape)
        if gain[mine, rank, theirs] <= 1e-9 * totals[busiest]:
            return
        held[busiest, mine], held[rank, theirs] = held[rank, theirs], held[busiest, mine]
