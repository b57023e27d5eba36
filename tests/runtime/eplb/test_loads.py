import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from bringup.errors import InputError
from bringup.runtime.eplb.loads import read_halves

LOAD, OTHER, IDLE = [[5, 0, 1], [2, 2, 2]], [[0, 3, 0], [1, 1, 1]], [[0, 0, 0]] * 2


def save_rank(file, steps):
    rows = {f"{i}_{layer}": row for i, step in steps.items() for layer, row in enumerate(step)}
    save_file({key: np.array(row, np.int32) for key, row in rows.items()}, file)


def test_one_step_in_a_file_saved_on_windows_has_no_second_half(tmp_path):
    text = json.dumps({"rank": 0, "logical_count": LOAD}, indent=1)
    (tmp_path / "load.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read_halves(tmp_path / "load.json", range(2), 3).tolist() == [LOAD, IDLE]


def test_the_unused_steps_of_sglangs_buffer_are_in_neither_half(tmp_path):
    counts = torch.tensor([LOAD, LOAD, OTHER, IDLE, IDLE, IDLE], dtype=torch.int32)
    dump = {"rank": 0, "logical_count": counts, "average_utilization_rate_over_window": None}
    torch.save(dump, tmp_path / "dump.pt")
    assert read_halves(tmp_path / "dump.pt", range(2), 3).tolist() == [
        [[10, 0, 2], [4, 4, 4]],
        OTHER,
    ]


def test_tensorrt_llms_ranks_are_summed_by_iteration(tmp_path):
    save_rank(tmp_path / "rank0.safetensors", {99: LOAD, 100: OTHER})
    save_rank(tmp_path / "rank1.safetensors", {99: OTHER, 100: IDLE})
    save_rank(tmp_path / "cooccurrence_rank0.safetensors", {99: LOAD})
    assert read_halves(tmp_path, range(2), 3).tolist() == [[[5, 3, 1], [3, 3, 3]], OTHER]


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        (None, "no logical_count"),
        (LOAD[:1], "lacks layer 1; the model has 2"),
        ([LOAD, LOAD * 2], "has a layer 2"),
        ([LOAD, 7], "lacks layer 0"),
        ([[5, 0, 1], [2, 2]], "layer 1 has 2 experts, but the model has 3"),
        ([5, 0], "layer 0 has 0 experts"),
        *(([[5, 0, 1], [2, bad, 2]], f"layer 1 has {bad!r}") for bad in (-1, "2", None, np.nan)),
        (IDLE, "counts no tokens"),
    ],
)
def test_a_load_that_does_not_fit(tmp_path, counts, message):
    (tmp_path / "load.json").write_text(json.dumps({"logical_count": counts}))
    with pytest.raises(InputError, match=message):
        read_halves(tmp_path / "load.json", range(2), 3)


@pytest.mark.parametrize(
    ("dump", "message"),
    [
        ({"logical_count": torch.tensor([[1, 1, 1], [1, -4, 1]])}, "layer 1 has -4"),
        ({"logical_count": torch.ones(5, 2, 4)}, "layer 0 has 4 experts"),
        ({"records": []}, "in stat mode"),
        ({"logical_count": Path("an object")}, "not a dictionary of plain tensors"),
        (torch.ones(2, 3), "not a dictionary"),
    ],
)
def test_a_torch_file_that_does_not_fit(tmp_path, dump, message):
    torch.save(dump, tmp_path / "dump.pt")
    with pytest.raises(InputError, match=message):
        read_halves(tmp_path / "dump.pt", range(2), 3)


def test_a_folder_that_does_not_fit(tmp_path):
    file = tmp_path / "rank0.safetensors"
    with pytest.raises(InputError, match="has no rank"):
        read_halves(tmp_path, range(2), 3)
    save_rank(file, {1: LOAD, 2: LOAD[:1]})
    with pytest.raises(InputError, match="iteration 2 lacks layer 1"):
        read_halves(tmp_path, range(2), 3)
    with pytest.raises(InputError, match="give its folder"):
        read_halves(file, range(2), 3)
    file.write_bytes(file.read_bytes()[:-4])
    with pytest.raises(InputError, match="not a safetensors file"):
        read_halves(tmp_path, range(2), 3)
