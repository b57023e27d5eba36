"""Values over steps that a stage leaves in its folder, for MLflow."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

SERIES = "series.json"


def write_series(
    folder: Path, steps: Sequence[int], series: Mapping[str, Sequence[float | None]]
) -> None:
    (folder / SERIES).write_text(json.dumps({"version": 1, "steps": steps, "series": series}))
