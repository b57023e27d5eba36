"""What a checkpoint folder holds, from its config and headers alone. Imports no torch."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from bringup.errors import InputError
from bringup.runtime.architecture import QUANTIZABLE, Architecture, Weight
from bringup.runtime.checkpoint.layouts import FP8_BLOCK, LAYOUTS, StoredWeight, locate
from bringup.runtime.checkpoint.shards import Stored, read_header, shard_files
from bringup.runtime.documents import read_json
from bringup.runtime.models import describe


def read_config(folder: Path) -> dict[str, Any]:
    if not folder.is_dir():
        raise InputError(f"there is no checkpoint folder {folder}")
    return read_json(folder / "config.json")


def check_scheme(config: Mapping[str, Any]) -> None:
    """Refuses a quantisation that we cannot read. It needs no weights, so it can precede them."""
    scheme = config.get("quantization_config")
    if not scheme:
        return
    if not isinstance(scheme, dict):
        raise InputError("config.json: quantization_config must be an object")
    method = scheme.get("quant_method")
    if method != "fp8":
        name = method or scheme.get("quant_algo") or "an unnamed scheme"
    elif scheme.get("weight_block_size") != list(FP8_BLOCK):
        name = f"fp8 with weight_block_size {scheme.get('weight_block_size')}"
    elif scheme.get("activation_scheme", "dynamic") != "dynamic":
        name = f"fp8 with {scheme['activation_scheme']} activation scales"
    else:
        return
    raise InputError(
        f"cannot read a checkpoint quantised with {name}; "
        "use its unquantised release, or one in block FP8 (128 x 128, dynamic activations)"
    )


def read_tensors(folder: Path, architecture: Architecture) -> dict[str, Stored]:
    """The folder's tensors by the architecture's names for them, less any layers that it cuts."""
    config = read_config(folder)
    check_scheme(config)
    if (folder / "hf_quant_config.json").exists():  # older exports say so nowhere else
        check_scheme({"quantization_config": {"quant_method": "modelopt"}})
    layers = range(architecture.layers, describe(config).layers)
    cut = tuple(f"{architecture.layer_name(layer)}." for layer in layers)
    tensors: dict[str, Stored] = {}
    for file in shard_files(folder):
        for tensor in read_header(file):
            name = architecture.own_name(tensor.name)
            if name in tensors:
                raise InputError(f"{name} is stored twice: in {tensors[name].file} and {file}")
            if not name.startswith(cut):
                tensors[name] = tensor
    return tensors


def locate_all(
    tensors: Mapping[str, Stored], weights: Iterable[Weight]
) -> Iterator[tuple[Weight, StoredWeight]]:
    """Also refuses the mixes of formats that the runtime cannot hold."""
    expert_dtypes: dict[str, tuple[str, ...]] = {}
    for weight in weights:
        stored = locate(tensors, weight)
        if stored.format != "bf16" and weight.kind not in QUANTIZABLE:
            raise InputError(f"{weight.name} is {stored.format}; a {weight.kind} cannot be")
        if weight.fused:
            layer = weight.fused.name.rpartition(".")[0]
            if expert_dtypes.setdefault(layer, stored.dtypes) != stored.dtypes:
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
    return {kind: min(formats, key=list(LAYOUTS).index) for kind, formats in found.items()}
