"""What a checkpoint folder holds, from its config and headers alone. Imports no torch."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from bringup.errors import InputError
from bringup.runtime.architecture import QUANTIZABLE, Architecture, Weight
from bringup.runtime.checkpoint.layouts import LAYOUTS, StoredWeight, locate
from bringup.runtime.checkpoint.schemes import MODELOPT_FILE, declared_formats
from bringup.runtime.checkpoint.shards import Stored, read_header, shard_files
from bringup.runtime.documents import read_json
from bringup.runtime.models import describe

KV_SCALES = (".q_scale", ".k_scale", ".v_scale")  # for a quantised cache, which ours is not


def read_config(folder: Path) -> dict[str, Any]:
    if not folder.is_dir():
        raise InputError(f"there is no checkpoint folder {folder}")
    return read_json(folder / "config.json")


def read_tensors(folder: Path, architecture: Architecture) -> dict[str, Stored]:
    """The folder's tensors by the architecture's names for them, less cut layers and KV scales."""
    config = read_config(folder)
    declared_formats(config)
    if (folder / MODELOPT_FILE).exists():  # older exports say so nowhere else
        declared_formats({"quantization_config": read_json(folder / MODELOPT_FILE)})
    layers = range(architecture.layers, describe(config).layers)
    if layers:  # some families number their MTP layers on from the last one
        layers = range(layers.start, layers.stop + len(architecture.draft_layers))
    cut = tuple(f"{architecture.layer_name(layer)}." for layer in layers)
    tensors: dict[str, Stored] = {}
    for file in shard_files(folder):
        for tensor in read_header(file):
            name = architecture.own_name(tensor.name)
            if name in tensors:
                raise InputError(f"{name} is stored twice: in {tensors[name].file} and {file}")
            if not name.startswith(cut) and not name.endswith(KV_SCALES):
                tensors[name] = tensor
    return tensors


def locate_all(
    tensors: Mapping[str, Stored], weights: Iterable[Weight]
) -> Iterator[tuple[Weight, StoredWeight]]:
    """Also refuses the mixes of formats that the runtime cannot hold."""
    expert_formats: dict[str, object] = {}
    for weight in weights:
        stored = locate(tensors, weight)
        if stored.format != "bf16" and weight.kind not in (*QUANTIZABLE, "head"):
            raise InputError(f"{weight.name} is {stored.format}; a {weight.kind} cannot be")
        if weight.fused:
            layer = weight.fused.name.rpartition(".")[0]
            format = stored.format, stored.dtypes[:2]  # those of the codes and their scales
            if expert_formats.setdefault(layer, format) != format:
                raise InputError(f"{weight.name} is not in the format of its layer's other experts")
        yield weight, stored


def audit(folder: Path, architecture: Architecture) -> dict[str, str]:
    """Checks that every weight is whole and every tensor is known. Returns each kind's format.

    A kind that is stored in several formats is given the widest.
    """
    tensors = read_tensors(folder, architecture)
    used: set[str] = set()
    found: dict[str, set[str]] = {}
    for weight, stored in locate_all(tensors, architecture.weights()):
        used.update(part.name for part in stored.parts)
        if not weight.absorbed:
            found.setdefault(weight.kind, set()).add(stored.format)

    skipped = (*architecture.unused, *(["lm_head.weight"] if architecture.tied_head else []))
    unknown = [
        tensor.name
        for name, tensor in tensors.items()
        if tensor.name not in used and not name.startswith(skipped)
    ]
    if unknown:
        more = f" and {len(unknown) - 1:,} more" if len(unknown) > 1 else ""
        raise InputError(f"{folder} has a tensor that the model does not use: {unknown[0]}{more}")
    return {kind: min(formats, key=_widest_first) for kind, formats in found.items()}


def _widest_first(format: str) -> tuple[int, int]:
    order = list(LAYOUTS).index
    return order(LAYOUTS[format].held_as), order(format)
