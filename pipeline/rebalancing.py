"""What online EPLB did during a stage, as metrics and as series over the engine's steps."""

from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

from bringup.pipeline.series import write_series
from bringup.pipeline.setup import Setup
from bringup.pipeline.stage import Metrics
from bringup.runtime.memory import expert_bytes
from bringup.runtime.request import Round


def report(rounds: Sequence[Round], setup: Setup, folder: Path) -> Metrics:
    if not rounds:
        return {}
    steps, balances, moved = zip(*rounds, strict=True)
    totals, each = list(accumulate(moved)), expert_bytes(setup.architecture, setup.formats)
    series = {
        "eplb_balance": balances,
        "eplb_slots_moved": totals,
        "eplb_bytes_moved": [slots * each for slots in totals],
    }
    write_series(folder, steps, series)
    return {name: float(values[-1]) for name, values in series.items()}
