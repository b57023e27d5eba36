import json

import numpy as np
import pytest
import torch
import yaml

from bringup.errors import InputError
from bringup.runtime.eplb.files import SGLANG, TENSORRT_LLM, VLLM, read_placement, write_placements
from bringup.runtime.eplb.placement import Placement

ROWS = [[0, 1, 0, 2], [2, 2, 0, 1]]
YAML = {
    "num_slots": 4,
    "layer_updates_per_iter": 2,
    "initial_global_assignments": dict(enumerate(ROWS)),
}


def read(path):
    return read_placement(path).fit(range(2), experts=3, ranks=2).experts.tolist()


def test_each_engine_gets_only_its_own_keys_and_all_read_back(tmp_path):
    write_placements(
        tmp_path, Placement(np.array(ROWS), ranks=2), range(2), layer_updates_per_iter=2
    )
    assert yaml.safe_load((tmp_path / TENSORRT_LLM).read_text()) == YAML
    assert json.loads((tmp_path / SGLANG).read_text()) == {"physical_to_logical_map": ROWS}
    with np.load(tmp_path / VLLM) as arrays:
        stored = {name: array.tolist() for name, array in arrays.items()}
    assert stored == {"phys2log": ROWS, "layer_ids": [0, 1], "world_size": 2}
    assert [read(tmp_path / name) for name in (TENSORRT_LLM, SGLANG, VLLM)] == [ROWS] * 3


def test_dense_layers_have_a_row_for_sglang_alone(tmp_path):
    layers = range(3, 5)
    write_placements(tmp_path, Placement(np.array(ROWS), ranks=2), layers, 0)
    document = yaml.safe_load((tmp_path / TENSORRT_LLM).read_text())
    assert document["initial_global_assignments"] == {3: ROWS[0], 4: ROWS[1]}
    assert len(json.loads((tmp_path / SGLANG).read_text())["physical_to_logical_map"]) == 5
    for file in tmp_path.iterdir():
        assert read_placement(file).fit(layers, experts=3, ranks=2).experts.tolist() == ROWS


def test_other_spellings_of_a_placement(tmp_path):
    options = {"moe_config": {"load_balancer": YAML | {"ep_size": 2}}}
    (tmp_path / "options.YML").write_text(json.dumps(options))  # which quotes the layers
    torch.save({"physical_to_logical_map": torch.tensor(ROWS)}, tmp_path / "map.pt")
    np.savez(tmp_path / "backwards.npz", phys2log=ROWS[::-1], layer_ids=[1, 0], world_size=2)
    assert [read(file) for file in tmp_path.iterdir()] == [ROWS] * 3


@pytest.mark.parametrize("name", [TENSORRT_LLM, SGLANG, VLLM])
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (ROWS[:1], "lacks layer 1"),
        (ROWS * 2, "has a layer 2"),
        ([ROWS[0], [0, 1, 0, 1]], "layer 1 has no slot for expert 2"),
        ([ROWS[0], [0, 1, 2, 3]], "layer 1 has 3 for an expert"),
        ([ROWS[0], [0, 1, 2, -1]], "layer 1 has -1 for an expert"),
        ([ROWS[0], [0, 1, 2, 0.5]], "layer 1 has 0.5 for an expert"),
        ([[0, 1, 2]] * 2, "3 slots, which do not divide among 2 ranks"),
        ([row * 2 for row in ROWS], "8 slots, more than 2 rank"),
    ],
)
def test_a_placement_that_does_not_fit(tmp_path, name, rows, message):
    write_placements(tmp_path, Placement(np.array(rows), ranks=2), range(len(rows)), 0)
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", YAML | {"num_slots": None}, "needs num_slots"),
        ("a.yaml", YAML | {"num_slots": "4"}, "not a whole number"),
        ("a.yaml", YAML | {"num_slots": 6}, "layer 0 has 4 slots, not 6"),
        ("a.yaml", YAML | {"ep_size": 4}, "made for 4 ranks, but ranks=2"),
        ("a.json", {"physical_to_logical_map": [ROWS[0], [0, 1, 2]]}, "layer 1 has 3 slots"),
        ("a.json", {"logical_count": ROWS}, "give counts as eplb.load"),
        ("a.npz", YAML, "is not an npz"),
        ("a.txt", YAML, "must end in one of"),
    ],
)
def test_a_file_that_is_not_such_a_placement(tmp_path, name, content, message):
    (tmp_path / name).write_text(json.dumps(content))
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("ids", "ranks", "message"), [([0, 0], 2, "a different entry"), ([0, 1], 4, "for 4 ranks")]
)
def test_vllms_layers_and_ranks_are_checked(tmp_path, ids, ranks, message):
    np.savez(tmp_path / "a.npz", phys2log=ROWS, layer_ids=ids, world_size=ranks)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.npz")
