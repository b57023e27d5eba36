"""Expert load in SGLang's layout, and placements in TensorRT-LLM's."""

from pathlib import Path

import numpy as np
import yaml

from bringup.errors import InputError
from bringup.runtime.documents import read_json, read_yaml
from bringup.runtime.eplb.placement import Placement


def read_load(path: Path, layers: int, experts: int) -> np.ndarray:
    """[layers, experts] from `logical_count`, which may also have a leading axis of steps."""
    counts = read_json(path).get("logical_count")
    if not isinstance(counts, list) or not counts:
        raise InputError(f"{path} has no logical_count list")
    by_step = isinstance(counts[0], list) and any(isinstance(row, list) for row in counts[0])
    load = np.zeros((layers, experts))
    for step in counts if by_step else [counts]:
        if _length(step) != layers:
            raise InputError(f"{path} has {_length(step)} layers, but the model has {layers}")
        for layer, row in enumerate(step):
            if _length(row) != experts:
                raise InputError(
                    f"{path}: layer {layer} has {_length(row)} experts, but the model has {experts}"
                )
            for count in row:
                if type(count) not in (int, float) or not 0 <= count < 2**63:
                    raise InputError(f"{path}: layer {layer} has {count!r} for a count of tokens")
        load += step
    if not load.any():
        raise InputError(f"{path} counts no tokens")
    return load


def write_placement(path: Path, placement: Placement) -> None:
    # TensorRT-LLM refuses any other key, so the file has no version of ours.
    document = {
        "num_slots": placement.experts.shape[1],
        "layer_updates_per_iter": 0,
        "initial_global_assignments": dict(enumerate(placement.experts.tolist())),
    }
    path.write_text(yaml.safe_dump(document, default_flow_style=None, sort_keys=False))


def read_placement(path: Path, layers: int, experts: int, ranks: int) -> Placement:
    document = read_yaml(path)
    slots, rows = document.get("num_slots"), document.get("initial_global_assignments")
    if not isinstance(slots, int) or not isinstance(rows, dict):
        raise InputError(f"{path} needs num_slots and initial_global_assignments")
    if slots % ranks:
        raise InputError(f"{path} has {slots} slots, which do not divide among {ranks} ranks")
    if stray := set(rows) ^ set(range(layers)):
        raise InputError(f"{path} and the model differ in having layer {min(stray, key=str)!r}")
    for layer, row in rows.items():
        if _length(row) != slots:
            raise InputError(f"{path}: layer {layer} has {_length(row)} slots, not {slots}")
        if any(type(expert) is not int for expert in row) or set(row) != set(range(experts)):
            raise InputError(
                f"{path}: layer {layer} must hold every expert, 0 to {experts - 1}, and no other"
            )
    return Placement(np.array([rows[layer] for layer in range(layers)]), ranks)


def _length(value: object) -> int:
    return len(value) if isinstance(value, list) else 0
