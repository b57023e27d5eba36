"""Places experts so that every rank gets the same number of tokens.

A load is [layers, experts]: the tokens routed to each. Replicas share their expert's evenly.
"""

from dataclasses import replace

import numpy as np

from bringup.errors import InputError
from bringup.runtime.eplb.moves import Layout, count_copies, membership, per_slot
from bringup.runtime.eplb.placement import Placement

GOOD_ENOUGH = 1.0001  # busiest rank over mean rank; finer than any recording can tell
TOLERATED = 1.01  # the same while serving, where each move copies an expert's weights
WORTH_RESTARTING = 1.02  # how much better a plan from scratch must be, as it moves most slots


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


def check_nodes(slots: int, experts: int, ranks: int, nodes: int, groups: int | None) -> None:
    if ranks % nodes:
        raise InputError(f"eplb.nodes is {nodes}, which does not divide the {ranks} rank(s)")
    if groups is not None and (experts % groups or groups % nodes):
        raise InputError(
            f"eplb.groups is {groups}, but must divide the {experts} experts "
            f"and be a multiple of the {nodes} node(s)"
        )
    if slots // ranks > experts // nodes:
        raise InputError(
            f"eplb.nodes is {nodes}, which leaves a node {experts // nodes} experts: too few "
            f"for a rank's {slots // ranks} slots. Lower eplb.nodes or eplb.slots"
        )


def plan(
    load: np.ndarray, slots: int, ranks: int, nodes: int = 1, groups: int | None = None
) -> Placement:
    """Every expert gets a slot, and no rank holds two copies of one."""
    layers, experts = load.shape
    check_slots(slots, experts, ranks)
    check_nodes(slots, experts, ranks, nodes, groups)
    load = load.astype(float)
    held = []
    for tokens, homes in zip(load, _home_nodes(load, nodes, groups or experts), strict=True):
        for node in range(nodes):
            own = np.flatnonzero(homes == node)
            copies = _replicate(tokens[own], slots // nodes, ranks // nodes)
            held.append(own[_deal(tokens[own] / copies, copies, ranks // nodes)])
    layout = Layout(np.stack(held), load.repeat(nodes, axis=0))
    layout.swap(GOOD_ENOUGH)
    return Placement(np.sort(layout.held).reshape(layers, slots), ranks, nodes, groups)


def replan(load: np.ndarray, live: Placement) -> Placement:
    """Restores the balance by changing few slots. An expert that stays on a rank keeps its slot.

    A layer's result depends only on its own load and slots. A layer with no load is left as it is.
    In any other, a second copy on a rank is replaced.
    """
    (layers, slots), experts = live.experts.shape, load.shape[1]
    check_slots(slots, experts, live.ranks)
    load = np.asarray(load, float)
    held = live.experts.reshape(layers * live.nodes, -1, live.slots_per_rank)
    layout = Layout(held.copy(), _node_load(load, live))
    layout.replace_repeats(load.any(axis=1).repeat(live.nodes))
    start = replace(live, experts=layout.held.reshape(layers, slots).copy())

    layout.reassign_spares(TOLERATED)
    layout.swap(TOLERATED)
    if live.nodes > 1 and live.groups is None:  # only now over the slower links between nodes
        layout = Layout(layout.held.reshape(layers, live.ranks, -1), load, pin_replicas=True)
        layout.swap(TOLERATED)
    new = replace(live, experts=layout.held.reshape(layers, slots))
    reached = balance(load, new)

    # Small steps get stuck where one expert outweighs a rank, or a group must change nodes.
    if len(stuck := np.flatnonzero(reached > WORTH_RESTARTING)):
        fresh = plan(load[stuck], slots, live.ranks, live.nodes, live.groups)
        ideal = balance(load[stuck], fresh)
        wins = ideal * WORTH_RESTARTING < reached[stuck]
        new.experts[stuck[wins]], reached[stuck[wins]] = fresh.experts[wins], ideal[wins]

    improved = np.flatnonzero(reached * GOOD_ENOUGH < balance(load, start))
    start.experts[improved] = _keep_slots(
        start.of_layers(improved), new.of_layers(improved), experts
    )
    return start


def balance(load: np.ndarray, placement: Placement) -> np.ndarray:
    """[layers] tokens of the busiest rank over those of the mean rank. 1 is perfect."""
    share = load / count_copies(placement.experts, load.shape[1])
    totals = per_slot(share, placement.experts).reshape(len(load), placement.ranks, -1).sum(2)
    return np.divide(totals.max(1), totals.mean(1), out=np.ones(len(load)), where=totals.any(1))


def _home_nodes(load: np.ndarray, nodes: int, groups: int) -> np.ndarray:
    """[layers, experts] nodes. Groups are placed on nodes just as experts are on ranks."""
    layers, experts = load.shape
    homes = np.zeros((layers, groups + 1), int)
    if nodes > 1:
        # Copies of one idle group make up the numbers, so no node is more than one short.
        tokens = np.pad(load.reshape(layers, groups, -1).sum(2), ((0, 0), (0, 1)))
        copies = np.append(np.ones(groups, int), -groups % nodes)
        layout = Layout(np.stack([_deal(row, copies, nodes) for row in tokens]), tokens)
        layout.swap(GOOD_ENOUGH)
        homes = membership(layout.held, groups + 1).argmax(1)
    return homes[:, :groups].repeat(experts // groups, axis=1)


def _node_load(load: np.ndarray, placement: Placement) -> np.ndarray:
    """[layers x nodes, experts]. A user's placement may spread an expert over several nodes."""
    if placement.nodes == 1:
        return load
    layers, experts = load.shape
    by_node = placement.experts.reshape(layers * placement.nodes, -1)
    copies = count_copies(by_node, experts).reshape(layers, -1, experts)
    return (load[:, None] * (copies / copies.sum(1, keepdims=True))).reshape(-1, experts)


def _keep_slots(old: Placement, new: Placement, experts: int) -> np.ndarray:
    """[layers, slots] as in `new`, with a rank's arrivals in the slots of those that left it."""
    before, after = (each.experts.reshape(-1, old.slots_per_rank) for each in (old, new))
    left = ~per_slot(membership(after, experts), before)
    arrived = ~per_slot(membership(before, experts), after)
    result = before.copy()
    result[left] = after[arrived]
    return result.reshape(old.experts.shape)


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
