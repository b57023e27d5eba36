import json

import numpy as np
import pytest
import yaml

from bringup.errors import InputError
from bringup.runtime.eplb.files import read_load, read_placement, write_placement
from bringup.runtime.eplb.placement import Placement

LOAD = [[5, 0, 1], [2, 2, 2]]
ROWS = {0: [0, 1, 0, 2], 1: [2, 1, 0, 1]}
PLACEMENT = {"num_slots": 4, "layer_updates_per_iter": 0, "initial_global_assignments": ROWS}


def test_steps_are_summed_in_a_file_saved_on_windows(tmp_path):
    text = json.dumps({"rank": 0, "logical_count": [LOAD, LOAD]}, indent=1)
    (tmp_path / "load.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read_load(tmp_path / "load.json", 2, 3).tolist() == [[10, 0, 2], [4, 4, 4]]


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        (None, "no logical_count"),
        (LOAD[:1], "has 1 layers, but the model has 2"),
        ([LOAD, LOAD * 2], "has 4 layers"),
        ([[5, 0, 1], [2, 2]], "layer 1 has 2 experts, but the model has 3"),
        ([5, 0], "layer 0 has 0 experts"),
        *(([[5, 0, 1], [2, bad, 2]], f"layer 1 has {bad!r}") for bad in (-1, "2", None, np.nan)),
        ([[0, 0, 0]] * 2, "counts no tokens"),
    ],
)
def test_a_load_that_does_not_fit(tmp_path, counts, message):
    (tmp_path / "load.json").write_text(json.dumps({"logical_count": counts}))
    with pytest.raises(InputError, match=message):
        read_load(tmp_path / "load.json", 2, 3)


def test_a_placement_has_only_tensorrt_llms_keys_and_reads_back(tmp_path):
    path = tmp_path / "placement.yaml"
    write_placement(path, Placement(np.array(list(ROWS.values())), ranks=2))
    assert yaml.safe_load(path.read_text()) == PLACEMENT
    assert read_placement(path, 2, 3, ranks=2).on_rank(1, 1) == [0, 1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_slots": None}, "needs num_slots"),
        ({"num_slots": 5}, "do not divide among 2 ranks"),
        ({"num_slots": 6}, "layer 0 has 4 slots, not 6"),
        ({"initial_global_assignments": {0: ROWS[0]}}, "layer 1"),
        ({"initial_global_assignments": ROWS | {1: [0, 1, 0, 1]}}, "layer 1 must hold every"),
        ({"initial_global_assignments": ROWS | {1: [0, 1, 2, 3]}}, "layer 1 must hold every"),
    ],
)
def test_a_placement_that_does_not_fit(tmp_path, change, message):
    (tmp_path / "placement.yaml").write_text(yaml.safe_dump(PLACEMENT | change))
    with pytest.raises(InputError, match=message):
        read_placement(tmp_path / "placement.yaml", 2, 3, ranks=2)
