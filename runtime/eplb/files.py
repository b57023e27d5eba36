"""Placements in the layouts of TensorRT-LLM, SGLang and vLLM.

The first two refuse any other key, so these files have no version of ours.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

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


def write_placements(folder: Path, placement: Placement, layer_updates_per_iter: int) -> None:
    (layers, slots), rows = placement.experts.shape, placement.experts.tolist()
    document = {
        "num_slots": slots,
        "layer_updates_per_iter": layer_updates_per_iter,
        "initial_global_assignments": dict(enumerate(rows)),
    }
    text = yaml.safe_dump(document, default_flow_style=None, sort_keys=False)
    (folder / TENSORRT_LLM).write_text(text)
    (folder / SGLANG).write_text(json.dumps({"physical_to_logical_map": rows}))
    np.savez(
        folder / VLLM,
        phys2log=placement.experts,
        layer_ids=np.arange(layers),
        world_size=placement.ranks,
    )


class _Stored(NamedTuple):
    """A file's content, not yet checked. Not every layout states its slots and ranks."""

    rows: dict[Any, Any]  # by layer
    slots: object = None
    ranks: object = None


def read_placement(path: Path, layers: int, experts: int, ranks: int) -> Placement:
    """Any of the layouts, told by the suffix. Other planners may put two copies on a rank."""
    readers = {".yaml": _tensorrt_llm, ".yml": _tensorrt_llm, ".npz": _vllm}
    readers |= dict.fromkeys((".json", *TORCH_SUFFIXES), _sglang)
    if (read := readers.get(path.suffix.lower())) is None:
        raise InputError(f"{path}: a placement's name must end in one of {', '.join(readers)}")
    stored = read(path)
    if stored.ranks not in (None, ranks):
        raise InputError(f"{path} was made for {stored.ranks!r} ranks, but ranks={ranks}")
    rows = in_layer_order(stored.rows, layers, path)
    lengths = [length(row) for row in rows]
    slots = max(lengths, key=lengths.count) if stored.slots is None else stored.slots
    for layer, row in enumerate(rows):
        if length(row) != slots:
            raise InputError(f"{path}: layer {layer} has {length(row)} slots, not {slots!r}")
        _check_experts(row, experts, f"{path}: layer {layer}")
    if lengths[0] % ranks:
        raise InputError(f"{path} has {slots} slots, which do not divide among {ranks} ranks")
    if lengths[0] > experts * ranks:
        raise InputError(f"{path} has {slots} slots, more than {ranks} rank(s) have use for")
    return Placement(np.array(rows, np.int64), ranks)


def _check_experts(row: Any, experts: int, where: str) -> None:
    meaning = f"an expert; the model's are 0 to {experts - 1}"
    ids = numbers(row, experts, where, meaning)
    if len(fractions := ids[ids % 1 > 0]):
        raise InputError(f"{where} has {fractions[0]} for {meaning}")
    if len(missing := np.setdiff1d(np.arange(experts), ids)):
        raise InputError(f"{where} has no slot for expert {missing[0]}")


def _tensorrt_llm(path: Path) -> _Stored:
    document = read_yaml(path)
    for key in ("moe_config", "load_balancer"):  # where the server's options hold it inline
        if isinstance(document.get(key), dict):
            document = document[key]
    slots, rows = document.get("num_slots"), document.get("initial_global_assignments")
    if slots is None or not isinstance(rows, dict):
        raise InputError(f"{path} needs num_slots and initial_global_assignments")
    by_layer = {int(key) if str(key).isdecimal() else key: row for key, row in rows.items()}
    return _Stored(by_layer, slots, document.get("ep_size"))


def _sglang(path: Path) -> _Stored:
    document = read_sglang(path)
    rows = document.get("physical_to_logical_map", [])
    if not length(rows):
        hint = "; give counts as eplb.load" * ("logical_count" in document)
        raise InputError(f"{path} has no physical_to_logical_map list{hint}")
    return _Stored(dict(enumerate(rows)))


def _vllm(path: Path) -> _Stored:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            rows, ids, ranks = arrays["phys2log"], arrays["layer_ids"], arrays["world_size"].item()
    except Exception as error:  # from numpy, zipfile or zlib
        raise unreadable(path, error, "an npz of phys2log, layer_ids and world_size") from None
    if rows.ndim != 2 or ids.shape != rows.shape[:1] or len(np.unique(ids)) != len(ids):
        raise InputError(f"{path} needs a different entry in layer_ids for each row of phys2log")
    return _Stored(dict(zip(ids.tolist(), rows, strict=True)), ranks=ranks)
