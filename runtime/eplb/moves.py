"""The two moves that improve a placement: swapping experts, and reassigning a spare slot.

Each round moves in all unbalanced layers at once, since numpy's overhead per call would otherwise
be most of the time.
"""

from typing import NamedTuple

import numpy as np

CLEAR_GAIN = 1.25  # a spare changes hands only for an expert whose copies are this much busier


class _Swaps(NamedTuple):
    """[swaps] each, between a slot of a busy rank and one of a lighter rank."""

    pool: np.ndarray
    busy: np.ndarray
    busy_slot: np.ndarray
    light: np.ndarray
    light_slot: np.ndarray
    gain: np.ndarray  # tokens off the busier of the two; 0 where no swap helps


class Layout:
    """Independent pools of ranks, changed in place. A pool is a layer, or one node's part of it."""

    def __init__(self, held: np.ndarray, load: np.ndarray, pin_replicas: bool = False) -> None:
        self.held = held  # [pools, ranks, slots a rank] experts
        self._load = load  # [pools, experts]
        self._pin_replicas = pin_replicas  # only experts with one copy are then swapped
        self._copies = count_copies(held, load.shape[1])  # [pools, experts]
        self._holds = membership(held, load.shape[1])  # [pools, ranks, experts]
        self._share = _share(load, self._copies)  # [pools, experts]
        self._totals = per_slot(self._share, held).sum(2)  # [pools, ranks]

    def replace_repeats(self, wanted: np.ndarray) -> None:
        """In the wanted [pools], a rank's second copy gives way to the busiest expert it lacks."""
        if np.count_nonzero(self._holds) == self.held.size:
            return
        width = self.held.shape[2]
        for pool, rank in np.argwhere(wanted[:, None] & (self._holds.sum(2) < width)):
            _, firsts = np.unique(self.held[pool, rank], return_index=True)
            for slot in np.delete(np.arange(width), firsts):
                need = np.where(self._copies[pool] > 0, self._share[pool], -1)
                expert = np.where(self._holds[pool, rank], -np.inf, need).argmax()
                self._assign(*np.array([[pool], [rank], [slot], [expert]]))

    def reassign_spares(self, tolerance: float) -> None:
        """In unbalanced pools, hands spare slots from idle experts to the busiest ones."""
        _, ranks, width = self.held.shape
        pools = np.flatnonzero(self._totals.max(1) > tolerance * self._totals.mean(1))
        while len(pools):
            rows, copies = np.arange(len(pools)), self._copies[pools]
            need = self._share[pools] * (copies < ranks)
            busiest = need.argmax(1)
            one_fewer = np.where(copies > 1, _share(self._load[pools], copies - 1), np.inf)
            cost = per_slot(one_fewer, self.held[pools])
            cost[self._holds[pools, :, busiest]] = np.inf
            rank, slot = np.divmod(cost.reshape(len(pools), -1).argmin(1), width)
            gains = CLEAR_GAIN * cost[rows, rank, slot] < need[rows, busiest]
            pools = pools[gains]
            self._assign(pools, rank[gains], slot[gains], busiest[gains])

    def swap(self, tolerance: float) -> None:
        """Trades experts until no rank is over `tolerance` times the ideal, or nothing helps."""
        limit = tolerance * np.maximum(self._totals.mean(1), self._share.max(1))
        pools = np.arange(len(limit))
        while len(pools := self._over(limit, pools)):
            pools = self._swap_in_pairs(pools, limit)
        pools = np.arange(len(limit))
        while len(pools := self._over(limit, pools)):
            pools = self._swap_with_any(pools)

    def _over(self, limit: np.ndarray, pools: np.ndarray) -> np.ndarray:
        return pools[self._totals[pools].max(1) > limit[pools]]

    def _swap_in_pairs(self, pools: np.ndarray, limit: np.ndarray) -> np.ndarray:
        """The nth busiest rank trades with the nth lightest. Returns the pools that improved."""
        order = np.argsort(-self._totals[pools], axis=1, kind="stable")
        busier_half = self._totals[pools[:, None], order[:, : order.shape[1] // 2]]
        row, nth = np.nonzero(busier_half > limit[pools, None])
        swaps = self._best_swaps(pools[row], order[row, nth], order[row, -1 - nth])
        improves = swaps.gain[nth == 0] > 0
        self._apply(swaps, (swaps.gain > 0) & improves[row])
        return pools[improves]

    def _swap_with_any(self, pools: np.ndarray) -> np.ndarray:
        """The busiest rank trades with whichever helps most. Returns the pools that improved."""
        ranks = self.held.shape[1]
        row, other = np.divmod(np.arange(len(pools) * ranks), ranks)
        swaps = self._best_swaps(pools[row], self._totals[pools].argmax(1)[row], other)
        chosen = (swaps.gain > 0) & (other == swaps.gain.reshape(-1, ranks).argmax(1)[row])
        self._apply(swaps, chosen)
        return swaps.pool[chosen]

    def _best_swaps(self, pool: np.ndarray, busy: np.ndarray, light: np.ndarray) -> _Swaps:
        """For each pair of ranks, the swap that comes nearest to halving the gap between them."""
        gap = self._totals[pool, busy] - self._totals[pool, light]
        given = self._movable(pool, busy, light, blocked=np.inf)  # [pairs, slots a rank]
        taken = self._movable(pool, light, busy, blocked=-np.inf)
        wanted = given - gap[:, None] / 2
        miss = wanted.astype(np.float32)[:, :, None] - taken.astype(np.float32)[:, None]
        nearest = np.abs(miss, out=miss).reshape(len(pool), -1).argmin(1)
        busy_slot, light_slot = np.divmod(nearest, given.shape[1])
        rows = np.arange(len(pool))
        moved = given[rows, busy_slot] - taken[rows, light_slot]
        gain = np.minimum(moved, gap - moved)
        gain[gain <= 1e-9 * self._totals[pool, busy]] = 0  # or rounding could swap for ever
        return _Swaps(pool, busy, busy_slot, light, light_slot, gain)

    def _movable(
        self, pool: np.ndarray, source: np.ndarray, target: np.ndarray, blocked: float
    ) -> np.ndarray:
        """The tokens in each slot of the source, or `blocked` if it cannot go to the target."""
        experts, pool = self.held[pool, source], pool[:, None]
        stays = self._holds[pool, target[:, None], experts]
        if self._pin_replicas:
            stays |= self._copies[pool, experts] > 1
        return np.where(stays, blocked, self._share[pool, experts])

    def _apply(self, swaps: _Swaps, chosen: np.ndarray) -> None:
        pool, busy, busy_slot, light, light_slot, _ = (part[chosen] for part in swaps)
        given, taken = self.held[pool, busy, busy_slot], self.held[pool, light, light_slot]
        for rank, slot, old, new in (
            (busy, busy_slot, given, taken),
            (light, light_slot, taken, given),
        ):
            self.held[pool, rank, slot] = new
            self._holds[pool, rank, old], self._holds[pool, rank, new] = False, True
            self._totals[pool, rank] += self._share[pool, new] - self._share[pool, old]

    def _assign(
        self, pool: np.ndarray, rank: np.ndarray, slot: np.ndarray, new: np.ndarray
    ) -> None:
        """Gives one slot in each of these pools to another expert."""
        old = self.held[pool, rank, slot]
        self.held[pool, rank, slot] = new
        self._holds[pool, rank] = membership(self.held[pool, rank], self._load.shape[1])
        for expert, change in (old, -1), (new, 1):
            self._copies[pool, expert] += change
            self._share[pool, expert] = _share(self._load[pool, expert], self._copies[pool, expert])
        self._totals[pool] = per_slot(self._share[pool], self.held[pool]).sum(2)


def count_copies(held: np.ndarray, experts: int) -> np.ndarray:
    """[rows, ...] expert ids to [rows, experts] counts."""
    counts = np.bincount(_flat_index(held, experts).ravel(), minlength=len(held) * experts)
    return counts.reshape(-1, experts)


def membership(held: np.ndarray, experts: int) -> np.ndarray:
    """[..., slots a rank] expert ids to [..., experts] whether the rank has each."""
    holds = np.zeros((*held.shape[:-1], experts), bool)
    holds.ravel()[_flat_index(held.reshape(-1, held.shape[-1]), experts)] = True
    return holds


def per_slot(values: np.ndarray, held: np.ndarray) -> np.ndarray:
    """Looks up [rows, ...] expert ids in [rows, experts] values."""
    return values.take(_flat_index(held, values.shape[1]))


def _flat_index(held: np.ndarray, experts: int) -> np.ndarray:
    return held + experts * np.arange(len(held)).reshape(-1, *[1] * (held.ndim - 1))


def _share(load: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """The tokens of one copy; none for an expert that is not in the pool."""
    return load * (copies > 0) / np.maximum(copies, 1)
