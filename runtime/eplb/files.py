"""Placements in the layouts of TensorRT-LLM, SGLang and vLLM.

The first two refuse any other key, so these files have no version of ours.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np
import yaml

from bringup.errors import InputError
from bringup.runtime.documents import read_yaml
from bringup.runtime.eplb.placement import Placement
from bringup.runtime.eplb.reading import (
    TORCH_SUFFIXES,
    in_layer_order,
    length,
    numbers,
    read_sglang,
    unreadable,
)

TENSORRT_LLM, SGLANG, VLLM = "placement.yaml", "placement_sglang.json", "placement_vllm.npz"


def write_placements(
    folder: Path, placement: Placement, layers: range, layer_updates_per_iter: int
) -> None:
    slots, rows = placement.experts.shape[1], placement.experts.tolist()
    document = {
        "num_slots": slots,
        "layer_updates_per_iter": layer_updates_per_iter,
        "initial_global_assignments": dict(zip(layers, rows, strict=True)),
    }
    text = yaml.safe_dump(document, default_flow_style=None, sort_keys=False)
    (folder / TENSORRT_LLM).write_text(text)
    every_layer = rows[:1] * layers.start + rows  # SGLang wants a valid row for dense ones too
    (folder / SGLANG).write_text(json.dumps({"physical_to_logical_map": every_layer}))
    np.savez(
        folder / VLLM,
        phys2log=placement.experts,
        layer_ids=np.array(layers),
        world_size=placement.ranks,
    )


@dataclass(frozen=True, eq=False)
class PlacementFile:
    """A file's content, before it is checked against a model."""

    path: Path
    rows: dict[Any, Any]  # by layer
    stated_slots: int | None = None  # not every layout has these two
    stated_ranks: object = None

    @property
    def slots(self) -> int:
        """The usual length of a row, so that an error names the odd one."""
        return mode(map(length, self.rows.values())) if self.rows else 0

    def fit(self, layers: range, experts: int, ranks: int) -> Placement:
        """Accepts two copies on a rank, which other planners make."""
        path, slots = self.path, self.slots
        if self.stated_ranks not in (None, ranks):
            raise InputError(f"{path} was made for {self.stated_ranks!r} ranks, but ranks={ranks}")
        rows = in_layer_order(self.rows, layers, path)
        expected = slots if self.stated_slots is None else self.stated_slots
        for layer, row in rows.items():
            if length(row) != expected:
                raise InputError(f"{path}: layer {layer} has {length(row)} slots, not {expected}")
            _check_experts(row, experts, f"{path}: layer {layer}")
        if slots % ranks:
            raise InputError(f"{path} has {slots} slots, which do not divide among {ranks} ranks")
        if slots > experts * ranks:
            raise InputError(f"{path} has {slots} slots, more than {ranks} rank(s) have use for")
        return Placement(np.array([*rows.values()], np.int64), ranks)


def read_placement(path: Path) -> PlacementFile:
    """Any of the layouts, told by the suffix."""
    readers = {".yaml": _tensorrt_llm, ".yml": _tensorrt_llm, ".npz": _vllm}
    readers |= dict.fromkeys((".json", *TORCH_SUFFIXES), _sglang)
    if (read := readers.get(path.suffix.lower())) is None:
        raise InputError(f"{path}: a placement's name must end in one of {', '.join(readers)}")
    return read(path)


def _check_experts(row: Any, experts: int, where: str) -> None:
    meaning = f"an expert; the model's are 0 to {experts - 1}"
    ids = numbers(row, experts, where, meaning)
    if len(fractions := ids[ids % 1 > 0]):
        raise InputError(f"{where} has {fractions[0]} for {meaning}")
    if len(missing := np.setdiff1d(np.arange(experts), ids)):
        raise InputError(f"{where} has no slot for expert {missing[0]}")


def _tensorrt_llm(path: Path) -> PlacementFile:
    document = read_yaml(path)
    for key in ("moe_config", "load_balancer"):  # where the server's options hold it inline
        if isinstance(document.get(key), dict):
            document = document[key]
    slots, rows = document.get("num_slots"), document.get("initial_global_assignments")
    if slots is None or not isinstance(rows, dict):
        raise InputError(f"{path} needs num_slots and initial_global_assignments")
    if type(slots) is not int:
        raise InputError(f"{path}: num_slots is {slots!r}, which is not a whole number")
    by_layer = {int(key) if str(key).isdecimal() else key: row for key, row in rows.items()}
    return PlacementFile(path, by_layer, slots, document.get("ep_size"))


def _sglang(path: Path) -> PlacementFile:
    document = read_sglang(path)
    rows = document.get("physical_to_logical_map", [])
    if not length(rows):
        hint = "; give counts as eplb.load" * ("logical_count" in document)
        raise InputError(f"{path} has no physical_to_logical_map list{hint}")
    return PlacementFile(path, dict(enumerate(rows)))


def _vllm(path: Path) -> PlacementFile:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            rows, ids, ranks = arrays["phys2log"], arrays["layer_ids"], arrays["world_size"].item()
    except Exception as error:  # from numpy, zipfile or zlib
        raise unreadable(path, error, "an npz of phys2log, layer_ids and world_size") from None
    if rows.ndim != 2 or ids.shape != rows.shape[:1] or len(np.unique(ids)) != len(ids):
        raise InputError(f"{path} needs a different entry in layer_ids for each row of phys2log")
    return PlacementFile(path, dict(zip(ids.tolist(), rows, strict=True)), stated_ranks=ranks)
