"""A layer's placement as routing looks it up."""

import numpy as np


def replica_tables(experts: np.ndarray, ranks: int) -> tuple[np.ndarray, np.ndarray]:
    """[slots] experts to each one's slots [experts, most replicas], and their number [experts].

    Small batches use first replicas alone, so those are spread evenly over the ranks.
    """
    counts, per_rank = np.bincount(experts), len(experts) // ranks
    by_expert, starts = np.argsort(experts, kind="stable"), counts.cumsum() - counts
    firsts = np.bincount(by_expert[starts[counts == 1]] // per_rank, minlength=ranks)
    shifts = np.zeros_like(counts)
    for expert in sorted(np.flatnonzero(counts > 1), key=counts.__getitem__):
        holders = by_expert[starts[expert] : starts[expert] + counts[expert]] // per_rank
        shifts[expert] = firsts[holders].argmin()
        firsts[holders[shifts[expert]]] += 1
    # A plan puts at most one copy on a rank, so later placements fit in tables of this width.
    turns = (shifts[:, None] + np.arange(max(ranks, int(counts.max())))) % counts[:, None]
    return by_expert[starts[:, None] + turns].astype(np.int32), counts.astype(np.int32)
