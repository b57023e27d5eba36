"""Ends an engine whose ranks have all stopped moving, and says which one held the others up."""

import asyncio
from collections.abc import Callable, Sequence
from typing import NoReturn

from bringup.runtime import beacon
from bringup.runtime.processes import EngineError, Process

LOOKS = 10  # in one time limit. Counting them forgives a job that was suspended as a whole


async def watch(ranks: Sequence[Process], limit: Callable[[], float]) -> NoReturn:
    """An idle rank keeps moving too, since it keeps asking the others for work."""
    positions, unchanged = None, 0.0
    while unchanged < limit():
        await asyncio.sleep(pause := min(limit() / LOOKS, 1))
        before, positions = positions, [beacon.read(rank.beacon) for rank in ranks]
        unchanged = unchanged + pause if positions == before else 0
    assert positions
    lags = [
        (position.entered, not rank.is_stopped())
        for rank, position in zip(ranks, positions, strict=True)
    ]
    described = [f"rank {rank} in {position.operation}" for rank, position in enumerate(positions)]
    late = [text for text, lag in zip(described, lags, strict=True) if lag == min(lags)]
    waiting = [text for text in described if text not in late]
    others = f"; waiting: {', '.join(waiting)}" if waiting else ""
    raise EngineError(f"stalled for {limit():g} s: {', '.join(late)}{others}")
